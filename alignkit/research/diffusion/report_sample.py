"""A diffusion run's design, checked without weights; and the sample that its report shows step by step."""

import logging
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from alignkit.config.schema import Recipe
from alignkit.core.errors import UserError
from alignkit.core.files import json_line, write_text
from alignkit.core.groups import Group, Tokens
from alignkit.core.user_code import is_named
from alignkit.decoding.decoder import Context, Request
from alignkit.decoding.sampler import LocalSampler
from alignkit.engine.run import Run
from alignkit.evaluation.results import DENOISING
from alignkit.models.locate import ModelSource
from alignkit.research.diffusion.config import read_design
from alignkit.research.diffusion.decoder import Diffusion as Sampler
from alignkit.research.diffusion.denoiser import MASK, DiffusionConfig
from alignkit.research.diffusion.methods.base import DiffusionMethod

logger = logging.getLogger(__name__)

#: The most passes that the sample may cost for each block.
SAMPLE_STEPS = 32
#: The options that decide the shape of the added modules.
SHAPING = ("latent_size", "num_layers", "num_decoder_layers", "transition", "num_neighbors")


def new_design(
    method: DiffusionMethod, recipe: Recipe, files: ModelSource, tokenizer: PreTrainedTokenizerBase
) -> DiffusionConfig:
    if is_named(recipe.method.name):
        raise UserError(
            "method.name: a diffusion model needs its method to be sampled, and loading runs no user's code."
        )
    name, length = recipe.method.name, recipe.data.max_length
    if earlier := read_design(files):
        assert isinstance(earlier.process, DiffusionMethod)
        if earlier.name != name and not (earlier.process.masks and method.masks):
            raise UserError(f"model.name: {files} is a model of `{earlier.name}`, which `{name}` cannot continue.")
        old, new = earlier.process.model_dump(), method.model_dump()
        for key in (key for key in SHAPING if key in old and key in new and old[key] != new[key]):
            raise UserError(f"method.{key}: the continued model has {old[key]}, not {new[key]}. Set it to that.")
        return replace(earlier, name=name, process=method, length=length)
    if getattr(method, "transition", None) == "nearest_neighbor" and recipe.model.from_config is not None:
        logger.warning("Random embeddings make arbitrary neighbours. Train with `sft` first, and start from that run.")
    predicts_next = not files.is_encoder and recipe.model.from_config is None
    return DiffusionConfig(name, method, length, method.masks and predicts_next, tokenizer.mask_token_id)


def write_sample(run: Run, design: DiffusionConfig, group: Group, folder: Path) -> None:
    """All ranks call this."""
    sampler = Sampler(num_steps=min(design.process.sampling_steps, SAMPLE_STEPS)).suited(design, None)
    (completion,) = LocalSampler(run.policy, sampler, run.context)([Request(group.prompt, 0)])
    prompt = run.context.tokenizer.decode(list(group.prompt), skip_special_tokens=True)
    row = {"prompt": prompt, "drafts": [_shown(draft, run.context) for draft in completion.drafts]}
    run.policy.ranks.on_main(lambda: write_text(folder / DENOISING, json_line(row)))


def _shown(draft: Tokens, context: Context) -> str:
    signs = {MASK: "▒"} | dict.fromkeys(context.stop_tokens, "·")
    runs = ((is_sign, list(own)) for is_sign, own in groupby(draft, key=signs.__contains__))
    return "".join(
        "".join(signs[t] for t in own) if is_sign else context.tokenizer.decode(own) for is_sign, own in runs
    )
