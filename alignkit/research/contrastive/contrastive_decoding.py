import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from alignkit.config.fields import Location
from alignkit.core.errors import UserError
from alignkit.data.rendering.renderer import Renderer
from alignkit.decoding.beam import Beam
from alignkit.decoding.decoder import Context, Request
from alignkit.decoding.session import Session
from alignkit.models import adapters
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource, locate
from alignkit.models.policy import Policy
from alignkit.models.runner import ModelRunner
from alignkit.models.tokenizer import context_length, load_tokenizer


class Pair:
    """The expert's session, and the amateur's in step with it."""

    def __init__(self, expert: Session, amateur: Session, switched: Callable[[], AbstractContextManager[Any]]) -> None:
        self._expert, self.amateur, self._switched, self.logits = expert, amateur, switched, expert.logits

    def select(self, rows: Sequence[int]) -> None:
        self._expert.select(rows)
        self.amateur.select(rows)

    def append(self, tokens: Sequence[int]) -> None:
        self._expert.append(tokens)
        self.logits = self._expert.logits
        with self._switched():
            self.amateur.append(tokens)


class ContrastiveDecoding(Beam):
    """Beam search on how much likelier the model finds a plausible token than an amateur does (Li et al., 2023)."""

    trains = False

    num_beams: PositiveInt = 5
    """Continuations kept at each step."""
    amateur: Location | None = None
    """A weaker model with the same vocabulary; by default, the model with its adapter off."""
    amateur_temperature: PositiveFloat = 0.5
    """Divides the amateur's logits."""
    amateur_context: PositiveInt | None = 1
    """The prompt's last tokens that the amateur sees; `null` is all."""
    plausibility: float = Field(0.1, gt=0, le=1)
    """Only tokens that are at least this share as likely as the likeliest may be taken."""

    _files: ModelSource | None = None
    _limit: int | None = None
    _network: Any = None

    @property
    def width(self) -> int:
        return 2 * self.num_beams

    @property
    def inputs(self) -> str | None:
        return self._files.fingerprint if self._files else None

    def for_model(self, files: ModelSource) -> Self:
        decoder = super().for_model(files).model_copy()
        if self.amateur is None:
            if files.adapter is None:
                raise UserError(f"decoder.amateur: {files} has no adapter to turn off. Name a smaller model.")
            return decoder
        decoder._files = amateur = locate(self.amateur, trust_remote_code=files.trust_remote_code)
        amateur.require_language_model()
        if (tokenizer := load_tokenizer(amateur)).get_vocab() != load_tokenizer(files).get_vocab():
            raise UserError(f"decoder.amateur: {amateur} has another vocabulary than {files}. Name one of its family.")
        decoder._limit = context_length(amateur, tokenizer)
        return decoder

    def check_request(self, context: Context, request: Request) -> None:
        if (
            self._limit
            and len(request.prompt[-(self.amateur_context or 0) :]) + self.token_limit(request) > self._limit
        ):
            raise UserError(f"passes the amateur's context of {self._limit} tokens. Lower decoder.max_new_tokens.")

    def fitted(self, policy: ModelRunner, renderer: Renderer, context: Context) -> Self:
        decoder = self.model_copy()
        if self._files:
            loader = Loader.beside(policy.network)
            decoder._network = loader.alone(loader.policy(self._files)).network.eval()
        return decoder

    def open(self, policy: Policy, context: Context, requests: Sequence[Request]) -> Pair:
        def switched() -> AbstractContextManager[Any]:
            return nullcontext() if self._network else adapters.using(policy.model, None)

        with switched():
            amateur = Session(self._network or policy, [r.prompt[-(self.amateur_context or 0) :] for r in requests])
        return Pair(Session(policy, [request.prompt for request in requests]), amateur, switched)

    def gains(self, session: Pair, logp: Tensor) -> Tensor:
        # Models of one family pad their embeddings to different sizes.
        amateur = (session.amateur.logits[:, : logp.shape[1]] / self.amateur_temperature).log_softmax(-1)
        amateur = torch.nn.functional.pad(amateur, (0, logp.shape[1] - amateur.shape[1]), value=torch.inf)
        implausible = logp < logp.amax(1, keepdim=True) + math.log(self.plausibility)
        return (logp - amateur).masked_fill(implausible, -torch.inf)
