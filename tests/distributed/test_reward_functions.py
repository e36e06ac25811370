"""Reward functions that are spread over the ranks. `test_hangs.py` also trains with one on two real processes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from threading import Barrier

import pytest

import alignkit
from alignkit import UserError
from alignkit.config.schema import Reward
from alignkit.core.ranks import Ranks
from alignkit.data.conversation import Message
from alignkit.rewards.combined import Rewards
from alignkit.rewards.scorer import RewardInput
from tests.support import runs, tiny
from tests.support.launching import CONFIGS, accelerate, started


class ThreadRank(Ranks):
    """One of several ranks that are threads."""

    def __init__(self, rank, barrier, values):
        self.rank, self.size, self._barrier, self._values = rank, barrier.parties, barrier, values

    def gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait()
        gathered = list(self._values)
        self._barrier.wait()
        return gathered

    def on_main(self, work):
        return self.gather(work() if self.is_main else None)[0]


def on_ranks(size, option, samples):
    """Each rank's future of the total rewards."""
    barrier, values = Barrier(size, timeout=60), [None] * size

    def score(rank):
        rewards = Rewards([option])
        rewards.connect(None, ThreadRank(rank, barrier, values))
        return rewards(samples).total.tolist()

    with ThreadPoolExecutor(size) as pool:
        return [pool.submit(score, rank) for rank in range(size)]


def step_of(prompts, generations):
    samples = []
    for number in range(prompts):
        row = {"prompt": "the same", "number": number}
        for index in range(generations):
            samples.append(RewardInput(row, Message(role="assistant", content="text"), (index,), f"line {number}"))
    return samples


@pytest.mark.parametrize("seed", range(8))
def test_every_prompt_is_scored_once_with_all_its_completions(seed):
    random = Random(seed)
    size, prompts, generations = random.randint(2, 6), random.randint(1, 9), random.randint(1, 4)
    calls = []

    def needs_its_group(number, completion_ids):
        calls.append(number)
        return [100 * n + 10 * number.count(n) + ids[0] for n, ids in zip(number, completion_ids, strict=True)]

    results = on_ranks(size, Reward(source=needs_its_group, distributed=True), step_of(prompts, generations))
    expected = [100 * n + 10 * generations + index for n in range(prompts) for index in range(generations)]
    assert [result.result() for result in results] == [expected] * size
    assert len(calls) == min(size, prompts) and sum(map(len, calls)) == prompts * generations
    assert max(map(len, calls)) - min(map(len, calls)) <= generations


def test_by_default_a_function_runs_once_and_sees_the_whole_step():
    calls = []

    def once(number):
        calls.append(number)
        return number

    assert on_ranks(3, Reward(source=once), step_of(3, 2))[2].result() == [0, 0, 1, 1, 2, 2]
    assert calls == [[0, 0, 1, 1, 2, 2]]


def test_an_error_on_the_last_rank_is_raised_on_all_with_its_row():
    option = Reward(source=lambda number: [1 / (n - 5) for n in number], distributed=True)
    for result in on_ranks(3, option, step_of(6, 2)):
        with pytest.raises(UserError, match=r"raised ZeroDivisionError.* of line 5"):
            result.result()


def test_the_option_is_refused_for_a_reward_model(online, llama, no_weights):
    with pytest.raises(UserError, match="`distributed` is for functions"):
        alignkit.train(online | {"reward": {"source": llama, "distributed": True}})


@pytest.mark.distributed
@pytest.mark.slow
def test_an_error_on_the_second_rank_ends_the_launch_with_its_row(online):
    Path("bad.py").write_text(
        "import os\ndef bad(number):\n    return [1 / (os.environ['RANK'] == '0') for _ in number]\n"
    )
    online["data"]["train"] = tiny.write_rows("rows.jsonl", [{"prompt": "red", "number": n} for n in range(4)])
    runs.write_recipe("recipe.yaml", online | {"reward": {"source": "bad.py:bad", "distributed": True}})
    with started(accelerate(CONFIGS / "ddp.yaml", "-m", "alignkit", "train", "recipe.yaml")) as launcher:
        assert launcher.finish() != 0
        (error,) = [line for line in launcher.log().splitlines() if line.startswith("error: ")]
    assert "`bad` raised ZeroDivisionError" in error and "rows.jsonl, line " in error
