"""SQuAD's sentences with their questions, or COCO's captions, as rows for the GAN benchmarks."""

import argparse
import json
import random
from pathlib import Path


def questions(folder: Path) -> dict[str, list[dict[str, str]]]:
    """`judge` shares no sentence with `train`, so no model has seen the rows that the Base judges learn from."""
    splits = {}
    for name in ("train", "test"):
        rows = map(json.loads, (folder / f"questions_{name}.jsonl").read_text(encoding="utf-8").splitlines())
        splits[name] = [{"prompt": f"{r['prompt']} question:", "completion": f" {r['completion']}"} for r in rows]
    sentences = sorted({row["prompt"] for row in splits["train"]})
    random.Random(0).shuffle(sentences)
    parts = dict.fromkeys(sentences, "train") | dict.fromkeys(sentences[:600], "judge")
    parts |= dict.fromkeys(sentences[600:700], "validation")
    named = {name: [r for r in splits["train"] if parts[r["prompt"]] == name] for name in set(parts.values())}
    return named | {"test": splits["test"]}


def captions(folder: Path) -> dict[str, list[dict[str, str]]]:
    lines = {name: (folder / f"{name}.txt").read_text(encoding="utf-8").splitlines() for name in ("train", "test")}
    return {name: [{"prompt": "", "completion": line.strip()} for line in own] for name, own in lines.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["questions", "captions"])
    parser.add_argument("source", type=Path, help="with questions_{train,test}.jsonl, or {train,test}.txt")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name, rows in (questions if options.kind == "questions" else captions)(options.source).items():
        random.Random(0).shuffle(rows)
        (options.out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
