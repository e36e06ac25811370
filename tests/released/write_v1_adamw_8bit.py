"""Write the sample of a run with 8-bit AdamW that was stopped before its last step. It refuses to replace one."""

import os
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import alignkit
from tests.support import runs, tiny

HERE = Path(__file__).parent
RECIPE = {
    "method": {"name": "sft"},
    # The rank makes each adapter matrix large enough for 8-bit moments.
    "model": {"name": "model", "dtype": "float32", "lora": {"r": 260, "target_modules": ["layers.0.self_attn.q_proj"]}},
    "data": {"train": "rows.jsonl"},
    "train": {"optim": "adamw_bnb_8bit", "global_batch_size": 2, "save_steps": 2}
    | {"learning_rate": 5e-3, "adam_epsilon": 1e-4},
    "output_dir": "stopped",
}

if __name__ == "__main__":
    with TemporaryDirectory() as cache, TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["ALIGNKIT_CACHE"] = cache
        shutil.copytree(HERE / "v1/model", "model")
        tiny.write_rows("rows.jsonl", tiny.pairs(6))
        runs.write_recipe("recipe.yaml", RECIPE)
        with runs.stopped_after(3):
            alignkit.train("recipe.yaml")
        alignkit.train("recipe.yaml", {"output_dir": "finished"})
        shutil.copy("finished/adapter/adapter_model.safetensors", "finished.safetensors")
        for path in (Path("stopped/run.json"), Path("stopped/recipe.yaml")):
            path.write_text(path.read_text().replace(str(Path.cwd()), "/released"))
        shutil.copytree(
            scratch, HERE / "v1_adamw_8bit", ignore=shutil.ignore_patterns("model", "finished", ".lock", "*.zip")
        )
