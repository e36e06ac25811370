"""`alignkit data label`: sample answers from models, and have a scorer or a person compare them two at a time."""

import json
import logging
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from getpass import getuser
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from alignkit.api.infer.model import InferenceModel
from alignkit.api.label.voting import Verdict, ask_person, stored_turn
from alignkit.config.schema import Label, Model
from alignkit.config.source import Source
from alignkit.core.errors import DifferentRun, UserError
from alignkit.core.files import append_lines, atomic, locked, read_lines, read_versioned, require_unused, write_json
from alignkit.core.hashing import derive_seed, fingerprint
from alignkit.data.conversation import as_json
from alignkit.data.reading.files import Row
from alignkit.data.sources import DatasetReader
from alignkit.distributed.context import default_device
from alignkit.evaluation.elo import elo_ratings
from alignkit.evaluation.intervals import win_rate
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource
from alignkit.rewards.combined import Rewards
from alignkit.rewards.scorer import RewardInput

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
#: Comparisons that a scorer judges, and that are saved, at once.
JUDGED_AT_ONCE = 32
#: Columns of `samples.jsonl` that only a judge needs. They are left out of the votes.
_JUDGE_COLUMNS = ("completion_ids", "raw_completions")


class Labelling:
    """Creating it checks the models, the prompts and the judge, without weights."""

    def __init__(self, options: Label, out: Path) -> None:
        self.options, self.path = options, out
        self._source = DatasetReader(options.prompts, "train")
        trusted = self._model_options("-").trust_remote_code
        self._judge = Rewards(options.judge, trusted, "judge") if options.judge else None
        if self._judge:
            self._judge.refuse_normalised()
        self._models = {}
        for name in options.models:
            inference_model = self._runner(name)
            self._models[name], self._decoder = inference_model.source, inference_model.decoder(options.decoder)
            self._guide = inference_model.guide(self._decoder, options.reward)
            if len(options.models) == 1 and not self._decoder.random:
                raise UserError(
                    "decoder.name: one model would give the same answer twice. Use `sample`, or more models."
                )
            windows = inference_model.prompts(self._source, self._decoder, self._judge)
            #: Each with its `prompt` made explicit.
            self.rows = [dict(request.row) for window in windows for _, request in window]
        if self._judge:
            self._judge.require_columns({name for row in self.rows for name in row}, self._source.label)

    @property
    def models(self) -> list[ModelSource]:
        scorers = [files for rewards in (self._judge, self._guide) if rewards for files in rewards.models.values()]
        return [*self._models.values(), *scorers]

    def inspect(self) -> dict[str, Any] | None:
        """Refuse a folder that holds anything but this labelling. Returns the summary if every vote is in."""
        record, summary = self.path / "label.json", self.path / "summary.json"
        if not record.is_file():
            require_unused(self.path)
            return None
        saved = read_versioned(record, FORMAT_VERSION, fingerprints=dict)["fingerprints"]
        if not summary.is_file():  # a function that raised is open to mending
            saved["judging code"] = self._fingerprints["judging code"]
        if changed := [key for key, value in self._fingerprints.items() if saved.get(key) != value]:
            raise DifferentRun(f"{self.path} holds votes with other {', '.join(changed)}. Choose another folder.")
        return read_versioned(summary, FORMAT_VERSION) if summary.is_file() else None

    def run(self) -> dict[str, Any]:
        """Continue where the folder stands. The summary's `pending` counts comparisons that still lack a verdict."""
        if (summary := self.inspect()) is None:
            with locked(self.path):
                write_json(
                    self.path / "label.json", {"format_version": FORMAT_VERSION, "fingerprints": self._fingerprints}
                )
                summary = self._collect_votes()
                if not summary["pending"]:
                    write_json(self.path / "summary.json", summary)
        return {"output_dir": str(self.path), **summary}

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        options = self.options
        return {
            "models": fingerprint([(name, files.fingerprint) for name, files in self._models.items()], options.model),
            "prompts": self._source.fingerprint,
            "judge": fingerprint(self._judge and self._judge.fingerprint, options.tie_margin),
            "judging code": fingerprint(self._judge and self._judge.code),
            "sampling options": fingerprint(
                options.chat_template_kwargs,
                options.decoder.name,
                self._decoder.model_dump(exclude_defaults=True),
                options.seed,
                options.pairs_per_prompt,
                *filter(None, [self._guide and self._guide.fingerprint, self._decoder.inputs]),
            ),
        }

    def _runner(self, name: str) -> InferenceModel:
        options = self.options
        model = self._model_options(options.models[name])
        return InferenceModel(model, options.chat_template_kwargs, options.micro_batch_tokens)

    def _model_options(self, name: str) -> Model:
        return Model.parse(self.options.model | {"name": name}, "model")

    def _collect_votes(self) -> dict[str, Any]:
        files = {"votes": self.path / "train.jsonl", "skipped": self.path / "skipped.jsonl"}
        if not (self.path / "samples.jsonl").is_file():
            with atomic(self.path / "samples.jsonl") as scratch:
                append_lines(scratch, self._sample())
        comparisons = read_lines(self.path / "samples.jsonl")
        done = {row["comparison"] for path in files.values() for row in read_lines(path)}
        pending = [row for row in comparisons if row["comparison"] not in done]
        judge = self._who_judges()
        for row, verdict in self._ask_scorer(pending) if self._judge else ask_person(pending, len(comparisons)):
            vote = {column: value for column, value in row.items() if column not in _JUDGE_COLUMNS} | {"judge": judge}
            if verdict is None:
                append_lines(files["skipped"], [vote])
            else:
                append_lines(files["votes"], [vote | {"scores": [verdict, 1 - verdict]}])
        votes, skipped = read_lines(files["votes"]), read_lines(files["skipped"])
        return {
            "format_version": FORMAT_VERSION,
            "votes": len(votes),
            "ties": sum(row["scores"][0] == 0.5 for row in votes),
            "skipped": len(skipped),
            "pending": len(comparisons) - len(votes) - len(skipped),
            **_ratings(votes),
        }

    def _sample(self) -> list[Row]:
        """Every two models meet in turn, and chance decides whose answer is shown first."""
        names = list(self.options.models)
        matches = list(combinations(names, 2)) or [(names[0], names[0])]
        comparisons: list[Row] = []
        for i, row in enumerate(row for row in self.rows for _ in range(self.options.pairs_per_prompt)):
            models = random.Random(derive_seed(self.options.seed, "order", i)).sample(matches[i % len(matches)], 2)
            blank = {"completions": ["", ""], "completion_ids": [(), ()]}
            comparisons.append(_prompt_columns(row) | {"comparison": i, "models": models, **blank})
        for name in names:
            slots = [(row, side) for row in comparisons for side in (0, 1) if row["models"][side] == name]
            if not slots:
                continue
            logger.info("Sampling %d answers from %s.", len(slots), name)
            source = DatasetReader(Source(path=[self._source_row(row) for row, _ in slots], format="prompt"), "train")
            inference_model = self._runner(name)
            decoder = inference_model.decoder(self.options.decoder)
            answers = inference_model.generations(
                source, decoder, derive_seed(self.options.seed, name), self._guide, quiet=True
            )
            for (row, side), (_, answer) in zip(slots, answers, strict=True):
                is_plain_text = not answer.reasoning and not answer.tool_calls
                row["completions"][side] = answer.text if is_plain_text else as_json([answer.message])
                row["completion_ids"][side] = answer.tokens
                if answer.raw_text is not None:
                    row.setdefault("raw_completions", [None, None])[side] = answer.raw_text
        return comparisons

    def _source_row(self, comparison: Row) -> Row:
        """With all its columns, which a judging function may need."""
        return self.rows[int(comparison["comparison"]) // self.options.pairs_per_prompt]

    def _reward_input(self, comparison: Row, side: int) -> RewardInput:
        """What a judging model or function is given for one of a comparison's two completions."""
        raw_text = comparison.get("raw_completions", [None, None])[side]
        turn = replace(stored_turn(comparison["completions"][side]), raw_text=raw_text)
        tokens = tuple(comparison["completion_ids"][side])
        return RewardInput(self._source_row(comparison), turn, tokens, f"comparison {comparison['comparison']}")

    def _who_judges(self) -> dict[str, str]:
        if self._judge is None:
            return {"kind": "person", "name": self.options.annotator or getuser()}
        return {"kind": "model" if self._judge.models else "function", "name": ", ".join(self._judge.scorers)}

    def _ask_scorer(self, pending: list[Row]) -> Iterator[tuple[Row, Verdict]]:
        assert self._judge is not None
        self._judge.load(Loader(self._model_options("-"), default_device()), self.options.micro_batch_tokens)
        for start in range(0, len(pending), JUDGED_AT_ONCE):
            rows = pending[start : start + JUDGED_AT_ONCE]
            samples = [self._reward_input(row, side) for row in rows for side in (0, 1)]
            rewarded = self._judge(samples)
            for row, (first, second), applies in zip(
                rows, rewarded.total.view(-1, 2).tolist(), rewarded.applies.view(-1, 2), strict=True
            ):
                tied = abs(first - second) <= self.options.tie_margin or row["completions"][0] == row["completions"][1]
                yield row, (0.5 if tied else float(first > second)) if applies.all() else None


def _prompt_columns(row: Row) -> Row:
    """Without the row's own answers, which would make a vote look like a row of another shape."""
    answers = ("chosen", "rejected", "completion", "completions", "scores", "label", "messages", "text", "margin")
    return {column: value for column, value in row.items() if column not in answers}


def _ratings(votes: list[Row]) -> dict[str, Any]:
    """Elo ratings, and each model's share of wins with ties counting half, if different models met."""
    games = [(row["models"][0], row["models"][1], row["scores"][0]) for row in votes if len(set(row["models"])) == 2]
    if not games:
        return {}
    prompts = np.unique(
        [json.dumps(row["prompt"]) for row in votes if len(set(row["models"])) == 2], return_inverse=True
    )[1]
    ratings, rates = elo_ratings(games), {}
    for name in ratings:
        played = [i for i, game in enumerate(games) if name in game[:2]]
        margins = [(games[i][2] - 0.5) * (1 if games[i][0] == name else -1) for i in played]
        rates[name] = win_rate(np.array(margins), prompts[played])
    return {"elo": ratings, "win_rate": rates}
