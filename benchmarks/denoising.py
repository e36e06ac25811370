"""Every diffusion method on COCO's captions for equal time, beside unigram, bigram and autoregressive baselines.

Write the rows with `benchmarks/gan_rows.py captions`. Quality is BLEU against the test captions, and perplexity under
GPT-2; diversity is Self-BLEU.
"""

import argparse
import json
import os
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from measure import on_single_threads, train_for
from transformers import AutoTokenizer

import alignkit
from alignkit.evaluation.overlap import pooled_bleu

LENGTH = 24
SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 1000}
LATENT, STACK = {"latent_size": 32}, {"latent_size": 32, "num_layers": 2}
#: On the small model with random weights, unless the name says otherwise.
METHODS: dict[str, dict[str, Any]] = {
    "mdlm, pretrained": {"name": "mdlm"},
    **{name: {"name": name} for name in ("sft", "mdlm", "ardm", "d3pm", "multinomial_diffusion")},
    **{name: {"name": name, **LATENT} for name in ("diffusion_lm", "soft_masked", "diffuseq")},
    **{name: {"name": name, **STACK} for name in ("genie", "ar_diffusion")},
    "codefusion": {"name": "codefusion", "num_decoder_layers": 1, **STACK},
    "ssd_lm": {"name": "ssd_lm", "block_size": 8},
    "tess": {"name": "tess"},
}
#: It has all cores, for --long-minutes.
LONG = "mdlm, pretrained, long"
#: Further rows, each with one option of the sampler.
VARIANTS = {
    LONG: [*({"num_steps": n} for n in (1, 2, 4, 8)), {"temperature": 0.7}],
    "ar_diffusion": [{"num_steps": n} for n in (2, 5, 10, 50)],
}


def trained(name: str, options: argparse.Namespace) -> tuple[str, str]:
    model, train = {"name": "distilbert/distilgpt2"}, {"global_batch_size": 8, "learning_rate": 1e-3}
    if "pretrained" not in name:
        model |= {"from_config": SMALL, "lora": None}
        train = {"global_batch_size": 32, "learning_rate": 3e-3}
    data = {"train": str(options.rows / "train.jsonl"), "max_length": LENGTH}
    recipe = {
        "method": METHODS.get(name, "mdlm"),
        "model": model,
        "data": data,
        "train": train | {"warmup_steps": 0.05},
    }
    summary = train_for(
        options.long_minutes if name == LONG else options.minutes, recipe, options.out / name.replace(", ", "_")
    )
    return summary["output_dir"], f"{summary['steps']} in {summary['train_seconds']:.0f} s"


def write_ngrams(captions: list[list[str]], order: int, count: int, path: Path) -> str:
    """Samples of a model of the captions' pieces, by their counts."""
    followers, random = defaultdict(list), Random(0)
    for caption in captions:
        for before, word in pairwise(["", *caption, ""]):
            followers[before if order == 2 else ""].append(word)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            words = [random.choice(followers[""])]
            while words[-1] and len(words) < LENGTH:
                words.append(random.choice(followers[words[-1] if order == 2 else ""]))
            file.write(json.dumps({"completion": "".join(words).strip()}) + "\n")
    return str(path)


def captions_in(path: Path) -> list[str]:
    return [json.loads(line)["completion"] for line in path.read_text(encoding="utf-8").splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=Path, default=Path("runs/coco_rows"))
    parser.add_argument("--out", type=Path, default=Path("runs/denoising"))
    parser.add_argument("--minutes", type=float, default=10, help="of one core, for each method")
    parser.add_argument("--long-minutes", type=float, default=10)
    parser.add_argument("--samples", type=int, default=100)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    runs = dict(
        zip(METHODS, on_single_threads(trained, [(n, options) for n in METHODS], os.cpu_count() or 1), strict=True)
    )
    runs[LONG] = trained(LONG, options)
    known, tokenizer = (
        captions_in(options.rows / "train.jsonl"),
        AutoTokenizer.from_pretrained(f"{runs['sft'][0]}/model"),
    )
    words = [[f" {word}" for word in caption.split()] for caption in known]
    pieces = [[tokenizer.decode([token]) for token in tokenizer.encode(caption)] for caption in known]
    ngrams = {"unigram of tokens": (pieces, 1), "unigram": (words, 1), "bigram": (words, 2)}
    systems: dict[str, Any] = {
        name: write_ngrams(*own, options.samples, options.out / f"{name}.jsonl") for name, own in ngrams.items()
    }
    systems |= {name: {"name": folder} for name, (folder, _) in runs.items()}
    systems["sft"]["decoder"] = {"name": "sample", "max_new_tokens": LENGTH - 1}
    for name, decoders in VARIANTS.items():
        systems |= {f"{name}, {k}={v}": systems[name] | {"decoder": {k: v}} for own in decoders for k, v in own.items()}
    test = {"path": str(options.rows / "test.jsonl"), "max_rows": options.samples}
    results = alignkit.eval(systems, test, {"metrics": ["sample_perplexity", "self_bleu"]}, out=options.out / "eval")
    answers = [json.loads(line)["answers"] for line in (options.out / "eval/answers.jsonl").read_bytes().splitlines()]
    bleu = pooled_bleu(captions_in(options.rows / "test.jsonl")[options.samples :][:2000])
    print(
        "| | Rounds | BLEU | GPT-2 perplexity | Self-BLEU | Seconds a sample | The first two samples |\n"
        + "|---" * 7
        + "|"
    )
    for name, result in results["systems"].items():
        texts, figures = [row[name] for row in answers], result["figures"]
        perplexity = "{value:.0f} ({low:.0f} to {high:.0f})".format(**figures["sample_perplexity"])
        seconds = f"{result['seconds'] / options.samples:.3f}" if "seconds" in result else ""
        cells = [name, runs.get(name, ("", ""))[1], f"{fmean(map(bleu, texts)):.2f}", perplexity]
        cells += [f"{figures['self_bleu']['value']:.2f}", seconds, " / ".join(" ".join(t.split()) for t in texts[:2])]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
