"""Coop-MCTS against the same search with one prompt at a time and no caches. The answers must be the same."""

import argparse
import json
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from measure import hardware

from alignkit.api.infer.model import InferenceModel
from alignkit.config.model import Model
from alignkit.config.schema import Reward
from alignkit.data.formats.parsing import parse_row
from alignkit.decoding.completions import Request
from alignkit.decoding.context import DecodingContext
from alignkit.decoding.sampler import LocalSampler
from alignkit.distributed.context import default_device
from alignkit.models.loading import Loader
from alignkit.research.gan.decoders.coop_mcts import CoopMCTS, Node
from alignkit.rewards.combined import Rewards


@torch.no_grad()
def plain_search(
    decoder: CoopMCTS, context: DecodingContext, request: Request, policy: Any, judge: Any
) -> tuple[int, ...]:
    """Each question costs one pass over the whole text."""
    search, reply = decoder.search(context, request, roots := [Node(visits=1)]), None
    while True:
        try:
            kind, tokens = search.send(reply)
        except StopIteration:
            return roots[-1].tokens
        text = [request.prompt + tokens]
        if kind == "children":
            (reply,) = decoder.children(policy.head().logits(policy.last_states(text)))
        else:
            reply = judge.head(judge.last_states(text)).double().sigmoid().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default="runs/squad", help="with the stages `sft` and `discriminator`")
    parser.add_argument("--data", type=Path, default=Path("runs/squad_rows/validation.jsonl"))
    parser.add_argument("--rows", type=int, default=4)
    options = parser.parse_args()
    model = Model(name=f"{options.run}/sft")
    inference_model, rewards = (
        InferenceModel(model, {}),
        Rewards([Reward(source=f"{options.run}/discriminator")], False),
    )
    rewards.load(Loader(model, default_device()), "auto")
    context = DecodingContext(inference_model.context.tokenizer, inference_model.context.stop_tokens, rewards)
    with options.data.open(encoding="utf-8") as file:
        rows = [{"prompt": json.loads(line)["prompt"]} for line in islice(file, options.rows)]
    requests = [Request(inference_model.renderer.prompt(parse_row(row, ["prompt"])), 0, row=row) for row in rows]
    decoder, policy = CoopMCTS(num_simulations=10, max_new_tokens=24), inference_model.runner
    judge = rewards.scorers["discriminator"].runner.network

    started = time.perf_counter()
    fast = [completion.tokens for completion in LocalSampler(policy, decoder, context)(requests)]
    middle = time.perf_counter()
    plain = [plain_search(decoder, context, request, policy.network, judge) for request in requests]
    cached, uncached = middle - started, time.perf_counter() - middle
    same = sum(a == b for a, b in zip(fast, plain, strict=True))
    print(f"{hardware()}: {cached:.1f} s against {uncached:.1f} s, {uncached / cached:.1f} times as fast.")
    print(f"{same} of {len(requests)} answers are the same.")


if __name__ == "__main__":
    main()
