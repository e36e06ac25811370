"""One rank's overhead in a GRPO and a PPO step, at simulated world sizes.

This process is the main rank of a real run. The model's passes and the decoder are replaced by stand-ins that cost
next to nothing, and the other ranks by ready-made messages, which this rank still unpickles or copies. So the CPU time
that is left is what a rank spends beside its model. The network's time and the gradients' exchange are not in it.
"""

import argparse
import gc
import os
import pickle
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from datasets import Dataset
from measure import hardware
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

import alignkit
from alignkit.core.batch import Batch
from alignkit.core.ranks import Ranks
from alignkit.core.terms import tokens
from alignkit.decoding.completions import Completion, Request
from alignkit.decoding.sample import Sample
from alignkit.engine.trainer import Trainer
from alignkit.models import runner
from alignkit.models.policy import Policy, Scores

METHODS = {"grpo": {"beta": 0.04}, "ppo": {"num_ppo_epochs": 2, "num_mini_batches": 4}}
PROMPT_TOKENS = 200
COMPLETION_TOKENS = (64, 512)
CHARACTERS_PER_TOKEN = 4
MICRO_BATCH_TOKENS = 16384
WORDS = [f"w{number}" for number in range(1000)]


class SimulatedWorld:
    """Answers the main rank's exchanges as `size` ranks would, and counts them."""

    def __init__(self, size: int, completions: Sequence[Completion]) -> None:
        self.size = size
        self.exchanges = 0
        self.bytes_sent = 0
        self.bytes_received = 0
        self.planning_seconds = 0.0
        #: The time that was spent on playing the other ranks.
        self.simulation_seconds = 0.0
        self._completions = completions

    @contextmanager
    def in_place_of(self, ranks: Ranks) -> Iterator[None]:
        """Inside, `ranks` belongs to this world, and planning is timed."""
        plan = runner.plan

        def timed_plan(*arguments: Any) -> Any:
            started = time.process_time()
            result = plan(*arguments)
            self.planning_seconds += time.process_time() - started
            return result

        replaced = {name: getattr(self, name) for name in ("size", "gather", "all_gather", "all_reduce", "on_main")}
        with patch.multiple(ranks, create=True, **replaced), patch.object(runner, "plan", timed_plan):
            yield

    def gather(self, value: Any) -> list[Any]:
        own_message = pickle.dumps(value)
        started = time.process_time()
        other_messages = [pickle.dumps(other) for other in self.values_of_other_ranks(value)]
        self.simulation_seconds += time.process_time() - started
        self._count(len(own_message), sum(map(len, other_messages)))
        return [pickle.loads(message) for message in (own_message, *other_messages)]

    def all_gather(self, values: Tensor) -> list[Tensor]:
        self._count(values.nbytes, (self.size - 1) * values.nbytes)
        return list(torch.stack([values] * self.size))

    def all_reduce(self, values: Tensor) -> Tensor:
        self._count(values.nbytes, values.nbytes)
        return values * self.size

    def on_main(self, work: Callable[[], Any]) -> Any:
        result = work()
        self._count(len(pickle.dumps(result)), 0)
        return result

    def values_of_other_ranks(self, own_value: Any) -> list[Any]:
        """They have generated the completions that this rank has not. Anything else they send is like its own."""
        is_completions = isinstance(own_value, dict) and any(isinstance(v, Completion) for v in own_value.values())
        if not is_completions:
            return [own_value] * (self.size - 1)
        others = [item for item in enumerate(self._completions) if item[0] not in own_value]
        return [dict(others[rank :: self.size - 1]) for rank in range(self.size - 1)]

    def _count(self, sent: int, received: int) -> None:
        self.exchanges += 1
        self.bytes_sent += sent
        self.bytes_received += received


class Measured(Exception):
    """Ends the run after the last step that is measured."""


def random_completions(count: int) -> list[Completion]:
    rng = random.Random(0)
    completions = []
    for _ in range(count):
        length = rng.randint(*COMPLETION_TOKENS)
        token_ids = tuple(rng.choices(range(128_000), k=length))
        completions.append(Completion(token_ids, "x" * (CHARACTERS_PER_TOKEN * length), finished=True))
    return completions


