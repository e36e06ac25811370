"""`alignkit check`: what a run would train on, and all that would stop it, without loading weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from peft.utils import ModulesToSaveWrapper
from transformers import PreTrainedTokenizerBase

from alignkit.api.publish.publishing import check_push
from alignkit.api.train.memory_estimate import MemoryEstimate, estimate_memory
from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.api.train.training_rows import overlap_warnings
from alignkit.config.hardware import Hardware
from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.data.formats.parsing import parse_row
from alignkit.data.reasons import DROP_REASONS, LEFT_OUT, NOTES
from alignkit.data.tally import Tally
from alignkit.data.tokenised import column_warnings, items, left_out, select
from alignkit.engine.schedule import total_steps

#: Of more rows than this, all are read and parsed, but only an evenly spaced sample is tokenised.
SAMPLE_ROWS = 2000
OPEN, CLOSE = "⟦", "⟧"


@dataclass(frozen=True)
class RowsReport:
    #: Rows in the sources. `tally` counts those that were tokenised.
    rows: int
    tally: Tally
    #: Tokens of the prompts, the answers and both, after any cut: min, median, p95, max.
    lengths: dict[str, list[int]]


@dataclass(frozen=True)
class CheckReport:
    plan: str
    #: By the recipe's key: `train`, `eval`.
    data: dict[str, RowsReport]
    #: The first training row, rendered, with its trained tokens marked.
    example: str
    memory: MemoryEstimate
    warnings: list[str]

    def __str__(self) -> str:
        lines = [self.plan]
        for key, report in self.data.items():
            tally = report.tally
            sample = f", of which a sample of {tally.read} was checked" if tally.read < report.rows else ""
            lines += ["", f"data.{key}: {report.rows} rows{sample}; {tally.dropped.total()} would be dropped"]
            lines += [f"  {count} more {name}: {LEFT_OUT[name]}" for name, count in tally.left_out.most_common()]
            for counts, meanings in ((tally.dropped, DROP_REASONS), (tally.notes, NOTES)):
                for name, count in counts.most_common():
                    lines += [f"  {count} {name}: {meanings[name]}", *(f"      {row}" for row in tally.examples[name])]
            lines.append(f"  {'tokens':<8}" + "".join(f"{name:>8}" for name in ("min", "median", "p95", "max")))
            lines += [f"  {name:<8}" + "".join(f"{n:>8}" for n in row) for name, row in report.lengths.items()]
        warnings = [f"\nwarning: {warning}" for warning in self.warnings]
        return "\n".join([*lines, "", self.example, "", str(self.memory), *warnings])


def check_training(resolved: ResolvedRecipe, hardware: Hardware) -> CheckReport:
    samples = {key: _sample(resolved, key) for key in resolved.datasets}
    report, groups = samples["train"]
    if "eval" in samples:
        resolved.own_metrics(has_pairs=any(group.pairs for group in samples["eval"][1]))
        resolved.check_held_out()
    new_tokens = resolved.new_tokens(
        {token for group in groups for s in [group.prompt, *group.sequences] for token in s}
    )
    recipe, options = resolved.recipe, resolved.recipe.train
    kept = round(report.rows * len(groups) / report.tally.read)
    rounds = total_steps(options, math.ceil(kept / options.global_batch_size))
    plan = (
        f"{recipe.method.name} on {recipe.model.name}, training {resolved.describe_trained_weights(new_tokens)}\n"
        f"{rounds} rounds of {options.global_batch_size} rows at a learning rate of {options.learning_rate:g}, "
        f"into {recipe.output_dir}"
    )
    check_push(resolved, claim=False)
    model = resolved.meta_model(new_tokens)
    memory, data = (
        estimate_memory(resolved, model, groups, hardware),
        {key: sample[0] for key, sample in samples.items()},
    )
    warnings = list(_warnings(resolved, model, new_tokens, memory, hardware))
    for key, rows in data.items():
        about_rows = [*column_warnings(resolved.datasets[key], resolved.selector), *rows.tally.warnings()]
        warnings += [f"data.{key}: {warning}" for warning in about_rows]
    if "eval" in samples:
        warnings += overlap_warnings(groups, samples["eval"][1])
    return CheckReport(plan, data, _marked(groups[0], resolved.context.tokenizer), memory, warnings)


def _warnings(
    resolved: ResolvedRecipe, model: Any, new_tokens: list[int], memory: MemoryEstimate, hardware: Hardware
) -> Iterator[str]:
    if memory.capacity_mb and memory.total_mb > 0.9 * memory.capacity_mb:
        yield (
            "this may not fit. Set train.activation_checkpointing=true or model.quantization=nf4, lower "
            "data.max_length, or use ZeRO-3 on more devices."
        )
    if resolved.recipe.train.global_batch_size * resolved.num_generations < hardware.num_processes:
        yield "a round has fewer rows than there are processes, so some idle. Raise train.global_batch_size."
    if resolved.recipe.model.lora and not resolved.kind.gives_scores and not resolved.recipe.hub.merged:
        whole = any(
            isinstance(m, ModulesToSaveWrapper) for m in (model.get_input_embeddings(), model.get_output_embeddings())
        )
        inherited = resolved.source.adapter_settings.get("trainable_token_indices") or (
            resolved.source.adapter and resolved.recipe.model.lora.modules_to_save
        )
        if new_tokens or whole or inherited:
            yield "the adapter will hold trained embeddings, which vLLM does not serve. Serve `alignkit merge`'s model."


def _sample(resolved: ResolvedRecipe, key: str) -> tuple[RowsReport, list[Group]]:
    rows = 0
    columns = set[str]()
    for origin, row, shape in items(resolved.datasets[key]):
        rows += 1
        columns.update(map(str, row))
        try:
            parse_row(row, [shape] if shape else resolved.method.rows.shapes)
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
    stride = max(math.ceil(rows / SAMPLE_ROWS), 1)
    tally, groups = Tally(left_out=left_out(resolved.datasets[key])), []
    for i, item in enumerate(items(resolved.datasets[key])):
        if i % stride == 0:
            group, outcome = select(resolved.selector, item)
            tally.add(*outcome)
            groups += [group] if group else []
    tally.require_enough(f"data.{key}", resolved.recipe.data.max_dropped)
    resolved.require_columns(columns, f"data.{key}")
    lengths = {
        "prompt": [len(group.prompt) for group in groups],
        "answer": [len(answer.tokens) for group in groups for answer in group.answers],
        "both": [len(sequence) for group in groups for sequence in group.sequences],
    }
    spread = {name: np.percentile(n, [0, 50, 95, 100]).round().astype(int).tolist() for name, n in lengths.items() if n}
    return RowsReport(rows, tally, spread), groups


def _marked(group: Group, tokenizer: PreTrainedTokenizerBase) -> str:
    lines = [f"{group.origin}, with trained tokens between {OPEN} and {CLOSE}", "--- prompt"]
    lines.append(tokenizer.decode(list(group.prompt)))
    for answer in group.answers:
        scored = set(answer.scored)
        text = ""
        for trained, run in groupby(enumerate(answer.tokens), key=lambda item: item[0] in scored):
            piece = tokenizer.decode([token for _, token in run])
            text += f"{OPEN}{piece}{CLOSE}" if trained else piece
        lines += [f"--- answer with score {answer.score:g}", text]
    return "\n".join(lines)
