"""The metrics of `alignkit eval`, measured during a run on the model as it stands."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from alignkit.config.schema import Recipe
from alignkit.core.errors import UserError
from alignkit.core.files import json_line, write_text
from alignkit.data.rendering.renderer import Renderer
from alignkit.data.sources import DatasetReader
from alignkit.decoding.choice import decoder_for
from alignkit.decoding.decoder import Context
from alignkit.distributed.context import DistributedContext
from alignkit.engine.run import Run
from alignkit.evaluation.candidates import ModelCandidate
from alignkit.evaluation.context import EvaluationContext
from alignkit.evaluation.examples import Splitter, prefix_length, read_examples
from alignkit.evaluation.intervals import Estimate
from alignkit.evaluation.metrics import check_metrics, measure, metric_named
from alignkit.evaluation.provenance import shared_sources, training_rewards
from alignkit.models.kinds import ModelKind
from alignkit.models.locate import ModelSource
from alignkit.models.runner import ModelRunner
from alignkit.models.tokenizer import context_length

logger = logging.getLogger(__name__)


class HeldOut:
    """Creating it checks the metrics against the rows."""

    _runner: ModelRunner

    def __init__(
        self,
        names: Sequence[str],
        recipe: Recipe,
        sources: Sequence[DatasetReader],
        renderer: Renderer,
        context: Context,
        files: ModelSource,
        kind: ModelKind,
    ) -> None:
        options, split = recipe.eval, Splitter(renderer.tokenizer)
        generates = not kind.gives_scores
        decoder = decoder_for(options.decoder, files, kind, context_length(files, renderer.tokenizer), "eval.decoder")
        if decoder.guided:
            raise UserError(f"eval.decoder: `{options.decoder.name}` is for `alignkit eval`, not for a run.")
        self._names = names
        self.needs_reference = any(metric.needs_start or metric.tool == "judge" for metric in map(metric_named, names))
        self._model = ModelCandidate(
            "the model",
            cases=[],
            kind=kind,
            renderer=replace(renderer, scored_whole=()) if generates else renderer,
            running=lambda: nullcontext(self._runner),
            max_length=recipe.data.max_length,
            decoder=decoder if generates else None,
            context=context if generates else None,
            seed=recipe.train.seed,
        )
        prefix = prefix_length(options.prefix_tokens, kind.sequence_length)
        cases = read_examples(sources, split, prefix, decoder.max_new_tokens)
        self._model.cases = list(filter(self._model.fits, cases))
        self._bench = EvaluationContext(
            self._model.cases, split, options, DistributedContext().device, recipe.model.trust_remote_code
        )
        self._start: ModelCandidate | None = None
        try:
            check_metrics(names, self._bench, [self._model])
        except UserError as error:
            raise UserError(f"eval.{error}") from None
        if self.needs_reference and not self._model.scores_answers:
            raise UserError(
                "eval.judge: the model that this run starts from cannot generate as the trained one does, and so is "
                "no opponent. Use `alignkit eval`."
            )
        self.models = self._bench.models
        trained = [*(reward.source for reward in recipe.reward or ()), *training_rewards(files)]
        shared = shared_sources([*(options.judge or ()), *(options.reward or ())], trained)
        self.notes = [f"{name} is also the training reward, so it will flatter the model." for name in shared]
        for note in self.notes:
            logger.warning("eval: %s", note)

    def measure(self, folder: Path, run: Run) -> dict[str, Estimate]:
        """The newest answers, if a metric asked for any, are left in the run's folder."""
        self._runner = run.policy
        if self._start is None:  # its answers stay the same, and are kept
            self._bench.opponent = self._start = replace(self._model, running=run.reference.running)
        model = replace(self._model, start=self._start)
        figures = measure(model, self._names, self._bench)
        if model.has_written:
            before = self._start.texts if self._start.has_written else [None] * len(model.cases)
            rows = (
                {
                    "prompt": case.row["prompt"],
                    "completion": text,
                    "before": old,
                    "reference": next(iter(case.references), None),
                }
                for case, text, old in zip(model.cases, model.texts, before, strict=True)
            )
            run.policy.ranks.on_main(lambda: write_text(folder / "generations.jsonl", "".join(map(json_line, rows))))
        return {name: figure.estimate() for name, figure in figures.items()}
