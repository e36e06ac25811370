"""One offline page about runs and evaluations. It has no script, and all text in it is escaped."""

import base64
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import jinja2

from alignkit.config.comparison import by_short_names
from alignkit.core.errors import UserError
from alignkit.core.escaping import visible
from alignkit.core.files import write_text
from alignkit.data.reasons import DROP_REASONS, LEFT_OUT, NOTES
from alignkit.evaluation import audit_tables, curves, tables
from alignkit.evaluation.repetition import PIECE, in_repeated_ngrams
from alignkit.evaluation.results import Results, Row, read_results

REPORT = "report.html"
MARK = b'<meta name="generator" content="alignkit">'


def write_report(folders: Sequence[Path], path: Path) -> None:
    if not folders:
        raise UserError("There is nothing to report on. Name a run.")
    named = by_short_names([folder.resolve() for folder in folders])
    results = [found for name, folder in named.items() for found in read_results(folder, name)]
    if path.exists() and not (path.is_file() and MARK in path.read_bytes()):
        raise UserError(f"{path} exists, and is no report of alignkit's. Choose another name with --out.")
    runs = [found for found in results if found.evaluation is None and found.audit is None]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template("report.html.jinja").render(
        title=", ".join(named),
        runs=runs,
        evaluations=[found for found in results if found.evaluation is not None],
        audits=[found for found in results if found.audit is not None],
        audit_tables=audit_tables,
        curves=_encoded(curves.draw_curves(runs)),
        sweep=lambda systems: _encoded(curves.draw_sweep(systems)),
        colours=curves.COLOURS,
        run_figures=_figures(runs),
        answers=_side_by_side(results),
        meanings=DROP_REASONS | LEFT_OUT | NOTES,
        tables=tables,
        with_repeats=with_repeats,
    )
    write_text(path, visible(page))


def with_repeats(text: str) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether it repeats four words, marks or line breaks that came before."""
    ends = sorted({0, *(match.end() for match in PIECE.finditer(text)), len(text)})
    pieces = [text[start:end] for start, end in pairwise(ends)]
    flagged = zip(pieces, in_repeated_ngrams([piece.strip(" ") for piece in pieces], 4), strict=True)
    return [("".join(piece for piece, _ in run), flag) for flag, run in groupby(flagged, key=lambda pair: pair[1])]


def _encoded(drawing: bytes | None) -> str | None:
    return base64.b64encode(drawing).decode() if drawing else None


def _figures(runs: Sequence[Results]) -> dict[str, Any]:
    systems: dict[str, Any] = {}
    for run in runs:
        for key, name in (("eval_on_start", f"{run.name}, before"), ("eval", run.name)):
            systems |= {name: {"figures": run.summary[key]}} if run.summary.get(key) else {}
    return systems


def _side_by_side(results: Sequence[Results]) -> list[Row]:
    """Answers to one prompt stand together, whichever folder they come from."""
    merged: dict[tuple[str, int], Row] = {}
    for found in results:
        seen: list[str] = []
        for row in found.answers:
            seen.append(prompt := repr(row["prompt"]))
            together = merged.setdefault((prompt, seen.count(prompt)), {"prompt": row["prompt"], "answers": {}})
            for name, text in row["answers"].items():
                if text is not None:  # two evaluations may give one name to different systems
                    together["answers"][
                        name if together["answers"].get(name, text) == text else f"{found.name}: {name}"
                    ] = text
    return [row for row in merged.values() if row["answers"]]
