"""The functions `alignkit.merge` and `alignkit.push`. They import torch only once their arguments are checked."""

import os
from pathlib import Path
from typing import Any

from alignkit.config.recipes import PathLike
from alignkit.config.schema import Hub
from alignkit.core.connection import HUB
from alignkit.core.errors import UserError
from alignkit.core.files import atomic


@HUB.falling_back_to_cache()
def merge(run: PathLike, *, out: PathLike, dtype: str | None = None, trust_remote_code: bool = False) -> dict[str, Any]:
    """Write a run, a checkpoint or an adapter as a plain transformers folder, and return the drift of its logits."""
    folder = Path(out).expanduser()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{out} exists. Choose another folder.")
    from alignkit.hub.merge import merge_into
    from alignkit.models.locate import locate

    source = locate(os.path.expanduser(run), trust_remote_code=trust_remote_code)  # noqa: PTH111 (it may be a Hub id)
    with atomic(folder.resolve()) as scratch:
        result = merge_into(scratch, source, dtype)
    if source.checkpoint:
        result["checkpoint"] = str(source.checkpoint.folder)
    return {"output_dir": str(folder), **result}


@HUB.falling_back_to_cache()
def push(
    run: PathLike,
    repo_id: str,
    *,
    private: bool = True,
    merged: bool = False,
    base_model: str | None = None,
    license: str | None = None,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Upload a run's or a checkpoint's model, tokenizer, recipe and card, or a prepared folder, in one commit.

    The options mean the same as the keys of a recipe's `hub`. With `dry_run`, nothing is sent.
    """
    options = {"private": private, "merged": merged, "base_model": base_model, "license": license}
    hub = Hub.parse({"repo_id": repo_id, **options})
    from alignkit.api.publish import publishing
    from alignkit.curation.preparation import MANIFEST
    from alignkit.hub.finished import open_run

    folder = Path(run).expanduser()
    if (folder / MANIFEST).is_file():
        return publishing.push_data(folder, hub, dry_run)
    return publishing.push(open_run(str(folder), trust_remote_code), hub, dry_run)
