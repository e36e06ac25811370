"""Plots: the metrics of runs over their steps, and an evaluation's temperature sweep."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from alignkit.core.escaping import visible
from alignkit.evaluation.results import Results

#: Okabe and Ito's palette, whose colours stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
LINE_STYLES = ("-", "--", ":")
PANELS_PER_ROW = 4
#: A longer curve is drawn as the means of this many stretches.
MAX_POINTS = 200
#: A curve with fewer points than this has them marked.
FEW_POINTS = 20
DRAWN_FIRST = ("loss", "reward", "objective/kl")
NOT_DRAWN = ("step", "epoch", "num_tokens")

#: One metric's (step, value) points, by the index of their run.
Curves = dict[int, list[tuple[int, float]]]


def draw_curves(runs: Sequence[Results]) -> bytes | None:
    """An SVG with a panel for each metric and a colour for each run, or None if no metric has two values."""
    panels = {}
    for metric, curves in _curves_by_metric(runs).items():
        if any(len(points) > 1 for points in curves.values()):
            panels[metric] = curves
    if not panels:
        return None
    rows = math.ceil(len(panels) / PANELS_PER_ROW)
    figure = Figure(figsize=(3 * PANELS_PER_ROW, 2.1 * rows))
    figure.subplots_adjust(left=0.06, bottom=0.14 / rows, right=0.99, top=1 - 0.14 / rows, wspace=0.28, hspace=0.5)
    for position, (metric, curves) in enumerate(panels.items(), start=1):
        _draw_panel(figure.add_subplot(rows, PANELS_PER_ROW, position), metric, curves)
    return _svg(figure)


def draw_sweep(candidates: Mapping[str, Any]) -> bytes | None:
    """An SVG of BLEU against Self-BLEU with a line for each candidate that has a `sweep`, or None if none has."""
    sweeps = {name: record["sweep"] for name, record in candidates.items() if "sweep" in record}
    if not sweeps:
        return None
    figure = Figure(figsize=(3 * PANELS_PER_ROW, 5), layout="constrained")
    axes = figure.add_subplot()
    lines = []
    for index, points in enumerate(sweeps.values()):
        is_baseline = index == 0
        self_bleus = [point["self_bleu"]["value"] for point in points]
        bleus = [point["pooled_bleu"]["value"] for point in points]
        colour = COLOURS[index % len(COLOURS)]
        line_style = LINE_STYLES[index // len(COLOURS) % len(LINE_STYLES)]
        width = 2.5 if is_baseline else 1.2
        lines += axes.plot(self_bleus, bleus, marker=".", linewidth=width, color=colour, linestyle=line_style)
        if is_baseline:
            for point, x, y in zip(points, self_bleus, bleus, strict=True):
                axes.annotate(f"T = {point['temperature']:g}", (x, y), (-4, 6), textcoords="offset points", ha="right")
    axes.set(xlabel="Self-BLEU (lower is more diverse)", ylabel="BLEU against all references (higher is better)")
    axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(lines, [visible(name) for name in sweeps], loc="outside right upper", frameon=False)
    for label in legend.get_texts():
        label.set_parse_math(False)
    return _svg(figure)


def _curves_by_metric(runs: Sequence[Results]) -> dict[str, Curves]:
    by_metric: dict[str, Curves] = {metric: {} for metric in DRAWN_FIRST}
    for run_index, run in enumerate(runs):
        before_training: dict[str, Any] = {"step": 0}
        for metric, value in run.summary.get("eval_on_start", {}).items():
            before_training[f"eval_{metric}"] = value["value"] if isinstance(value, dict) else value
        for logged in [before_training, *run.metrics]:
            for metric, value in logged.items():
                if metric not in NOT_DRAWN:
                    curves = by_metric.setdefault(metric, {})
                    curves.setdefault(run_index, []).append((logged["step"], value))
    return by_metric


def _draw_panel(axes: Axes, metric: str, curves: Curves) -> None:
    for run_index, points in curves.items():
        stretches = np.array_split(np.array(points), min(MAX_POINTS, len(points)))
        steps, values = np.array([stretch.mean(0) for stretch in stretches]).T
        marker = "." if len(points) < FEW_POINTS else ""
        axes.plot(steps, values, color=COLOURS[run_index % len(COLOURS)], linewidth=1.2, marker=marker)
    axes.set_title(visible(metric), fontsize=10, parse_math=False)
    axes.tick_params(labelsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(4))
    axes.spines[["top", "right"]].set_visible(False)


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
