"""What users write with `alignkit.extend` gives the numbers of plain transformers, or of a built-in method."""

import ast
import pkgutil
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import alignkit
from alignkit import UserError, extend
from alignkit.core.batch import Batch
from alignkit.models import head
from tests.methods.test_likelihood import GROUPS, assert_same_loss, plain_passes, policy  # noqa: F401
from tests.support import pages, runs, tiny

#: With these, a step changes each weight by `learning_rate` times its gradient.
PLAIN_SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
#: Completions of uneven lengths, sampled at a temperature that matters.
DECODER = {"temperature": 0.7, "stop_strings": ["a", "s"], "max_new_tokens": 6}

HOOKS = """
import torch

from alignkit.extend import GRPO, PPO, RLOO, OnlineMethod, Update, generalized_advantages, whiten


class MonteCarloPPO(PPO):
    def compute_advantages(self, rewards, batch, run):
        return generalized_advantages(rewards, batch["old_values"], batch.lengths, gamma=1.0, lam=1.0)

    def policy_loss(self, log_ratio, advantages, batch):
        return -advantages * log_ratio.exp()


class WhitenedRLOO(RLOO):
    def compute_advantages(self, rewards, batch, run):
        return whiten(rewards)

    def policy_loss(self, log_ratio, advantages, batch):
        return advantages**2 * log_ratio.exp()


class Reduced(GRPO):
    def policy_loss(self, log_ratio, advantages, batch):
        return (-advantages * log_ratio).mean()


class Grouped(GRPO):
    def compute_advantages(self, rewards, batch, run):
        return rewards.view(-1, self.num_generations)


class WithReturns(PPO):
    def compute_advantages(self, rewards, batch, run):
        return rewards, rewards


class Stopping(OnlineMethod):
    def updates(self, batch, run):
        rollouts = run.sample(batch)
        run.log({name.replace("/", "_"): rollouts[name].mean() for name in ("rewards/count", "finished", "repetition")})
        run.stop("enough.")
        yield from ()
"""


@pytest.fixture(autouse=True)
def examples(isolated):
    pages.write_examples(".")
    Path("hooks.py").write_text(HOOKS)


def token_logp(model, group, temperature):
    logits = model(torch.tensor(group.sequences)).logits[0, len(group.prompt) - 1 : -1] / temperature
    return -F.cross_entropy(logits, torch.tensor(group.answers[0].tokens), reduction="none")


def sgd_step(model, loss):
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= PLAIN_SGD["learning_rate"] * parameter.grad
    model.zero_grad()


def assert_has_weights_of(run, model, start):
    expected = {name: parameter.detach() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(runs.weights(run), expected, atol=2e-5, rtol=0)
    assert (model.lm_head.weight - start.lm_head.weight).abs().max() > 1e-3, "too little was learnt to compare"


def test_the_online_method_equals_a_plain_loop(online, llama):
    method = {"name": "reinforce.py:Reinforce", "num_generations": 2, "beta": 0.3}
    train = PLAIN_SGD | {"max_steps": 2, "micro_batch_tokens": 40}
    with runs.recorded() as seen:
        alignkit.train(online, {"method": method, "model.lora": None, "decoder": DECODER, "train": train})

    model, reference = (AutoModelForCausalLM.from_pretrained(llama) for _ in range(2))
    baseline = 0.0
    for update, line in zip(seen.updates, runs.metrics("run"), strict=True):
        logp = torch.stack([token_logp(model, group, 0.7).sum() for group in update.batch.groups])
        reference_logp = torch.stack([token_logp(reference, group, 0.7).sum() for group in update.batch.groups])
        kl = (logp - reference_logp).detach()
        rewards = update.batch["reward"] - 0.3 * kl
        loss = (-(rewards - baseline) * logp).mean()
        assert (line["loss"], line["objective/kl"]) == pytest.approx((loss.item(), kl.mean().item()), abs=1e-3)
        sgd_step(model, loss)
        baseline = 0.9 * baseline + 0.1 * rewards.mean()
    assert_has_weights_of("run", model, reference)


def test_the_online_method_resumes_with_its_state_and_is_evaluated(online):
    options = {"method.name": "reinforce.py:Reinforce", "train.save_steps": 1, "data.eval": online["data"]["train"]}
    with runs.stopped_after(2):
        alignkit.train(online, options)
    summary = alignkit.train(online, options)
    alignkit.train(online, options | {"output_dir": "whole"})
    runs.assert_same_run("run", "whole")
    assert summary["eval"]["reward"]["count"] == 10
    assert summary["eval"]["kl"]["value"] != 0


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("reward=null", "needs one"),
        ("decoder.top_k=5", "own distribution"),
        ("method.max_kl=1", r"method\.max_kl: unknown key"),  # it would have no effect
    ],
)
def test_an_online_methods_recipe_is_checked(override, message, online, no_weights):
    with pytest.raises(UserError, match=message):
        alignkit.train(online, ["method.name=reinforce.py:Reinforce", override])


