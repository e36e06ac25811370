"""Add an adapter into its base weights, and measure how far that moves the outputs."""

import gc
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alignkit.config.schema import Model
from alignkit.core.errors import UserError
from alignkit.core.files import disk_errors
from alignkit.core.groups import Tokens
from alignkit.distributed.context import default_device
from alignkit.hub.card import model_card, write_card
from alignkit.hub.finished import FinishedRun
from alignkit.models.kinds import kind_of
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource, locate
from alignkit.models.tokenizer import context_length, load_tokenizer

#: The text on which the drift is measured.
PROBE = (
    "The ferry left at dawn, and by noon the island was a grey line behind us. What should I pack for a week of rain? "
    "Take two pairs of boots, 3 shirts and a map. def mean(values): return sum(values) / len(values)"
)


def merge_into(folder: Path, files: ModelSource, dtype: str | None = None) -> dict[str, Any]:
    """Write a plain transformers model: by default in the precision of the training, and never quantised."""
    if files.adapter is None:
        raise UserError(f"{files} is a whole model, with no adapter to merge. Use it as it is.")
    if files.has_head:
        files.require_head()
    run, tokenizer = FinishedRun.of(files), load_tokenizer(files)
    precision = run.summary["dtype"] if run else "float32"
    trained = Model.parse(
        {"name": "-", "dtype": precision, "quantization": run and run.recipe["model"]["quantization"]}
    )
    plain = Model.parse({"name": "-", "dtype": dtype or precision})
    probe = tuple(tokenizer(PROBE, verbose=False)["input_ids"][: context_length(files, tokenizer)])

    before = _outputs(trained, files, probe)
    with disk_errors(folder):
        Loader(plain, torch.device("cpu")).merged(files).model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    kind_of(files).write_files(folder, files, tokenizer)
    for name, path in files.added.items():
        shutil.copyfile(path, folder / name)
    if run:
        write_card(folder, model_card(run.recipe, run.summary, run.base, is_adapter=False))
    after = _outputs(plain, locate(str(folder), trust_remote_code=files.trust_remote_code), probe)
    return {
        "dtype": plain.dtype,
        "trained_on": trained.quantization or precision,
        "drift": _drift(before, after, files),
    }


def _outputs(options: Model, files: ModelSource, probe: Tokens) -> Tensor:
    """The logits after each token, or a scorer's output or an encoder's state there. [tokens, outputs]"""
    kind = kind_of(files)
    gc.collect()  # one model in memory at a time
    # Whole weights may not fit one GPU.
    loader = Loader(options, default_device() if options.quantization else torch.device("cpu"))
    return loader.alone(kind.load(loader, files)).call(kind.probe, probe).cpu()


def _drift(before: Tensor, after: Tensor, files: ModelSource) -> dict[str, float]:
    difference = (after - before).abs()
    drift = {"max_logit": float(difference.max()), "mean_logit": float(difference.mean())}
    if not files.has_head:
        kl = before.softmax(-1) * (before.log_softmax(-1) - after.log_softmax(-1))
        drift["kl"] = max(float(kl.sum(-1).mean()), 0.0)
        drift["same_top_token"] = float((before.argmax(-1) == after.argmax(-1)).float().mean())
    return drift
