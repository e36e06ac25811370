"""`score` and `generate`: a model over the rows of a source."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from alignkit.config import schema
from alignkit.config.fields import TokenBudget
from alignkit.config.options import Options
from alignkit.config.recipes import Overrides, PathLike, apply_overrides
from alignkit.config.schema import ComponentConfig, Model, UnnamedConfig, decoder_named
from alignkit.config.source import Source
from alignkit.core.connection import HUB
from alignkit.core.errors import UserError
from alignkit.core.files import atomic, json_line
from alignkit.core.hashing import fingerprint
from alignkit.core.user_code import no_silent_exit

if TYPE_CHECKING:
    from alignkit.api.infer.model import InferenceModel
    from alignkit.data.sources import DatasetReader
    from alignkit.decoding.decoder import Completion

Row = dict[str, Any]


class Inference(Options):
    """The overrides that `score` and `generate` take."""

    model: Model
    data: Source
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template; a row's own `chat_template_kwargs` win."""
    micro_batch_tokens: TokenBudget = "auto"
    """Tokens a forward pass. It changes speed and memory only."""


class Scoring(Inference):
    label: str | None = None
    """For `score`: which of a classifier's outputs to write."""


class Generation(Inference):
    decoder: Annotated[ComponentConfig, decoder_named("greedy")] = UnnamedConfig(name="greedy")
    reward: schema.Rewards | None = None
    """For `generate`: what guides the decoder, as in a recipe."""
    seed: int = 0
    """With a row's place in the source, decides its sample."""


@HUB.falling_back_to_cache()
def score(
    model: PathLike, data: Any, overrides: Overrides = (), *, out: PathLike | None = None, overwrite: bool = False
) -> list[Row]:
    """Each row of `data` plus `scores`: each answer's summed log-probability, or a reward model's raw output.

    `data` is a source as in a recipe, a `datasets.Dataset` or a list of rows. With `out`, the rows are also written
    there as JSON Lines.
    """
    return list(stream_scores(model, data, overrides, out, overwrite))


@HUB.falling_back_to_cache()
def generate(
    model: PathLike, prompts: Any, overrides: Overrides = (), *, out: PathLike | None = None, overwrite: bool = False
) -> list[Row]:
    """Each row of `prompts` plus `completion`: the model's new text. `overrides` choose the decoder.

    Where the model reasons or calls tools, `completion` is the content, beside `reasoning_content` and `tool_calls`.

    `prompts` is a source as in a recipe, a `datasets.Dataset`, or a list of rows or of strings. With `out`, a call
    that was interrupted continues from its finished rows.
    """
    return list(stream_generations(model, prompts, overrides, out, overwrite))


def stream_scores(
    model: PathLike, data: Any, overrides: Overrides, out: PathLike | None, overwrite: bool
) -> Iterator[Row]:
    options = Scoring.parse(_settings(model, data, overrides))
    target = _free(out, overwrite)
    inference_model, source = _open(options)
    return _written(inference_model.scores(source, options.label), target, overwrite)


def stream_generations(
    model: PathLike, prompts: Any, overrides: Overrides, out: PathLike | None, overwrite: bool
) -> Iterator[Row]:
    with no_silent_exit():
        yield from _generations(model, prompts, overrides, out, overwrite)


def _generations(
    model: PathLike, prompts: Any, overrides: Overrides, out: PathLike | None, overwrite: bool
) -> Iterator[Row]:
    if isinstance(prompts, list):
        prompts = [{"prompt": prompt} if isinstance(prompt, str) else prompt for prompt in prompts]
    options = Generation.parse(_settings(model, prompts, overrides))
    target = _free(out, overwrite)
    inference_model, source = _open(options)
    decoder = inference_model.decoder(options.decoder)
    reward, journal = inference_model.guide(decoder, options.reward), None
    if target:
        from alignkit.api.infer.journal import Journal

        settings = inference_model.fingerprint(decoder, reward), source.fingerprint, options.seed
        journal = Journal(target, fingerprint(settings), overwrite)
    answered = inference_model.generations(source, decoder, options.seed, reward, journal)
    yield from _written((_with_completion(row, completion) for row, completion in answered), target, overwrite)
    if journal:
        journal.path.unlink()


def _with_completion(row: Row, completion: "Completion") -> Row:
    """The row with the model's turn. A field of a turn that the row had before is no part of this one."""
    from alignkit.data.formats.completion_columns import FURTHER_COLUMNS, as_columns

    emptied = {name: None for name in FURTHER_COLUMNS if name in row}
    return row | emptied | as_columns(completion.message) | dict(completion.columns)


def _open(options: Inference) -> tuple["InferenceModel", "DatasetReader"]:
    from alignkit.api.infer.model import InferenceModel
    from alignkit.data.sources import DatasetReader

    source = DatasetReader(options.data, "test")
    return InferenceModel(options.model, options.chat_template_kwargs, options.micro_batch_tokens), source


def _settings(model: PathLike, data: Any, overrides: Overrides) -> dict[str, Any]:
    source = data if isinstance(data, dict) else {"path": data}
    return apply_overrides({"model": {"name": model}, "data": source}, overrides)


def _free(out: PathLike | None, overwrite: bool) -> Path | None:
    if out is None:
        return None
    path = Path(out).expanduser()
    if path.exists() and not path.is_file():
        raise UserError(f"{out} is not a regular file. Name one, or leave --out away to write to stdout.")
    if path.exists() and not overwrite:
        raise UserError(f"{out} exists. Choose another name, or pass --overwrite.")
    return path


def _written(rows: Iterable[Row], target: Path | None, overwrite: bool) -> Iterator[Row]:
    """Pass the rows on. The file gets its name only once the last is written."""
    if target is None:
        yield from rows
        return
    with (
        atomic(target, overwrite=overwrite) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        for row in rows:
            file.write(json_line(row))
            yield row
