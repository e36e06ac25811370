import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import PositiveInt

from alignkit.config.fields import Location
from alignkit.core.errors import UserError
from alignkit.core.groups import Tokens
from alignkit.decoding.decoder import Completion, Context, Decoder, Request, suffix_of
from alignkit.evaluation.constraints import LETTER
from alignkit.models.locate import ModelSource
from alignkit.research.retrieval.index import Index

WORD = re.compile(f"{LETTER}+")


class NPM(Decoder):
    """Fill the gap between a row's prompt and its `suffix` with a phrase of the corpus (Min et al., 2023)."""

    trains = False
    reads = ("suffix",)

    max_new_tokens: PositiveInt = 10
    """The longest phrase."""
    index: Location | None = None
    """An index with `unit=token` and this model as its `encoder`. It is required."""
    num_neighbors: PositiveInt = 512
    """Tokens that are retrieved as the phrase's start, and as many as its end."""

    _index: Index

    @property
    def inputs(self) -> str:
        return self._index.fingerprint

    def for_model(self, files: ModelSource) -> Self:
        files.require_masked_model()
        for key in set(self.model_dump(exclude_defaults=True)) & set(Decoder.model_fields) - {"max_new_tokens"}:
            raise UserError(f"decoder.{key}: `npm` copies a whole phrase, and has no use for it. Remove it.")
        if self.index is None:
            raise UserError(
                f"decoder.index: `npm` needs one. Run: alignkit index CORPUS --out DIR unit=token encoder={files}"
            )
        decoder = self.model_copy()
        decoder._index = Index(self.index)
        decoder._index.require_unit("token")
        decoder._index.require_encoder(files.fingerprint, str(files))
        return decoder

    def check_request(self, context: Context, request: Request) -> None:
        if (needed := len(self._gapped(context, request)[0])) > (request.max_length or needed):
            raise UserError(f"needs {needed} tokens, and the model's context has {request.max_length}. Shorten it.")

    def decode(self, policy: Any, context: Context, requests: Sequence[Request]) -> list[Completion]:
        texts, gaps = zip(*(self._gapped(context, request) for request in requests), strict=True)
        hidden, paths = policy.hidden_states(texts)
        completions = []
        for path, gap in zip(paths, gaps, strict=True):
            phrases = self.phrases(hidden[policy.tensor(path[gap : gap + 2])].float().cpu().numpy())
            text = max(phrases, key=lambda text: phrases[text][0], default="")
            found = [self._index.passage(phrases[text][2])] if text else []
            sources = [{"source": passage.source, "text": passage.text} for passage in found]
            completions.append(Completion(context.continuing(text, "\n"), text, True, columns={"sources": sources}))
        return completions

    def phrases(self, queries: np.ndarray) -> dict[str, tuple[float, float, int]]:
        """For each text of whole words: its spans' summed score, the best one's, and that one's passage."""
        index, queries = self._index, queries / queries.shape[1] ** 0.5
        starts, ends = map(set, index.search(queries, self.num_neighbors).tolist())
        top = (index.vectors(index.search(queries, 1)[:, 0]) * queries).sum(1).max()  # so that nothing overflows
        phrases: dict[str, tuple[float, float, int]] = {}
        for number in np.unique(index.firsts.searchsorted(list(starts | ends), "right") - 1).tolist():
            (vectors, spans), text, first = index.embedded(number), index.passage(number).text, index.firsts[number]
            as_start, as_end = np.exp((queries @ vectors.T).astype(float) - top).tolist()
            inside = {place for word in WORD.finditer(text) for place in range(word.start() + 1, word.end())}
            reach = range(self.max_new_tokens)
            pairs = {(i, i + n) for i in range(len(spans)) if first + i in starts for n in reach if i + n < len(spans)}
            pairs |= {(j - n, j) for j in range(len(spans)) if first + j in ends for n in reach if n <= j}
            for i, j in sorted(pairs):
                phrase, score = text[spans[i][0] : spans[j][1]].strip(), as_start[i] + as_end[j]
                if phrase and inside.isdisjoint((spans[i][0], spans[j][1])):
                    total, *best = phrases.get(phrase, (0.0, score, number))
                    phrases[phrase] = (total + score, *max((score, number), (best[0], int(best[1]))))
        return phrases

    def _gapped(self, context: Context, request: Request) -> tuple[Tokens, int]:
        """The text with two masks in the gap, and the place of the first."""
        if not isinstance(prompt := request.row["prompt"], str):
            raise UserError("`npm` fills a gap in plain text. Give the text before it as `prompt`.")
        before = context.tokenizer(prompt.rstrip(), split_special_tokens=True, verbose=False)["input_ids"]
        masks, after = (context.tokenizer.mask_token_id,) * 2, context.continuing(suffix_of(request), ".")
        return (*before[:-1], *masks, *after, before[-1]), len(before) - 1
