"""bitsandbytes' 8-bit AdamW, with the same blocks however the parameters are sharded.

bitsandbytes stores each moment as one byte for each weight, in blocks of 256 weights that share a scale. Its own
optimizer class counts the blocks from the start of whatever tensor it is given. Under ZeRO that is a flat shard of many
parameters, so the result would depend on the number of ranks, and a checkpoint would fit only the launch that wrote it.

The optimizer here calls the same kernels, but counts the blocks from the start of each parameter. Where a shard ends
inside a block, the ranks on both sides keep the whole block's moments, and exchange the block's gradient at each step.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.optim import Optimizer

from alignkit.distributed.saved_state import FlatTensor, SavedState

#: The values of `train.optim` that mean this optimizer.
NAMES = ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit")
#: bitsandbytes' names for the two moments, and for the scales of their blocks.
MOMENTS = ("state1", "state2")
SCALES = ("absmax1", "absmax2")
STATE_KINDS = (*MOMENTS, *SCALES)
#: The number of weights that share a scale. It is fixed in bitsandbytes' kernels.
BLOCK_SIZE = 256
#: A parameter with fewer weights keeps float32 moments. This is bitsandbytes' `min_8bit_size`.
MIN_8BIT_SIZE = 4096

#: A parameter's name, and the index of one of its blocks.
Block = tuple[str, int]


def quantised_parameters(model: nn.Module, parameters: Mapping[str, Tensor]) -> set[str]:
    """Name those of a model's `parameters` that get 8-bit moments: all but embeddings and small ones, as in Trainer."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    names = set()
    for name, parameter in parameters.items():
        size = getattr(parameter, "ds_numel", parameter.numel())  # ZeRO-3 keeps the unsharded size there
        if size >= MIN_8BIT_SIZE and id(parameter) not in embeddings:
            names.add(name)
    return names


def state_bytes(model: nn.Module) -> int:
    """The size of the optimizer's state for a model's trained parameters. The model may be on the meta device."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    quantised = quantised_parameters(model, trained)
    bytes_of_one_moment = 0
    for name, parameter in trained.items():
        size = parameter.numel()
        if name in quantised:
            bytes_of_one_moment += size + torch.float32.itemsize * math.ceil(size / BLOCK_SIZE)
        else:
            bytes_of_one_moment += torch.float32.itemsize * size
    return len(MOMENTS) * bytes_of_one_moment


@dataclass(frozen=True, eq=False)
class Fragment:
    """The part of one parameter that this rank updates: the weights `start` to `stop` of the flattened parameter."""

    name: str
    #: The number of weights in the whole parameter.
    size: int
    start: int
    stop: int
    #: The tensor in the optimizer's groups that holds the fragment: the parameter itself, or a shard.
    holder: Tensor
    #: Where the fragment begins in `holder`.
    offset: int

    @property
    def weights(self) -> Tensor:
        """A flat view of the fragment's weights."""
        return self.holder.detach().view(-1).narrow(0, self.offset, self.stop - self.start)

    @property
    def gradient(self) -> Tensor:
        """The fragment's gradient, flat."""
        assert self.holder.grad is not None
        return self.holder.grad.reshape(-1).narrow(0, self.offset, self.stop - self.start)


