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
from alignkit.evaluation.bench import Bench
from alignkit.evaluation.cases import Splitter, read_cases
from alignkit.evaluation.intervals import Estimate
from alignkit.evaluation.metrics import check_metrics, measure, metric_named
from alignkit.evaluation.provenance import shared_sources, training_rewards
from alignkit.evaluation.systems import ModelSystem
from alignkit.models.locate import ModelSource
from alignkit.models.runner import ModelRunner
from alignkit.models.tokenizer import context_length
from alignkit.research.diffusion.denoiser import DiffusionConfig

logger = logging.getLogger(__name__)


class HeldOut:
    """Creating it checks the metrics against the rows. A reward model has no `context` to write in."""

    _runner: ModelRunner

    def __init__(
        self,
        names: Sequence[str],
        recipe: Recipe,
        sources: Sequence[DatasetReader],
        renderer: Renderer,
        context: Context | None,
        files: ModelSource,
        design: DiffusionConfig | None,
    ) -> None:
        options, split = recipe.eval, Splitter(renderer.tokenizer)
        limit, brings_it = (
            context_length(files, renderer.tokenizer),
            options.decoder.name == "cont" == recipe.method.name,
        )
        decoder = decoder_for(
            options.decoder, None if brings_it or not context else files, design, limit, "eval.decoder"
        )
        if decoder.guided:
            raise UserError(f"eval.decoder: `{options.decoder.name}` is for `alignkit eval`, not for a run.")
        self._names = names
        self.needs_reference = any(metric.needs_start or metric.tool == "judge" for metric in map(metric_named, names))
        self._model = ModelSystem(
            "the model",
            cases=[],
            renderer=replace(renderer, scored_whole=()) if context else renderer,
            running=lambda: nullcontext(self._runner),
            max_length=recipe.data.max_length,
            decoder=decoder if context else None,
            context=context,
            seed=recipe.train.seed,
            design=design,
            scores_answers=not design,
        )
        prefix = min(options.prefix_tokens, design.length // 2) if design else options.prefix_tokens
        cases = read_cases(sources, split, prefix, decoder.max_new_tokens)
        self._model.cases = list(filter(self._model.fits, cases))
        self._bench = Bench(
            self._model.cases, split, options, DistributedContext().device, recipe.model.trust_remote_code
        )
        self._start: ModelSystem | None = None
        try:
            check_metrics(names, self._bench, [self._model])
        except UserError as error:
            raise UserError(f"eval.{error}") from None
        if design and self.needs_reference:
            raise UserError(
                "eval.judge: the starting model cannot denoise, and so is no opponent. Use `alignkit eval`."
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