def save_model(folder: Path) -> None:
    """The smallest model that loads. Its passes are never run on a step's rows."""
    vocabulary = {word: index for index, word in enumerate(["</s>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token=WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), bos_token_id=None, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def score_without_model(policy: Policy, batch: Batch, **_: Any) -> Scores:
    zeros = torch.zeros(batch.count(tokens))
    last_lora_weight = [weight for name, weight in policy.named_parameters() if "lora_" in name][-1]
    return Scores(batch, zeros + last_lora_weight.sum(), zeros, torch.zeros(len(zeros), policy.config.hidden_size))


def length_reward(completions: list[str], **_: Any) -> list[float]:
    return [len(completion) / 1000 for completion in completions]


def measure(method: str, options: argparse.Namespace, completions: Sequence[Completion], folder: Path) -> None:
    """Train one step at each world size, and print a line of the table for it."""
    # The first step warms up, and lacks some exchanges of the later ones.
    world_sizes = [max(options.world_sizes), *options.world_sizes]
    train_step = Trainer._train_step

    def decode_without_model(decoder: Sample, policy: Policy, context: Any, requests: Sequence[Request]) -> Any:
        return [completions[request.seed % len(completions)] for request in requests]

    def measured_step(trainer: Trainer, *arguments: Any) -> Any:
        step = trainer.progress.step
        if step == len(world_sizes):
            raise Measured
        world = SimulatedWorld(world_sizes[step], completions)
        gc.collect()  # or a full collection, which comes every few steps, would fall into some of the lines
        with ExitStack() as stack:
            stack.enter_context(patch.object(Policy, "score", score_without_model))
            stack.enter_context(patch.object(Sample, "decode", decode_without_model))
            stack.enter_context(world.in_place_of(trainer.ranks))
            started = time.process_time()
            snapshot = train_step(trainer, *arguments)
            seconds = time.process_time() - started - world.simulation_seconds
        if step > 0:
            print(
                f"| `{method}` | {world.size} | {world.planning_seconds:.2f} | {seconds:.2f} | {world.exchanges} "
                f"| {world.bytes_sent / 1e6:.2f} | {world.bytes_received / 1e6:.1f} |",
                flush=True,
            )
        return snapshot

    rng = random.Random(0)
    rows = [{"prompt": " ".join(rng.choices(WORDS, k=PROMPT_TOKENS))} for _ in range(options.prompts)]
    recipe = {
        "method": {"name": method, "num_generations": options.completions, **METHODS[method]},
        "model": {"name": str(folder / "model")},
        "data": {"train": Dataset.from_list(rows), "max_length": 1024},
        "decoder": {"max_new_tokens": max(COMPLETION_TOKENS)},
        "reward": length_reward,
        "train": {
            "global_batch_size": options.prompts,
            "micro_batch_tokens": MICRO_BATCH_TOKENS,
            "max_steps": len(world_sizes) + 1,
        },
        "output_dir": str(folder / method),
    }
    with patch.object(Trainer, "_train_step", measured_step), suppress(Measured):
        alignkit.train(recipe)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--world-sizes", nargs="+", type=int, default=[8, 64, 512])
    parser.add_argument("--prompts", type=int, default=512)
    parser.add_argument("--completions", type=int, default=16, help="for each prompt")
    options = parser.parse_args()
    num_completions = options.prompts * options.completions
    if any(size < 2 or num_completions % size for size in options.world_sizes):
        parser.error(f"each world size must be 2 or more, and divide the step's {num_completions} completions")

    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    completions = random_completions(num_completions)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"ALIGNKIT_CACHE": f"{folder}/cache", "ACCELERATE_USE_CPU": "true"}
        save_model(Path(folder, "model"))
        print(f"{hardware()}\n")
        print("| Method | Ranks | Planning, s | All overhead, s | Exchanges | Sent, MB | Received, MB |")
        print("|---|---|---|---|---|---|---|")
        for method in options.methods:
            measure(method, options, completions, Path(folder))


if __name__ == "__main__":
    main()
