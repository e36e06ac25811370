"""alignkit's side of speed.py, and the choice of rows for both sides."""

import json
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from measure import Result, serve

import alignkit
from alignkit.api.infer.model import InferenceModel
from alignkit.api.train.resolved_recipe import ResolvedRecipe
from alignkit.config.model import Model
from alignkit.config.recipes import read_recipe
from alignkit.config.schema import Recipe
from alignkit.config.source import Source
from alignkit.core.groups import Group
from alignkit.core.terms import tokens
from alignkit.data.sources import DatasetReader
from alignkit.data.step_batches import StepBatches
from alignkit.data.tokenised import items, select, tokenise
from alignkit.decoding.greedy import Greedy
from alignkit.distributed.context import default_device
from alignkit.models.kernels.cpu.onednn import linear
from alignkit.models.loading import compute_dtype
from alignkit.models.packing.layout import tree_size

#: Passes through the frozen weights: forward and backward, and DPO's reference.
PASSES = {"dpo": 3, "reward_model": 2, "sft": 2}


def recipe(method: str, model: str, rows: Any, max_length: int, batch: int, output_dir: Path) -> dict[str, Any]:
    return {
        "method": {"name": method},
        "model": {"name": model},
        "data": {"train": {"path": rows}, "max_length": max_length},
        "train": {"global_batch_size": batch},
        "output_dir": output_dir,
    }


def resolve(values: dict[str, Any]) -> ResolvedRecipe:
    return ResolvedRecipe(Recipe.parse(read_recipe(values, ())))


def prepare(folder: Path, method: str, model: str, data: str, shared: str, **case: Any) -> Result:
    """Write the first rows that fit whole, also in the order in which alignkit trains. Count their arithmetic."""
    writes, room = bool(case["new_tokens"]), case["max_length"] - case["new_tokens"]
    resolved, by_prompt = resolve(recipe("dpo", model, data, 1024 if writes else room, 1, folder)), defaultdict(list)
    for item in items(resolved.datasets["train"]):
        group, (_, _, notes) = select(resolved.selector, item)
        if group and case["least_prompt"] <= len(group.prompt) < room and (writes or not notes):
            row = item[1]
            asked = {"completion": row["chosen"]} if method == "sft" else {k: row[k] for k in ("chosen", "rejected")}
            by_prompt[group.prompt].append({"prompt": row["prompt"]} | ({} if writes else asked))
    chosen = [
        own if case["rankings"] else own[:1] for own in by_prompt.values() if len(own) == 6 or not case["rankings"]
    ]
    rows = ordered = [row for own in chosen for row in own][: case["rows"]]
    flops = 0
    if not writes:
        resolved = resolve(recipe(method, model, rows, room, case["batch"], folder))
        batches = StepBatches(tokenise(resolved.datasets["train"], resolved.selector), case["batch"], 0)
        rounds = [batch.groups for batch in batches.one_epoch()]
        ordered = [rows[int(group.origin.split()[-1]) - 1] for groups in rounds for group in groups]
        flops = PASSES[method] * sum(_forward_flops(resolved, groups) for groups in rounds)
    if method == "ppo":  # what the reward model has learnt does not change the work
        pair = {"prompt": "It was", "chosen": " good.", "rejected": " bad."}
        alignkit.train(recipe("reward_model", model, [pair], 16, 1, Path(shared, "reward")))
    for name, own in {"ours": rows, "peer": ordered}.items():
        Path(shared, f"{name}.json").write_text(json.dumps(own))
    return {"flops": flops}


def _forward_flops(resolved: ResolvedRecipe, groups: list[Group]) -> int:
    """Of the frozen matrices, on each distinct token once. Attention and the adapter are not counted."""
    config, model = resolved.source.config.get_text_config(), resolved.meta_model([])
    body = sum(
        p.numel()
        for p in model.parameters()
        if not p.requires_grad and p.dim() == 2 and config.vocab_size not in p.shape
    )
    distinct = {(group.prompt, answer.tokens): Group((), (answer,)) for group in groups for answer in group.answers}
    head = (
        0
        if resolved.kind.gives_scores
        else sum(map(tokens, distinct.values())) * config.vocab_size * config.hidden_size
    )
    return 2 * (body * tree_size(s for group in groups for s in group.sequences) + head)


def token_sum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs between any two completions, so that no group's advantages are all zero."""
    return [float(sum(ids)) for ids in completion_ids]


def run(
    folder: Path, method: str, model: str, shared: str, batch: int, max_length: int, new_tokens: int, **case: Any
) -> Result:
    rows = json.loads(Path(shared, "ours.json").read_text())
    if method == "sampling":
        inference_model, source = InferenceModel(Model(name=model), {}), DatasetReader(Source(path=rows), "test")
        inference_model.runner  # noqa: B018 (it loads the weights)
        started = time.monotonic()
        texts = [answer.text for _, answer in inference_model.generations(source, Greedy(max_new_tokens=new_tokens), 0)]
        return {"seconds": time.monotonic() - started, "texts": texts}
    settings: dict[str, Any] = {"decoder.max_new_tokens": new_tokens, "reward": token_sum} if new_tokens else {}
    if method == "ppo":
        settings["reward"] = f"{shared}/reward"
    if case.get("own_critic"):
        settings["method.value_model"] = settings["reward"]
    summary = alignkit.train(recipe(method, model, rows, max_length, batch, folder / "run"), settings)
    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    return {"seconds": summary["train_seconds"], "losses": [json.loads(line)["loss"] for line in lines]}


def matrix_rate(folder: Path) -> Result:
    """The best of several products of large matrices, by either library."""
    device = default_device()
    size, best = 8192 if device.type == "cuda" else 2048, 0.0
    matrix = torch.randn(size, size, device=device, dtype=compute_dtype(Model(name="-"), device))
    for multiply in [linear, torch.nn.functional.linear] * 6:
        started = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return {"rate": best}


if __name__ == "__main__":
    serve(prepare, run, matrix_rate)
