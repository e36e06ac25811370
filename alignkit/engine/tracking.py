"""Where a run's metrics go: `metrics.jsonl`, Accelerate's trackers and the progress bar."""

import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from accelerate import Accelerator
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from alignkit.core.errors import UserError, first_line
from alignkit.core.files import append_lines, json_line, read_lines, read_versioned, write_json, write_text

logger = logging.getLogger(__name__)
S = TypeVar("S", bound=Sized)

FORMAT_VERSION = 1
#: Without a terminal, progress is a log line at most this often.
LOG_SECONDS = 30
#: The metrics that the bar shows, where a method has them.


class Tracker:
    """Only the main rank's does anything."""

    def __init__(self, folder: Path, accelerator: Accelerator) -> None:
        self._folder, self._accelerator = folder, accelerator
        self._metrics, self._samples = folder / "metrics.jsonl", folder / "samples.jsonl"
        #: The trackers whose failure has been reported.
        self._warned: set[str] = set()

    def start(self, names: Sequence[str], recipe: Mapping[str, Any]) -> None:
        """Open the trackers' runs, or continue those that `trackers.json` names."""
        if not names:
            return
        record = self._folder / "trackers.json"
        ids = read_versioned(record, FORMAT_VERSION) if record.is_file() else {}
        wandb = {"id": ids.setdefault("wandb", uuid4().hex[:16]), "resume": "allow", "dir": str(self._folder)}
        run_name = self._folder.resolve().name
        title = {"name": os.environ.get("WANDB_NAME", run_name), "config": recipe}
        mlflow = {"run_id": ids["mlflow"]} if "mlflow" in ids else {"run_name": run_name}
        settings = {"wandb": wandb | title, "mlflow": mlflow}
        project = os.environ.get("WANDB_PROJECT", "alignkit") if "wandb" in names else "alignkit"
        try:
            self._accelerator.init_trackers(project, init_kwargs=settings)
        except Exception as error:  # each tracker has its own types for a missing login or a dead network
            raise UserError(
                f"train.report_to: a tracker did not start ({first_line(error)}). Log in, or use its offline mode."
            ) from None
        if "mlflow" in names:
            tracker = self._accelerator.get_tracker("mlflow")
            if "mlflow" not in ids:  # MLflow refuses to change a parameter, and a resumed recipe may differ
                with _warning_on_failure("mlflow", self._warned):
                    tracker.store_init_configuration(_dotted_keys(recipe))
            ids["mlflow"] = tracker.tracker.info.run_id
        write_json(record, {"format_version": FORMAT_VERSION, **ids})

    def interrupt(self) -> None:
        """Flush the trackers, for a run that will be continued."""
        for tracker in self._accelerator.trackers:
            with _warning_on_failure(tracker.name, self._warned):
                if tracker.name == "wandb":
                    tracker.tracker.mark_preempting()
                    tracker.tracker.finish(exit_code=1)
                else:
                    tracker.finish()

    def cut_back(self, step: int) -> None:
        """Forget the rounds after the checkpoint, which will run again."""
        if self._accelerator.is_main_process:
            for path in filter(Path.exists, (self._metrics, self._samples)):
                write_text(path, "".join(json_line(row) for row in read_lines(path) if row["step"] <= step))

    def write(self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        if self._accelerator.is_main_process:
            if samples:
                append_lines(self._samples, [{"step": step, **sample} for sample in samples])
            append_lines(self._metrics, [{"step": step, **metrics}])
        self.forward(step, metrics)

    def forward(self, step: int, metrics: Mapping[str, float]) -> None:
        """To the trackers alone, under the names that `Trainer` uses."""
        named = {
            k.replace("eval_", "eval/", 1) if k.startswith("eval_") else f"train/{k}": v for k, v in metrics.items()
        }
        for tracker in self._accelerator.trackers:
            with _warning_on_failure(tracker.name, self._warned):
                tracker.log(_for_mlflow(named) if tracker.name == "mlflow" else named, step=step)


def finish_trackers(accelerator: Accelerator) -> None:
    for tracker in accelerator.trackers:
        with _warning_on_failure(tracker.name, set()):
            tracker.finish()


@contextmanager
def _warning_on_failure(name: str, warned: set[str]) -> Iterator[None]:
    """A tracker's error must not end the run. It is reported unless `name` is in `warned`, and then added there."""
    try:
        yield
    except Exception as error:  # each tracker has its own types
        if name not in warned:
            warned.add(name)
            logger.warning(
                "train.report_to: %s failed (%s), and may lack some values. The run goes on, and metrics.jsonl has "
                "them all.",
                name,
                first_line(error),
            )


def _dotted_keys(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under keys such as `train.learning_rate`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= _dotted_keys(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _for_mlflow(metrics: Mapping[str, float]) -> dict[str, float]:
    """MLflow refuses all of a step's metrics if one name has a character such as the `@` of `pass@1`."""
    return {re.sub(r"[^\w\-. /]", "_", name): value for name, value in metrics.items()}


class ProgressBar:
    def __init__(self, done: int, total: int, metric_names: Sequence[str], visible: bool) -> None:
        self._metric_names = metric_names
        console = Console(stderr=True)
        self._live = visible and console.is_terminal
        self._logged = visible and not self._live
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console, disable=not self._live, redirect_stdout=False)
        self._task = self._bar.add_task("", total=total, completed=done)
        self._first, self._total, self._tokens = done, total, 0
        self._started, self._last_line = time.monotonic(), -float("inf")

    @contextmanager
    def shown(self) -> Iterator["ProgressBar"]:
        if not self._live:
            yield self
            return
        with self._bar:
            yield self

    def close(self) -> None:
        if self._live:
            self._bar.stop()

    def advance(self, done: int, tokens: int, metrics: Mapping[str, float]) -> None:
        now = time.monotonic()
        self._tokens += tokens
        elapsed = now - self._started
        left = timedelta(seconds=round(elapsed / (done - self._first) * (self._total - done)))
        shown = "".join(f"{name} {metrics[name]:.4g}, " for name in self._metric_names if name in metrics)
        status = f"{shown}{self._tokens / elapsed:,.0f} tokens/s, {left} left"
        self._bar.update(self._task, completed=done, description=status)
        if self._logged and (now - self._last_line >= LOG_SECONDS or done == self._total):
            self._last_line = now
            logger.info("Round %d of %d: %s", done, self._total, status)


def counted(chunks: Iterator[S], total: int) -> Iterator[S]:
    """Pass chunks of rows on, and log how far they have come."""
    done, last_line = 0, time.monotonic()
    for chunk in chunks:
        yield chunk
        done += len(chunk)
        if time.monotonic() - last_line >= LOG_SECONDS:
            last_line = time.monotonic()
            logger.info("%d of %d rows", done, total)
