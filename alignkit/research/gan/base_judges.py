"""The judges of the metrics `base` and `base_plus`: discriminators that took no part in training or decoding."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.api.train.training import run_training
from alignkit.config.comparison import Comparison
from alignkit.config.schema import Recipe, Reward
from alignkit.core.errors import UserError
from alignkit.core.files import json_line, write_text
from alignkit.core.hashing import fingerprint
from alignkit.data.conversation import Message, as_json
from alignkit.data.sources import DatasetReader
from alignkit.evaluation.bench import Bench
from alignkit.evaluation.cases import Case, read_cases
from alignkit.evaluation.systems import ModelSystem, System
from alignkit.models.locate import ModelSource, locate
from alignkit.models.tokenizer import load_tokenizer
from alignkit.rewards.scorer import RewardInput

NAMES = ("base", "base_plus")


class BaseJudges:
    """Creating it checks the rows and the options."""

    def __init__(self, options: Comparison, bench: Bench, systems: Sequence[System], first: ModelSource | None) -> None:
        assert options.base_judge is not None
        self._systems = [system for system in systems if isinstance(system, ModelSystem) and system.decoder]
        if first is None or systems[0] is not self._systems[0]:
            raise UserError("base_judge: the first system must be a model, since it writes the judge's training rows.")
        assert self._systems[0].decoder is not None
        source, tested = DatasetReader(options.base_judge.data, "train"), set(map(_identity, bench.cases))
        cases = read_cases([source], bench.split, options.prefix_tokens, self._systems[0].decoder.max_new_tokens)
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

    def __len__(self) -> int:
        return len(self._cases)

    def rows(self, name: str) -> list[tuple[ModelSystem, list[Case]]]:
        """Who answers which cases. For `base_plus` the models take turns, so that both judges see as much."""
        systems = self._systems[:1] if name == "base" else self._systems
        return [(system, self._cases[i :: len(systems)]) for i, system in enumerate(systems)]

    def train(self, name: str, rows: list[dict[str, Any]], folder: Path) -> Reward:
        """A judge of the same rows and options is found again."""
        if not rows:
            raise UserError(f"base_judge: all answers that the judge of {name} would learn from are blank.")
        run = folder / f"{name}-{fingerprint(self._key, rows)[:12]}"
        write_text(file := run.with_suffix(".jsonl"), "".join(map(json_line, rows)))
        run_training(ResolvedRecipe(self._parsed(str(file), str(run))))
        return Reward(source=str(run), probability=True)

    def _parsed(self, file: str, run: str) -> Recipe:
        return Recipe.parse(self._recipe | {"data": self._recipe["data"] | {"train": file}, "output_dir": run})


def labelled(system: ModelSystem, cases: list[Case]) -> list[dict[str, Any]]:
    """For each case, its reference and the system's answer. A blank answer needs no judge."""
    rows = []
    for case, written in zip(cases, replace(system, cases=cases).texts, strict=True):
        if not written.strip():
            continue
        for text, is_human in ((system.as_written(case), True), (written, False)):
            completion = RewardInput(case.row, Message("assistant", text)).completion
            rows.append({"prompt": case.row["prompt"], "completion": as_json(completion), "label": is_human})
    return rows


def _identity(case: Case) -> str:
    return fingerprint(case.row["prompt"] or case.references)
