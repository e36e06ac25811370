"""The judges of the metrics `base` and `base_plus`: discriminators that took no part in training or decoding."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.api.train.training import run_training
from alignkit.config.comparison import Comparison
from alignkit.config.schema import Recipe, Reward
from alignkit.core.errors import UserError
from alignkit.core.files import json_line, write_text
from alignkit.core.hashing import fingerprint
from alignkit.data.conversation import Message, as_json
from alignkit.data.sources import DatasetReader
from alignkit.evaluation.candidates import Candidate, ModelCandidate
from alignkit.evaluation.context import EvaluationContext, MetricValues, answered_turns
from alignkit.evaluation.examples import EvalExample, read_examples
from alignkit.evaluation.metrics import Metric
from alignkit.models.locate import ModelSource, locate
from alignkit.models.tokenizer import load_tokenizer
from alignkit.rewards.scorer import RewardInput

logger = logging.getLogger(__name__)


class BaseJudges:
    """The `TrainedJudges` that the option `base_judge` asks for. Creating it checks the rows and the options."""

    metrics: ClassVar[tuple[str, ...]] = ("base", "base_plus")

    def __init__(
        self, options: Comparison, bench: EvaluationContext, systems: Sequence[Candidate], first: ModelSource | None
    ) -> None:
        assert options.base_judge is not None
        self._bench = bench
        self._systems = [system for system in systems if isinstance(system, ModelCandidate) and system.decoder]
        if first is None or systems[0] is not self._systems[0]:
            raise UserError("base_judge: the first system must be a model, since it writes the judge's training rows.")
        assert self._systems[0].decoder is not None
        source, tested = DatasetReader(options.base_judge.data, "train"), set(map(_identity, bench.cases))
        cases = read_examples([source], bench.split, options.prefix_tokens, self._systems[0].decoder.max_new_tokens)
        usable = (case for case in cases if case.references and _identity(case) not in tested)
        self._cases = [case for case in usable if all(system.fits(case) for system in self._systems)]
        if len(self._cases) < len(self._systems):
            raise UserError(
                f"base_judge.data: {len(self._cases)} rows of {source.label} have an answer and are not evaluated too. "
                "Name at least one for each model; a judge needs hundreds."
            )
        named = options.base_judge.model
        model = {"name": named} if named else {"name": first.base, "revision": first.revision}
        template = self._systems[0].renderer.tokenizer.chat_template
        if not named and template != load_tokenizer(replace(first, adapter=None)).chat_template:
            model["chat_template"] = template
        self._recipe: dict[str, Any] = {
            "method": {"name": "discriminator", "prefixes": False},
            "model": model | {"trust_remote_code": first.trust_remote_code},
            "data": {"max_dropped": 1, "chat_template_kwargs": options.chat_template_kwargs},
            "train": options.base_judge.train,
        }
        try:
            start = self._parsed("-", "-").model
            files = locate(start.name, start.revision, start.trust_remote_code)
            if files.has_head:
                raise UserError(f"{files} scores text already, and may have guided a system. Name a language model.")
        except UserError as error:
            raise UserError(f"base_judge: {error}") from None
        self._key = files.fingerprint, self._recipe

    @property
    def note(self) -> str:
        return f"The judges of base and base_plus were trained on {len(self._cases)} other rows."

    def train(
        self, metrics: Sequence[str], folder: Path, loaded: Callable[[Candidate], AbstractContextManager[None]]
    ) -> None:
        for name in self.metrics:
            if name not in metrics:
                continue
            rows = []
            for system, cases in self.rows(name):
                with loaded(system):
                    rows += labelled(system, cases)
            logger.info("Training the judge of %s.", name)
            self._bench.trained_judges[name] = self._bench.scorer([self._train_one(name, rows, folder)], name)

    def rows(self, name: str) -> list[tuple[ModelCandidate, list[EvalExample]]]:
        """Who answers which cases. For `base_plus` the models take turns, so that both judges see as much."""
        systems = self._systems[:1] if name == "base" else self._systems
        return [(system, self._cases[i :: len(systems)]) for i, system in enumerate(systems)]

    def _train_one(self, name: str, rows: list[dict[str, Any]], folder: Path) -> Reward:
        """A judge of the same rows and options is found again."""
        if not rows:
            raise UserError(f"base_judge: all answers that the judge of {name} would learn from are blank.")
        run = folder / f"{name}-{fingerprint(self._key, rows)[:12]}"
        write_text(file := run.with_suffix(".jsonl"), "".join(map(json_line, rows)))
        run_training(ResolvedRecipe(self._parsed(str(file), str(run))))
        return Reward(source=str(run), probability=True)

    def _parsed(self, file: str, run: str) -> Recipe:
        return Recipe.parse(self._recipe | {"data": self._recipe["data"] | {"train": file}, "output_dir": run})


def labelled(system: ModelCandidate, cases: list[EvalExample]) -> list[dict[str, Any]]:
    """For each case, its reference and the system's answer. A blank answer needs no judge."""
    rows = []
    for case, written in zip(cases, replace(system, cases=cases).texts, strict=True):
        if not written.strip():
            continue
        for text, is_human in ((system.as_written(case), True), (written, False)):
            completion = RewardInput(case.row, Message("assistant", text)).completion
            rows.append({"prompt": case.row["prompt"], "completion": as_json(completion), "label": is_human})
    return rows


def base(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """The mean probability of "human" from a judge that was trained against the first system (Scialom et al., 2021)."""
    return _humanness("base", system, bench)


def base_plus(system: Candidate, bench: EvaluationContext) -> MetricValues:
    """The same from a judge that was trained against all the models compared."""
    return _humanness("base_plus", system, bench)


def _humanness(name: str, system: Candidate, bench: EvaluationContext) -> MetricValues:
    turns = answered_turns(system)
    scores = bench.trained_judges[name].scores([(bench.cases[place], turn) for place, turn in turns.items()])
    scores = scores * [bool(turn.text.strip()) for turn in turns.values()]  # no reference is blank
    return {name: bench.bootstrap.mean(bench.spread(list(turns), scores))}


def _require_training_rows(bench: EvaluationContext) -> None:
    if not isinstance(bench.options, Comparison) or bench.options.base_judge is None:
        raise UserError("its judge is trained by `alignkit eval`, on the rows of base_judge=FILE. Set that there.")


BASE = Metric(base, check=_require_training_rows)
BASE_PLUS = Metric(base_plus, check=_require_training_rows)


def _identity(case: EvalExample) -> str:
    return fingerprint(case.row["prompt"] or case.references)
