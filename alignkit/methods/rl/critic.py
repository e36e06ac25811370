"""PPO's two kinds of critic. Each is a companion of the policy, and is trained by the same optimizer."""

import torch
from torch import Tensor, nn

from alignkit.models.classifier import Classifier
from alignkit.models.policy import Policy, Scores


class ValueHead(nn.Linear):
    """Reads the policy's own hidden states. It starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


def state_values(policy: Policy, scores: Scores) -> Tensor:
    """The critic's value of the state just before each scored token. [tokens]"""
    critic = policy.auxiliary["critic"]
    if isinstance(critic, Classifier):
        return critic.values(scores.batch)
    with torch.autocast(policy.device.type, enabled=False):
        values: Tensor = critic(scores.hidden.to(next(critic.parameters()).dtype))
    return values[:, 0].float()
