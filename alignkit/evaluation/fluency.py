"""How likely an outside language model finds answers."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.evaluation.examples import EvalExample
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource
from alignkit.models.policy import answer_logp
from alignkit.models.runner import ModelRunner
from alignkit.models.tokenizer import context_length, load_tokenizer


class Reader:
    def __init__(self, files: ModelSource, loader: Loader) -> None:
        files.require_language_model()
        self._files, self._loader, self._tokenizer = files, loader, load_tokenizer(files)

    def __call__(self, answers: Sequence[tuple[EvalExample, str]]) -> np.ndarray:
        """Each answer's negative log-likelihood after its prompt, and its tokens. [answers, 2]"""
        batch = Batch([self._group(*answer) for answer in answers])
        return np.column_stack([-self._runner.measure(batch, answer_logp)["logp"].values, batch.lengths])

    def _group(self, case: EvalExample, text: str) -> Group:
        """A blank answer is one end token. If the context is short, the prompt's start goes first."""
        tokenizer, lead = self._tokenizer, case.prompt_text + "\n\n" * (not isinstance(case.asked.prompt, str))
        prompt, own = tokenizer([lead, text], add_special_tokens=False, split_special_tokens=True, verbose=False)[
            "input_ids"
        ]
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        limit = context_length(self._files, tokenizer) or 1 << 20
        own = own[: limit - 1] or [tokenizer.eos_token_id]
        return Group((start, *prompt)[len(own) - limit :], (Answer(tuple(own)),))

    @cached_property
    def _runner(self) -> ModelRunner:
        return self._loader.alone(self._loader.policy(self._files))
