"""An evaluation's metrics as tables, for the terminal and the report.

The functions read `eval.json`, which stores the candidates as `systems`, and a candidate's metrics as `figures`.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from alignkit.core.escaping import visible_line
from alignkit.evaluation.setting_differences import Differences, as_rows
from alignkit.evaluation.verdict import evaluation_verdict_lines

METRICS_PER_TABLE = 4
SWEEP_METRICS = ("pooled_bleu", "self_bleu")
LEGEND = "Brackets hold 95% intervals, and n the sample count."
DIFFERENCE_LEGEND = "A row with Δ is the paired difference from {}, and ~ marks one that is within noise."
DIFFERENCE_LABEL = "  Δ"

#: What `eval.json` stores about each candidate, by its name.
Records = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Table:
    """A table whose cells are plain text, which is escaped when it is shown."""

    header: list[str]
    rows: list[list[str]]


def tables(candidates: Records) -> Iterator[Table]:
    """Tables of a few metrics each, with a row for each candidate and one for its differences; then any sweeps."""
    candidates = {name: _with_seconds_as_metric(record) for name, record in candidates.items()}
    all_values: dict[str, Any] = {}
    for record in candidates.values():
        all_values |= record["figures"]
    metrics = list(all_values)
    for start in range(0, len(metrics), METRICS_PER_TABLE):
        yield _table(candidates, metrics[start : start + METRICS_PER_TABLE])

    sweep_points = {}
    for name, record in candidates.items():
        for point in record.get("sweep", ()):
            values = {metric: point[metric] for metric in SWEEP_METRICS}
            sweep_points[f"{name} at {point['temperature']:g}"] = {"figures": values}
    if sweep_points:
        yield from tables(sweep_points)


def setting_tables(differences: Differences | None) -> Iterator[Table]:
    """A table of the settings in which runs differ, if there are any."""
    if differences:
        header, *rows = as_rows(differences)
        yield Table(header, rows)


def remarks(result: Mapping[str, Any]) -> list[str]:
    """The lines under an evaluation's tables: how to read them, the settings behind them, and its notes."""
    candidates = result["systems"]
    legend = LEGEND
    if len(candidates) > 1:
        baseline = next(iter(candidates))
        legend += " " + DIFFERENCE_LEGEND.format(baseline)
    return [
        legend,
        *_setting_lines(candidates, "decoder", "Decoder"),
        *_setting_lines(candidates, "starting_model", "Reference model"),
        *result["notes"],
    ]


def as_markdown(result: Mapping[str, Any]) -> str:
    """An evaluation's verdict, tables and remarks as Markdown."""
    verdict = "\n".join(map(visible_line, evaluation_verdict_lines(result)))
    shown = [*tables(result["systems"]), *setting_tables(result.get("setting_differences"))]
    details = markdown(shown, remarks(result))
    return f"{verdict}\n\n{details}" if verdict else details


def markdown(shown: Iterable[Table], lines: Iterable[str]) -> str:
    """Tables as Markdown, followed by lines of text."""
    blocks = [_markdown_table(table) for table in shown]
    blocks.append("\n".join(map(visible_line, lines)))
    return "\n\n".join(blocks)


def _with_seconds_as_metric(record: Mapping[str, Any]) -> Mapping[str, Any]:
    if "seconds" not in record:
        return record
    return {**record, "figures": record["figures"] | {"seconds": record["seconds"]}}


def _table(candidates: Records, metrics: Sequence[str]) -> Table:
    """A sample count that all candidates share stands in the header, and any other in its cell."""
    counts = {metric: _common_count(candidates, metric) for metric in metrics}
    header = [f"{metric} (n={count})" if count else metric for metric, count in counts.items()]
    rows = []
    for name, record in candidates.items():
        for label, values in ((name, record["figures"]), (DIFFERENCE_LABEL, record.get("differences", {}))):
            if any(metric in values for metric in metrics):
                cells = [_cell(values.get(metric), with_count=counts[metric] is None) for metric in metrics]
                rows.append([label, *cells])
    return Table(["", *header], rows)


def _common_count(candidates: Records, metric: str) -> int | None:
    values = [record["figures"].get(metric) for record in candidates.values()]
    counts = {value["count"] for value in values if isinstance(value, Mapping)}
    return counts.pop() if len(counts) == 1 else None


def _cell(value: Any, with_count: bool) -> str:
    """`value` is None, a plain number, an estimate with its interval, or such a difference."""
    if value is None:
        return ""
    if not isinstance(value, Mapping):
        return f"{value:.4g}"
    digits = 3 if max(abs(value["low"]), abs(value["high"])) < 10 else 1
    is_difference = "within_noise" in value
    sign = "+" if is_difference else ""
    text = f"{value['value']:{sign}.{digits}f} [{value['low']:.{digits}f}, {value['high']:.{digits}f}]"
    if value.get("within_noise"):
        text += " ~"
    if with_count:
        text += f" n={value['count']}"
    return text


def _setting_lines(candidates: Records, key: str, title: str) -> list[str]:
    """A line for each distinct value of a setting, which names the candidates that have it."""
    names_by_setting: dict[str, list[str]] = {}
    for name, record in candidates.items():
        setting = record.get(key)
        if isinstance(setting, dict):
            setting = " ".join(f"{option}={json.dumps(value)}" for option, value in setting.items())
        if setting:
            names_by_setting.setdefault(setting, []).append(name)
    return [f"{title} of {', '.join(names)}: {setting}" for setting, names in names_by_setting.items()]


def _markdown_table(table: Table) -> str:
    rows = [list(map(_markdown_cell, row)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = []
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


def _markdown_cell(text: str) -> str:
    return re.sub(r"([|\\])", r"\\\1", visible_line(text))
