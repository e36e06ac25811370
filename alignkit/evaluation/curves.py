"""Plots: the metrics of runs over their rounds, and an evaluation's temperature sweep."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from alignkit.core.escaping import visible
from alignkit.evaluation.results import Results

#: Okabe and Ito's, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
COLUMNS = 4
#: A longer curve is drawn as means over this many stretches.
POINTS = 200
FIRST = ("loss", "reward", "objective/kl")
NOT_DRAWN = ("step", "epoch", "num_tokens")


def draw_curves(runs: Sequence[Results]) -> bytes | None:
    """An SVG with a panel for each metric, and a colour for each run. A metric with one value is no curve."""
    series: dict[str, dict[int, list[tuple[int, float]]]] = {name: {} for name in FIRST}
    for i, run in enumerate(runs):
        start = {
            f"eval_{k}": v["value"] if isinstance(v, dict) else v
            for k, v in run.summary.get("eval_on_start", {}).items()
        }
        for line in [{"step": 0, **start}, *run.metrics]:
            for name in (name for name in line if name not in NOT_DRAWN):
                series.setdefault(name, {}).setdefault(i, []).append((line["step"], line[name]))
    panels = {name: lines for name, lines in series.items() if any(len(points) > 1 for points in lines.values())}
    if not panels:
        return None
    rows = math.ceil(len(panels) / COLUMNS)
    figure = Figure(figsize=(3 * COLUMNS, 2.1 * rows))
    figure.subplots_adjust(0.06, 0.14 / rows, 0.99, 1 - 0.14 / rows, wspace=0.28, hspace=0.5)
    for place, (name, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, COLUMNS, place)
        for i, points in lines.items():
            means = np.array([part.mean(0) for part in np.array_split(np.array(points), min(POINTS, len(points)))])
            axes.plot(*means.T, color=COLOURS[i % len(COLOURS)], linewidth=1.2, marker="." * (len(points) < 20))
        axes.set_title(visible(name), fontsize=10, parse_math=False)
        axes.tick_params(labelsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.spines[["top", "right"]].set_visible(False)
    return _svg(figure)


def draw_sweep(systems: Mapping[str, Any]) -> bytes | None:
    """An SVG of quality against sameness, with a line for each system that has a `sweep`."""
    sweeps = {name: system["sweep"] for name, system in systems.items() if "sweep" in system}
    if not sweeps:
        return None
    figure = Figure(figsize=(3 * COLUMNS, 5), layout="constrained")
    axes, lines = figure.add_subplot(), []
    for i, points in enumerate(sweeps.values()):
        x, y = ([point[name]["value"] for point in points] for name in ("self_bleu", "pooled_bleu"))
        style = {"color": COLOURS[i % len(COLOURS)], "linestyle": ("-", "--", ":")[i // len(COLOURS) % 3]}
        lines += axes.plot(x, y, marker=".", linewidth=1.2 if i else 2.5, **style)  # type: ignore[arg-type]
        for point, *place in zip(points, x, y, strict=True) if i == 0 else ():
            axes.annotate(
                f"T = {point['temperature']:g}", tuple(place), (-4, 6), textcoords="offset points", ha="right"
            )
    axes.set(xlabel="Self-BLEU (lower is more diverse)", ylabel="BLEU against all references (higher is better)")
    axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(lines, list(map(visible, sweeps)), loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)
    return _svg(figure)


def _svg(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return file.getvalue()
