"""Push a run or a prepared dataset to the Hub, and handle a recipe's `hub` before and after training."""

import logging
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.config.schema import Hub
from alignkit.core.connection import HUB
from alignkit.core.errors import UserError, explain
from alignkit.core.files import append_lines, read_lines
from alignkit.hub.card import HubBaseModel
from alignkit.hub.finished import FinishedRun, open_run
from alignkit.hub.merge import merge_into
from alignkit.hub.repository import Repository
from alignkit.hub.upload_files import named_base, pack, pack_data, sizes

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
PUSHES = "pushes.jsonl"


def push(run: FinishedRun, hub: Hub, dry_run: bool = False) -> dict[str, Any]:
    """Upload a finished run's model, and return what was sent. A dry run returns the card and the recipe instead."""
    assert hub.repo_id is not None
    needs_merge = hub.merged and run.source.adapter is not None
    repository = None if dry_run else _connect(hub, "model")
    if run.source.adapter and not (run.base or hub.base_model or needs_merge):
        _warn_of_local_base()
    if repository and needs_merge:  # before the minutes that merging takes
        repository.claim()

    result: dict[str, Any] = hub.model_dump(include={"repo_id", "private", "merged"})
    checkpoint = run.source.checkpoint
    if checkpoint:
        result["checkpoint"] = str(checkpoint.folder)
    # A merged model is written beside the export: a cluster's temporary folder is often too small for it.
    scratch_parent = run.output.parent if needs_merge else None
    with TemporaryDirectory(prefix=".merged-", dir=scratch_parent) as scratch:
        model_folder = run.output
        if needs_merge:
            model_folder = Path(scratch)
            result |= merge_into(model_folder, run.source)
        files = pack(run, model_folder, hub)
        result["files"] = sizes(files)
        if repository is None:
            result["card"] = bytes(files["README.md"]).decode()
            result["recipe"] = bytes(files["recipe.yaml"]).decode()
            return result
        uploaded = f"step {checkpoint.step}" if checkpoint else "the result"
        commit = repository.upload(files, f"Upload {uploaded} of {run.summary['method']}")

    if not checkpoint:  # a record would keep the run from pushing its result
        _record_push(run.output.parent, hub, commit)
    return result | {"private": repository.is_private, "commit": commit, "url": repository.url}


def push_data(folder: Path, hub: Hub, dry_run: bool = False) -> dict[str, Any]:
    """Upload a prepared dataset, and return what was sent. A dry run returns the card instead."""
    if hub.merged or hub.base_model:
        raise UserError(f"{folder} holds prepared data, and --merged and --base-model are for models. Leave them out.")
    files = pack_data(folder, hub.license)
    result = hub.model_dump(include={"repo_id", "private"}) | {"files": sizes(files)}
    if dry_run:
        return result | {"card": bytes(files["README.md"]).decode()}
    repository = _connect(hub, "dataset")
    commit = repository.upload(files, "Upload prepared data")
    return result | {"private": repository.is_private, "commit": commit, "url": repository.url}


def check_push(resolved: ResolvedRecipe, claim: bool) -> None:
    """Find what would fail the push before hours are spent. With `claim`, the repository is created."""
    hub = resolved.recipe.hub
    if hub.repo_id is None:
        return
    pushes_adapter = resolved.recipe.model.lora is not None and not hub.merged
    base_on_hub = hub.base_model or HubBaseModel.of(resolved.source.base, resolved.source.commit)
    if pushes_adapter and not base_on_hub:
        _warn_of_local_base()
    if not HUB.reachable():
        logger.warning("hub.repo_id: the Hub cannot be reached, so write access is not checked.")
        return
    if hub.base_model:
        named_base(hub.base_model, resolved.source)
    try:
        repository = Repository(hub.repo_id, hub.private)
        if claim:
            repository.claim()
        else:
            repository.check()
    except UserError as error:
        raise UserError(f"hub.repo_id: {error}") from None


def push_result(resolved: ResolvedRecipe, folder: Path) -> dict[str, Any] | None:
    """Push a finished run where its recipe says, unless it has been pushed there before.

    Return the record of that push, or None if there is none.
    """
    hub = resolved.recipe.hub
    trust_remote_code = resolved.recipe.model.trust_remote_code
    earlier_push = _recorded_push(folder, hub)
    if hub.repo_id is None or earlier_push:
        return earlier_push

    command = _push_command(folder, hub, trust_remote_code)
    if not HUB.reachable():
        logger.warning("The Hub cannot be reached, so the push is left for later. Run:\n  %s", command)
        return None
    try:
        result = push(open_run(str(folder), trust_remote_code), hub)
    except (UserError, OSError) as error:
        raise UserError(f"{explain(error)}\nThe run is whole. Repeat the push alone with:\n  {command}") from None
    logger.info("Pushed to %s", result["url"])
    return _recorded_push(folder, hub)


def _record_push(folder: Path, hub: Hub, commit: str) -> None:
    record = {"format_version": FORMAT_VERSION, "repo_id": hub.repo_id, "merged": hub.merged, "commit": commit}
    try:
        append_lines(folder / PUSHES, [record])
    except OSError as error:  # a run on a read-only disk can be pushed too
        logger.warning("The push is not recorded in the run's folder: %s", error)


def _recorded_push(folder: Path, hub: Hub) -> dict[str, Any] | None:
    """Return the record of the run's newest push with the same repository and `merged`, or None."""
    records = read_lines(folder / PUSHES)
    if any(record["format_version"] > FORMAT_VERSION for record in records):
        raise UserError(f"{folder / PUSHES} has a newer format version than this alignkit reads. Upgrade it.")
    for record in reversed(records):
        if record["repo_id"] == hub.repo_id and record["merged"] == hub.merged:
            return record
    return None


def _connect(hub: Hub, repo_type: Literal["model", "dataset"]) -> Repository:
    repository = Repository(str(hub.repo_id), hub.private, repo_type)
    if not HUB.reachable():
        raise UserError(f"{hub.repo_id}: the Hub cannot be reached. Check the network and HF_HUB_OFFLINE.")
    return repository


def _push_command(folder: Path, hub: Hub, trust_remote_code: bool) -> str:
    """Return the shell command that makes the same push."""
    words = ["alignkit", "push", str(folder.resolve()), str(hub.repo_id)]
    if not hub.private:
        words.append("--public")
    if hub.merged:
        words.append("--merged")
    if trust_remote_code:
        words.append("--trust-remote-code")
    if hub.base_model:
        words.append(f"--base-model={hub.base_model}")
    if hub.license:
        words.append(f"--license={hub.license}")
    return shlex.join(words)


def _warn_of_local_base() -> None:
    logger.warning(
        "The base model is a local folder, so the pushed adapter will name none, and others cannot load it. Name its "
        "copy on the Hub with hub.base_model (--base-model), or push a whole model with hub.merged (--merged)."
    )
