"""A transformers model that takes token sequences in whichever layout is exact for its architecture."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from alignkit.core.batch import Batch
from alignkit.core.errors import first_line
from alignkit.core.groups import Tokens
from alignkit.models.finite import require_finite_outputs
from alignkit.models.kernels.cpu.allocator import keep_freed_memory
from alignkit.models.packing import attention
from alignkit.models.packing.layout import Padded, padded, prefix_tree

logger = logging.getLogger(__name__)
T = TypeVar("T")

#: The last layer's output [places, hidden], and the places of each sequence's tokens.
States = tuple[Tensor, list[np.ndarray]]

#: The largest relative error that rounding explains, by the precision of the arithmetic.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


class Network(nn.Module):
    def __init__(self, model: PreTrainedModel | PeftModel, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.packed = False
        # The auxiliary modules. Checkpoints name their tensors after this attribute, so it cannot be renamed.
        self.companions = nn.ModuleDict()

    @property
    def auxiliary(self) -> nn.ModuleDict:
        """Modules that run with this network, such as a critic or a reward model. One strategy wraps them all."""
        return self.companions

    def forward(self, call: Callable[..., T], *args: Any) -> T:
        """Run `call(self, *args)`. DDP and ZeRO see only what happens inside the forward pass of what they wrap."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return call(self, *args)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Out of training, bitsandbytes takes other CPU kernels: they round otherwise, so that a policy would differ
        # from its own reference, and the 4-bit one repacks the weights for good and has no backward pass.
        for module in self.modules():
            module.training |= type(module).__module__.startswith("bitsandbytes")
        return self

    @property
    def transformer(self) -> PreTrainedModel:
        """transformers' model, with the adapter's layers inside it."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def config(self) -> Any:
        return self.transformer.config.get_text_config()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def tolerance(self) -> float:
        # Quantised kernels round their inputs, and a last-bit difference can change the rounded value.
        return TOLERANCE[torch.bfloat16 if getattr(self.transformer, "is_quantized", False) else self.dtype]

    def hidden_states(self, sequences: Sequence[Tokens], soft: Tensor | None = None) -> States:
        """A negative token `~i` stands for the embedding `soft[i]`."""
        layout = prefix_tree(sequences) if self.packed else padded(sequences)
        if isinstance(layout, Padded):
            return self._read(layout.tokens, soft, attention_mask=self.tensor(layout.real).long()), layout.paths
        attend = attention.tree_attention(layout, self.device)
        return self.read_packed(layout.tokens, layout.positions, attend, soft), layout.paths

    def read_packed(
        self,
        tokens: np.ndarray | Tensor,
        positions: np.ndarray | Tensor,
        attend: attention.Attend,
        soft: Tensor | None = None,
    ) -> Tensor:
        """One row of tokens or embeddings, of which `attend` knows what each sees. [1, places] -> [places, hidden]"""
        # transformers passes a 4D mask on as it is, instead of building one over the whole row.
        mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=self.device)
        return self._read(tokens, soft, attention_mask=mask, position_ids=self.tensor(positions), tree_attention=attend)

    def embed(self, ids: Tensor) -> Tensor:
        embedded: Tensor = self.transformer.get_input_embeddings()(ids)
        return embedded

    def embed_soft(self, weights: Tensor) -> Tensor:
        """Mixtures of tokens. Some architectures scale what they look up. [places, vocabulary] -> [places, hidden]"""
        table = self.embed(torch.arange(min(weights.shape[1], self.config.vocab_size), device=self.device))
        return weights[:, : len(table)].to(table.dtype) @ table

    def last_states(self, sequences: Sequence[Tokens], soft: Tensor | None = None) -> Tensor:
        """[sequences, hidden]"""
        hidden, paths = self.hidden_states(sequences, soft)
        return hidden[self.tensor(np.array([path[-1] for path in paths]))]

    def tensor(self, values: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def enable_activation_checkpointing(self) -> None:
        model = self.transformer
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        if self.device.type == "cpu":  # on long rows, the gaps between the kept tensors would undo the saving
            keep_freed_memory(below_mb=8)
        for companion in self.auxiliary.values():
            if isinstance(companion, Network):
                companion.enable_activation_checkpointing()

    def choose_layout(self) -> None:
        """Pack if this architecture allows it, and a trial on the real weights agrees. Call it without gradients."""
        obstacle = self._obstacle() or self._try_packing()
        if obstacle:
            logger.warning(
                "This model cannot be packed exactly (%s): using padded batches, sorted by length.", obstacle
            )

    def predictors(self, batch: Batch, states: States | None = None) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """Hidden states; and for each scored token, the place that predicts it, and its id."""
        # An answer's last token predicts nothing, so the model never reads it.
        hidden, paths = states or self.hidden_states([s[:-1] for group in batch.groups for s in group.sequences])
        answers = [(group, answer, np.array(answer.scored)) for group in batch.groups for answer in group.answers]
        places = [path[len(group.prompt) - 1 + scored] for path, (group, _, scored) in zip(paths, answers, strict=True)]
        targets = [np.array(answer.tokens)[scored] for _, answer, scored in answers]
        return hidden, np.concatenate(places), np.concatenate(targets)

    def _read(self, tokens: np.ndarray | Tensor, soft: Tensor | None, **inputs: Any) -> Tensor:
        ids = self.tensor(tokens)
        if soft is None:
            inputs["input_ids" if ids.dim() == 2 else "inputs_embeds"] = ids
        else:
            hard = self.embed(ids.clamp(min=0))
            inputs["inputs_embeds"] = torch.where(ids[..., None] < 0, soft[(~ids).clamp(min=0)].to(hard.dtype), hard)
        hidden: Tensor = self.transformer.base_model(**inputs, use_cache=False).last_hidden_state
        return hidden.flatten(0, 1)

    def _obstacle(self) -> str | None:
        kinds = set(getattr(self.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if kinds or getattr(self.transformer, "_is_stateful", False):
            return f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers"
        if not self.transformer.is_backend_compatible():
            return "its attention cannot be replaced"
        return None

    def _try_packing(self) -> str | None:
        trial: list[Tokens] = [(5, 3, 4, 6, 7, 3, 5, 4), (5, 3, 7, 4, 4), (6, 5, 3)]
        usual = self.transformer.config._attn_implementation

        def states() -> Tensor:
            hidden, paths = self.hidden_states(trial)
            return hidden[self.tensor(np.concatenate(paths))]

        expected = states()
        require_finite_outputs(self, expected)
        self.transformer.set_attn_implementation(attention.NAME)
        self.packed = True
        try:
            obstacle = None if relative_error(states(), expected) < self.tolerance else "a trial gave other results"
        except attention.UnsupportedAttention as error:
            obstacle = str(error)
        except RuntimeError as error:  # torch.compile's failures have no public type
            if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                raise
            obstacle = f"the attention kernel does not compile: {first_line(error)}"
        if obstacle:
            self.transformer.set_attn_implementation(usual)
            self.packed = False
        return obstacle


class Bidirectional(Network):
    def choose_layout(self) -> None:
        """Every token's state depends on all others, so no prefix can be shared."""


@contextmanager
def plain_kernels(network: Network) -> Iterator[None]:
    """Inside, a pass has a second derivative: it is not packed, fused or recomputed."""
    packed, training, onednn = network.packed, network.training, torch.backends.mkldnn.enabled
    network.eval().packed = torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        network.train(training).packed, torch.backends.mkldnn.enabled = packed, onednn


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-12))
