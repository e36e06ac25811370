"""Mistakes in a user's own method get a message that names them."""

import textwrap
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import alignkit
from alignkit import UserError
from tests.support import runs, tiny

METHOD = """
import torch
from alignkit.extend import *

class Mine(Method):
    @property
    def rows(self):
        return RowNeeds(("preference",), answers="best")

    def updates(self, batch, run):
        {updates}

    def objective(self, model, batch):
        logp = model.score(batch).token_logp
        return {objective}
"""
UPDATE = "yield Update(run.policy, batch, self.objective)"
LOSS = '{"loss": Loss(-logp, tokens)}'


def train(recipe, updates=UPDATE, objective=LOSS, more="", **overrides):
    code = METHOD.format(updates=updates, objective=objective) + textwrap.indent(textwrap.dedent(more), "    ")
    Path("mine.py").write_text(code)
    return alignkit.train(recipe, {"method": "mine.py:Mine", **overrides})


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ("-logp", "returned a Tensor"),
        ('{"nll": -logp}', r"`nll` should be Loss\(tensor, unit\)"),
        ('{"nll": Loss(-logp.mean(), tokens)}', r"`nll` has the shape \[\].* take no mean"),
        ('{"nll": Loss(-logp, answers)}', r"`nll` has the shape \[\d+\], and its micro-batch has 4 answers"),
        ('{"nll": Loss(-logp, "tokens")}', "The unit of `nll`"),
        ('{"nll": Term(-logp, tokens)}', "no `Loss`"),
        ('{"nll": Loss(-logp.detach(), tokens)}', "`nll` has no gradient"),
    ],
)
def test_a_faulty_objective_is_refused(recipe, objective, message):
    with pytest.raises(UserError, match=message):
        train(recipe, objective=objective)


@pytest.mark.parametrize(
    ("updates", "message"),
    [
        (UPDATE.replace("yield", "return"), "should `yield` each Update"),
        (f"run.sample(batch); {UPDATE}", "Derive the method from `OnlineMethod`"),
        (f"run.state['mean'] = torch.ones(()); {UPDATE}", r"run.state\['mean'\] is no JSON value"),
    ],
)
def test_faulty_updates_are_refused(recipe, updates, message):
    with pytest.raises(UserError, match=message):
        train(recipe, updates)


def test_a_reference_model_that_is_gone_names_what_keeps_it(recipe):
    with pytest.raises(UserError, match=r"`reference_batches`.*`needs_reference`"):
        train(recipe, f"run.reference.logp(batch); {UPDATE}", **{"model.lora": None})


def test_a_broadcast_loss_is_warned_of_once(recipe, caplog):
    train(recipe, objective='{"nll": Loss(-logp * torch.ones(len(logp), 1), tokens)}')
    assert len([message for message in caplog.messages if "broadcast against each other" in message]) == 1


@pytest.mark.parametrize(
    ("change", "is_warned"),
    [({}, False), ({"updates": "yield from ()"}, True), ({"objective": '{"nll": Loss(0 * logp, tokens)}'}, True)],
)
def test_a_run_without_any_gradient_says_so(recipe, caplog, change, is_warned):
    train(recipe, **change)
    assert ("No step had a gradient" in caplog.text) == is_warned


@pytest.mark.parametrize(("name", "is_warned"), [("compute_advantage", True), ("compute_advantages", False)])
def test_a_misspelt_hook_is_warned_of(online, caplog, name, is_warned):
    hook = f"def {name}(self, rewards, batch, run): return rewards"
    Path("mine.py").write_text(f"from alignkit.extend import GRPO\nclass Mine(GRPO):\n    {hook}\n")
    alignkit.check(online, {"method": "mine.py:Mine"})
    assert ("Did you mean `compute_advantages`?" in caplog.text) == is_warned


def test_an_evaluation_leaves_the_state_as_it_was(recipe):
    counting = "run.state['calls'] = run.state.get('calls', 0) + 1; run.log({'calls': run.state['calls']})"
    held_out = {"data.eval": tiny.write_rows("held_out.jsonl", tiny.pairs(3, seed=1)), "train.eval_steps": 1}
    train(recipe, f"{counting}; {UPDATE}", **held_out)
    assert [line["calls"] for line in runs.metrics("run")] == [1, 2, 3]


@pytest.mark.parametrize("lora", [{"r": 4}, None])
def test_the_reference_model_gives_its_top_tokens_as_integers(recipe, llama, lora):
    top_ids = """
        @property
        def needs_reference(self):
            return True

        def top_ids(self, model, batch):
            return model.map_distributions(batch, lambda logp: logp.topk(2).indices)
    """
    updates = f"batch = batch.attach(tokens, ids=run.reference.compute(batch, self.top_ids, per=tokens)); {UPDATE}"
    with runs.recorded() as seen:
        train(recipe, updates, more=top_ids, **{"model.lora": lora})

    batch = seen.updates[-1].batch
    group = batch.groups[0]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(llama)(torch.tensor(group.sequences)).logits[0]
    expected = logits[len(group.prompt) - 1 : -1][list(group.answers[0].scored)].topk(2).indices
    assert batch["ids"].dtype == torch.long
    assert torch.equal(batch["ids"][: len(expected)], expected)
