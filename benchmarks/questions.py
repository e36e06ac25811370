"""Three generators under four decoders, from a run of benchmarks/recipes/squad.yaml."""

import argparse
from pathlib import Path

import alignkit

GENERATORS = {"Likelihood": "sft", "ColdGAN": "coldgan", "SelfGAN": "selfgan"}
DECODERS = {
    "beam": {"name": "beam"},
    "DAS local": {"name": "das_local"},
    "DAS global": {"name": "das_global", "temperature": 0.5},
    "Coop-MCTS": {"name": "coop_mcts", "num_simulations": 10},
}
FIGURES = {"bleu": "BLEU-4", "rouge_1": "ROUGE-1", "rouge_l": "ROUGE-L", "base": "Base", "base_plus": "Base+"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, default=Path("runs/squad"))
    parser.add_argument("--rows", type=Path, default=Path("runs/squad_rows"))
    parser.add_argument("--test-rows", type=int, default=100)
    parser.add_argument("--judge-rows", type=int, default=480)
    options = parser.parse_args()
    systems = {}
    for generator, stage in GENERATORS.items():
        guide = options.run / ("discriminator" if stage == "sft" else f"{stage}/discriminator")
        for name, decoder in DECODERS.items():
            system = {"name": str(options.run / stage), "decoder": decoder}
            systems[f"{generator}, {name}"] = system | ({} if name == "beam" else {"reward": str(guide)})
    judge = {"data": {"path": str(options.rows / "judge.jsonl"), "max_rows": options.judge_rows}}
    settings = {
        "metrics": ["bleu", "rouge"],
        "decoder.max_new_tokens": 24,
        "base_judge": judge | {"train": {"global_batch_size": 16, "learning_rate": 1e-3}},
    }
    test = {"path": str(options.rows / "test.jsonl"), "max_rows": options.test_rows}
    results = alignkit.eval(systems, test, settings, out=options.run.with_name(f"{options.run.name}_eval"))["systems"]
    print(f"| | {' | '.join(FIGURES.values())} |\n|{'---|' * (len(FIGURES) + 1)}")
    for name, result in results.items():
        print(f"| {name} | {' | '.join(cell(result, figure) for figure in FIGURES)} |")
    print("\n* differs from the first row beyond noise, by the paired bootstrap.")


def cell(result: dict[str, dict[str, dict[str, float]]], name: str) -> str:
    if (figure := result["figures"].get(name)) is None:
        return ""
    differs = not result.get("differences", {}).get(name, {}).get("within_noise", True)
    return f"{100 * figure['value']:.1f} ({100 * figure['low']:.1f} to {100 * figure['high']:.1f}){' *' * differs}"


if __name__ == "__main__":
    main()