class _Moments:
    """The optimizer's state for one fragment. If `quantised`, it covers every block that the fragment touches."""

    def __init__(self, fragment: Fragment, quantised: bool) -> None:
        self.fragment = fragment
        self.quantised = quantised
        self.steps = 0
        #: The moments are those of the parameter's weights `start` to `stop`.
        self.start = fragment.start
        self.stop = fragment.stop
        #: The indices of the blocks that they cover.
        self.blocks = range(0)
        if quantised:
            self.blocks = range(fragment.start // BLOCK_SIZE, math.ceil(fragment.stop / BLOCK_SIZE))
            self.start = self.blocks.start * BLOCK_SIZE
            self.stop = min(self.blocks.stop * BLOCK_SIZE, fragment.size)

        device = fragment.holder.device
        dtype = torch.uint8 if quantised else torch.float32
        #: By the names in `STATE_KINDS`. Float32 moments have no scales.
        self.tensors = {kind: torch.zeros(self.stop - self.start, dtype=dtype, device=device) for kind in MOMENTS}
        if quantised:
            for kind in SCALES:
                self.tensors[kind] = torch.zeros(len(self.blocks), dtype=torch.float32, device=device)

    @property
    def shared_blocks(self) -> set[Block]:
        """The first and the last block, as far as another rank holds a part of them."""
        blocks = set()
        if self.start < self.fragment.start:
            blocks.add((self.fragment.name, self.blocks[0]))
        if self.stop > self.fragment.stop:
            blocks.add((self.fragment.name, self.blocks[-1]))
        return blocks

    def own_gradient(self, block_index: int) -> Tensor:
        """The gradient of one block, with zeros for the weights that other ranks hold. [BLOCK_SIZE]"""
        fragment = self.fragment
        block_start = block_index * BLOCK_SIZE
        block_stop = block_start + BLOCK_SIZE
        start = max(block_start, fragment.start)
        stop = min(block_stop, fragment.stop)
        gradient = fragment.gradient[start - fragment.start : stop - fragment.start]
        return F.pad(gradient, (start - block_start, block_stop - stop))

    def to_save(self, kind: str) -> Tensor:
        """A view of what this rank saves. A shared block is saved by the rank that holds its first weight."""
        if self.start == self.fragment.start:
            return self.tensors[kind]
        values_per_block = 1 if kind in SCALES else BLOCK_SIZE
        return self.tensors[kind][values_per_block:]

    def load(self, kind: str, whole: FlatTensor) -> None:
        """Take this fragment's part of a flat tensor that describes the whole parameter."""
        if kind in SCALES:
            self.tensors[kind].copy_(whole[self.blocks.start : self.blocks.stop])
        else:
            self.tensors[kind].copy_(whole[self.start : self.stop])


class AdamW8bit(Optimizer):
    """AdamW with 8-bit moments. Call `allocate` once the parameters are sharded, and before the first step.

    If `sharded`, all ranks must call `step` together, and they exchange gradients on `device`.
    """

    def __init__(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float, device: torch.device, sharded: bool
    ) -> None:
        from bitsandbytes import functional  # bitsandbytes is an extra

        super().__init__(groups, {"lr": 0.0, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self._kernels: Any = functional
        self._device = device
        self._sharded = sharded
        #: The state of each fragment, by the fragment's holder.
        self._moments: dict[Tensor, list[_Moments]] = defaultdict(list)
        #: For each holder, the blocks that any ranks share, each with its row in the tensor that they exchange.
        self._shared_rows: dict[Tensor, dict[Block, int]] = {}
        #: The 256 values that a byte of each moment stands for, by device.
        self._codes: dict[torch.device, dict[str, Tensor]] = {}

    def allocate(self, fragments: Sequence[Fragment], quantised: Collection[str]) -> None:
        """Create the moments of this rank's fragments. Those of the parameters named in `quantised` have 8 bits."""
        for fragment in fragments:
            self._moments[fragment.holder].append(_Moments(fragment, fragment.name in quantised))
        for device in {fragment.holder.device for fragment in fragments}:
            self._codes[device] = {
                "qmap1": self._kernels.create_dynamic_map(signed=True).to(device),
                "qmap2": self._kernels.create_dynamic_map(signed=False).to(device),
            }

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the tensors that are in the groups now. ZeRO puts them there one at a time."""
        for group in self.param_groups:
            for holder in group["params"]:
                shared_gradients = self._exchange_gradients(holder) if self._sharded else {}
                for moments in self._moments[holder]:
                    self._update(moments, group, shared_gradients)

    def local_state(self, kind: str) -> dict[str, Tensor]:
        """This rank's flat pieces of one of `STATE_KINDS`. Joined in the order of the ranks, they are whole tensors."""
        return {
            moments.fragment.name: moments.to_save(kind) for moments in self._all_moments if kind in moments.tensors
        }

    def load_state(self, state: SavedState, steps: int) -> None:
        """Restore the moments after `steps` optimizer steps, from the whole, flat tensors `state[kind][name]`."""
        for moments in self._all_moments:
            moments.steps = steps
            for kind in moments.tensors:
                moments.load(kind, state[kind][moments.fragment.name])

    @property
    def _all_moments(self) -> list[_Moments]:
        return [moments for of_holder in self._moments.values() for moments in of_holder]

    def _exchange_gradients(self, holder: Tensor) -> dict[Block, Tensor]:
        """Return the whole gradient of each block of `holder` that this rank shares with others."""
        own_blocks = {block: moments for moments in self._moments[holder] for block in moments.shared_blocks}
        if holder not in self._shared_rows:
            all_blocks = sorted(set(gather_object(list(own_blocks))))
            self._shared_rows[holder] = {block: row for row, block in enumerate(all_blocks)}
        rows = self._shared_rows[holder]
        if not rows:
            return {}

        gradients = holder.new_zeros(len(rows), BLOCK_SIZE)
        for block, moments in own_blocks.items():
            _, block_index = block
            gradients[rows[block]] = moments.own_gradient(block_index)
        # Each value comes from one rank, and is zero on the others. So the sum is exact.
        gradients = gradients.to(self._device)
        torch.distributed.all_reduce(gradients)
        gradients = gradients.to(holder.device)
        return {block: gradients[rows[block]] for block in own_blocks}

    def _update(self, moments: _Moments, group: dict[str, Any], shared_gradients: Mapping[Block, Tensor]) -> None:
        """Make one fragment's AdamW step."""
        fragment = moments.fragment
        if not moments.shared_blocks:
            self._run_kernel(moments, fragment.weights, fragment.gradient, group)
            return

        # The kernel works on whole blocks. The moments do not depend on the weights, so zeros stand in for those of
        # other ranks.
        padding = (fragment.start - moments.start, moments.stop - fragment.stop)
        weights = F.pad(fragment.weights, padding)
        gradient = F.pad(fragment.gradient, padding)
        for block in moments.shared_blocks:
            _, block_index = block
            start = block_index * BLOCK_SIZE - moments.start
            block_gradient = gradient[start : start + BLOCK_SIZE]  # a parameter's last block may be shorter
            block_gradient.copy_(shared_gradients[block][: len(block_gradient)])
        self._run_kernel(moments, weights, gradient, group)
        fragment.weights.copy_(weights[fragment.start - moments.start : fragment.stop - moments.start])

    def _run_kernel(self, moments: _Moments, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """Have bitsandbytes update the weights and their moments in place."""
        moments.steps += 1
        beta1, beta2 = group["betas"]
        settings = {key: group[key] for key in ("lr", "eps", "weight_decay")}
        settings |= {"beta1": beta1, "beta2": beta2, "step": moments.steps}
        settings |= {"beta3": 0.0, "alpha": 0.0}  # only AdEMAMix uses these
        if moments.quantised:
            codes = self._codes[weights.device]
            self._kernels.optimizer_update_8bit_blockwise(
                "adam", gradient, weights, **moments.tensors, **codes, **settings
            )
        else:
            self._kernels.optimizer_update_32bit("adam", gradient, weights, **moments.tensors, **settings)
