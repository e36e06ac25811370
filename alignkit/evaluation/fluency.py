"""The likelihood of completions under an outside language model, for the metric `sample_perplexity`."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from alignkit.core.batch import Batch
from alignkit.core.groups import Answer, Group
from alignkit.evaluation.examples import UNLIMITED_TOKENS, EvalExample
from alignkit.models.loading import Loader
from alignkit.models.locate import ModelSource
from alignkit.models.policy import completion_logp_terms
from alignkit.models.runner import ModelRunner
from alignkit.models.tokenizer import context_length, load_tokenizer


class FluencyModel:
    """A language model that reads prompts and completions as plain text, without a chat template."""

    def __init__(self, source: ModelSource, loader: Loader) -> None:
        source.require_language_model()
        self._source = source
        self._loader = loader
        self._tokenizer = load_tokenizer(source)

    def __call__(self, completions: Sequence[tuple[EvalExample, str]]) -> np.ndarray:
        """Each completion's negative log-likelihood after its prompt, and its number of tokens. [completions, 2]"""
        batch = Batch([self._group(example, text) for example, text in completions])
        logp = self._runner.measure(batch, completion_logp_terms)["logp"].values
        return np.column_stack([-logp, batch.lengths])

    def _group(self, example: EvalExample, completion: str) -> Group:
        """An empty completion is one end token. If the context is short, the prompt is truncated from its start."""
        tokenizer = self._tokenizer
        prompt = example.prompt_text
        if not isinstance(example.prompt, str):
            prompt += "\n\n"
        encoded = tokenizer([prompt, completion], add_special_tokens=False, split_special_tokens=True, verbose=False)
        prompt_ids, completion_ids = encoded["input_ids"]

        max_length = context_length(self._source, tokenizer) or UNLIMITED_TOKENS
        completion_ids = completion_ids[: max_length - 1] or [tokenizer.eos_token_id]
        max_prompt_length = max_length - len(completion_ids)
        start_token = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        prompt_ids = (start_token, *prompt_ids)[-max_prompt_length:]
        return Group(prompt_ids, (Answer(tuple(completion_ids)),))

    @cached_property
    def _runner(self) -> ModelRunner:
        return self._loader.inference_runner(self._loader.policy(self._source))
