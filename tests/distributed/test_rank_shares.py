"""A rank's work and messages follow its share of a step. The ranks here are threads, which count what they send."""

import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from alignkit import UserError
from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.core.ranks import Ranks
from alignkit.core.term_exchange import TermSums
from alignkit.core.terms import Loss, Term, answers, pairs, rows, tokens
from alignkit.models import runner
from alignkit.models.packing import microbatches
from alignkit.models.packing.layout import tree_size
from alignkit.models.packing.microbatches import plan
from alignkit.models.runner import Host, ModelRunner


class ThreadRank(Ranks):
    def __init__(self, rank, messages, barrier):
        self.rank, self.size = rank, len(messages)
        self._messages, self._barrier = messages, barrier
        self.pickled, self.tensor_bytes = [], []

    def gather(self, value):
        self.pickled.append(value)
        return [pickle.loads(message) for message in self._exchange(pickle.dumps(value))]

    def all_gather(self, values):
        self.tensor_bytes.append(values.nbytes)
        return list(torch.stack(self._exchange(values)))  # this fails unless the shapes agree, as a backend would

    def all_reduce(self, values):
        return sum(self.all_gather(values))

    def _exchange(self, message):
        self._messages[self.rank] = message
        self._barrier.wait()
        messages = list(self._messages)
        self._barrier.wait()
        return messages


def on_ranks(size, work):
    """Each rank's result of `work(ranks)`, or its `UserError`."""
    messages, barrier = [None] * size, threading.Barrier(size, timeout=60)

    def run(rank):
        try:
            return work(ThreadRank(rank, messages, barrier))
        except UserError as error:
            return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


class NoModel:
    packed = True
    device = torch.device("cpu")


class ModellessRunner(ModelRunner):
    def __init__(self, ranks, budget, lockstep=False):
        self.network, self.ranks, self.budget = NoModel(), ranks, budget
        self.host = Host(self.network)
        self.host.lockstep = lockstep
        self.passes = 0

    def call(self, function, *args):
        self.passes += 1
        return function(self.network, *args)


def random_groups(count, seed=0):
    """Rows that share prompts, with masked tokens, and with none to three pairs."""
    rng = random.Random(seed)
    groups = []
    for index in range(count):
        completions = []
        for _ in range(rng.randint(1, 3)):
            token_ids = tuple(rng.choices(range(50), k=rng.randint(2, 9)))
            completions.append(Answer(token_ids, rng.choice([None, (1,)]), score=rng.randint(0, 2)))
        groups.append(Group((rng.randrange(4),) * 5, tuple(completions), f"line {index}"))
    return groups


def objective(model, batch):
    targets = batch.targets.float()
    return {
        "loss": Loss(targets + batch.positions, tokens),
        "wide": Term(torch.stack([batch.sum(targets), batch.scores], dim=1), answers),
        "margin": Term(batch.margins(batch.sum(targets)), pairs),
        "is_odd": Term(batch.targets % 2 == 1, tokens, over=rows),
    }


def sum_on_rank(ranks, batch, objective, budget=30):
    sums = TermSums(batch, ranks)
    for indices, is_counted in ModellessRunner(ranks, budget)._micro_batches(batch):
        sums.add(indices, objective(None, batch.select(indices)), is_counted)
    return sums


@pytest.mark.parametrize(("size", "num_rows"), [(1, 20), (3, 20), (5, 2)])
@pytest.mark.parametrize("lockstep", [False, True])
def test_every_rank_measures_what_one_pass_over_the_batch_gives(size, num_rows, lockstep):
    expected = objective(None, Batch(random_groups(num_rows)))

    def measure(ranks):
        model_runner = ModellessRunner(ranks, 30, lockstep)
        return model_runner.measure(Batch(random_groups(num_rows)), objective), model_runner

    results = on_ranks(size, measure)
    for terms, model_runner in results:
        assert list(terms) == list(expected)
        for name, term in expected.items():
            assert torch.equal(terms[name].values, term.values.float())
            assert (terms[name].per, terms[name].over, terms[name].weight) == (term.per, term.over, term.weight)
        assert not model_runner.ranks.pickled
    if lockstep:
        assert len({model_runner.passes for _, model_runner in results}) == 1


def test_a_rank_sends_only_its_share_of_the_measured_values():
    batch = Batch([Group((index,), (Answer((7,) * 100),)) for index in range(40)])

    def measure(ranks):
        ModellessRunner(ranks, 300).compute(batch, lambda model, micro_batch: micro_batch.targets, tokens)
        return ranks.tensor_bytes

    # Whether memory ran out, the terms' checksum, and a quarter of 4000 values.
    assert on_ranks(4, measure) == [[8, 16, 4 * 1000]] * 4


@pytest.mark.parametrize("num_rows", [2, 20, 200])
def test_training_exchanges_one_number_for_each_term_however_large_the_batch(num_rows):
    expected = objective(None, Batch(random_groups(num_rows)))

    def train(ranks):
        return sum_on_rank(ranks, Batch(random_groups(num_rows)), objective).all_reduce(), ranks

    for totals, ranks in on_ranks(3, train):
        assert {name: total.values.item() for name, total in totals.items()} == {
            name: term.values.sum().item() for name, term in expected.items()
        }
        assert (ranks.pickled, ranks.tensor_bytes) == ([], [16, 8 * len(expected)])


