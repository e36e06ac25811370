"""Each method's loss and LoRA gradients against TRL's trainer, on the same rows and the same weights."""

from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    RewardConfig,
    RewardTrainer,
    RLOOConfig,
    RLOOTrainer,
    SFTConfig,
    SFTTrainer,
)
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import alignkit
from alignkit.data.step_batches import StepBatches
from alignkit.distributed.strategies.strategy import Strategy
from alignkit.engine.run import Run
from alignkit.models import adapters
from tests.support import runs, tiny

ROWS = 6
LORA = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}


def displace(model):
    """Random B matrices: the policy differs from its reference, and every LoRA gradient is non-zero."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        if "lora_" in name or ".modules_to_save." in name:
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.05)


def ours(folder, rows, method, **extra):
    gradients, step = {}, Strategy.step

    def record(self, learning_rate):
        gradients.update({name.removeprefix("model."): p.grad.clone() for name, p in self.trainable.items()})
        return step(self, learning_rate)

    with (
        patch.object(adapters, "seed_adapter", lambda model, seed: displace(model)),
        patch.object(Strategy, "step", record),
        patch.object(StepBatches, "_shuffle", lambda self, epoch: range(len(self.data))),
    ):
        recipe = {"method": method, "model": {"name": folder, "lora": LORA, "dtype": "float32"}, "output_dir": "run"}
        alignkit.train(recipe | extra | {"data": {"train": {"path": rows}}, "train": {"micro_batch_tokens": 90}})
    return runs.metrics("run")[0], gradients


def theirs(folder, rows, trainer_class, config_class, inputs=None, arguments=None, **options):
    options = {"per_device_train_batch_size": ROWS, "activation_checkpointing": False} | options
    config = config_class("trl", use_cpu=True, bf16=False, report_to="none", **options)
    tokenizer, task = tiny.tokenizer(), "CAUSAL_LM"
    if trainer_class is RewardTrainer:
        tokenizer.pad_token, task = "<pad>", "SEQ_CLS"
        model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
    with patch.object(Dataset, "shuffle", lambda self, **_: self):
        trainer = trainer_class(
            model=model,
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type=task, **LORA),
            **arguments or {},
        )
    displace(trainer.model)
    trainer.model.train()
    batch = inputs(trainer) if inputs else trainer.data_collator(list(trainer.train_dataset))
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    logged = {name: values[-1] for name, values in getattr(trainer, "_metrics", {}).get("train", {}).items()}
    gradients = {name: p.grad for name, p in trainer.model.named_parameters() if p.requires_grad}
    return logged | {"loss": loss.item()}, gradients


def assert_agree(actual, expected, names=()):
    for name in ("loss", *names):
        assert actual[0][name] == pytest.approx(expected[0][name], abs=1e-4, rel=1e-6), name
    assert min(gradient.abs().max() for gradient in expected[1].values()) > 1e-3
    torch.testing.assert_close(actual[1], expected[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("chat", [True, False], ids=["chat", "plain"])
@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": ["sigmoid"], "beta": 0.3},
        {"loss_type": ["hinge"], "beta": 0.3},
        {"loss_type": ["ipo"], "beta": 0.5},
        {"loss_type": ["robust"], "label_smoothing": 0.2},
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.4]},
    ],
    ids=lambda options: "+".join(options["loss_type"]),
)
def test_dpo(options, chat, llama):
    rows = tiny.pairs(ROWS, chat=chat)
    names = ["rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies", "logps/chosen"]
    assert_agree(
        ours(llama, rows, {"name": "dpo", **options}), theirs(llama, rows, DPOTrainer, DPOConfig, **options), names
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_simpo(smoothing, llama):
    # Plain rows, here and for ORPO: these two trainers put EOS after the end of a rendered turn as well.
    rows, options = tiny.pairs(ROWS, chat=False), {"beta": 2.0, "simpo_gamma": 0.7, "label_smoothing": smoothing}
    expected = theirs(llama, rows, CPOTrainer, CPOConfig, loss_type="simpo", cpo_alpha=0.0, **options)
    assert_agree(ours(llama, rows, {"name": "simpo", **options}), expected)


def test_orpo(llama):
    rows = tiny.pairs(ROWS, chat=False)
    assert_agree(
        ours(llama, rows, {"name": "orpo", "beta": 0.3}), theirs(llama, rows, ORPOTrainer, ORPOConfig, beta=0.3)
    )


def test_kto(llama):
    options = {"beta": 0.2, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    rows = [
        {"prompt": row["prompt"], "completion": row["chosen" if i % 3 else "rejected"], "label": i % 3 > 0}
        for i, row in enumerate(tiny.pairs(ROWS, seed=7))
    ]
    expected = theirs(llama, rows, KTOTrainer, KTOConfig, **options)
    assert expected[0]["kl"] > 0.05, "the baseline is clamped away, so these rows do not test it"
    assert_agree(ours(llama, rows, {"name": "kto", **options}), expected, ["kl", "rewards/chosen", "rewards/rejected"])


@pytest.mark.parametrize("shape", ["completion", "whole", "messages", "text"])
def test_sft(shape, llama):
    pairs = tiny.pairs(ROWS, chat=shape != "text")
    if shape in ("completion", "whole"):
        rows = [{"prompt": row["prompt"], "completion": row["rejected"]} for row in pairs]
    else:
        rows = [{shape: row["prompt"] + row["rejected"]} for row in pairs]
    options = {"whole": {"completion_only_loss": False}, "messages": {"assistant_only_loss": False}}.get(shape, {})
    assert_agree(ours(llama, rows, {"name": "sft", **options}), theirs(llama, rows, SFTTrainer, SFTConfig, **options))


@pytest.mark.parametrize("chat", [True, False], ids=["chat", "plain"])
@pytest.mark.parametrize("loss_type", ["bradley_terry", "plackett_luce"])
def test_reward_model(loss_type, chat, llama):
    rows = [row | {"margin": i / 4} for i, row in enumerate(tiny.pairs(ROWS, chat=chat))]
    options = {"center_rewards_coefficient": 0.1}
    actual = ours(llama, rows, {"name": "reward_model", "loss_type": loss_type, **options})
    assert_agree(
        actual, theirs(llama, rows, RewardTrainer, RewardConfig, **options), ["accuracy", "margin", "mean_reward"]
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("grpo", {"beta": 0.3}),
        ("grpo", {"loss_type": "grpo", "scale_rewards": "batch"}),
        ("grpo", {"scale_rewards": "none"}),
        ("rloo", {"beta": 0.3}),
        ("rloo", {"normalize_advantages": True}),
    ],
    ids=str,
)
def test_grpo_and_rloo_on_the_same_samples(name, options, llama):
    """TRL computes rewards, advantages, reference scores and the loss itself; only its sampling is replaced."""
    rows, sampled, sample = [{"prompt": row["prompt"]} for row in tiny.pairs(2)], [], Run.sample

    def reward(completion_ids, **kwargs):
        return [sum(ids) % 7 for ids in completion_ids]

    with patch.object(Run, "sample", lambda *args: sampled.append(sample(*args)) or sampled[-1]):
        decoder = {"max_new_tokens": 9, "temperature": 0.8, "stop_strings": ["a", "s"]}
        actual = ours(llama, rows, {"name": name, "num_generations": 3, **options}, reward=reward, decoder=decoder)
    answers = [list(answer.tokens) for answer in sampled[0].answers]
    assert len(set(map(len, answers))) > 1

    def inputs(trainer):
        trainer.current_gradient_accumulation_steps = 1
        generated = (answers, None, None) if name == "grpo" else answers
        with patch.object(trainer, "_generate_single_turn", lambda *_: generated):
            return trainer._generate_and_score_completions([row for row in rows for _ in range(3)])

    classes = (GRPOTrainer, GRPOConfig) if name == "grpo" else (RLOOTrainer, RLOOConfig)
    settings = {"num_generations": 3, "temperature": 0.8, **options}
    assert_agree(actual, theirs(llama, rows, *classes, inputs, {"reward_funcs": reward}, **settings), ["reward"])
