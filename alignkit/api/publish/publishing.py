"""`alignkit push`, and a recipe's `hub` before and after its training."""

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
from alignkit.hub.card import Base
from alignkit.hub.finished import FinishedRun, open_run
from alignkit.hub.merge import merge_into
from alignkit.hub.repository import Repository
from alignkit.hub.upload_files import named_base, pack, pack_data, sizes

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
PUSHES = "pushes.jsonl"


def push(run: FinishedRun, hub: Hub, dry_run: bool = False) -> dict[str, Any]:
    assert hub.repo_id is not None
    merges = hub.merged and run.source.adapter is not None
    repository = None if dry_run else _reach(hub, "model")
    if run.source.adapter and not (run.base or hub.base_model or merges):
        _warn_of_local_base()
    if repository and merges:  # before the minutes that merging takes
        repository.claim()
    result: dict[str, Any] = hub.model_dump(include={"repo_id", "private", "merged"})
    # Beside the run: a cluster's temporary folder is often too small for a model.
    with TemporaryDirectory(prefix=".merged-", dir=run.output.parent if merges else None) as scratch:
        result |= merge_into(Path(scratch), run.source) if merges else {}
        parcel = pack(run, Path(scratch) if merges else run.output, hub)
        result["files"] = sizes(parcel)
        if repository is None:
            return result | {
                "card": bytes(parcel["README.md"]).decode(),
                "recipe": bytes(parcel["recipe.yaml"]).decode(),
            }
        commit = repository.upload(parcel, f"Upload the result of {run.summary['method']}")
    try:
        record = {"format_version": FORMAT_VERSION, "repo_id": hub.repo_id, "merged": hub.merged, "commit": commit}
        append_lines(run.output.parent / PUSHES, [record])
    except OSError as error:  # a run on a read-only disk can be pushed too
        logger.warning("The push is not recorded in the run's folder: %s", error)
    return result | {"private": repository.is_private, "commit": commit, "url": repository.url}


def push_data(folder: Path, hub: Hub, dry_run: bool = False) -> dict[str, Any]:
    if hub.merged or hub.base_model:
        raise UserError(f"{folder} holds prepared data, and --merged and --base-model are for models. Leave them out.")
    parcel = pack_data(folder, hub.license)
    result = hub.model_dump(include={"repo_id", "private"}) | {"files": sizes(parcel)}
    if dry_run:
        return result | {"card": bytes(parcel["README.md"]).decode()}
    repository = _reach(hub, "dataset")
    commit = repository.upload(parcel, "Upload prepared data")
    return result | {"private": repository.is_private, "commit": commit, "url": repository.url}


def check_push(resolved: ResolvedRecipe, claim: bool) -> None:
    """Find what would fail the push before hours are spent. With `claim`, the repository is created."""
    hub = resolved.recipe.hub
    if hub.repo_id is None:
        return
    if resolved.recipe.model.lora and not (
        hub.merged or hub.base_model or Base.of(resolved.source.base, resolved.source.commit)
    ):
        _warn_of_local_base()
    if not HUB.reachable():
        logger.warning("hub.repo_id: the Hub cannot be reached, so write access is not checked.")
        return
    if hub.base_model:
        named_base(hub.base_model, resolved.source)
    try:
        repository = Repository(hub.repo_id, hub.private)
        repository.claim() if claim else repository.check()
    except UserError as error:
        raise UserError(f"hub.repo_id: {error}") from None


def push_result(resolved: ResolvedRecipe, folder: Path) -> dict[str, Any] | None:
    """Push a finished run where its recipe says, unless it has gone there before. Returns that push's record."""
    hub, trusted = resolved.recipe.hub, resolved.recipe.model.trust_remote_code

    def recorded() -> dict[str, Any] | None:
        pushes = read_lines(folder / PUSHES)[::-1]
        if any(push["format_version"] > FORMAT_VERSION for push in pushes):
            raise UserError(f"{folder / PUSHES} has a newer format version than this alignkit reads. Upgrade it.")
        return next((p for p in pushes if (p["repo_id"], p["merged"]) == (hub.repo_id, hub.merged)), None)

    if hub.repo_id is None or recorded():
        return recorded()
    command = _command(folder, hub, trusted)
    if not HUB.reachable():
        logger.warning("The Hub cannot be reached, so the push is left for later. Run:\n  %s", command)
        return None
    try:
        logger.info("Pushed to %s", push(open_run(str(folder), trusted), hub)["url"])
    except (UserError, OSError) as error:
        raise UserError(f"{explain(error)}\nThe run is whole. Repeat the push alone with:\n  {command}") from None
    return recorded()


def _reach(hub: Hub, kind: Literal["model", "dataset"]) -> Repository:
    repository = Repository(str(hub.repo_id), hub.private, kind)
    if not HUB.reachable():
        raise UserError(f"{hub.repo_id}: the Hub cannot be reached. Check the network and HF_HUB_OFFLINE.")
    return repository


def _command(folder: Path, hub: Hub, trusted: bool) -> str:
    switches = {"--public": not hub.private, "--merged": hub.merged, "--trust-remote-code": trusted}
    values = {"--base-model": hub.base_model, "--license": hub.license}
    flags = [flag for flag, on in switches.items() if on] + [f"{flag}={v}" for flag, v in values.items() if v]
    return shlex.join(["alignkit", "push", str(folder.resolve()), str(hub.repo_id), *flags])


def _warn_of_local_base() -> None:
    logger.warning(
        "The base model is a local folder, so the pushed adapter will name none, and others cannot load it. Name its "
        "copy on the Hub with hub.base_model (--base-model), or push a whole model with hub.merged (--merged)."
    )
