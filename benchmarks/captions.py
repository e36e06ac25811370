"""Every GAN beside more likelihood training, for equal time, from a run of benchmarks/recipes/coco.yaml."""

import argparse
import os
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from measure import on_single_threads, train_for

import alignkit

TEMPERATURES = [0.6, 0.8, 1.0]
CHUNKED = {"chunked_gan": {"name": "chunked"}, "reward_gan": {"name": "chunked", "chunk_size": None}}
#: Options and decoders that differ from the defaults.
TRAINERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "sft": ({}, {}),
    # The tree search has one answer to the one, empty, prompt.
    "selfgan": ({}, {"name": "das_global", "n": 4}),
    **{name: ({"num_rollouts": 2}, {}) for name in ("seqgan", "rankgan")},
    "coldgan": ({}, {"temperature": 0.8}),
    **{name: ({}, {}) for name in ("gcn", "scratchgan", "gumbel_gan", "relgan", "fm_gan", "rebar_gan")},
    **{name: ({}, decoder) for name, decoder in CHUNKED.items()},
}


def ends_with_a_stop(completions: list[str]) -> list[float]:
    """`reward_gan`'s reward."""
    return [float(text.endswith(".") and text.count(".") == 1) for text in completions]


def swept(name: str, options: argparse.Namespace) -> tuple[int, list[tuple[float, float]]]:
    """Its rounds, and BLEU with Self-BLEU at each temperature."""
    method, decoder = TRAINERS[name]
    recipe = {
        "method": {"name": name},
        "model": {"name": str(options.run / "sft"), "lora": None},
        "data": {"train": str(options.rows / "train.jsonl"), "max_length": 32},
        # A chunked generator has a new task to learn.
        "train": {"global_batch_size": 32, "learning_rate": 1e-3 if name in CHUNKED else 1e-4, "adam_beta1": 0.5},
    }
    if name != "sft":
        rival = {"discriminator": str(options.run / "discriminator"), "discriminator_learning_rate": 3e-4}
        recipe |= {"method": {"name": name, **rival, **method}, "decoder": {"max_new_tokens": 24, **decoder}}
    recipe |= {"reward": f"{__file__}:ends_with_a_stop"} if name == "reward_gan" else {}
    folder = options.run.with_name(f"{options.run.name}_gans") / name
    steps = train_for(options.minutes, recipe, folder)["steps"]
    sampler = CHUNKED.get(name, {"name": "sample"}) | {"max_new_tokens": 24}
    settings = {"decoder": sampler, "temperatures": TEMPERATURES, "metrics": ["length"]}
    test = {"path": str(options.rows / "test.jsonl"), "max_rows": options.test_rows}
    result = alignkit.eval({name: folder}, test, settings, out=folder.with_name(f"{name}_eval"))
    return steps, [(p["pooled_bleu"]["value"], p["self_bleu"]["value"]) for p in result["systems"][name]["sweep"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, default=Path("runs/coco"))
    parser.add_argument("--rows", type=Path, default=Path("runs/coco_rows"))
    parser.add_argument("--minutes", type=float, default=10, help="of one core, for each trainer")
    parser.add_argument("--test-rows", type=int, default=400)
    parser.add_argument("--plot", type=Path, default=Path("runs/sweep.png"))
    options = parser.parse_args()
    results = on_single_threads(swept, [(name, options) for name in TRAINERS], os.cpu_count() or 1)
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.subplots()
    print(f"| | Rounds | {' | '.join(f'At {t:g}' for t in TEMPERATURES)} |\n|{'---|' * (len(TEMPERATURES) + 2)}")
    for i, (name, (steps, points)) in enumerate(zip(TRAINERS, results, strict=True)):
        print(f"| `{name}` | {steps} | {' | '.join(f'{bleu:.2f}, {alike:.2f}' for bleu, alike in points)} |")
        bleu, alike = zip(*points, strict=True)
        style = {"color": "black", "linewidth": 2.5} if name == "sft" else {"linewidth": 1}
        axes.plot(alike, bleu, marker="os^"[i % 3], markersize=4, label=name, **style)
    axes.set(xlabel="Self-BLEU (lower is more diverse)", ylabel="BLEU against the test captions")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()
