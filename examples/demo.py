"""Train the demo recipe, and compare the model's completions of the held-out prompts before and after."""

import json
import textwrap
from pathlib import Path
from typing import Any

from transformers.utils.logging import disable_progress_bar

import alignkit
from alignkit.cli.console import reporting
from alignkit.config.recipes import SHIPPED
from alignkit.hub.card import describe

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_SHOWN = 4
MAX_NEW_TOKENS = 128


def verdict_first(completions: list[list[dict[str, Any]]], **columns: Any) -> list[bool]:
    """The preference of the demo's data, as a metric."""
    return [completion[0]["content"].startswith("In short:") for completion in completions]


def main() -> None:
    disable_progress_bar()  # one for each load of the weights
    summary = alignkit.train("demo")
    run = summary["output_dir"]
    settings = {"metrics": ["loop_rate", f"{__file__}:verdict_first"], "decoder.max_new_tokens": MAX_NEW_TOKENS}
    result = alignkit.eval(
        {"before": BASE_MODEL, "after": run}, SHIPPED / "demo/test.jsonl", settings, out=f"{run}-eval"
    )

    with Path(result["output_dir"], "answers.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    for row in rows[:PROMPTS_SHOWN]:
        print(f"\n{row['prompt'][0]['content']}")
        for name in ("before", "after"):
            text = textwrap.shorten(row["answers"][name], 260, placeholder=" ...")
            print(textwrap.fill(text, 100, initial_indent=f"  {name:<8}", subsequent_indent=" " * 10))

    print(f"\nOf {len(rows)} greedy answers to held-out prompts:\n{'':<10}{'verdict first':>14}{'loop':>8}")
    for name in ("before", "after"):
        figures = result["systems"][name]["figures"]
        verdicts = round(figures["verdict_first"]["value"] * len(rows))
        loops = round(figures["loop_rate"]["value"] * len(rows))
        print(f"  {name:<8}{verdicts:>14}{loops:>8}")
    print(f"\nPreference accuracy, which starts at 0.5: {describe(summary['eval']['preference_accuracy'])}")
    print(f"Training took {summary['train_seconds']:.0f} s. The adapter is in {run}/adapter")
    print(f"All answers are in {run}-eval/report.html")


if __name__ == "__main__":
    with reporting():
        main()
