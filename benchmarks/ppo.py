"""PPO in alignkit and in TRL 1.12, the last release that has it, in turn.

Both train a LoRA policy and a LoRA critic that starts from the reward model, on the same prompts, with the same
batch, epochs and answer length. The reward model is an adapter on the policy's base model; TRL gets it merged.
Install the peer apart: pip install --no-deps --target DIR trl==1.12.0
"""

import argparse
import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

from measure import Result, in_fresh_process, report, serve

LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
PPO = {"num_ppo_epochs": 2, "kl_coef": 0.15}
LEARNING_RATE = 3e-4


def reward_model(folder: Path, model: str, out: str) -> Result:
    """One step on one pair: what it has learnt does not change the work."""
    import alignkit

    pair = {"prompt": "It was", "chosen": " good.", "rejected": " bad."}
    recipe = {"method": "reward_model", "model": {"name": model, "lora": LORA}, "data": {"train": {"path": [pair]}}}
    alignkit.train(recipe, {"output_dir": out})
    return {}


def alignkit(
    folder: Path, model: str, reward: str, prompts: list[str], batch: int, new_tokens: int, separate_critic: bool
) -> Result:
    from alignkit import train

    recipe = {
        "method": {"name": "ppo", "value_model": reward if separate_critic else None, **PPO},
        "model": {"name": model, "lora": LORA},
        "data": {"train": {"path": [{"prompt": prompt} for prompt in prompts]}},
        "decoder": {"max_new_tokens": new_tokens},
        "reward": reward,
        "train": {"global_batch_size": batch, "learning_rate": LEARNING_RATE},
        "output_dir": folder / "run",
    }
    return {"seconds": train(recipe)["train_seconds"]}


def trl(
    folder: Path, model: str, reward: str, prompts: list[str], batch: int, new_tokens: int, micro_batch: int
) -> Result:
    import torch
    from datasets import Dataset
    from peft import AutoPeftModelForSequenceClassification, LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if gpu else torch.float32
    config = PPOConfig(
        output_dir=str(folder),
        use_cpu=not gpu,
        bf16=gpu,
        total_episodes=len(prompts),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch // micro_batch,
        local_rollout_forward_batch_size=batch,
        response_length=new_tokens,
        temperature=1.0,
        stop_token="eos",
        learning_rate=LEARNING_RATE,
        gradient_checkpointing=False,
        num_sample_generations=0,
        save_strategy="no",
        report_to="none",
        **PPO,
    )
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    if tokenizer.pad_token_id in (None, tokenizer.eos_token_id):  # TRL masks by the pad token
        tokenizer.pad_token_id = len(tokenizer) - 2

    def classifier(trainable: bool) -> Any:
        settings = {"num_labels": 1, "dtype": dtype, "is_trainable": trainable}
        return AutoPeftModelForSequenceClassification.from_pretrained(f"{reward}/adapter", **settings)

    rows = Dataset.from_dict({"input_ids": tokenizer(prompts)["input_ids"]})
    trainer = PPOTrainer(
        config,
        tokenizer,
        AutoModelForCausalLM.from_pretrained(model, dtype=dtype),
        ref_model=None,
        reward_model=classifier(trainable=False).merge_and_unload(),
        value_model=classifier(trainable=True).get_base_model(),
        train_dataset=rows,
        eval_dataset=rows,
        peft_config=LoraConfig(task_type="CAUSAL_LM", **LORA),
    )
    started = time.monotonic()
    trainer.train()
    return {"seconds": time.monotonic() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True, help="a JSON Lines file of plain prompts")
    parser.add_argument("--trl", required=True, help="the folder that holds TRL 1.12")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    with options.prompts.open(encoding="utf-8") as file:
        prompts = [json.loads(line)["prompt"] for line in islice(file, options.episodes)]
    sides: dict[str, tuple[str, dict[str, Any]]] = {
        "alignkit": ("alignkit", {"separate_critic": True}),
        "TRL 1.12, a round a pass": ("trl", {"micro_batch": options.batch}),
        "TRL 1.12, a quarter of it": ("trl", {"micro_batch": options.batch // 4}),
        "alignkit, its default critic": ("alignkit", {"separate_critic": False}),
    }
    runs: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(__file__, "reward_model", {"model": options.model, "out": f"{folder}/reward"})
        shared = {"model": options.model, "reward": f"{folder}/reward", "prompts": prompts}
        shared |= {"batch": options.batch, "new_tokens": options.new_tokens}
        for name in [*sides][:2] * options.repeats + [*sides][2:]:
            side, settings = sides[name]
            result = in_fresh_process(__file__, side, shared | settings, options.trl if side == "trl" else None)
            runs.setdefault(name, []).append(result)
            print(name, result, file=sys.stderr)
    report(runs, peers=[name for name, (side, _) in sides.items() if side == "trl"])


if __name__ == "__main__":
    serve(reward_model, alignkit, trl, main=main)
