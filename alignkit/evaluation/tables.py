"""An evaluation's figures as tables, for the terminal and the report."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from alignkit.core.escaping import visible_line

COLUMNS = 4
SWEPT = ("pooled_bleu", "self_bleu")
LEGEND = "Brackets hold 95% intervals, and n the sample count."
PAIRED = "A row with Δ is the paired difference from {}, and ~ marks one that is within noise."


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


def tables(systems: Mapping[str, Mapping[str, Any]]) -> Iterator[Table]:
    """A row for each system, and one for its differences, a few figures at a time."""
    timed = {name: {"seconds": system["seconds"]} for name, system in systems.items() if "seconds" in system}
    systems = {name: {**system, "figures": system["figures"] | timed.get(name, {})} for name, system in systems.items()}
    names = list(dict.fromkeys(name for system in systems.values() for name in system["figures"]))
    for start in range(0, len(names), COLUMNS):
        shown = names[start : start + COLUMNS]
        counts = {name: _common_count([system["figures"].get(name) for system in systems.values()]) for name in shown}
        rows = []
        for label, system in systems.items():
            for title, figures in ((label, system["figures"]), ("  Δ", system.get("differences", {}))):
                if any(name in figures for name in shown):
                    rows.append([title, *(_cell(figures.get(name), counts[name]) for name in shown)])
        yield Table(["", *(f"{name} (n={counts[name]})" if counts[name] else name for name in shown)], rows)
    if points := {f"{n} at {p['temperature']:g}": p for n, own in systems.items() for p in own.get("sweep", ())}:
        yield from tables({name: {"figures": {key: point[key] for key in SWEPT}} for name, point in points.items()})


def remarks(result: Mapping[str, Any]) -> list[str]:
    """How to read an evaluation's tables, the settings behind them, and its notes."""
    systems = result["systems"]
    lines = [f"{LEGEND} {PAIRED.format(next(iter(systems)))}" if len(systems) > 1 else LEGEND]
    for key, title in (("decoder", "Decoder"), ("starting_model", "Starting model")):
        sharing: dict[str, list[str]] = {}
        for name, system in systems.items():
            if isinstance(value := system.get(key), dict):
                value = " ".join(f"{option}={json.dumps(setting)}" for option, setting in value.items())
            if value:
                sharing.setdefault(value, []).append(name)
        lines += [f"{title} of {', '.join(names)}: {value}" for value, names in sharing.items()]
    return [*lines, *result["notes"]]


def as_markdown(result: Mapping[str, Any]) -> str:
    return markdown(tables(result["systems"]), remarks(result))


def markdown(shown: Iterable[Table], lines: Iterable[str]) -> str:
    blocks = []
    for table in shown:
        rows = [
            [re.sub(r"([|\\])", r"\\\1", visible_line(cell)) for cell in row] for row in (table.header, *table.rows)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        blocks.append("\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows))
    return "\n\n".join([*blocks, "\n".join(map(visible_line, lines))])


def _common_count(figures: list[Any]) -> int | None:
    counts = {figure["count"] for figure in figures if isinstance(figure, Mapping)}
    return counts.pop() if len(counts) == 1 else None


def _cell(figure: Any, common_count: int | None) -> str:
    if not isinstance(figure, Mapping):
        return "" if figure is None else f"{figure:.4g}"
    digits = 3 if max(abs(figure["low"]), abs(figure["high"])) < 10 else 1
    sign = "+" * ("within_noise" in figure)
    text = f"{figure['value']:{sign}.{digits}f} [{figure['low']:.{digits}f}, {figure['high']:.{digits}f}]"
    return text + " ~" * figure.get("within_noise", False) + (f" n={figure['count']}" if common_count is None else "")
