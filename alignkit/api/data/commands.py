"""The verbs of `alignkit data` that need no model's weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alignkit.config.preparation import Audit, Prepare
from alignkit.config.recipes import Overrides, PathLike, apply_overrides, read_recipe, shipped_recipes
from alignkit.core.connection import HUB
from alignkit.core.errors import UserError
from alignkit.core.files import require_unused, write_json
from alignkit.curation.audit import audit as run_audit
from alignkit.curation.preparation import Preparation
from alignkit.evaluation.results import AUDIT


@HUB.falling_back_to_cache()
def prepare(sources: Any, overrides: Overrides = (), *, out: PathLike) -> dict[str, Any]:
    """Convert, clean and split rows into the folder `out`, and return its manifest.

    `sources` is a source as in a recipe, or a list of them. It may begin with a YAML file of options, or the name of a
    shipped one; sources after that take the place of the file's own.
    """
    values = apply_overrides(_options(sources), overrides)
    return Preparation(Prepare.parse(values), Path(out).expanduser()).run()


@HUB.falling_back_to_cache()
def audit(
    sources: Any, overrides: Overrides = (), *, model: PathLike | None = None, out: PathLike | None = None
) -> dict[str, Any]:
    """Count, measure and look for faults. The result's `findings` are empty for clean rows.

    A folder's test split, and a file whose name says test, validation, dev or eval, is checked against the rest for
    leaks. `out` gets the result as `audit.json`, and a report.
    """
    known = {
        key: value
        for key, value in _options(sources).items()
        if key not in Prepare.model_fields.keys() - Audit.model_fields.keys()
    }
    options = Audit.parse(apply_overrides(known | ({"model": {"name": model}} if model else {}), overrides))
    folder = None if out is None else Path(out).expanduser()
    if folder and not (folder / AUDIT).is_file():
        require_unused(folder)
    result = run_audit(options)
    if folder:
        from alignkit.evaluation.report import REPORT, write_report

        write_json(folder / AUDIT, result)
        write_report([folder], folder / REPORT)
    return result


def _options(sources: Any) -> dict[str, Any]:
    is_rows = isinstance(sources, list) and sources and isinstance(sources[0], Mapping) and "path" not in sources[0]
    listed = [{"path": sources}] if is_rows else list(sources) if isinstance(sources, list | tuple) else [sources]
    first = os.fspath(listed[0]) if listed and isinstance(listed[0], str | os.PathLike) else ""
    if not (first.endswith((".yaml", ".yml")) or (first in shipped_recipes() and not Path(first).exists())):
        return {"sources": listed}
    values = read_recipe(first)
    if not isinstance(values.get("prepare"), Mapping) or set(values) != {"prepare", "output_dir"}:
        raise UserError(f"{first}: a preparation has the key `prepare` alone, with its options inside.")
    if not listed[1:]:
        return dict(values["prepare"])
    return {key: value for key, value in values["prepare"].items() if key != "test_sources"} | {"sources": listed[1:]}