def test_an_online_method_reads_the_rollouts_fields_and_stops_the_run(online):
    summary = alignkit.train(online, {"method.name": "hooks.py:Stopping", "decoder": DECODER})
    assert (summary["steps"], summary["stop_reason"]) == (1, "enough.")
    (line,) = runs.metrics("run")
    assert line["rewards_count"] == line["reward"]
    assert (line["finished"], line["repetition"]) == (line["completions/stop_rate"], line["completions/repetition"])


@pytest.mark.parametrize("num_iterations", [1, 2])
def test_the_policy_loss_equals_a_plain_loop(num_iterations, online, llama):
    method = {"name": "variants.py:CISPO", "num_generations": 4, "num_iterations": num_iterations, "max_weight": 1.05}
    train = PLAIN_SGD | {"max_steps": 1, "micro_batch_tokens": 40}
    with runs.recorded() as seen:
        alignkit.train(online, {"method": method, "model.lora": None, "decoder": DECODER, "train": train})

    model, start = (AutoModelForCausalLM.from_pretrained(llama) for _ in range(2))
    batch = seen.updates[0].batch
    rewards = batch["reward"].view(-1, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    advantages = advantages.flatten().repeat_interleave(batch.lengths)
    old_logp = torch.cat([token_logp(start, group, 0.7) for group in batch.groups]).detach()
    for _ in range(num_iterations):
        logp = torch.cat([token_logp(model, group, 0.7) for group in batch.groups])
        ratio = (logp - old_logp).exp().detach()
        sgd_step(model, (-ratio.clamp(max=1.05) * advantages * logp).mean())
    assert (ratio > 1.05).any() == (num_iterations == 2)
    assert_has_weights_of("run", model, start)


def test_the_advantage_estimator_gives_rloos_advantages(online):
    def advantages(name, output_dir):
        with runs.recorded() as seen:
            method = {"name": name, "num_generations": 4, "beta": 0}
            alignkit.train(online, {"method": method, "train.max_steps": 1, "output_dir": output_dir})
        return seen.updates[0].batch["advantages"]

    expected = advantages("rloo", "built-in")
    torch.testing.assert_close(advantages("variants.py:LeaveOneOut", "run"), expected)
    assert expected.abs().max() > 0.5


def test_ppos_hooks_can_do_what_its_options_do(online):
    alignkit.train(online, {"method.name": "hooks.py:MonteCarloPPO"})
    alignkit.train(online, {"method": {"lam": 1, "cliprange": 1e9}, "output_dir": "built-in"})
    runs.assert_same_run("run", "built-in")
    assert max(line["policy/clipfrac_avg"] for line in runs.metrics("run")) > 0, "the default loss would be no other"


def test_rloos_hooks_take_whole_completions(online):
    method = {"name": "hooks.py:WhitenedRLOO", "num_generations": 4}
    alignkit.train(online, {"method": method, "train.max_steps": 1})
    # At a ratio of 1, this loss is the mean square of the advantages, which whitening has made 1.
    assert runs.metrics("run")[0]["loss"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Reduced", r"Reduced\.policy_loss returned the shape \[\]"),
        ("Grouped", r"Grouped\.compute_advantages returned the shape \[4, 8\].* here \[32\]"),
        ("WithReturns", r"WithReturns\.compute_advantages returned a tuple"),
    ],
)
def test_a_hooks_result_of_another_shape_is_refused(name, message, online):
    with pytest.raises(UserError, match=message):
        alignkit.train(online, {"method.name": f"hooks.py:{name}"})


