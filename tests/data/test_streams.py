"""An `IterableDataset` as a source."""

from collections import Counter
from itertools import count, islice
from pathlib import Path
from unittest.mock import patch

import datasets
import pytest
import torch

import alignkit
from alignkit import UserError
from alignkit.config.source import TrainingSource
from alignkit.core.ranks import Ranks
from alignkit.data import streamed_rows, tokenised
from alignkit.data.reading import streams
from alignkit.data.sources import DatasetReader
from alignkit.data.step_batches import StepBatches
from tests.data.test_data import SELECTOR, content, opened, tokens
from tests.support import runs, tiny

TIED = {"prompt": "a", "chosen": "b", "rejected": "b"}
FRESH = {"lora": None, "from_config": {"vocab_size": 300}}


def endless(seed=0, chat=True):
    for number in count():
        yield tiny.pairs(1, seed=1000 * seed + number, chat=chat)[0]


class Counted(torch.utils.data.IterableDataset):
    """Gives the rows of `rows()`, and counts how many were taken."""

    def __init__(self, rows=endless):
        self.rows, self.taken = rows, 0

    def __iter__(self):
        for row in self.rows():
            self.taken += 1
            yield row


def first_rows(stream, wanted, processes=1, **options):
    reader = DatasetReader(TrainingSource(path=stream, **options), "train")
    folder = streamed_rows.tokenise_stream(reader, SELECTOR, wanted, 0.5, processes)
    return streamed_rows.StreamedRows(folder, wanted)


@pytest.fixture
def streamed(recipe):
    recipe["data"]["train"] = datasets.IterableDataset.from_generator(endless)
    recipe["train"] |= {"max_steps": 3, "save_steps": 1, "lr_scheduler_type": "constant"}
    return recipe


def test_an_endless_stream_trains_like_its_first_rows_in_their_order(streamed):
    held_out = datasets.IterableDataset.from_generator(endless, gen_kwargs={"seed": 1}).take(3)
    streamed["model"]["lora"] = None  # so the reference model's figures are all computed before the first step
    streamed["train"] |= {"optim": "sgd", "learning_rate": 0.1}
    summary = alignkit.train(streamed, {"data.eval": held_out})
    as_lists = {"data.train": {"path": list(islice(endless(), 12))}, "data.eval": {"path": list(held_out)}}
    with patch.object(StepBatches, "_shuffle", lambda self, epoch: range(len(self.data))):
        expected = alignkit.train(streamed, as_lists | {"output_dir": "listed"})
    runs.assert_same_run("run", "listed")
    assert (summary["examples"], summary["eval_examples"]) == (12, 3)
    assert summary["eval"]["loss"] == pytest.approx(expected["eval"]["loss"], abs=1e-5)


@pytest.mark.parametrize("chat", [True, False])
def test_only_the_rows_of_the_steps_are_read_and_dropped_ones_are_made_up_for(streamed, chat):
    stream = Counted(lambda: (TIED if number % 4 == 1 else row for number, row in enumerate(endless(chat=chat))))
    with runs.recorded() as seen:
        summary = alignkit.train(streamed, {"data.train": stream})
    assert [len(update.batch) for update in seen.updates] == [4, 4, 4]
    assert (stream.taken, summary["dropped"]) == (16, {"identical_answers": 4})


def test_rows_are_held_a_few_chunks_at_a_time_and_parallel_tokens_are_the_same(monkeypatch):
    monkeypatch.setattr(tokenised, "CHUNK_ROWS", 4)
    stream = Counted()
    taken_by_chunk = []
    digests = streamed_rows._row_digests
    monkeypatch.setattr(streamed_rows, "_row_digests", lambda c: taken_by_chunk.append(stream.taken) or digests(c))
    rows = first_rows(stream, 60, processes=2)
    assert max(taken - 4 * written for written, taken in enumerate(taken_by_chunk)) <= 20
    assert content(rows) == content(tokens(opened(list(islice(endless(), 60)))))


def test_a_stream_that_ends_early_is_repeated_like_a_dataset():
    rows = tiny.pairs(10)
    batches = StepBatches(first_rows(Counted(lambda: rows), 24), 4, seed=0)
    of_dataset = StepBatches(tokens(opened(rows)), 4, seed=0)
    assert [len(batches[step]) for step in range(6)] == [4, 4, 2, 4, 4, 2]
    assert [group for batch in batches.one_epoch() for group in batch.groups] == list(of_dataset.data)
    assert all(batches[step].groups == of_dataset[step].groups for step in range(3, 6))


def test_a_longer_reading_starts_as_a_shorter_one_unless_the_stream_has_changed_or_grown():
    rows = tiny.pairs(10)
    longer = first_rows(Counted(lambda: rows), 20)
    assert longer.starts_as(first_rows(Counted(lambda: rows), 4).fingerprint)
    assert longer.starts_as(first_rows(Counted(lambda: rows), 12).fingerprint)
    assert not longer.starts_as(first_rows(Counted(lambda: rows[::-1]), 10).fingerprint)
    assert not longer.starts_as(first_rows(Counted(lambda: rows[:6]), 8).fingerprint)


def test_a_stream_resumes_exactly_and_another_is_noticed(streamed):
    other = {"data.train": Counted(lambda: endless(seed=1))}
    alignkit.train(streamed, {"output_dir": "whole"})
    with runs.stopped_after(3):
        alignkit.train(streamed)
    with pytest.raises(UserError, match="began on other rows than the IterableDataset"):
        alignkit.train(streamed, other)
    assert "tokens_changed" not in alignkit.train(streamed)
    runs.assert_same_run("run", "whole", atol=1e-7)

    assert alignkit.train(streamed)["steps"] == 3
    with pytest.raises(UserError, match="began on other rows"):
        alignkit.train(streamed, other)


