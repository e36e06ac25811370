"""The functions `alignkit.eval` and `alignkit.report`. They import torch only once their options are checked."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from alignkit.config.comparison import Comparison, by_short_names
from alignkit.config.recipes import Overrides, PathLike, apply_overrides
from alignkit.core.connection import HUB
from alignkit.core.user_code import no_silent_exit


@HUB.falling_back_to_cache()
@no_silent_exit()
def evaluate(
    models: PathLike | Sequence[PathLike] | Mapping[str, Any], data: Any, overrides: Overrides = (), *, out: PathLike
) -> dict[str, Any]:
    """Compare models, or files of ready generations, on the rows of `data`. The first is the baseline.

    `overrides` choose the `metrics`, the `decoder`, a `reward` and a `judge`. The folder `out` gets the result as
    `eval.json`, a report, and the generations, which a later call finds again.
    """
    source = data if isinstance(data, Mapping) else {"path": data}
    options = Comparison.parse(apply_overrides({"models": by_short_names(models), "data": source}, overrides))
    from alignkit.api.evaluate.comparing import compare

    return compare(options, Path(out).expanduser())


def report(runs: PathLike | Sequence[PathLike], *, out: PathLike | None = None) -> Path:
    """Write one offline page for runs, pipelines or evaluations, with their curves overlaid. Returns its path.

    By default that is `report.html`: in the folder if there is one, and else in the working folder.
    """
    from alignkit.evaluation.report import REPORT, write_report

    folders = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    path = Path(out).expanduser() if out else folders[0] / REPORT if len(folders) == 1 else Path(REPORT)
    write_report(folders, path)
    return path