def test_the_loss_on_the_distribution_equals_torchs_in_value_and_gradient(policy):  # noqa: F811
    batch = Batch(GROUPS)
    logp = dense_logp(policy, batch)
    entropy = torch.distributions.Categorical(logits=logp).entropy().mean()
    expected = F.cross_entropy(logp, batch.targets, label_smoothing=0.2) - 0.5 * entropy
    method = runpy.run_path("smoothed.py")["SmoothedSFT"](label_smoothing=0.2, entropy_coef=0.5)
    assert_same_loss(policy, batch, method.objective, expected)


def dense_logp(model, batch):
    rows = []
    for group, completion, logp, _ in plain_passes(model, batch):
        rows += [logp[len(group.prompt) + index - 1] for index in completion.scored]
    return torch.stack(rows)


def test_top_k_distillation_at_a_temperature_keeps_no_distribution_for_the_backward_pass(policy):  # noqa: F811
    batch = Batch(GROUPS)
    vocabulary = policy.config.vocab_size
    teacher_logp, teacher_ids = torch.randn(len(batch.targets), vocabulary).log_softmax(-1).topk(5)
    chunk_sizes = []

    def cross_entropy(logp, ids, teacher):
        chunk_sizes.append(len(logp))
        return -(teacher.exp() * logp.gather(1, ids)).sum(1)

    def objective(model, batch):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
            loss = model.map_distributions(batch, cross_entropy, teacher_ids, teacher_logp, temperature=2.0)
        assert saved and not any(vocabulary in tensor.shape for tensor in saved)
        return {"loss": extend.Loss(loss, extend.tokens)}

    student_logp = (dense_logp(policy, batch) / 2).log_softmax(-1)
    expected = -(teacher_logp.exp() * student_logp.gather(1, teacher_ids)).sum(1).mean()
    assert_same_loss(policy, batch, objective, expected)
    assert max(chunk_sizes) == head.CHUNK_LOGITS["cpu"] // vocabulary < len(batch.targets)


def test_tensors_that_are_not_per_token_are_refused(policy):  # noqa: F811
    batch = Batch(GROUPS)
    with pytest.raises(UserError, match=r"shape \[4\] for 20 tokens"):
        policy.map_distributions(batch, lambda logp, scores: logp[:, 0] * scores, batch.scores)
    with pytest.raises(UserError, match=r"returned the shape \[\]"):
        policy.map_distributions(batch, lambda logp: logp.mean())


def test_without_smoothing_the_loss_on_the_distribution_trains_and_evaluates_as_sft(recipe):
    recipe["data"]["eval"] = tiny.write_rows("held_out.jsonl", tiny.pairs(3, seed=1))
    method = {"name": "smoothed.py:SmoothedSFT", "label_smoothing": 0, "entropy_coef": 0}
    summary = alignkit.train(recipe, {"method": method})
    expected = alignkit.train(recipe, {"method": "sft", "output_dir": "sft"})
    runs.assert_same_run("run", "sft")
    assert summary["eval"]["loss"] == pytest.approx(expected["eval"]["loss"], abs=1e-4)


def alignkit_names(code):
    """The dotted names under `alignkit` that the code imports, or reads as attributes."""
    names = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
    return {name for name in names if name.startswith("alignkit.")}


def test_the_examples_use_public_names_only():
    public = {"alignkit.extend"}
    public.update(f"alignkit.{name}" for name in alignkit.__all__)
    public.update(f"alignkit.extend.{name}" for name in extend.__all__)
    sources = [path.read_text() for path in pages.ROOT.glob("examples/**/*.py")]
    used = set()
    for code in sources + pages.blocks("docs/extending.md", "python"):
        used |= alignkit_names(code)
    assert used - public == set()
    assert {"alignkit.train", "alignkit.extend.GRPO"} <= used


def test_the_names_that_the_released_demo_imports_still_work():
    reporting = pkgutil.resolve_name("alignkit.cli.console:reporting")
    shipped = pkgutil.resolve_name("alignkit.config.recipes:SHIPPED")
    describe = pkgutil.resolve_name("alignkit.hub.card:describe")
    with pytest.raises(SystemExit, match="2"), reporting():
        raise UserError("a fault")
    held_out = pages.ROOT / "recipes/demo/test.jsonl"
    assert (shipped / "demo/test.jsonl").read_bytes() == held_out.read_bytes()
    estimate = {"value": 0.5, "low": 0.25, "high": 0.75, "count": 8}
    assert describe(estimate) == "0.500 (95% interval 0.250 to 0.750, n = 8)"
