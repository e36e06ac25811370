"""Read what runs, pipelines and evaluations have left in their folders. Nothing is changed, and a run may be live."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from alignkit.core.errors import UserError
from alignkit.core.files import read_versioned

RESULT, ANSWERS, AUDIT = "eval.json", "answers.jsonl", "audit.json"
#: Files in a run's folder that show a completion as it develops, each with its caption in the report. Their rows have
#: a `prompt` and its `drafts`.
DRAFT_FILES = {"denoising.jsonl": "A sample as it is denoised. ▒ is a hidden token, and · an end token."}
#: Of `eval.json` and `audit.json`, and the newest of a run's `summary.json`.
FORMAT_VERSION = 1
ANSWERS_SHOWN = 30
#: What a run's summary must hold to be reported and published.
SUMMARY_KEYS: dict[str, Any] = {"steps": int, "examples": int, "eval": dict, "dropped": dict, "flagged": dict}
SUMMARY_KEYS |= {"dtype": str, "base_model": str, "model_revision": str | None, "card_fingerprint": str}
SUMMARY_KEYS |= {"train_seconds": float | int}

Row = dict[str, Any]


@dataclass(frozen=True)
class Results:
    name: str
    #: Rows of a `prompt` and its `answers` by system.
    answers: list[Row]
    #: An evaluation's `eval.json`, or an audit's `audit.json`. The other fields are a run's.
    evaluation: Row | None = None
    audit: Row | None = None
    recipe: str = ""
    #: Empty until the run has finished.
    summary: Row = field(default_factory=dict)
    metrics: list[Row] = field(default_factory=list)
    samples: list[Row] = field(default_factory=list)
    #: The rows of the `DRAFT_FILES`, each with its `caption`.
    drafts: list[Row] = field(default_factory=list)


def read_results(folder: Path, name: str) -> Iterator[Results]:
    """A pipeline gives those of its training stages."""
    if (folder / RESULT).is_file():
        answers = list(islice(_rows(folder / ANSWERS), ANSWERS_SHOWN))
        yield Results(name, answers, read_versioned(folder / RESULT, FORMAT_VERSION))
    elif (folder / AUDIT).is_file():
        yield Results(name, [], audit=read_versioned(folder / AUDIT, FORMAT_VERSION))
    elif (folder / "run.json").is_file():
        yield _run(folder, name)
    elif (folder / "pipeline.json").is_file():
        records = (path for path in folder.glob("*/run.json") if ".replaced-" not in path.parent.name)
        for record in sorted(records, key=lambda path: path.stat().st_mtime):
            yield _run(record.parent, f"{name}/{record.parent.name}")
    else:
        raise UserError(f"{folder} is no run, pipeline, evaluation or audit. Name an output_dir or an --out.")


def _run(folder: Path, name: str) -> Results:
    columns = {"before": f"{name}, before", "completion": name, "reference": "references"}
    answers = [
        {"prompt": row["prompt"], "answers": {title: row[key] for key, title in columns.items()}}
        for row in islice(_rows(folder / "generations.jsonl"), ANSWERS_SHOWN)
    ]
    samples, summary = list(_rows(folder / "samples.jsonl")), folder / "summary.json"
    return Results(
        name,
        answers,
        recipe=(folder / "recipe.yaml").read_text(encoding="utf-8"),
        summary=read_versioned(summary, FORMAT_VERSION, **SUMMARY_KEYS) if summary.is_file() else {},
        metrics=list(_rows(folder / "metrics.jsonl")),
        samples=samples[::-1][:: max(len(samples) // 10, 1)][::-1],
        drafts=[row | {"caption": text} for file, text in DRAFT_FILES.items() for row in _rows(folder / file)],
    )


def _rows(path: Path) -> Iterator[Row]:
    """Without a last line that is still being written."""
    for line in (path.read_bytes() if path.is_file() else b"").split(b"\n")[:-1]:
        try:
            yield json.loads(line)
        except ValueError as error:
            raise UserError(f"{path} is damaged ({error}). Mend or remove the line.") from None
