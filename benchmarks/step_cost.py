"""The cost of a method's step beside an SFT step, on the same rows."""

import argparse
import sys
from pathlib import Path

from measure import Result, in_fresh_process, report, serve


def alignkit(folder: Path, method: str, model: str, data: str, rounds: int, max_length: int) -> Result:
    from alignkit import train

    recipe = {"method": method, "model": {"name": model}, "data": {"train": data, "max_length": max_length}}
    settings = {"train": {"max_steps": rounds, "global_batch_size": 4}, "output_dir": folder / "run"}
    return {"seconds": train(recipe, settings)["train_seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method")
    parser.add_argument("--data", required=True, help="rows for SFT")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--max-length", type=int, default=1024, help="for diffusion, one that every row fills")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    shared = {key: getattr(options, key) for key in ("model", "data", "rounds", "max_length")}
    runs: dict[str, list[Result]] = {}
    for method in ["sft", options.method] * options.repeats:
        runs.setdefault(method, []).append(in_fresh_process(__file__, "alignkit", shared | {"method": method}))
        print(method, runs[method][-1], file=sys.stderr)
    report(runs, peers=["sft"])


if __name__ == "__main__":
    serve(alignkit, main=main)
