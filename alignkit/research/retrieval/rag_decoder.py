from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from alignkit.core.errors import UserError
from alignkit.core.groups import Tokens
from alignkit.data.rendering.renderer import Renderer
from alignkit.decoding.decoder import Completion, Context, Request
from alignkit.decoding.sample import Sample
from alignkit.decoding.session import Rows, Session
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource
from alignkit.models.policy import Policy
from alignkit.models.runner import ModelRunner
from alignkit.research.retrieval.index import Index
from alignkit.research.retrieval.prompts import Retrieving, asked, query_of
from alignkit.research.retrieval.retriever import RETRIEVER, Retriever, trained_options


class Mixture:
    """Each row is a weighted mixture of the model after several prompts."""

    _logp: Tensor

    def __init__(self, policy: Policy, prompts: Sequence[Sequence[Tokens]], log_weights: Tensor, learns: bool) -> None:
        """If it `learns`, the weights follow Bayes' rule, which makes it a mixture of whole answers."""
        self._session = Session(policy, [prompt for own in prompts for prompt in own])
        self._weights, self._learns = log_weights[..., None], learns
        self._mix()

    def select(self, rows: Sequence[int]) -> None:
        size = self._weights.shape[1]
        self._session.select([row * size + part for row in rows for part in range(size)])
        self._weights, self._logp = self._weights[list(rows)], self._logp[list(rows)]

    def append(self, tokens: Sequence[int]) -> None:
        if self._learns:
            self._weights = (self._weights + self._logp[range(len(tokens)), :, list(tokens), None]).log_softmax(1)
        self._session.append([token for token in tokens for _ in range(self._weights.shape[1])])
        self._mix()

    def _mix(self) -> None:
        self._logp = self._session.logits.log_softmax(-1).unflatten(0, self._weights.shape[:2])
        self.logits = (self._weights + self._logp).logsumexp(1)


class RAG(Retrieving, Sample):
    """Answer from the passages that an index has for the prompt, and name them (Lewis et al., 2020)."""

    trains = False
    reads = ("query",)

    mode: Literal["prompt", "sequence", "token"] = "prompt"
    """Put all passages into one prompt; or each into its own, and marginalise over them for the answer or each token.
    A run of the method `rag` has its own defaults for this and the three keys above."""
    do_sample: bool = False
    """Draw the tokens, instead of taking the likeliest."""

    _index: Index
    _files: ModelSource
    _renderer: Renderer
    _retriever: Any = None

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.do_sample

    @property
    def width(self) -> int:
        return 4 * self.num_passages  # passages are longer than the prompts that batches are measured by

    @property
    def inputs(self) -> str:
        return self._index.fingerprint

    def for_model(self, files: ModelSource) -> Self:
        if self.index is None:
            raise UserError("decoder.index: `rag` needs one. Build it with `alignkit index`, and name its folder.")
        for key in ("temperature", "top_k", "top_p", "min_p"):
            if not self.do_sample and getattr(self, key) != Sample.model_fields[key].default:
                raise UserError(f"decoder.{key}: it has no effect on the likeliest token. Set decoder.do_sample=true.")
        index = Index(self.index)
        own = super().for_model(files).model_dump(exclude_unset=True)
        decoder = self.parse(trained_options(files, index) | own, "decoder")
        decoder._index, decoder._files = index, files
        return decoder

    def check_request(self, context: Context, request: Request) -> None:
        query_of(request.row)

    def evaluation_notes(self, name: str, metrics: Collection[str]) -> list[str]:
        if "perplexity" in metrics:
            return [f"The perplexity of {name} is that of the model without passages."]
        return []

    def fitted(self, policy: ModelRunner, renderer: Renderer, context: Context) -> Self:
        decoder, network = self.model_copy(), policy.network
        decoder._renderer = renderer
        if RETRIEVER in network.auxiliary:  # it is being trained
            decoder._retriever = network.auxiliary[RETRIEVER]
        else:
            decoder._retriever = Retriever(self._index, Loader.beside(network), self._files).to(network.device).eval()
        return decoder

    def decode(self, policy: Policy, context: Context, requests: Sequence[Request]) -> list[Completion]:
        queries = self._retriever([query_of(request.row) for request in requests]).cpu().numpy()
        numbers = self._index.search(queries, self.num_passages)
        cosines = (self._index.vectors(numbers) @ queries[..., None])[..., 0].tolist()
        read = [self._reading(*row) for row in zip(requests, numbers.tolist(), cosines, strict=True)]
        answered = zip(super().decode(policy, context, read), read, strict=True)
        return [replace(completion, columns={"sources": r.row["sources"]}) for completion, r in answered]

    def open(self, policy: Policy, context: Context, requests: Sequence[Request]) -> Rows:
        if self.mode == "prompt":
            return super().open(policy, context, requests)
        cosines = torch.tensor([request.row["cosines"] for request in requests], device=policy.device)
        weights = (cosines / self.retrieval_temperature).log_softmax(1)
        return Mixture(policy, [request.row["prompts"] for request in requests], weights, self.mode == "sequence")

    def step(self, session: Rows, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        return self.choose(logits, generators) if self.do_sample else logits.argmax(1)

    def _reading(self, request: Request, numbers: list[int], cosines: list[float]) -> Request:
        """With the longest of its `prompts`. Passages get what the answer leaves of the context, and at least half."""
        passages, limit = list(map(self._index.passage, numbers)), request.max_length or 1 << 30
        most = limit - min(self.max_new_tokens, (limit - len(request.prompt) + 1) // 2)
        parts = [passages] if self.mode == "prompt" else [[passage] for passage in passages]
        filled = [self.augmented(self._renderer, asked(request.row), [p.titled for p in part], most) for part in parts]
        prompts = [self._renderer.prompt(example) for example, _ in filled]
        sources = [{"source": p.source, "text": p.text, "score": c} for p, c in zip(passages, cosines, strict=True)]
        used = sources[: filled[0][1]] if self.mode == "prompt" else sources * any(count for _, count in filled)
        return replace(
            request, prompt=max(prompts, key=len), row={"prompts": prompts, "cosines": cosines, "sources": used}
        )
