"""Constrained decoders on CommonGen, with distilgpt2 tuned on its training set.

A concept is covered by any word of the training set that has its Porter stem.
A second search also forbids three common words.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from nltk.stem import PorterStemmer

import alignkit
from alignkit.evaluation.constraints import Constraints
from alignkit.evaluation.tables import as_markdown

FORBIDDEN = ("man", "person", "woman")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="with train.jsonl, and dev.jsonl of `concepts` and `references`")
    parser.add_argument("--out", type=Path, default=Path("runs/commongen"))
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--few", type=int, default=20, help="sets for the slow decoders")
    parser.add_argument(
        "--skip", type=int, default=0, help="sets before those: for tuning apart from the reported ones"
    )
    parser.add_argument("--cold", type=json.loads, default={}, help="more options for COLD")
    options = parser.parse_args()
    train, dev = (
        [json.loads(line) for line in (options.source / f"{n}.jsonl").open(encoding="utf-8")] for n in ("train", "dev")
    )
    rows = [{"prompt": f"{row['prompt']} =", "completion": f" {row['completion']}"} for row in train]
    recipe = {"method": "sft", "model": {"name": "distilbert/distilgpt2"}, "data": {"train": {"path": rows}}}
    settings = {
        "train": {"global_batch_size": 32, "max_steps": 120, "learning_rate": 1e-3},
        "output_dir": options.out / "sft",
    }
    model = alignkit.train(recipe, settings)["output_dir"]
    stem, forms = PorterStemmer().stem, defaultdict(set)
    for word in {word for row in train for word in re.findall("[a-z]+", row["completion"].lower())}:
        forms[stem(word)].add(word)
    sets = [
        {
            "prompt": f"{' '.join(row['concepts'])} =",
            "completions": [f" {text}" for text in row["references"]],
            "scores": [1] * len(row["references"]),
            "constraints": [[word, *sorted(forms[stem(word)] - {word})] for word in row["concepts"]],
        }
        for row in dev[options.skip :]
    ]

    def compare(name: str, count: int, decoders: dict[str, Any]) -> list[dict[str, str]]:
        systems = {own: {"name": model, "decoder": decoder} for own, decoder in decoders.items()}
        settings = {"metrics": ["coverage", "bleu"], "decoder.max_new_tokens": 24}
        print(as_markdown(alignkit.eval(systems, sets[:count], settings, out=options.out / name)))
        return [
            json.loads(line)["answers"] for line in (options.out / name / "answers.jsonl").read_bytes().splitlines()
        ]

    bans = [{"not": word} for word in FORBIDDEN]
    sets = [row for row in sets if not any(clause[0] in FORBIDDEN for clause in row["constraints"])]
    beam, logic = {"name": "beam", "num_beams": 10}, {"name": "neurologic", "num_beams": 10}
    if options.sets:
        answers = compare(
            f"many_{options.skip}",
            options.sets,
            {"beam": beam, "neurologic": logic, "with bans": logic | {"constraints": bans}},
        )
        for name in ("neurologic", "with bans"):
            broken = sum(not all(Constraints.of({}, bans).met(row[name])) for row in answers)
            print(f"{name}: {broken} answers have one of {', '.join(FORBIDDEN)}.")
    if options.few:
        cold = {"name": "cold", "num_steps": 200} | options.cold
        decoders = {"beam": beam, "neurologic": logic, "A*": logic | {"name": "neurologic_astar"}, "cold": cold}
        print(*compare(f"few_{options.skip}", options.few, decoders)[:3], sep="\n")


if __name__ == "__main__":
    main()
