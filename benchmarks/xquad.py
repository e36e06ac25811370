"""Retrieval, RAG and NPM on XQuAD's English passages. Every fourth article is held out from NPM, and gives its gaps."""

import argparse
import json
import re
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import alignkit
from alignkit.config.model import Model
from alignkit.distributed.context import default_device
from alignkit.evaluation.tables import as_markdown
from alignkit.models.embedder import Embedder
from alignkit.models.loading import Loader
from alignkit.research.retrieval.index import Index

CHAT, MASKED = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"


def rag(articles: list[Any], count: int, out: Path) -> None:
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    alignkit.index([{"id": i, "text": p["context"]} for i, p in enumerate(paragraphs)], out=out / "index")
    asked, index = [(i, qa) for i, p in enumerate(paragraphs) for qa in p["qas"]], Index(out / "index")
    embed = Embedder(index.encoder(False), Loader(Model(name="-"), default_device()), index.layout.pooling)
    found = index.search(embed([qa["question"] for _, qa in asked]), 5).tolist()
    hits = [f"id {i}" in {index.passage(n).place for n in own} for (i, _), own in zip(asked, found, strict=True)]
    print(f"The right passage is among the top five for {fmean(hits):.1%} of {len(hits)} questions.")
    rows = [
        {"prompt": [{"role": "user", "content": qa["question"]}], "completion": qa["answers"][0]["text"]}
        for _, qa in Random(0).sample(asked, count)
    ]
    decoder = {"name": "rag", "index": str(out / "index"), "num_passages": 2}
    systems = {"alone": CHAT, "rag": {"name": CHAT, "decoder": decoder}}
    print(
        as_markdown(
            alignkit.eval(systems, rows, {"metrics": "exact_match", "decoder.max_new_tokens": 32}, out=out / "rag")
        )
    )


def npm(articles: list[Any], steps: int, out: Path) -> None:
    texts = [{"text": " ".join(p["context"] for p in a["paragraphs"])} for i, a in enumerate(articles) if i % 4]
    recipe = {"method": {"name": "npm", "sequence_tokens": 64}, "model": {"name": MASKED}, "output_dir": out / "npm"}
    alignkit.train(
        recipe,
        {"data": {"train": {"path": texts}, "max_length": 768}, "train": {"global_batch_size": 1, "max_steps": steps}},
    )
    held_out, gaps = [paragraph for article in articles[::4] for paragraph in article["paragraphs"]], []
    for paragraph in held_out:
        for answer in (qa["answers"][0] for qa in paragraph["qas"]):
            before, after = (
                paragraph["context"][: answer["answer_start"]],
                paragraph["context"][answer["answer_start"] :],
            )
            suffix = re.split(r"(?<=\.) ", after[len(answer["text"]) :])[0]
            gaps.append({"prompt": before.rpartition(". ")[2], "completion": answer["text"], "suffix": suffix})
    systems = {}
    for name, model in {"untrained": MASKED, "trained": str(out / "npm")}.items():
        settings = {"encoder": model, "unit": "token", "passage_tokens": 64}
        alignkit.index([{"text": paragraph["context"]} for paragraph in held_out], settings, out=out / name)
        systems[name] = {"name": model, "decoder": {"name": "npm", "index": str(out / name)}}
    print(as_markdown(alignkit.eval(systems, gaps, {"metrics": "exact_match"}, out=out / "gaps")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="xquad.en.json")
    parser.add_argument("--out", type=Path, default=Path("runs/xquad"))
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--npm-steps", type=int, default=36)
    options = parser.parse_args()
    articles = json.loads(options.source.read_text(encoding="utf-8"))["data"]
    rag(articles, options.questions, options.out)
    npm(articles, options.npm_steps, options.out)


if __name__ == "__main__":
    main()
