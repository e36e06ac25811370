"""The metrics that `alignkit eval` and a recipe's `eval.metrics` may name, each with what it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import getdoc
from typing import Any, Literal

from alignkit.config.schema import Eval
from alignkit.core.errors import UserError, require, suggest
from alignkit.core.user_code import is_named
from alignkit.evaluation import alignment, degeneration, quality
from alignkit.evaluation.bench import Bench, Figures, answered_turns
from alignkit.evaluation.systems import ModelSystem, ReadyAnswers, System, writes

#: The systems that a metric applies to, by what a message calls them.
APPLIES: dict[str, Callable[[System], bool]] = {
    "answers": writes,
    "answers to hold against the references": lambda system: writes(system) and not system.is_reference,
    "answers that say whether they `finished`": lambda s: (
        bool(s.finished) if isinstance(s, ReadyAnswers) else writes(s)
    ),
    "a language model that reads from left to right": lambda s: (
        isinstance(s, ModelSystem) and writes(s) and s.scores_answers
    ),
    "a model that scores answers": lambda system: isinstance(system, ModelSystem) and system.scores_answers,
    "a model of categorical diffusion": lambda s: bool(
        isinstance(s, ModelSystem) and s.design and s.design.process.has_bound
    ),
}
ANSWERS, CANDIDATES, ENDED, LANGUAGE_MODEL, MODEL, BOUNDED = APPLIES


@dataclass(frozen=True)
class Metric:
    measure: Callable[[Any, Bench], Figures]
    of: str = ANSWERS
    #: What the rows must have, and how many of them.
    rows: Literal["prompts", "references", "pairs", "constraints"] = "prompts"
    least: int = 1
    #: The attribute of `Bench` that it uses, and the module of the extra that it imports.
    tool: str | None = None
    module: str | None = None
    #: Whether it compares a model with the one that its training started from.
    needs_start: bool = False

    @property
    def description(self) -> str:
        return getdoc(getattr(self.measure, "func", self.measure)) or ""

    def obstacle(self, bench: Bench, systems: Sequence[System]) -> str | None:
        has = {"prompts": "asked", "references": "references", "pairs": "compared"}.get(self.rows, self.rows)
        if (count := sum(bool(getattr(case, has)) for case in bench.cases)) < self.least:
            return f"needs {self.rows} in at least {self.least} of the rows, and {count} have them"
        return None if any(map(APPLIES[self.of], systems)) else f"needs {self.of}, and there is none"


METRICS = {
    "loop_rate": Metric(degeneration.loop_rate),
    **{f"seq_rep_{n}": Metric(partial(degeneration.seq_rep, n)) for n in range(1, 5)},
    "rep": Metric(degeneration.rep, LANGUAGE_MODEL, "references"),
    **{f"distinct_{n}": Metric(partial(degeneration.distinct, n)) for n in range(1, 5)},
    "diversity": Metric(degeneration.diversity),
    "length": Metric(degeneration.length),
    "stop_rate": Metric(degeneration.stop_rate, ENDED),
    "perplexity": Metric(quality.perplexity, LANGUAGE_MODEL, "references"),
    "perplexity_bound": Metric(quality.perplexity_bound, BOUNDED, "references"),
    "sample_perplexity": Metric(quality.sample_perplexity, tool="reader"),
    "token_accuracy": Metric(quality.token_accuracy, LANGUAGE_MODEL, "references"),
    "coherence": Metric(quality.coherence, tool="sentence_embedder"),
    "mauve": Metric(quality.mauve, CANDIDATES, "references", least=100, tool="mauve_embedder", module="mauve"),
    "bleu": Metric(quality.bleu, CANDIDATES, "references"),
    "self_bleu": Metric(quality.self_bleu, least=2),
    "rouge": Metric(quality.rouge, CANDIDATES, "references", module="rouge_score"),
    "exact_match": Metric(quality.exact_match, CANDIDATES, "references"),
    "coverage": Metric(quality.coverage, rows="constraints"),
    "base": Metric(quality.base, tool="base_judge"),
    "base_plus": Metric(quality.base_plus, tool="base_judge"),
    "preference_accuracy": Metric(alignment.preference_accuracy, MODEL, "pairs", needs_start=True),
    "reward": Metric(alignment.reward, tool="reward"),
    "kl": Metric(alignment.kl, LANGUAGE_MODEL, needs_start=True),
    "win_rate": Metric(alignment.win_rate, tool="judge"),
}
#: Measured by `alignkit eval` unless others are named, as far as the rows and the systems allow.
DEFAULTS = (
    *("loop_rate", "seq_rep_4", "distinct_2", "diversity", "length", "stop_rate"),
    *("perplexity", "perplexity_bound", "token_accuracy", "rep", "preference_accuracy", "coverage"),
)


def metric_named(name: str) -> Metric:
    if is_named(name):
        return Metric(partial(_users_own, name))
    if name not in METRICS:
        raise UserError(f"metrics: unknown metric `{name}`. {suggest(name, METRICS)}")
    return METRICS[name]


def _users_own(name: str, system: System, bench: Bench) -> Figures:
    turns = answered_turns(system)
    scores = bench.function(name).scores([(bench.cases[place], turn) for place, turn in turns.items()])
    return {name.rpartition(":")[2]: bench.bootstrap.mean(bench.spread(list(turns), scores))}


def implied_metrics(options: Eval) -> list[str]:
    """Naming a reward or a judge asks for its metric."""
    return [name for name, key in (("reward", "reward"), ("win_rate", "judge")) if getattr(options, key)]


def check_metrics(names: Sequence[str], bench: Bench, systems: Sequence[System]) -> None:
    """Find all that would stop a metric, before anything is generated."""
    for name in names:
        metric = metric_named(name)
        if name not in METRICS:
            bench.function(name)
        if obstacle := metric.obstacle(bench, systems):
            raise UserError(f"metrics: `{name}` {obstacle}. Supply that, or leave the metric out.")
        try:
            if metric.module:
                require(metric.module, "metrics", "it")
            if metric.tool:
                getattr(bench, metric.tool)
        except UserError as error:
            raise UserError(f"metrics: `{name}`: {error}") from None


def measure(system: System, names: Sequence[str], bench: Bench) -> Figures:
    figures: Figures = {}
    for metric in map(metric_named, names):
        figures |= metric.measure(system, bench) if APPLIES[metric.of](system) else {}
    return {name: figure for name, figure in figures.items() if figure.count}
