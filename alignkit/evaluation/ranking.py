"""A sweep's record, `sweep.json`, and the table that ranks its runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from alignkit.core.errors import DamagedFile
from alignkit.core.files import read_versioned
from alignkit.evaluation.setting_differences import as_text
from alignkit.evaluation.tables import Table, markdown

SWEEP_RECORD = "sweep.json"
SWEEP_FORMAT = 1
#: What the record holds about each run, each key with its type.
RUN_KEYS: dict[str, Any] = {
    "name": str,
    "settings": dict,
    "state": str,  # "finished", "failed" or "to run"
    "rank": int | None,
    "value": float | int | None,
    "interval": list | None,
    "warnings": list,
    "error": str | None,
}

Record = Mapping[str, Any]


def read_sweep(folder: Path) -> dict[str, Any]:
    """Read a sweep's record. Its `runs` are those of the latest grid, best first, and `earlier_runs` the others."""
    path = folder / SWEEP_RECORD
    record = read_versioned(path, SWEEP_FORMAT, metric=str | None, runs=list, earlier_runs=list, notes=list)
    if not all(map(_is_run, [*record["runs"], *record["earlier_runs"]])):
        raise DamagedFile(f"{path} is damaged. Restore it from a copy, or choose another folder.")
    return record


def started_runs(folder: Path) -> list[Path]:
    """The folders of those runs of a sweep's grid that have begun to train, best first."""
    run_folders = [folder / run["name"] for run in read_sweep(folder)["runs"]]
    return [run_folder for run_folder in run_folders if (run_folder / "recipe.yaml").is_file()]


def ranking_table(record: Record) -> Table:
    """A row for each run, with its rank, its settings, its metric and the codes of its warnings."""
    runs = record["runs"]
    keys = list(dict.fromkeys(key for run in runs for key in run["settings"]))
    rows = []
    for run in runs:
        settings = [as_text(run["settings"].get(key)) for key in keys]
        rank = str(run["rank"] or "")
        rows.append([rank, run["name"], *settings, _result_cell(run, runs[0]), ", ".join(run["warnings"])])
    return Table(["rank", "run", *keys, record["metric"] or "state", "warnings"], rows)


def ranking_remarks(record: Record) -> list[str]:
    """The lines under the table: how to read it, what speaks against its first run, and why runs failed."""
    runs = record["runs"]
    lines = list(record["notes"])
    if any(run["interval"] for run in runs):
        lines.append("Brackets hold 95% intervals, and ~ marks one that overlaps the first run's.")
    lines += _about_warnings([run for run in runs if run["rank"]])
    for run in runs:
        if run["error"]:
            lines.append(f"{run['name']} failed: {' '.join(run['error'].splitlines())}")
    if earlier_names := [run["name"] for run in record["earlier_runs"]]:
        lines.append(f"The folder also holds runs that are not in this grid: {', '.join(earlier_names)}.")
    return lines


def ranking_as_markdown(record: Record) -> str:
    """The table and its remarks as Markdown."""
    return markdown([ranking_table(record)], ranking_remarks(record))


def _is_run(run: Any) -> bool:
    if not isinstance(run, dict):
        return False
    if not all(key in run and isinstance(run[key], expected_type) for key, expected_type in RUN_KEYS.items()):
        return False
    return run["name"] not in ("", "..") and Path(run["name"]).name == run["name"]  # a subfolder, and no other path


def _result_cell(run: Record, first_run: Record) -> str:
    if run["value"] is None:
        return str(run["state"])
    text = f"{run['value']:.4g}"
    if not run["interval"]:
        return text
    low, high = run["interval"]
    text += f" [{low:.4g}, {high:.4g}]"
    if run is not first_run and first_run["interval"]:
        first_low, first_high = first_run["interval"]
        if low <= first_high and first_low <= high:
            text += " ~"
    return text


def _about_warnings(ranked_runs: Sequence[Record]) -> list[str]:
    """A metric can be at its best on a model that has got worse, so the first run's warnings get a line."""
    if not ranked_runs or not ranked_runs[0]["warnings"]:
        return []
    line = f"{ranked_runs[0]['name']} is first, but has warnings: read them in the report."
    healthy = next((run for run in ranked_runs if not run["warnings"]), None)
    if healthy:
        line += f" The best run without any is {healthy['name']}."
    return [line]
