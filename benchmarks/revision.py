"""Gibbs turns negative sentences of IMDB reviews positive. SST-2 guides it, and a zero-shot NLI model judges."""

import argparse
import csv
import re
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path
from statistics import fmean

from transformers import pipeline

import alignkit

GUIDE = {
    "source": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "label": "POSITIVE",
    "probability": True,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", type=Path, help="a table with the columns Sentiment and Text")
    parser.add_argument("--sentences", type=int, default=50)
    parser.add_argument("overrides", nargs="*", help="key=value, for `generate`")
    options = parser.parse_args()
    judge = pipeline("zero-shot-classification", "facebook/bart-large-mnli")

    def positive(text: str) -> float:
        verdict = judge(text, ["positive", "negative"], hypothesis_template="This review is {}.")
        return verdict["scores"][verdict["labels"].index("positive")]

    with options.reviews.open(encoding="utf-8", newline="") as file:
        reviews = [row["Text"] for row in csv.DictReader(file, delimiter="\t") if row["Sentiment"] == "Negative"]
    sentences = (own for text in reviews for own in re.split(r"(?<=[.!?])\s+|<br />", text))
    short = (own for own in sentences if re.fullmatch(r"[A-Z][a-z']*( [A-Za-z']+,?){4,8}[.!]", own))
    drafts = list(islice((own for own in short if positive(own) < 0.05), options.sentences))
    settings = [f"reward={GUIDE}", "decoder.name=gibbs", *options.overrides]
    rows = alignkit.generate("distilbert/distilgpt2", drafts, settings)
    kept = []
    for row in rows:
        before, after = (re.findall(r"[\w']+", row[key]) for key in ("draft", "completion"))
        kept.append(
            sum(block.size for block in SequenceMatcher(None, before, after).get_matching_blocks()) / len(before)
        )
        row["positive"] = positive(row["completion"]) > 0.5
        print(f"{row['draft']} -> {row['completion']} ({'positive' if row['positive'] else 'negative'})")
    counts = {key: sum(row[key] for row in rows) for key in ("accepted", "positive")}
    print(f"Of {len(rows)}: {counts}. Words kept: {fmean(kept):.0%}.")


if __name__ == "__main__":
    main()
