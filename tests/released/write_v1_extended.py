"""Write the sample of a float16 run that ranks its evaluations, has finished once, and was stopped in its extension.

It refuses to replace one.
"""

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
    "model": {"name": "model", "dtype": "float16", "lora": {"r": 2, "target_modules": ["q_proj"]}},
    "data": {"train": "rows.jsonl", "eval": "held_out.jsonl"},
    "train": {"global_batch_size": 2, "max_steps": 2, "save_steps": 1, "save_total_limit": 1}
    | {"eval_steps": 1, "load_best_model_at_end": True, "learning_rate": 5e-3, "adam_epsilon": 1e-4},
    "eval": {"decoder": {"max_new_tokens": 4}},
    "output_dir": "stopped",
}

if __name__ == "__main__":
    with TemporaryDirectory() as cache, TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["ALIGNKIT_CACHE"] = cache
        shutil.copytree(HERE / "v1/model", "model")
        tiny.write_rows("rows.jsonl", tiny.pairs(6))
        tiny.write_rows("held_out.jsonl", tiny.pairs(3, seed=1))
        runs.write_recipe("recipe.yaml", RECIPE)
        alignkit.train("recipe.yaml")
        with runs.stopped_after(4):
            alignkit.train("recipe.yaml", ["train.max_steps=5"], extend=True)
        shutil.copytree("stopped", "finished")
        alignkit.train("finished")
        shutil.copy("finished/summary.json", "finished.json")
        for path in (path for path in Path().rglob("*") if path.suffix in (".json", ".yaml")):
            path.write_text(path.read_text().replace(str(Path.cwd()), "/released"))
        left_out = shutil.ignore_patterns("model", "finished", "adapter", ".lock", "*.zip", "*.html")
        shutil.copytree(scratch, HERE / "v1_extended", ignore=left_out)
