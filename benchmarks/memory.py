"""The memory that `alignkit check` estimates, beside the peak of the run."""

import argparse
from pathlib import Path
from typing import Any

from measure import Result, hardware, in_fresh_process, serve


def distinct_tokens(completion_ids: list[list[int]]) -> list[int]:
    return [len(set(ids)) for ids in completion_ids]


def recipe(folder: Path, method: str, model: str, data: str, rounds: int) -> dict[str, Any]:
    online = {"reward": distinct_tokens, "decoder": {"max_new_tokens": 64}} if method == "ppo" else {}
    return {
        "method": method,
        "model": {"name": model},
        "data": {"train": {"path": data, "max_rows": 8 * rounds}, "max_length": 384},
        "train": {"global_batch_size": 8},
        "output_dir": folder / "run",
        **online,
    }


def measured(folder: Path, **case: Any) -> Result:
    import alignkit

    estimate = alignkit.check(recipe(folder, **case)).memory
    return {"estimate": estimate.total_mb, "peak": alignkit.train(recipe(folder, **case))["peak_memory_mb"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a file of pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print(f"{hardware()}\n\n| | Estimated MB | Peak MB | Error |\n|---|---|---|---|")
    for method in ("sft", "dpo", "ppo"):
        result = in_fresh_process(__file__, "measured", vars(options) | {"method": method})
        estimate, peak = result["estimate"], result["peak"]
        print(f"| {method} | {estimate} | {peak} | {estimate / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    serve(measured, main=main)
