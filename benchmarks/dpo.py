"""DPO in alignkit and in TRL, in turn: the same pairs in the same order, the same LoRA from the same start.

The time covers the reference pass and training, and for alignkit its final checkpoint; not loading or tokenising.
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
TRL_SETTINGS = {
    "TRL, 1 pair a pass": {"micro_batch": 1, "checkpointing": False},
    "TRL, 2 pairs a pass": {"micro_batch": 2, "checkpointing": False},
    "TRL, its defaults": {"micro_batch": 8, "checkpointing": True},
}


def recipe(model: str, data: Any, max_length: int, batch: int, output_dir: Path) -> dict[str, Any]:
    return {
        "method": "dpo",
        "model": {"name": model, "lora": LORA},
        "data": {"train": data, "max_length": max_length},
        "train": {"global_batch_size": batch},
        "output_dir": output_dir,
    }


def choose_rows(folder: Path, model: str, data: str, max_length: int, batch: int, pairs: int) -> Result:
    """The first pairs with distinct prompts that fit whole; and the same in the order in which alignkit trains."""
    from alignkit.data.rounds import Rounds
    from alignkit.data.tokenised import items, select, tokenise
    from alignkit.workflow.verbs import load_job

    job = load_job(recipe(model, data, max_length, batch, folder))
    selected = ((item[1], *select(job.selector, item)) for item in items(job.sources["train"]))
    whole = {}
    for row, group, (_, _, notes) in selected:
        if group and not notes:
            whole.setdefault(group.prompt_key, row)
    rows = list(islice(whole.values(), pairs))
    job = load_job(recipe(model, {"path": rows}, max_length, batch, folder))
    rounds = Rounds(tokenise(job.sources["train"], job.selector), batch, seed=0)
    return {"rows": rows, "ordered": [whole[group.prompt_key] for b in rounds.one_epoch() for group in b.groups]}


def alignkit(folder: Path, model: str, data: str, max_length: int, batch: int, onednn: bool = True) -> Result:
    import torch

    from alignkit import train

    torch.backends.mkldnn.enabled = onednn
    summary = train(recipe(model, data, max_length, batch, folder / "run"))
    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    return {"seconds": summary["train_seconds"], "losses": [json.loads(line)["loss"] for line in lines]}


def trl(
    folder: Path, model: str, data: str, max_length: int, batch: int, micro_batch: int, checkpointing: bool
) -> Result:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    from alignkit.methods import METHODS
    from alignkit.models.adapters import seed_adapter

    gpu = torch.cuda.is_available()
    micro_batch = min(micro_batch, batch)
    config = DPOConfig(
        str(folder),
        model_init_kwargs={"dtype": torch.bfloat16 if gpu else torch.float32},
        use_cpu=not gpu,
        bf16=gpu,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch // micro_batch,
        activation_checkpointing=checkpointing,
        train_sampling_strategy="sequential",
        learning_rate=METHODS["dpo"].learning_rates[0],
        max_length=max_length,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()])
    trainer = DPOTrainer(model, args=config, train_dataset=rows, peft_config=LoraConfig(task_type="CAUSAL_LM", **LORA))
    seed_adapter(trainer.model, seed=0)
    started = time.monotonic()
    trainer.train()
    seconds = time.monotonic() - started
    return {"seconds": seconds, "losses": [log["loss"] for log in trainer.state.log_history if "loss" in log]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a file of pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=384)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--all-settings", action="store_true", help="also run TRL's slower settings, once")
    options = parser.parse_args()

    shared = {"model": options.model, "max_length": options.max_length, "batch": options.batch}
    chosen = in_fresh_process(__file__, "choose_rows", shared | {"data": options.data, "pairs": options.pairs})
    fastest, *slower = TRL_SETTINGS
    sides = {"alignkit": ("alignkit", {})} | {name: ("trl", settings) for name, settings in TRL_SETTINGS.items()}
    sides["alignkit, oneDNN off"] = ("alignkit", {"onednn": False})
    order = ["alignkit", fastest] * options.repeats + [*slower, "alignkit, oneDNN off"] * options.all_settings
    runs: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for side, key in (("alignkit", "rows"), ("trl", "ordered")):
            Path(folder, f"{side}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chosen[key]))
        for name in order:
            side, settings = sides[name]
            result = in_fresh_process(__file__, side, shared | settings | {"data": f"{folder}/{side}.jsonl"})
            runs.setdefault(name, []).append(result)
            print(name, result, file=sys.stderr)
    report(runs, peers=[name for name in runs if name in TRL_SETTINGS])
    losses = zip(*(result["losses"] for results in runs.values() for result in results), strict=True)
    print(f"\nLargest difference between the sides' losses at any step: {max(max(s) - min(s) for s in losses):.1e}")


if __name__ == "__main__":
    serve(choose_rows, alignkit, trl, main=main)
