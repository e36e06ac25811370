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
from alignkit.evaluation.candidates import Candidate, ModelCandidate, texts_by_index
from alignkit.evaluation.context import EvaluationContext, MetricValues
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
        self,
        options: Comparison,
        context: EvaluationContext,
        candidates: Sequence[Candidate],
        first_generator: ModelSource | None,
    ) -> None:
        self._context = context
        self._generators = [
            candidate for candidate in candidates if isinstance(candidate, ModelCandidate) and candidate.decoder
        ]
        if first_generator is None or candidates[0] is not self._generators[0]:
            raise UserError(
                "base_judge: the first candidate must be a model, since it generates the judge's training rows."
            )
        self._examples = self._read_training_examples(options)
        self._recipe = self._recipe_without_paths(options, first_generator)
        self._base_model = self._locate_base_model()

    @property
    def note(self) -> str:
        """What the evaluation's result says about the judges."""
        return f"The judges of base and base_plus were trained on {len(self._examples)} other rows."

    def train(
        self, metrics: Sequence[str], folder: Path, loaded: Callable[[Candidate], AbstractContextManager[None]]
    ) -> None:
        """Train the judge of each of `base` and `base_plus` that is among `metrics`."""
        for metric in self.metrics:
            if metric not in metrics:
                continue
            # For `base_plus` the models take turns with the examples, so that both judges see as many rows.
            generators = self._generators[:1] if metric == "base" else self._generators
            rows = []
            for offset, generator in enumerate(generators):
                with loaded(generator):
                    rows += _labelled_rows(generator, self._examples[offset :: len(generators)])
            logger.info("Training the judge of %s.", metric)
            judge = self._train_judge(metric, rows, folder)
            self._context.trained_judges[metric] = self._context.scorer([judge], metric)

    def _read_training_examples(self, options: Comparison) -> list[EvalExample]:
        """The examples of `base_judge.data` that have a reference, fit every model, and are not evaluated."""
        decoder = self._generators[0].decoder
        assert options.base_judge is not None and decoder is not None
        dataset = DatasetReader(options.base_judge.data, "train")
        evaluated = {_identity(example) for example in self._context.examples}
        examples = []
        for example in read_examples([dataset], self._context.splitter, options.prefix_tokens, decoder.max_new_tokens):
            if not example.references or _identity(example) in evaluated:
                continue
            if all(generator.fits(example) for generator in self._generators):
                examples.append(example)
        if len(examples) < len(self._generators):
            raise UserError(
                f"base_judge.data: {len(examples)} rows of {dataset.label} have a completion and are not evaluated "
                "too. Name at least one for each model; a judge needs hundreds."
            )
        return examples

    def _recipe_without_paths(self, options: Comparison, first_generator: ModelSource) -> dict[str, Any]:
        """The judges' recipe, which still lacks `data.train` and `output_dir`."""
        assert options.base_judge is not None
        model: dict[str, Any]
        if options.base_judge.model:
            model = {"name": options.base_judge.model}
        else:
            model = {"name": first_generator.base, "revision": first_generator.revision}
            tokenizer = self._generators[0].renderer.tokenizer
            chat_template = tokenizer.chat_template
            if chat_template != load_tokenizer(replace(first_generator, adapter=None)).chat_template:
                model["chat_template"] = chat_template
            if first_generator.added_tokens:  # the template may end its turns with one of them
                model["add_tokens"] = tokenizer.convert_ids_to_tokens(list(first_generator.added_tokens))
        return {
            "method": {"name": "discriminator", "prefixes": False},
            "model": model | {"trust_remote_code": first_generator.trust_remote_code},
            "data": {"max_dropped": 1, "chat_template_kwargs": options.chat_template_kwargs},
            "train": options.base_judge.train,
        }

    def _locate_base_model(self) -> ModelSource:
        try:
            model = self._parse_recipe(train_file="-", output_dir="-").model
            source = locate(model.name, model.revision, model.trust_remote_code)
            if source.has_head:
                raise UserError(f"{source} scores text already, and may have guided a decoder. Name a language model.")
        except UserError as error:
            raise UserError(f"base_judge: {error}") from None
        return source

    def _train_judge(self, metric: str, rows: list[dict[str, Any]], folder: Path) -> Reward:
        """The run's folder is named by a fingerprint, so a judge of the same rows and options is trained only once."""
        if not rows:
            raise UserError(f"base_judge: all completions that the judge of {metric} would learn from are blank.")
        key = fingerprint((self._base_model.fingerprint, self._recipe), rows)[:12]
        run_folder = folder / f"{metric}-{key}"
        train_file = run_folder.with_suffix(".jsonl")
        write_text(train_file, "".join(map(json_line, rows)))
        run_training(ResolvedRecipe(self._parse_recipe(str(train_file), str(run_folder))))
        return Reward(source=str(run_folder), probability=True)

    def _parse_recipe(self, train_file: str, output_dir: str) -> Recipe:
        data = self._recipe["data"] | {"train": train_file}
        return Recipe.parse(self._recipe | {"data": data, "output_dir": output_dir})


def base(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The mean probability of "human" from a judge trained against the first candidate (Scialom et al., 2021)."""
    return _probability_of_human("base", candidate, context)


def base_plus(candidate: Candidate, context: EvaluationContext) -> MetricValues:
    """The mean probability of "human" from a judge trained against all the models that are compared."""
    return _probability_of_human("base_plus", candidate, context)


def _probability_of_human(metric: str, candidate: Candidate, context: EvaluationContext) -> MetricValues:
    probabilities = context.score(candidate, context.trained_judges[metric])
    for index, text in texts_by_index(candidate).items():
        if not text.strip():  # no reference is blank
            probabilities[index] = 0
    return {metric: context.bootstrap.mean(probabilities)}


def _labelled_rows(generator: ModelCandidate, examples: list[EvalExample]) -> list[dict[str, Any]]:
    """Two rows for each example: its reference, and the model's completion. A blank completion needs no judge."""
    completions = replace(generator, examples=examples).texts
    rows = []
    for example, generated in zip(examples, completions, strict=True):
        if generated.strip():
            rows.append(_labelled_row(example, generator.reference_as_generated(example), is_human=True))
            rows.append(_labelled_row(example, generated, is_human=False))
    return rows


def _labelled_row(example: EvalExample, text: str, is_human: bool) -> dict[str, Any]:
    completion = RewardInput(example.row, Message("assistant", text)).completion
    return {"prompt": example.row["prompt"], "completion": as_json(completion), "label": is_human}


def _identity(example: EvalExample) -> str:
    return fingerprint(example.row["prompt"] or example.references)


def _require_training_rows(context: EvaluationContext) -> None:
    if not isinstance(context.options, Comparison) or context.options.base_judge is None:
        raise UserError("its judge is trained by `alignkit eval`, on the rows of base_judge=FILE. Set that there.")


BASE = Metric(base, check=_require_training_rows)
BASE_PLUS = Metric(base_plus, check=_require_training_rows)
