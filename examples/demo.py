"""Train the demo recipe, and compare the model's completions of the held-out prompts before and after."""

import json
import logging
import sys
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

import alignkit

#: How each chosen completion of the demo's data begins.
OPENING = "In short:"


def main() -> None:
    """Train, which logs the verdict and two samples, and count the completions that open as the data prefers."""
    summary = alignkit.train("demo")
    run = Path(summary["output_dir"])
    if "verdict" not in summary:
        raise alignkit.UserError(f"{run} has no samples to show. Delete it, and run the demo again.")
    with (run / "verdict_samples.jsonl").open(encoding="utf-8") as file:
        samples = [json.loads(line) for line in file]

    before = sum(sample["before"].startswith(OPENING) for sample in samples)
    after = sum(sample["completion"].startswith(OPENING) for sample in samples)
    print(f"Of {len(samples)} completions, {before} opened with their conclusion before training, and {after} do now.")
    print(f"Training took {summary['train_seconds']:.0f} s. All completions are in {run}/report.html")
    print(f"Talk to the model with: .venv/bin/alignkit chat {run}")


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
