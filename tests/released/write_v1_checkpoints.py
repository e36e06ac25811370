"""Write `v1_checkpoints/`: a stopped run with an export template, and with its copy of the checkpoint it began from."""

import json
import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import yaml

import alignkit
from tests.support import runs, tiny

HERE = Path(__file__).parent
RECIPE = {
    "method": "dpo",
    "model": {"name": "first", "lora": {"r": 2, "target_modules": ["q_proj", "v_proj"]}},
    "data": {"train": "pairs.jsonl"},
    "train": {"global_batch_size": 2, "max_steps": 2, "save_steps": 1, "learning_rate": 5e-3, "adam_epsilon": 1e-3},
    "output_dir": "stopped",
}


def scores(model):
    return [row["scores"] for row in alignkit.score(model, "pairs.jsonl")]


def hide_paths(content):
    return content.replace(os.fsencode(Path.cwd()), b"/released")


def tidy():
    for folder in ("first", "finished", "cache"):
        shutil.rmtree(folder)
    Path("stopped/.lock").unlink(missing_ok=True)
    for path in [*Path().rglob("*.json"), *Path().rglob("*.yaml")]:
        path.write_bytes(hide_paths(path.read_bytes()))
    with ZipFile("stopped/export_template.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with ZipFile("stopped/export_template.zip", "w", ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, hide_paths(content))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["ALIGNKIT_CACHE"] = f"{folder}/cache"
        tiny.write_rows("pairs.jsonl", tiny.pairs(4))
        Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE, sort_keys=False))
        shutil.copytree(HERE / "v1/model", "model")
        with runs.stopped_after(2):
            alignkit.train(RECIPE | {"method": "sft", "model": {"name": "model", "lora": None}, "output_dir": "first"})
        shutil.rmtree("model")
        with runs.stopped_after(2):
            alignkit.train("recipe.yaml")
        alignkit.train("recipe.yaml", {"output_dir": "finished"})
        Path("scores.json").write_text(json.dumps({run: scores(run) for run in ("stopped", "finished")}))
        tidy()
        shutil.copytree(folder, HERE / "v1_checkpoints")
