"""Preparing rows, and reading the folder back."""

import csv
import json
import random
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import alignkit
from tests.support import tiny


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def prepared(sources, **options):
    """Into a new folder. Nothing is held out unless asked."""
    out = next(path for n in count() if not (path := Path(f"prepared-{n}")).exists())
    manifest = alignkit.prepare(sources, {"test_fraction": 0} | options, out=out)
    files = {name: lines(out / f"{name}.jsonl") for name in ("train", "test", "rejected")}
    reasons = [row["reason"] for row in files["rejected"]]
    return SimpleNamespace(**files, reasons=reasons, manifest=manifest, path=out)


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def chat_pair(prompt, chosen, rejected):
    turns = [tiny.user(prompt)] if isinstance(prompt, str) else prompt
    return pair(turns, [tiny.assistant(chosen)], [tiny.assistant(rejected)])


def clean_pairs(size, seed=0):
    """Unrelated texts, of which the chosen one is the longer in every second pair."""
    rng = random.Random(seed)

    def text(words):
        return " ".join(f"w{rng.randrange(1000, 10000)}" for _ in range(words))

    return [pair(text(12), text(40 + i % 2), text(41 - i % 2)) for i in range(size)]


def write_csv(path, table, encoding="utf-8", **options):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **options).writerows(table)
    return path