def test_all_ranks_learn_which_rows_have_no_finite_loss():
    poison = torch.zeros(20).index_put((torch.tensor([3, 17]),), torch.tensor([torch.nan, torch.inf]))

    def poisoned(model, batch):
        logged_only = Term(torch.full((len(batch),), torch.nan), rows)
        return {"loss": Loss(batch.spread(batch["poison"][batch.owners]), tokens), "logged": logged_only}

    def train(ranks):
        sums = sum_on_rank(ranks, Batch(random_groups(20)).attach(rows, poison=poison), poisoned)
        assert not sums.all_reduce()["loss"].values.isfinite()
        return sums.rows_without_finite_loss()

    assert on_ranks(3, train) == [[3, 17]] * 3


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("odd_one", [{"other": Term(torch.ones(1), rows)}, {"usual": Term(torch.ones(1, 2), rows)}])
def test_terms_that_differ_between_micro_batches_are_refused_on_all_ranks(size, odd_one):
    batch = Batch([Group((index,), (Answer((7,) * 20),)) for index in range(6)])

    def changing(model, micro_batch):
        return odd_one if micro_batch.groups[0].prompt == (4,) else {"usual": Term(torch.ones(1), rows)}

    measured = on_ranks(size, lambda ranks: ModellessRunner(ranks, 30).measure(batch, changing))
    summed = on_ranks(size, lambda ranks: sum_on_rank(ranks, batch, changing).all_reduce())
    for error in measured + summed:
        assert "Return the same terms for every micro-batch" in str(error)


def test_passes_over_the_same_rows_share_a_plan_until_the_budget_changes():
    batch = Batch(random_groups(20))
    with_field = batch.attach(rows, index=torch.arange(20))
    model_runner = ModellessRunner(Ranks(), 10_000)
    with patch.object(runner, "plan", wraps=plan) as planning:
        for same_rows in (batch, with_field, with_field.without_fields(), with_field.select(range(20))):
            model_runner.measure(same_rows, objective)
        assert (planning.call_count, model_runner.passes) == (1, 4)

        model_runner.budget = 30
        assert len(model_runner._micro_batches(batch)) > 1
        reversed_rows = with_field.select(range(19, -1, -1))
        indices = model_runner.compute(reversed_rows, lambda model, micro_batch: micro_batch["index"], rows)
        assert indices.tolist() == list(range(19, -1, -1))
        assert planning.call_count == 3


def test_planning_compares_a_completion_with_two_others_at_most():
    rng = random.Random(0)
    groups = [Group((1, 2, 3), (Answer(tuple(rng.choices(range(9), k=8))),)) for _ in range(500)]
    with patch.object(microbatches, "common_prefix_length", wraps=microbatches.common_prefix_length) as comparing:
        assert plan(groups, 100_000, True) == [[list(range(500))]]
    assert comparing.call_count <= 2 * 500


completions = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple), min_size=1, max_size=3)


@given(st.lists(completions, min_size=2, max_size=6), st.booleans())
def test_rows_of_one_prompt_share_a_pass_exactly_when_they_fit(completions_by_row, packed):
    groups = [Group((9, 9), tuple(map(Answer, row))) for row in completions_by_row]
    sequences = {sequence for group in groups for sequence in group.sequences}
    cost = tree_size(sequences) if packed else len(sequences) * max(map(len, sequences))
    assert plan(groups, cost, packed) == [[list(range(len(groups)))]]

    def cost_alone(group):
        return tree_size(group.sequences) if packed else len(set(group.sequences)) * max(map(len, group.sequences))

    if max(map(cost_alone, groups)) < cost:
        assert len(plan(groups, cost - 1, packed)[0]) > 1


@settings(max_examples=30)
@given(st.lists(st.integers(-12, 11), max_size=15))
def test_selected_rows_keep_their_own_values(indices):
    batch = Batch(random_groups(12))
    batch = batch.attach(tokens, ids=batch.targets).attach(pairs, margins=batch.margins(batch.scores))
    selected = batch.select(indices)
    assert torch.equal(selected["ids"], selected.targets)
    assert torch.equal(selected["margins"], selected.margins(selected.scores))
    assert selected.positions.tolist() == [i for answer in selected.answers for i in range(len(answer.scored))]


def test_a_field_in_the_wrong_unit_is_refused():
    batch = Batch(random_groups(3))
    with pytest.raises(UserError, match=r"field `ids` has the shape .* the batch has 3 rows"):
        batch.attach(rows, ids=batch.targets).select([0])


@pytest.mark.parametrize("count", [0, 2, 10])
def test_map_gives_each_item_to_one_rank_and_all_results_to_all(count):
    results_by_rank = on_ranks(3, lambda ranks: ranks.map(lambda number: (number, ranks.rank), range(count)))
    for results in results_by_rank:
        assert [item for item, _ in results] == list(range(count))
        assert all([rank for _, rank in results].count(rank) <= count // 3 + 1 for rank in range(3))


def test_map_raises_the_first_error_on_all_ranks():
    def refuse_large(item):
        if item > 4:
            raise UserError(f"item {item}")

    assert [str(error) for error in on_ranks(3, lambda ranks: ranks.map(refuse_large, range(9)))] == ["item 5"] * 3
