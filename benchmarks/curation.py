"""`data prepare` and `data audit` on generated pairs, at two sizes."""

import argparse
import json
import random
import time
from itertools import accumulate
from pathlib import Path

from measure import Result, hardware, in_fresh_process, serve

VOCABULARY = [f"w{i:x}" for i in range(30_000)]
ZIPF = list(accumulate(1 / rank for rank in range(1, len(VOCABULARY) + 1)))
#: Every so many rows, one is the row before it with a word added.
COPY_EVERY = 20


def write_pairs(path: Path, size: int) -> None:
    """About 330 words a pair, behind one system turn."""
    rng = random.Random(0)

    def turn(role: str, most: int) -> list[dict[str, str]]:
        words = rng.choices(VOCABULARY, cum_weights=ZIPF, k=rng.randint(most // 5, most))
        return [{"role": role, "content": " ".join(words)}]

    system = turn("system", 30)
    with path.open("w") as file:
        for number in range(1, size + 1):
            if number % COPY_EVERY:
                row = {"prompt": system + turn("user", 80)}
                row |= {name: turn("assistant", 220) for name in ("chosen", "rejected")}
            else:
                row["chosen"][0]["content"] += " too"
            file.write(json.dumps(row) + "\n")


def curate(folder: Path, size: int) -> Result:
    import alignkit

    write_pairs(source := folder / "pairs.jsonl", size)
    start = time.perf_counter()
    manifest = alignkit.prepare(source, out=folder / "prepared")
    middle = time.perf_counter()
    alignkit.audit(source)
    return {"prepare": middle - start, "audit": time.perf_counter() - middle, "found": manifest["rejected"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    sizes = parser.parse_args().sizes
    print(f"{hardware()}\n\n| Pairs | Prepare, s | Audit, s | Peak MB | Near duplicates found |\n|---|---|---|---|---|")
    for size in sizes:
        result = in_fresh_process(__file__, "curate", {"size": size})
        found = f"{result['found'].get('near_duplicate', 0):,} of {size // COPY_EVERY:,}"
        print(
            f"| {size:,} | {result['prepare']:.1f} | {result['audit']:.1f} | {result['peak_mb']} | {found} |",
            flush=True,
        )


if __name__ == "__main__":
    serve(curate, main=main)
