"""A source's `weight`: how often its rows are seen, in which order, and where it is refused."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import alignkit
from alignkit import UserError
from alignkit.api.train import source_shares
from alignkit.config.source import Source, TrainingSource
from alignkit.data.ordering import mixed
from alignkit.data.sources import DatasetReader
from alignkit.data.step_batches import StepBatches
from tests.data.test_data import tokens
from tests.support import runs, tiny

SOURCES = st.lists(st.tuples(st.integers(1, 30), st.floats(0.01, 5)), min_size=1, max_size=3)


@pytest.fixture
def mixture(recipe):
    """An epoch has 5 of the 10 rows of one source, and 7 from the 3 rows of another."""
    small = tiny.write_rows("small.jsonl", tiny.pairs(3, seed=1))
    recipe["data"]["train"] = [{"path": recipe["data"]["train"], "weight": 0.5}, {"path": small, "weight": 7 / 3}]
    return recipe


def reader(rows, **options):
    return DatasetReader(TrainingSource(path=rows, **options), "train")


@given(SOURCES, st.integers(0, 99), st.integers(1, 40))
def test_each_row_is_seen_as_often_as_its_weight_says(sources, seed, num_prompts):
    sizes, weights = zip(*sources, strict=True)
    prompt_keys = np.arange(sum(sizes)) % num_prompts
    seen = np.zeros(sum(sizes), dtype=int)
    for epoch in range(4):
        counts = np.bincount(mixed(prompt_keys, sizes, weights, seed, epoch), minlength=sum(sizes))
        seen += counts
        ends = np.cumsum(sizes)
        for end, size, weight in zip(ends, sizes, weights, strict=True):
            own = counts[end - size : end]
            assert abs(own.sum() - size * weight) <= 0.5 or (own.sum() == 1 and size * weight < 1)
            assert set(own) <= {math.floor(weight), math.ceil(weight)}
            assert np.ptp(seen[end - size : end]) <= 1


def test_sources_are_spread_evenly_and_no_row_recurs_before_the_others_of_its_source_are_seen():
    order = mixed(np.arange(130), [120, 10], [1, 4], seed=0, epoch=0)
    assert all(3 <= (batch >= 120).sum() <= 5 for batch in order.reshape(-1, 16))
    passes = order[order >= 120].reshape(4, 10)
    assert all(sorted(one_pass) == list(range(120, 130)) for one_pass in passes)
    assert len({tuple(one_pass) for one_pass in passes}) == 4
    lone_row = mixed(np.arange(41), [40, 1], [1, 4], seed=0, epoch=0) == 40
    assert np.ptp(np.flatnonzero(lone_row)) >= 20


def test_rows_with_one_prompt_stay_together_unless_they_are_many():
    prompt_keys = np.concatenate([np.arange(12) // 3, np.full(40, 99)])
    order = mixed(prompt_keys, [12, 40], [2, 1], seed=0, epoch=0)
    places = np.flatnonzero(order < 12).reshape(-1, 3)
    assert all(np.ptp(bundle) == 2 and len(set(prompt_keys[order[bundle]])) == 1 for bundle in places)
    assert all(len(set(order[start : start + 16] < 12)) == 2 for start in range(0, 64, 16))


def test_the_order_follows_from_the_seed_and_the_epoch_and_never_changes():
    def order(seed, epoch):
        return mixed(np.arange(7), [4, 3], [0.5, 1.7], seed, epoch).tolist()

    assert order(0, 0) == [2, 6, 5, 4, 5, 3, 6]  # stored runs resume in this order
    assert order(0, 0) not in (order(1, 0), order(0, 1))


def test_weights_count_kept_rows_and_share_one_copy_of_the_tokens():
    first = [*tiny.pairs(4), {"prompt": "a", "chosen": "b", "rejected": "b"}]
    second = tiny.pairs(2, seed=1)
    plain = tokens(reader(first), reader(second))
    weighted = tokens(reader(first, weight=2), reader(second, weight=3))
    assert len(list(Path("cache/data").glob("*/groups.arrow"))) == 1
    assert len(weighted) == 6
    seen = Counter(group.prompt for batch in StepBatches(weighted, 4, 0).one_epoch() for group in batch.groups)
    assert [seen[group.prompt] for group in plain] == [2, 2, 2, 2, 3, 3]


def test_a_weight_of_one_changes_no_fingerprint():
    rows = tiny.pairs(2)
    unweighted = DatasetReader(Source(path=rows), "train").fingerprint
    assert reader(rows, weight=1).fingerprint == unweighted != reader(rows, weight=2).fingerprint


def test_a_weight_trains_like_repeated_rows_with_the_reference_cached_beforehand(recipe):
    first, second = tiny.pairs(3), tiny.pairs(2, seed=1)
    recipe["model"]["lora"] = None
    recipe["train"] |= {"global_batch_size": 9, "num_train_epochs": 2, "optim": "sgd", "learning_rate": 0.1}
    alignkit.train(recipe, {"data.train": [{"path": first}, {"path": second, "weight": 3}]})
    alignkit.train(recipe, {"data.train": {"path": first + 3 * second}, "output_dir": "repeated"})
    runs.assert_same_run("run", "repeated")
    assert runs.metrics("run")[1]["loss"] < math.log(2) - 1e-3


def test_a_weighted_run_resumes_exactly_and_only_with_its_weights(mixture):
    mixture["train"] |= {"num_train_epochs": 2, "save_steps": 1}
    mixture["data"]["eval"] = tiny.write_rows("held_out.jsonl", tiny.pairs(3, seed=2))
    summary = alignkit.train(mixture, {"output_dir": "whole"})
    assert (summary["steps"], summary["examples"], summary["eval_examples"]) == (6, 13, 3)
    with runs.stopped_after(5):
        alignkit.train(mixture)
    with pytest.raises(UserError, match=r"(?s)holds another run.*data\.train"):
        alignkit.train(mixture, ["data.train.1.weight=2"])
    alignkit.train("run")
    runs.assert_same_run("run", "whole", atol=1e-7)


def test_a_weighted_run_that_is_extended_equals_a_long_one(mixture):
    mixture["train"] |= {"num_train_epochs": 2, "lr_scheduler_type": "constant"}
    alignkit.train(mixture, {"output_dir": "long"})
    alignkit.train(mixture, {"train.num_train_epochs": 0.5})
    alignkit.train(mixture, extend=True)
    runs.assert_same_run("run", "long", atol=1e-7)


def test_check_shows_each_sources_share_of_rows_and_tokens(recipe, no_weights, monkeypatch):
    monkeypatch.setattr(source_shares, "SAMPLE_ROWS", 10)
    short, long = {"text": "a b"}, {"text": "a b c d e f g h"}
    sources = [{"path": [short] * 60, "weight": 0.5}, {"path": [long] * 2, "weight": 5}]
    report = alignkit.check(recipe, {"method": "sft", "data.train": sources})
    lengths = report.data["train"].lengths["both"]
    short_tokens, long_tokens = 30 * lengths[0], 10 * lengths[-1]
    figures = [(share.rows, share.epoch_rows, share.epoch_tokens) for share in report.data["train"].sources]
    assert figures == [(60, 30, short_tokens), (2, 10, long_tokens)]
    assert "10 steps of 4 rows" in report.plan
    line = f"2 5 10 25.0% {long_tokens / (short_tokens + long_tokens):.1%}"
    assert line in " ".join(str(report).split())


def test_a_source_with_no_row_left_is_reported(mixture, caplog):
    tiny.write_rows("small.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "b"}])
    (warning,) = alignkit.check(mixture).warnings
    assert "small.jsonl is left" in warning
    assert alignkit.train(mixture)["steps"] == 2
    assert warning in caplog.text


def test_a_column_or_a_turns_mark_called_weight_is_not_the_sources(recipe, no_weights):
    turns = [tiny.user("a"), tiny.assistant("b") | {"weight": 0}, tiny.user("c"), tiny.assistant("d")]
    source = {"path": [{"messages": turns, "weight": 9}], "weight": 2}
    report = alignkit.check(recipe, {"method": "sft", "data.train": source})
    assert report.data["train"].sources[0].epoch_rows == 2
    assert "⟦b" not in report.example and "⟦d" in report.example
    assert any("`weight`" in warning for warning in report.warnings)


@pytest.mark.parametrize("weight", ["0", "-1", ".nan", ".inf", "1e9", "true", "70%", "score", "[1,2]", "null"])
def test_a_bad_weight_is_refused(recipe, weight):
    with pytest.raises(UserError, match=r"data\.train\.0\.weight: (should|takes no)"):
        alignkit.train(recipe, [f"data.train.weight={weight}"])


def test_only_training_rows_take_a_weight(recipe, llama):
    source = {"path": recipe["data"]["train"], "weight": 2}
    commands = [
        lambda: alignkit.train(recipe, {"data.eval": source}),
        lambda: alignkit.prepare([source], out="prepared"),
        lambda: alignkit.eval([llama], source, out="evaluated"),
        lambda: alignkit.generate(llama, source),
    ]
    for command in commands:
        with pytest.raises(UserError, match=r"only a source of data\.train takes a `weight`"):
            command()


def test_a_list_of_rows_in_the_place_of_sources_gets_one_message_whose_advice_works(recipe):
    with pytest.raises(UserError, match="To pass these as rows") as error:
        alignkit.check(recipe, {"data.train": tiny.pairs(50)})
    assert len(str(error.value).splitlines()) <= 2
    assert alignkit.check(recipe, {"data.train": {"path": tiny.pairs(50)}})