def test_an_extended_stream_equals_a_long_one_even_if_later_rows_bring_new_tokens(streamed):
    def plain_then_chat():
        yield from tiny.pairs(4, chat=False)
        yield from endless()

    streamed["data"]["train"] = Counted(plain_then_chat)
    streamed["model"] |= {"name": tiny.save_model("base", template=None), "chat_template": tiny.TEMPLATE}
    streamed["method"] = "sft"
    alignkit.train(streamed, {"output_dir": "long"})
    assert any("trainable_tokens" in name for name in runs.weights("long"))
    alignkit.train(streamed, {"train.max_steps": 1})
    with pytest.raises(UserError, match="began on other rows"):
        alignkit.train(streamed, {"data.train": Counted()}, extend=True)
    assert runs.summary("run")["steps"] == 1
    assert "tokens_changed" not in alignkit.train(streamed, extend=True)
    runs.assert_same_run("run", "long", atol=1e-7)


def test_a_changed_column_of_a_reward_is_noticed_and_may_be_allowed(online):
    def prompts(solution):
        return Counted(lambda: ({"prompt": row["prompt"], "solution": solution} for row in endless()))

    online["train"] |= {"max_steps": 2, "save_steps": 1}
    with runs.stopped_after(2):
        alignkit.train(online, {"data.train": prompts("a")})
    with pytest.raises(UserError, match="began on other rows"):
        alignkit.train(online, {"data.train": prompts("b")})
    assert alignkit.train(online, {"data.train": prompts("b"), "data.allow_changed_tokens": True})["tokens_changed"]


def test_with_max_rows_a_stream_is_a_dataset_that_is_read_once(recipe):
    stream = Counted()
    sources = [{"path": stream, "max_rows": 3, "weight": 2}, recipe["data"]["train"]]
    with runs.recorded() as seen:
        assert alignkit.train(recipe, {"data.train": sources})["steps"] == 4
    origins = Counter(group.origin for update in seen.updates for group in update.batch.groups)
    assert sorted(origins.values()) == 10 * [1] + 3 * [2]
    assert stream.taken == 3


def test_check_and_prefetch_read_the_start_of_a_stream(streamed, no_weights, monkeypatch):
    monkeypatch.setattr("alignkit.api.train.checking.SAMPLE_ROWS", 8)
    stream = Counted()
    report = str(alignkit.check(streamed, {"data.train": stream, "train.max_steps": 10**9}))
    assert "the first 8 rows of a stream" in report and f"{10**9} steps" in report
    assert stream.taken == 8
    assert alignkit.prefetch(streamed)["rows"] == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (lambda stream: {"data.train": stream, "train.max_steps": None}, r"train\.max_steps: is required"),
        (lambda stream: {"data.train": [stream, "pairs.jsonl"]}, "interleave_datasets"),
        (lambda stream: {"data.train": {"path": stream, "weight": 2}}, "cannot be weighted"),
        (lambda stream: {"data.train": iter(stream)}, "from_generator"),
        (lambda stream: {"data.train": stream, "model": FRESH}, "a new tokenizer"),
    ],
)
def test_what_needs_a_streams_end_is_refused_before_a_row_is_read(streamed, no_weights, overrides, message):
    stream = Counted()
    with pytest.raises(UserError, match=message):
        alignkit.train(streamed, overrides(stream))
    assert stream.taken == 0


def test_a_stream_that_gives_nothing_usable_is_refused_and_not_read_for_ever(streamed, no_weights, monkeypatch):
    def repeating(row, first=()):
        return Counted(lambda: (first[number] if number < len(first) else row for number in count()))

    monkeypatch.setattr(streams, "ROW_LIMIT", 50)
    cases = {
        "has no rows": {"data.train": Counted(list)},
        "50 consecutive rows .* identical_answers": {"data.train": repeating(TIED, first=tiny.pairs(5))},
        "gave nothing to train on": {"data.train": {"path": repeating(TIED), "where": "prompt == 'z'"}},
        "so they need `max_rows`": {"data.train": repeating({"prompt": "a", "completion": "b", "score": 1})},
        "row 3: a row is a mapping": {"data.train": repeating("text", first=tiny.pairs(2))},
        "more than 50 rows": {"data.eval": Counted()},
    }
    for message, overrides in cases.items():
        with pytest.raises(UserError, match=message):
            alignkit.train(streamed, overrides)
    assert not Path("run").exists()


def test_a_rank_with_another_cache_is_sent_the_rows(monkeypatch, tmp_path):
    class Recording(Ranks):
        """The main rank, whose results are kept for a second one."""

        def gather(self, value):
            return [True, False]

        def on_main(self, work):
            sent.append(work())
            return sent[-1]

    class Receiving(Recording):
        rank = 1

        def on_main(self, work):
            return sent.pop(0)

    sent = []
    monkeypatch.setattr(streamed_rows, "_BLOCK_BYTES", 1000)
    rows = first_rows(Counted(), 8)
    name = rows._folder.name
    streamed_rows.share_with_ranks(name, Recording())
    monkeypatch.setenv("ALIGNKIT_CACHE", str(tmp_path / "other_node"))
    folder = streamed_rows.share_with_ranks(name, Receiving())
    assert folder.is_relative_to(tmp_path / "other_node") and not sent
    assert list(streamed_rows.StreamedRows(folder, 8)) == list(rows)
