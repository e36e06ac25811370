"""Train the demo recipe, and compare the model's completions of the held-out prompts before and after."""

import json
import logging
import sys
import textwrap
from pathlib import Path
from typing import Any

from transformers.utils.logging import disable_progress_bar

import alignkit

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = Path(__file__).resolve().parents[1] / "recipes/demo/test.jsonl"
PROMPTS_SHOWN = 4
MAX_NEW_TOKENS = 128


def verdict_first(completions: list[list[dict[str, Any]]], **columns: Any) -> list[bool]:
    """A metric that tells whether each completion opens with its verdict, as the demo's data prefers."""
    return [completion[0]["content"].startswith("In short:") for completion in completions]


def main() -> None:
    """Train, evaluate the base model and the trained one, and print the comparison."""
    summary = alignkit.train("demo")
    run = summary["output_dir"]

    models = {"before": BASE_MODEL, "after": run}
    settings = {"metrics": ["loop_rate", f"{__file__}:verdict_first"], "decoder.max_new_tokens": MAX_NEW_TOKENS}
    evaluation = alignkit.eval(models, HELD_OUT, settings, out=f"{run}-eval")
    with Path(evaluation["output_dir"], "answers.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]

    print_completions(rows[:PROMPTS_SHOWN])
    print_counts(evaluation, len(rows))
    accuracy = summary["eval"]["preference_accuracy"]
    interval = f"95% interval {accuracy['low']:.3f} to {accuracy['high']:.3f}, n = {accuracy['count']}"
    print(f"\nPreference accuracy, which starts at 0.5: {accuracy['value']:.3f} ({interval})")
    print(f"Training took {summary['train_seconds']:.0f} s. The adapter is in {run}/adapter")
    print(f"All completions are in {run}-eval/report.html")


def print_completions(rows: list[dict[str, Any]]) -> None:
    """Print each prompt with its completions before and after training."""
    for row in rows:
        print(f"\n{row['prompt'][0]['content']}")
        for name in ("before", "after"):
            text = textwrap.shorten(row["answers"][name], 260, placeholder=" ...")
            print(textwrap.fill(text, 100, initial_indent=f"  {name:<8}", subsequent_indent=" " * 10))


def print_counts(evaluation: dict[str, Any], num_prompts: int) -> None:
    """Print how many of each model's completions open with a verdict, and how many end in a loop."""
    print(f"\nOf {num_prompts} greedy completions of held-out prompts:")
    print(f"{'':<10}{'verdict first':>14}{'loop':>8}")
    for name in ("before", "after"):
        metrics = evaluation["systems"][name]["figures"]
        verdicts = round(metrics["verdict_first"]["value"] * num_prompts)
        loops = round(metrics["loop_rate"]["value"] * num_prompts)
        print(f"  {name:<8}{verdicts:>14}{loops:>8}")


class CurrentStderr(logging.Handler):
    """Looks up `sys.stderr` for each line, because the progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message, and mark it if it is a warning."""
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


if __name__ == "__main__":
    logging.getLogger("alignkit").addHandler(CurrentStderr())
    logging.getLogger("alignkit").setLevel(logging.INFO)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns on import of optional kernels
    disable_progress_bar()  # transformers would show one for each load of the weights
    try:
        main()
    except (alignkit.UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
