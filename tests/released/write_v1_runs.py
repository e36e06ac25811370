"""How `v1_runs/` was made: work that release 0.1.0 left unfinished, each piece beside its finished result.

It runs only with that release's code. From the repository's root:

    mkdir /tmp/release && git archive 9a09af9 alignkit recipes | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release:$PWD python -P -m tests.released.write_v1_runs
"""

import os
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import yaml

import alignkit
from tests.recorded.cases import REWARD, REWARD_CODE
from tests.support import runs, tiny

HERE = Path(__file__).resolve().parent
SHARED = {
    "model": {"name": "model", "lora": {"r": 2, "target_modules": ["q_proj", "v_proj"]}},
    "data": {"train": "pairs.jsonl"},
    "train": {"global_batch_size": 2, "max_steps": 4, "learning_rate": 5e-3, "adam_epsilon": 1e-3}
    | {"save_steps": 2, "save_total_limit": 1},
}
MARKED_ROW = 0
SHORT = {"decoder": {"max_new_tokens": 4}}
PPO = {"name": "ppo", "adap_kl_ctrl": True, "horizon": 50}
GAN = {"discriminator_learning_rate": 5e-3}
STAGES = {
    "sft": {"method": "sft", "train": {"max_steps": 2}},
    "rm": {"method": "reward_model", "train": {"max_steps": 2}},
    "ppo": {"method": PPO, "model": {"name": "stage:sft"}, "reward": "stage:rm", **SHORT},
}
RECIPES = {
    "ppo_head": {"method": PPO | {"critic": "head"}, "reward": REWARD, **SHORT},
    "ppo_adapter": {"method": PPO | {"critic": "adapter"}, "reward": REWARD, **SHORT},
    "ppo_value_model": {"method": PPO | {"value_model": "reward_model"}, "reward": "reward_model", **SHORT},
    # Beside a discriminator, SeqGAN's checkpoint has a lagging copy of the generator, and ScratchGAN's a baseline.
    "seqgan": {"method": GAN | {"name": "seqgan", "num_rollouts": 2}, **SHORT},
    "scratchgan": {"method": GAN | {"name": "scratchgan"}, **SHORT},
    "pipeline": {"stages": STAGES},
    "marked_turn": {"method": "sft", "data": {"train": "marked.jsonl"}},
}
EVALUATION = {
    "models": {"base": "model", "tuned": "finished/ppo_head"},
    "data": "pairs.jsonl",
    "overrides": {
        "decoders": ["greedy", {"name": "sample", "top_k": 20}, {"name": "beam", "num_beams": 2}],
        "metrics": ["seq_rep_1", "perplexity", "kl", "reward"],
        "reward": REWARD,
        "starting_model": "model",
        **SHORT,
    },
}


def hide_paths():
    """Make it look as if the folder had been moved. This changes a run's fingerprint, so it precedes the run's use."""
    for path in Path().rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml", ".md"):
            path.write_text(path.read_text().replace(str(Path.cwd()), "/released"))


def write_inputs():
    shutil.copytree(HERE / "v1/model", "model")
    Path("rewards.py").write_text(REWARD_CODE)
    pairs = tiny.pairs(8)
    tiny.write_rows("pairs.jsonl", pairs)
    conversations = [pair["prompt"] + pair["chosen"] for pair in pairs]
    # The one marked row is trained on before the checkpoint, so the steps that remain have the release's tokens.
    # The marked turn comes last, which leaves the prompts, and so the order of the rows, as they were.
    conversations[MARKED_ROW] += [tiny.user("red"), tiny.assistant("dog") | {"weight": 0}]
    tiny.write_rows("marked.jsonl", [{"messages": messages} for messages in conversations])
    alignkit.train(SHARED, {"method": "reward_model", "output_dir": "reward_model"})
    first_stages = {name: STAGES[name] for name in ("sft", "rm")}
    for folder in ("finished", "stopped"):
        alignkit.train(SHARED | {"stages": first_stages}, {"output_dir": f"{folder}/pipeline"})


def write_runs():
    for name, recipe in RECIPES.items():
        path = f"{name}.yaml"
        Path(path).write_text(yaml.safe_dump(SHARED | recipe, sort_keys=False))
        alignkit.train(path, {"output_dir": f"finished/{name}"})
        with runs.stopped_after(3):
            alignkit.train(path, {"output_dir": f"stopped/{name}"})


def write_evaluations():
    Path("evaluation.yaml").write_text(yaml.safe_dump(EVALUATION))
    alignkit.eval(**EVALUATION, out="finished/evaluation")
    stop = patch("alignkit.workflow.comparing.Contest.answers", side_effect=KeyboardInterrupt)
    with stop, suppress(KeyboardInterrupt):
        alignkit.eval(**EVALUATION, out="stopped/evaluation")


def tidy():
    for folder in ["model", "reward_model/checkpoints", *Path("finished").rglob("checkpoints")]:
        shutil.rmtree(folder)
    for path in [*Path().rglob("report.html"), *Path().rglob(".lock")]:
        path.unlink()
    hide_paths()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache, chdir(folder):
        os.environ["ALIGNKIT_CACHE"] = cache
        write_inputs()
        hide_paths()
        write_runs()
        hide_paths()
        write_evaluations()
        tidy()
        shutil.copytree(folder, HERE / "v1_runs", ignore=shutil.ignore_patterns("__pycache__"))
