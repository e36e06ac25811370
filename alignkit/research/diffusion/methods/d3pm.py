from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from alignkit.config.schema import Recipe
from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.groups import Group
from alignkit.core.noise import Noise
from alignkit.core.terms import Loss, Terms, tokens
from alignkit.models.kinds import ModelKind
from alignkit.models.locate import ModelSource
from alignkit.research.diffusion.decoder import Sampling
from alignkit.research.diffusion.denoiser import Denoiser
from alignkit.research.diffusion.layers import LookupTable, mask_embedding
from alignkit.research.diffusion.losses import cosine_level
from alignkit.research.diffusion.methods import masking
from alignkit.research.diffusion.methods.categorical import Categorical
from alignkit.research.diffusion.methods.transitions import Neighbours, Transitions, nearest_tokens, uniform

#: The most tokens for `nearest_neighbor`, whose matrix has a row and a column for each.
LARGEST_GRAPH = 4096

_graph = lru_cache(maxsize=1)(Neighbours.of)  # a tensor is its own key


class D3PM(Categorical):
    """D3PM (Austin et al., 2021): tokens turn into a mask, into any other, or into their neighbours."""

    paper = "2107.03006"

    transition: Literal["absorbing", "uniform", "nearest_neighbor"] = "absorbing"
    """The last follows the starting model's embeddings, and takes a vocabulary of at most 4,096 tokens."""
    num_neighbors: PositiveInt = 10
    """Of each token, for `nearest_neighbor`."""
    cross_entropy_coef: NonNegativeFloat = 0.01
    """The weight of cross-entropy on the clean tokens, beside the bound."""

    @property
    def masks(self) -> bool:
        return self.transition == "absorbing"

    @property
    def sampling_options(self) -> tuple[str, ...]:
        return masking.OPTIONS if self.masks else super().sampling_options

    def create_model_kind(self, recipe: Recipe, source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> ModelKind:
        if (
            self.transition == "nearest_neighbor"
            and (size := source.config.get_text_config().vocab_size) > LARGEST_GRAPH
        ):
            raise UserError(
                f"method.transition: nearest_neighbor takes at most {LARGEST_GRAPH:,} tokens, and the model has "
                f"{size:,}. Choose another transition, or start from an `sft` run with model.from_config.vocab_size."
            )
        return super().create_model_kind(recipe, source, tokenizer)

    def level(self, time: Tensor) -> Tensor:
        return cosine_level(time, 0.008)

    def parts(self, model: Denoiser, rows: Iterable[Group]) -> dict[str, nn.Module]:
        if self.masks:
            return {"mask": mask_embedding(model.embedding_size)}
        parts = super().parts(model, rows)
        if self.transition == "nearest_neighbor":
            parts["nearest"] = LookupTable(nearest_tokens(model.embedding_table(), self.num_neighbors))
        return parts

    def transitions(self, model: Denoiser) -> Transitions:
        return uniform if self.transition == "uniform" else _graph(model.parts.nearest.values)

    def terms(self, model: Denoiser, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self.masks:
            return super().terms(model, batch)
        # A mask at step t was a token at t - 1 with the chance 1 / t, so the KL is that share of the cross-entropy.
        rate = (self.timesteps(batch) / self.num_timesteps).to(torch.float32)
        nll = masking.hidden_nll(model, batch, Noise(batch).uniform("masks") < rate)
        return nll / rate, nll

    def objective(self, model: Denoiser, batch: Batch) -> Terms:
        bound, nll = self.terms(model, batch)
        return {"bound": Loss(bound, tokens), "cross_entropy": Loss(nll, tokens, weight=self.cross_entropy_coef)}

    def denoise(self, model: Denoiser, sampling: Sampling) -> Iterator[Tensor]:
        return masking.reveal(model, sampling) if self.masks else super().denoise(model, sampling)
