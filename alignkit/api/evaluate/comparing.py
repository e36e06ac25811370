"""`alignkit eval`: check everything, then measure the systems one after the other."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from alignkit.api.evaluate.generations import GenerationCache, read_ready
from alignkit.api.infer.model import InferenceModel
from alignkit.config.comparison import Comparison
from alignkit.config.recipes import merge
from alignkit.config.schema import ComponentConfig, Model
from alignkit.core.errors import UserError
from alignkit.core.files import json_line, locked, read_versioned, require_unused, write_json, write_text
from alignkit.data.conversation import Message
from alignkit.data.sources import DatasetReader, left_out_warnings
from alignkit.decoding import DECODERS
from alignkit.decoding.choice import with_default_name
from alignkit.decoding.decoder import Context, Decoder
from alignkit.distributed.context import default_device
from alignkit.evaluation import metrics, provenance
from alignkit.evaluation.bootstrap import FEWEST_PROMPTS
from alignkit.evaluation.candidates import Candidate, ModelCandidate, ReadyCompletions, writes
from alignkit.evaluation.context import EvaluationContext, MetricValues
from alignkit.evaluation.examples import SHAPES, EvalExample, Splitter, prefix_length, read_examples
from alignkit.evaluation.judges import ScorerJudge
from alignkit.evaluation.report import REPORT, write_report
from alignkit.evaluation.results import ANSWERS, FORMAT_VERSION, RESULT
from alignkit.evaluation.sweep import sweep
from alignkit.evaluation.trained_judges import TRAINED_JUDGES
from alignkit.models.kinds import CausalLM
from alignkit.rewards.combined import Rewards

logger = logging.getLogger(__name__)

REFERENCES = "references"


def compare(options: Comparison, out: Path) -> dict[str, Any]:
    options = options.with_each_decoder(_names_file)
    if REFERENCES in options.models:
        raise UserError(f"`{REFERENCES}` names the data's own answers. Give the system another: models.NAME=...")
    source = DatasetReader(options.data, "test")
    header = {"format_version": FORMAT_VERSION, "data": source.label, "data_fingerprint": source.fingerprint}
    if not (out / RESULT).is_file():
        require_unused(out)
    elif (earlier := read_versioned(out / RESULT, FORMAT_VERSION, data=str, data_fingerprint=str))[
        "data_fingerprint"
    ] != source.fingerprint:
        raise UserError(f"{out} holds an evaluation on other rows, of {earlier['data']}. Choose another folder.")
    contest = Evaluation(options, source, out)
    with locked(out):
        if not (out / RESULT).is_file():  # it marks the folder, so that an interrupted evaluation can go on
            write_json(out / RESULT, header | {"rows": 0, "systems": {}, "notes": ["It has not finished."]})
        result = header | contest.run()
        write_text(out / ANSWERS, "".join(map(json_line, contest.answers())))
        write_json(out / RESULT, result)
        write_report([out], out / REPORT)
    return {"output_dir": str(out), **result}


class Evaluation:
    """Creating it checks the models, the rows and the metrics, without weights."""

    def __init__(self, options: Comparison, source: DatasetReader, out: Path) -> None:
        self._options, self._out = options, out
        self._files = {name: Path(c.name) for name, c in options.models.items() if _names_file(c.name)}
        self._inference_models = {
            n: self._runner({"name": c.name}) for n, c in options.models.items() if n not in self._files
        }
        self._writers = {
            name: inference_model
            for name, inference_model in self._inference_models.items()
            if not inference_model.kind.gives_scores
        }
        self._about: dict[str, dict[str, Any]] = {name: {"source": c.name} for name, c in options.models.items()}
        self._starts: dict[str, InferenceModel] = {}
        self._guides: dict[str, ScorerJudge] = {}
        split = Splitter(next((inference_model.renderer.tokenizer for inference_model in self._writers.values()), None))
        models = {name: self._model(name, inference_model) for name, inference_model in self._inference_models.items()}
        # A model whose sequences have a fixed length decides how the texts are split, and the default decoder.
        kinds = (inference_model.kind for inference_model in self._writers.values())
        leading_kind = next((kind for kind in kinds if kind.sequence_length), CausalLM())
        common = with_default_name(options.decoder, leading_kind)
        common_decoder = DECODERS.resolve(common.name).parse(common.options, "decoder")
        longest = common_decoder.max_new_tokens or leading_kind.sequence_length
        prefix = prefix_length(options.prefix_tokens, leading_kind.sequence_length)
        cases = read_examples([source], split, prefix, longest or 0)
        kept = [i for i, case in enumerate(cases) if all(model.fits(case) for model in models.values())]
        if not kept:
            raise UserError(
                f"{source.label} has no rows{' whose prompt fits max_length and the models' * bool(cases)}."
            )
        self._left_out = [cases[i].origin for i in sorted(set(range(len(cases))) - set(kept))]
        trusted = any(inference_model.source.trust_remote_code for inference_model in self._inference_models.values())
        self.bench = bench = EvaluationContext([cases[i] for i in kept], split, options, default_device(), trusted)

        self.systems: list[Candidate] = [
            replace(models[name], cases=bench.cases) if name in models else self._ready(name, cases, kept)
            for name in options.models
        ]
        if opponent := next(filter(writes, self.systems), None):
            bench.opponent = opponent
        defaults = (name for name in metrics.DEFAULTS if name in metrics.METRICS)
        allowed = (name for name in defaults if not metrics.METRICS[name].obstacle(bench, self.systems))
        named = allowed if options.metrics is None else options.metrics
        named = [*named, *metrics.implied_metrics(options)]
        judge_classes = [TRAINED_JUDGES[option] for option in TRAINED_JUDGES if getattr(options, option)]
        for judge_class in judge_classes:
            if not set(judge_class.metrics) & set(named):
                named += judge_class.metrics
        self.metrics = list(dict.fromkeys(named))
        metrics.check_metrics(self.metrics, bench, self.systems)
        for system in self.systems:
            if isinstance(system, ModelCandidate) and system.decoder and system.context:
                try:
                    system.decoder.check_evaluation_rows([case.row for case in bench.cases])
                except UserError as error:
                    raise UserError(f"{system.name}: {error}") from None
                system.context = replace(
                    system.context, reward=self._guide(system.name, system.decoder, system.context)
                )
                if system.scores_answers and any(metrics.metric_named(name).needs_start for name in self.metrics):
                    system.start = self._start(system)
        first = next((inference_model.source for inference_model in self._writers.values()), None)
        self._judges = [judge_class(options, bench, self.systems, first) for judge_class in judge_classes]
        if options.temperatures and (not first or sum(bool(case.references) for case in bench.cases) < 2):
            raise UserError("temperatures: the sweep needs a model, and at least two rows with references.")
        if opponent and any(case.references for case in bench.cases):
            turns = [Message("assistant", case.references[0]) if case.references else None for case in bench.cases]
            self.systems.append(ReadyCompletions(REFERENCES, turns, is_reference=True))
        self._warn_of_unused_input(source, list(models.values()))

    def _warn_of_unused_input(self, source: DatasetReader, models: list[ModelCandidate]) -> None:
        """Say once what the rows hold that does not reach a model."""
        decoder_columns = {column for model in models if model.decoder for column in model.decoder.reads}
        warnings = source.column_warnings(SHAPES, {"constraints", *self.bench.columns, *decoder_columns})
        warnings += left_out_warnings(source)
        for model in models:
            warnings += model.tally.warnings()
        plain = next((case for case in self.bench.cases if isinstance(case.row["prompt"], str)), None)
        if plain and not (plain.gold and plain.gold.format == "text"):
            for inference_model in self._writers.values():
                warnings += inference_model.plain_prompt_warnings(plain.origin, plain.row["prompt"])
        for warning in dict.fromkeys(warnings):
            logger.warning("%s", warning)

    def run(self) -> dict[str, Any]:
        measured: dict[str, MetricValues] = {}
        for judges in self._judges:
            judges.train(self.metrics, self._out / "judges", self._alone_in_memory)
        for system in self.systems:
            logger.info("Measuring %s.", system.name)
            with self._alone_in_memory(system):
                measured[system.name] = metrics.measure(system, self.metrics, self.bench)
                if isinstance(system, ModelCandidate) and system.has_written and system.completions[0].seconds:
                    self._about[system.name]["seconds"] = system.completions[0].seconds * len(system.cases)
                if self._options.temperatures and isinstance(system, ModelCandidate) and system.decoder:
                    self._about[system.name]["sweep"] = sweep(system, self._options.temperatures, self.bench)
        first, prompts = self.systems[0].name, self.bench.bootstrap.prompts
        systems = {
            name: self._about.get(name, {}) | _estimates(figures, {} if name == first else measured[first], prompts)
            for name, figures in measured.items()
            if figures or name != REFERENCES
        }
        return {"rows": len(self.bench.cases), "systems": systems, "notes": list(self._notes(measured))}

    def answers(self) -> Iterator[dict[str, Any]]:
        """Each prompt with the answers of all systems that wrote any."""
        texts = {s.name: s.texts for s in self.systems if isinstance(s, ReadyCompletions) or s.has_written}
        for i, case in enumerate(self.bench.cases):
            yield {"prompt": case.row["prompt"], "answers": {name: own[i] for name, own in texts.items()}}

    @contextmanager
    def _alone_in_memory(self, system: Candidate) -> Iterator[None]:
        if guide := self._guides.get(system.name):
            guide.rewards.load(guide.loader)
        yield
        for inference_model in (*self._inference_models.values(), *self._starts.values()):
            inference_model.unload()
        if guide and self._options.models[system.name].reward:
            guide.rewards.unload()
        gc.collect()

    def _guide(self, name: str, decoder: Decoder, context: Context) -> Rewards | None:
        own = self._options.models[name].reward
        if not decoder.guided:
            if own:
                raise UserError(f"models.{name}.reward: its decoder takes none. Remove it, or name a guided decoder.")
            return None
        guide = self._guides[name] = self.bench.scorer(own, f"models.{name}.reward") if own else self.bench.reward
        decoder.check_reward(guide.rewards, context)
        return guide.rewards

    def _runner(self, model: dict[str, Any], beside: InferenceModel | None = None) -> InferenceModel:
        options = self._options
        parsed = Model.parse(options.model | {key: value for key, value in model.items() if value}, "model")
        return InferenceModel(parsed, options.chat_template_kwargs, options.micro_batch_tokens, beside)

    def _decoder(self, name: str, inference_model: InferenceModel) -> tuple[str, Decoder]:
        """A system's own decoder keeps the common length and stop strings, and all else if it has the same name."""
        own, common = (
            self._options.models[name].decoder,
            with_default_name(self._options.decoder, inference_model.kind).model_dump(),
        )
        change = {"name": own} if isinstance(own, str) else own
        limits = {key: common[key] for key in ("max_new_tokens", "stop_strings") if key in common}
        named = ComponentConfig.parse(limits | merge(common, change, "decoder"), "decoder")
        return named.name, inference_model.decoder(named, f"models.{name}.decoder" if own else f"{name}: decoder")

    def _model(self, name: str, inference_model: InferenceModel) -> ModelCandidate:
        options = self._options
        limit = min(
            filter(
                None,
                [
                    inference_model.limit,
                    options.max_length,
                    inference_model.kind.sequence_length or 1 << 20,
                ],
            )
        )
        system = ModelCandidate(
            name,
            [],
            inference_model.kind,
            inference_model.renderer,
            lambda: nullcontext(inference_model.runner),
            limit,
            seed=options.seed,
        )
        if inference_model.kind.gives_scores:
            inference_model.source.require_head()
            if inference_model.source.labels > 1:
                raise UserError(
                    f"{inference_model.source} has several labels. Name it as `reward` or `judge`, with a `label`."
                )
            return system
        if options.temperatures and not inference_model.kind.has_temperature:
            raise UserError(f"temperatures: the sampler of {name} has none. Remove them, or leave that model out.")
        decoder_name, decoder = self._decoder(name, inference_model)
        self._about[name]["decoder"] = {"name": decoder_name, **decoder.model_dump()}

        def settings() -> object:
            judge = self._guides.get(name)
            guide = [judge.rewards.fingerprint, judge.rewards.code] if judge else []
            guide += filter(None, [decoder.inputs])
            if inference_model.context.responses.response_template is not None:
                guide.append("parsed")  # answers that were kept without their reasoning and calls apart do not serve
            return (
                inference_model.source.fingerprint,
                options.model,
                sorted(inference_model.context.stop_tokens),
                guide or None,
            )

        keep = GenerationCache(self._out / "generations", name, settings)
        return replace(
            system,
            decoder=decoder,
            context=inference_model.context,
            keep=keep,
        )

    def _ready(self, name: str, cases: list[EvalExample], kept: list[int]) -> ReadyCompletions:
        if self._options.models[name].decoder:
            raise UserError(f"models.{name}.decoder: a file's answers are written already. Remove it.")
        rows = read_ready(self._files[name], cases)
        finished = [rows[i][1] for i in kept]
        return ReadyCompletions(
            name, [rows[i][0] for i in kept], None if None in finished else list(map(bool, finished))
        )

    def _start(self, system: ModelCandidate) -> ModelCandidate:
        inference_model, named = self._inference_models[system.name], self._options.starting_model
        first = next(
            self._options.models[n].name
            for n, r in self._inference_models.items()
            if n == system.name or r.kind.gives_log_probabilities
        )
        model = {"name": named} if named else provenance.starting_model(inference_model.source) or {"name": first}
        try:
            start = self._starts[system.name] = self._runner(model, beside=inference_model)
            start.source.require_standard_model()
            if start.renderer.tokenizer.get_vocab() != inference_model.renderer.tokenizer.get_vocab():
                if model["name"] != first or named:
                    raise UserError("it has another vocabulary.")
                start, model = inference_model, {"name": self._options.models[system.name].name}
        except UserError as error:
            raise UserError(f"The starting model of {system.name}: {error} Set starting_model=MODEL.") from None
        self._about[system.name]["starting_model"] = model["name"]
        if start.source.fingerprint == inference_model.source.fingerprint:
            return system
        return replace(system, running=lambda: nullcontext(start.runner))

    def _notes(self, measured: dict[str, MetricValues]) -> Iterator[str]:
        options = self._options
        if self._left_out:
            yield f"{len(self._left_out)} rows are left out, their prompts being too long. First: {self._left_out[0]}."
        if (prompts := self.bench.bootstrap.prompts) < FEWEST_PROMPTS:
            yield f"With {prompts} prompts the intervals are too narrow, and no difference is beyond noise."
        for name, key in (("reward", "reward"), ("win_rate", "judge")):
            if name in self.metrics and not any(name in figures for figures in measured.values()):
                yield f"There is no {name}: the {key} applies to no row."
        for judges in self._judges:
            yield judges.note
        if self.bench.split.tokenizer is None:
            yield "No model is compared, so a token is a word, a mark or a line break."
        elif len({len(inference_model.renderer.tokenizer) for inference_model in self._writers.values()}) > 1:
            yield f"Tokens are those of {next(iter(self._writers))}. Perplexities on other tokenizers do not compare."
        for system in self.systems:
            has_texts = isinstance(system, ReadyCompletions) or system.has_written
            if blank := has_texts and sum(text is not None and not text.strip() for text in system.texts):
                yield f"{system.name} has {blank} blank answers. They count, and a blank answer repeats nothing."
            if isinstance(system, ModelCandidate) and system.decoder:
                yield from system.decoder.evaluation_notes(system.name, measured[system.name])
            if not measured[system.name] and not system.is_reference:
                yield f"None of the metrics applies to {system.name}."
        for name, inference_model in self._writers.items():
            trained = provenance.training_rewards(inference_model.source)
            for key, sources in (("reward", options.reward), ("judge", options.judge)):
                for source in provenance.shared_sources(sources or (), trained):
                    yield f"The {key} {source} was also the training reward of {name}, and so flatters it."


def _names_file(name: str) -> bool:
    if Path(name).suffix.lower() in (".jsonl", ".json", ".csv", ".tsv", ".parquet") and not Path(name).exists():
        raise UserError(f"{name}: no such file. Check the path.")
    return Path(name).is_file()


def _estimates(figures: MetricValues, baseline: MetricValues, prompts: int) -> dict[str, Any]:
    """Figures over different rows, as where only some have a reference, have no paired difference."""
    paired = (name for name in figures if name in baseline and figures[name].count == baseline[name].count)
    differences = {name: (figures[name] - baseline[name]).estimate() for name in paired}
    return {
        "figures": {name: figure.estimate() for name, figure in figures.items()},
        "differences": {
            name: {**d, "within_noise": d["low"] <= 0 <= d["high"] or min(prompts, d["count"]) < FEWEST_PROMPTS}
            for name, d in differences.items()
        },
    }
