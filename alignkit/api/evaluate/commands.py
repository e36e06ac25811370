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
    """Compare models, or files of ready completions, on the rows of `data`. The first is the baseline.

    `overrides` choose the `metrics`, the `decoder`, a `reward` and a `judge`. The folder `out` gets the result as
    `eval.json`, a report, and the generated completions, which a later call reuses.
    """
    dataset = data if isinstance(data, Mapping) else {"path": data}
    arguments = {"models": by_short_names(models), "data": dataset}
    options = Comparison.parse(apply_overrides(arguments, overrides))
    from alignkit.api.evaluate.folder import evaluate_into

    return evaluate_into(Path(out).expanduser(), options)


def report(runs: PathLike | Sequence[PathLike], *, out: PathLike | None = None) -> Path:
    """Write one offline page for runs, pipelines or evaluations, with their curves overlaid. Returns its path.

    By default the page is `report.html`: inside the folder if only one is named, and else in the working folder.
    """
    from alignkit.evaluation.report import REPORT, write_report

    if isinstance(runs, str | os.PathLike):
        runs = [runs]
    folders = [Path(run).expanduser() for run in runs]
    if out:
        path = Path(out).expanduser()
    elif len(folders) == 1:
        path = folders[0] / REPORT
    else:
        path = Path(REPORT)
    write_report(folders, path)
    return path
