"""A transformer in which every token sees all others, with the modules that a diffusion method adds to it."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from peft.utils.integrations import gather_params_ctx
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from alignkit.core.batch import Batch
from alignkit.core.errors import UserError, first_line
from alignkit.core.groups import Group
from alignkit.core.noise import Noise
from alignkit.models.head import Head
from alignkit.models.locate import ModelSource
from alignkit.models.network import Network, relative_error

#: Stands for a hidden token. It has an embedding of its own, and no place in the vocabulary, so it is never predicted.
MASK = -1
#: The companion that holds the added modules.
PARTS = "diffusion"


@runtime_checkable
class Process(Protocol):
    """What decoding and evaluation ask of a diffusion method."""

    sampling_steps: ClassVar[int]

    @property
    def sampling_options(self) -> tuple[str, ...]: ...

    @property
    def has_bound(self) -> bool: ...

    @property
    def masks(self) -> bool: ...

    def model_dump(self, *, mode: str = ...) -> dict[str, Any]: ...

    def parts(self, model: "Denoiser", rows: Iterable[Group]) -> dict[str, nn.Module]: ...

    def filled(self, group: Group, length: int, stop_tokens: Container[int]) -> Group: ...

    def bound(self, model: "Denoiser", batch: Batch) -> Tensor: ...

    def denoise(self, model: "Denoiser", sampling: Any) -> Iterator[Tensor]: ...


@dataclass(frozen=True)
class DiffusionConfig:
    """All that makes a model a diffusion model, beside its weights."""

    name: str
    process: Process
    #: Tokens of prompt plus filled answer in training.
    length: int
    #: Whether a token is predicted by the state before it, as a causal model is used to.
    shift: bool = False
    #: The backbone's own, if it has one.
    mask_token: int | None = None


class Denoiser(Network):
    design: DiffusionConfig
    is_encoder: bool

    @property
    def parts(self) -> Any:
        return self.auxiliary[PARTS]

    @property
    def embedding_size(self) -> int:
        return int(self.transformer.get_input_embeddings().embedding_dim)

    def embedding_table(self) -> Tensor:
        """A copy, also where ZeRO-3 has sharded it. Not for use inside a forward pass."""
        weight = self.transformer.get_input_embeddings().weight
        with gather_params_ctx(weight, modifier_rank=None):
            table: Tensor = weight.detach().clone()
        return table

    def add_parts(self, rows: Iterable[Group], saved: Path | None, seed: int) -> None:
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            parts = self.auxiliary[PARTS] = nn.ModuleDict(self.design.process.parts(self, () if saved else rows))
        try:
            parts.load_state_dict(load_file(saved) if saved else parts.state_dict())
        except (SafetensorError, RuntimeError):
            raise UserError(
                f"{saved} is damaged, or was trained with other sizes than the method's options say."
            ) from None

    def head(self) -> Head:
        return Head.of(self.transformer)

    def embed_masked(self, ids: Tensor) -> Tensor:
        """Of tokens among which there may be `MASK`s. [places] -> [places, hidden]"""
        hidden, own = (ids == MASK)[:, None], self.design.mask_token
        embedded = self.embed(ids.where(ids != MASK, own or 0))
        return embedded * (~hidden | (own is not None)) + hidden * self.parts.mask(ids.new_zeros(1)).to(embedded.dtype)

    def prompt_ids(self, batch: Batch) -> Tensor:
        """[the prompts' tokens]"""
        return torch.tensor([token for group in batch.groups for token in group.prompt], device=self.device)

    def read(self, batch: Batch, inputs: Tensor, prompts: Tensor | None = None, openness: float = 1.0) -> Tensor:
        """The states that predict the answers' tokens, whose embeddings are `inputs`. [tokens, hidden]

        `prompts` take the place of the prompts' own embeddings. `openness` is the chance that a token sees a later one.
        """
        sizes = torch.tensor([len(group.prompt) for group in batch.groups], device=self.device)[:, None]
        ends = sizes + batch.lengths[:, None]
        columns = torch.arange(int(ends.max()), device=self.device)
        asked, real = columns < sizes, columns < ends
        prompts = self.embed(self.prompt_ids(batch)) if prompts is None else prompts
        embedded = prompts.new_zeros(*real.shape, prompts.shape[1])
        embedded[asked], embedded[real & ~asked] = prompts, inputs.to(prompts.dtype)
        seen = real[:, None]
        if openness < 1:  # prompts see no answer yet
            links = torch.zeros(*real.shape, self.design.length, dtype=torch.bool, device=self.device)
            links[real & ~asked] = Noise(batch).uniform("links", self.design.length) < openness
            seen = seen & (links[..., : len(columns)] | (columns <= columns[:, None]))
        return self.states(embedded, seen)[(real & ~asked).roll(-self.design.shift, 1)]

    def states(self, embedded: Tensor, seen: Tensor) -> Tensor:
        """What the vocabulary head would read. [rows, places, hidden], [rows, places or 1, places]"""
        mask = embedded.new_zeros(seen.shape).masked_fill_(~seen, torch.finfo(embedded.dtype).min)
        inputs = {"inputs_embeds": embedded, "attention_mask": mask[:, None].expand(-1, -1, seen.shape[2], -1)}
        if not self.is_encoder:
            places = torch.arange(embedded.shape[1], device=self.device).expand(len(embedded), -1)
            hidden: Tensor = self.transformer.base_model(**inputs, position_ids=places, use_cache=False)[0]
            return hidden
        # A masked model has layers between its body and the projection, under names of its own. The projection
        # hands over its input, and gets nothing to work on.
        caught: list[Tensor] = []

        def catch(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            caught.append(arguments[0])
            return arguments[0][:, :0]

        with self.transformer.get_output_embeddings().register_forward_pre_hook(catch):
            self.transformer(**inputs)
        return caught[0]

    def choose_layout(self) -> None:
        """Nothing is packed. A trial shows that the backbone obeys the mask, and that the head is understood."""
        ids = torch.tensor([[5, 3, 4, 6], [5, 3, 4, 7]], device=self.device)
        everything = torch.ones(2, 4, 4, dtype=torch.bool, device=self.device)
        expected = self.transformer(ids).logits.flatten(0, 1)
        try:
            usual = self.states(self.embed(ids), everything if self.is_encoder else everything.tril()).flatten(0, 1)
        except (RuntimeError, ValueError, IndexError) as error:
            raise _one_way(self.config.model_type, f"it takes no mask for each token ({first_line(error)})") from None
        differs = relative_error(self.head().logits(usual), expected) > self.tolerance
        if differs or torch.equal(*self.states(self.embed(ids), everything)[:, 0]):
            raise _one_way(self.config.model_type, "it does not obey an attention mask")


def require_backbone(files: ModelSource) -> None:
    """As far as the config tells."""
    config, kind = files.config.get_text_config(), type(files.config)
    if files.has_head or files.config.is_encoder_decoder:
        raise UserError(f"{files} is no causal or masked language model. Name one.")
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _one_way(config.model_type, f"its {', '.join(sorted(kinds))} layers only look back")
    if not files.is_encoder and kind in MODEL_FOR_CAUSAL_LM_MAPPING:
        model = MODEL_FOR_CAUSAL_LM_MAPPING[kind]
        if getattr(model, "_is_stateful", False) or not model.is_backend_compatible():
            raise _one_way(config.model_type, "it is recurrent, or its attention is fixed")


def _one_way(architecture: str, reason: str) -> UserError:
    return UserError(f"The {architecture} architecture cannot be made bidirectional: {reason}. Choose another model.")
