"""The metrics that `alignkit eval` and a recipe's `eval.metrics` may name, each with what it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from alignkit.config.schema import Eval
from alignkit.core.errors import UserError, require, suggest
from alignkit.core.registry import Registry, describe_entry
from alignkit.core.user_code import is_named
from alignkit.evaluation import alignment, degeneration, quality
from alignkit.evaluation.candidates import Candidate, ModelCandidate, ReadyCompletions, writes
from alignkit.evaluation.context import EvaluationContext, MetricValues, answered_turns


@dataclass(frozen=True)
class AppliesTo:
    """The systems that a metric can be measured on."""

    #: What a message calls them.
    description: str
    includes: Callable[[Candidate], bool]


def _knows_endings(system: Candidate) -> bool:
    return bool(system.finished) if isinstance(system, ReadyCompletions) else writes(system)


ANSWERS = AppliesTo("answers", writes)
CANDIDATES = AppliesTo(
    "answers to hold against the references", lambda system: writes(system) and not system.is_reference
)
ENDED = AppliesTo("answers that say whether they `finished`", _knows_endings)
LANGUAGE_MODEL = AppliesTo(
    "a language model that reads from left to right",
    lambda system: isinstance(system, ModelCandidate) and system.kind.gives_log_probabilities,
)
MODEL = AppliesTo(
    "a model that scores answers", lambda system: isinstance(system, ModelCandidate) and system.scores_answers
)


@dataclass(frozen=True)
class Metric:
    measure: Callable[[Any, EvaluationContext], MetricValues]
    of: AppliesTo = ANSWERS
    #: What the rows must have, and how many of them.
    rows: Literal["prompts", "references", "pairs", "constraints"] = "prompts"
    least: int = 1
    #: The attribute of `Bench` that it uses, and the module of the extra that it imports.
    tool: str | None = None
    module: str | None = None
    #: Whether it compares a model with the one that its training started from.
    needs_start: bool = False
    #: Raises if anything else that it needs is missing.
    check: Callable[[EvaluationContext], None] | None = None

    @property
    def description(self) -> str:
        return describe_entry(getattr(self.measure, "func", self.measure))

    def obstacle(self, bench: EvaluationContext, systems: Sequence[Candidate]) -> str | None:
        has = {"prompts": "asked", "references": "references", "pairs": "compared"}.get(self.rows, self.rows)
        if (count := sum(bool(getattr(case, has)) for case in bench.cases)) < self.least:
            return f"needs {self.rows} in at least {self.least} of the rows, and {count} have them"
        return None if any(map(self.of.includes, systems)) else f"needs {self.of.description}, and there is none"


METRICS: Registry[Metric] = Registry(
    "metric",
    {
        "loop_rate": Metric(degeneration.loop_rate),
        **{f"seq_rep_{n}": Metric(partial(degeneration.seq_rep, n)) for n in range(1, 5)},
        "rep": Metric(degeneration.rep, LANGUAGE_MODEL, "references"),
        **{f"distinct_{n}": Metric(partial(degeneration.distinct, n)) for n in range(1, 5)},
        "diversity": Metric(degeneration.diversity),
        "length": Metric(degeneration.length),
        "stop_rate": Metric(degeneration.stop_rate, ENDED),
        "perplexity": Metric(quality.perplexity, LANGUAGE_MODEL, "references"),
        "perplexity_bound": "alignkit.research.diffusion.metrics:PERPLEXITY_BOUND",
        "sample_perplexity": Metric(quality.sample_perplexity, tool="reader"),
        "token_accuracy": Metric(quality.token_accuracy, LANGUAGE_MODEL, "references"),
        "coherence": Metric(quality.coherence, tool="sentence_embedder"),
        "mauve": Metric(quality.mauve, CANDIDATES, "references", least=100, tool="mauve_embedder", module="mauve"),
        "bleu": Metric(quality.bleu, CANDIDATES, "references"),
        "self_bleu": Metric(quality.self_bleu, least=2),
        "rouge": Metric(quality.rouge, CANDIDATES, "references", module="rouge_score"),
        "exact_match": Metric(quality.exact_match, CANDIDATES, "references"),
        "coverage": Metric(quality.coverage, rows="constraints"),
        "base": "alignkit.research.gan.base_judges:BASE",
        "base_plus": "alignkit.research.gan.base_judges:BASE_PLUS",
        "preference_accuracy": Metric(alignment.preference_accuracy, MODEL, "pairs", needs_start=True),
        "reward": Metric(alignment.reward, tool="reward"),
        "kl": Metric(alignment.kl, LANGUAGE_MODEL, needs_start=True),
        "win_rate": Metric(alignment.win_rate, tool="judge"),
    },
)
#: Measured by `alignkit eval` unless others are named, as far as the rows and the systems allow.
DEFAULTS = (
    *("loop_rate", "seq_rep_4", "distinct_2", "diversity", "length", "stop_rate"),
    *("perplexity", "perplexity_bound", "token_accuracy", "rep", "preference_accuracy", "coverage"),
)


def metric_named(name: str) -> Metric:
    if is_named(name):
        return Metric(partial(_users_own, name))
    if name not in METRICS:
        raise UserError(f"metrics: unknown metric `{name}`. {suggest(name, list(METRICS))}")
    return METRICS[name]


def _users_own(name: str, system: Candidate, bench: EvaluationContext) -> MetricValues:
    turns = answered_turns(system)
    scores = bench.function(name).scores([(bench.cases[place], turn) for place, turn in turns.items()])
    return {name.rpartition(":")[2]: bench.bootstrap.mean(bench.spread(list(turns), scores))}


def implied_metrics(options: Eval) -> list[str]:
    """Naming a reward or a judge asks for its metric."""
    return [name for name, key in (("reward", "reward"), ("win_rate", "judge")) if getattr(options, key)]


def check_metrics(names: Sequence[str], bench: EvaluationContext, systems: Sequence[Candidate]) -> None:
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
            if metric.check:
                metric.check(bench)
        except UserError as error:
            raise UserError(f"metrics: `{name}`: {error}") from None


def measure(system: Candidate, names: Sequence[str], bench: EvaluationContext) -> MetricValues:
    figures: MetricValues = {}
    for metric in map(metric_named, names):
        figures |= metric.measure(system, bench) if metric.of.includes(system) else {}
    return {name: figure for name, figure in figures.items() if figure.count}
