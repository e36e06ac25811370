"""CoNT's space, in which an answer is compared with its prompt. The projection is a companion of the policy."""

from pathlib import Path

import torch
import torch.nn.functional as F
from peft.utils.integrations import gather_params_ctx
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.models.adapters import draw_head
from alignkit.models.network import Network, States


def new_projection(width: int, saved: Path | None, seed: int) -> nn.Module:
    projection = nn.Linear(width, width)
    draw_head(projection, ["weight", "bias"], seed)
    if saved is not None:
        try:
            with gather_params_ctx(list(projection.parameters())):
                projection.load_state_dict(load_file(saved))
        except (SafetensorError, RuntimeError):
            raise UserError(f"{saved} is damaged, or belongs to another model. Fetch it again.") from None
    return projection


def similarities(policy: Network, batch: Batch) -> tuple[Tensor, States]:
    """The cosine between each answer and its prompt, as means of projected states [answers]; and those states."""
    hidden, paths = states = policy.hidden_states([s for group in batch.groups for s in group.sequences])
    projection = policy.auxiliary["projection"]
    features = projection(hidden.to(next(projection.parameters()).dtype)).relu().float()
    cuts = [len(group.prompt) for group in batch.groups for _ in group.answers]
    prompts = torch.stack([features[policy.tensor(path[:cut])].mean(0) for path, cut in zip(paths, cuts, strict=True)])
    answers = torch.stack([features[policy.tensor(path[cut:])].mean(0) for path, cut in zip(paths, cuts, strict=True)])
    return F.cosine_similarity(prompts, answers), states
