"""The starting model's log-probabilities: computed once, on the policy's own base weights, and kept on disk."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

import torch
from peft import PeftModel
from torch import Tensor

from alignkit.core.batch import Batch
from alignkit.core.errors import UserError
from alignkit.core.files import cache_folder
from alignkit.core.hashing import fingerprint
from alignkit.engine.learner import Learner
from alignkit.models import adapters
from alignkit.models.policy import answer_logp, token_logp
from alignkit.models.runner import ModelRunner, Objective

#: Part of the cache's name: raise it whenever the same model and tokens would give another score.
FORMAT_VERSION = 1


class ScoreCache:
    """One SQLite file a model. Each write is a transaction, so a kill loses only the batch in flight."""

    def __init__(self, model_key: str) -> None:
        self._path = cache_folder("reference") / f"{fingerprint(FORMAT_VERSION, model_key)}.sqlite"

    def read(self, keys: Sequence[str]) -> dict[str, float]:
        with self._open() as database:
            rows = (database.execute("SELECT key, logp FROM scores WHERE key = ?", [key]).fetchone() for key in keys)
            return dict(filter(None, rows))

    def write(self, scores: dict[str, float]) -> None:
        with self._open() as database:  # SQLite would store NaN as NULL, and the constraint skips it
            database.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?)", scores.items())

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=600)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS scores (key PRIMARY KEY, logp NOT NULL) WITHOUT ROWID")
                yield database
        except sqlite3.Error as error:
            raise UserError(f"{self._path}: {error}. Delete this cache file, or set ALIGNKIT_CACHE.") from None


class Reference:
    """With LoRA, the policy with its adapter off, or with a frozen copy of the adapter that it continues.

    With all weights trained, a run that asks about new text has a `frozen` copy. In others the policy is the
    reference until its first step, and the loop asks for every score before that.
    """

    def __init__(self, policy: Learner, model_key: str, frozen: ModelRunner | None = None) -> None:
        self._policy, self._frozen, self._cache = policy, frozen, ScoreCache(model_key)
        self.always_available = frozen is not None or isinstance(policy.network.model, PeftModel)

    def token_logp(self, batch: Batch, temperature: float) -> Tensor:
        """log p of each scored token under the starting model. Samples do not recur, so it is not cached. [tokens]"""
        return self._measure(batch, partial(token_logp, temperature))

    def logp(self, batch: Batch) -> Tensor:
        """log p of each answer under the starting model. [answers]"""
        singles = [replace(group, answers=(answer,)) for group in batch.groups for answer in group.answers]
        keys = [fingerprint(group.prompt, group.answers[0].tokens, group.answers[0].mask) for group in singles]
        known = self._policy.ranks.on_main(lambda: self._cache.read(keys))
        if missing := {key: group for key, group in zip(keys, singles, strict=True) if key not in known}:
            logp = self._measure(Batch(list(missing.values())), answer_logp)
            fresh = dict(zip(missing, logp.tolist(), strict=True))
            self._policy.ranks.on_main(lambda: self._cache.write(fresh))
            known |= fresh
        return torch.tensor([known[key] for key in keys])

    @contextmanager
    def running(self) -> Iterator[ModelRunner]:
        """Inside, the executor's network is the starting model."""
        model = self._policy.network.model
        with ExitStack() as stack:
            if isinstance(model, PeftModel):
                start = adapters.REFERENCE if adapters.REFERENCE in model.peft_config else None
                stack.enter_context(adapters.using(model, start))
            elif self._frozen is None and self._policy.strategy.steps:
                raise UserError("The cache of reference scores was removed during the run. Run it again to resume.")
            yield self._frozen or self._policy

    def _measure(self, batch: Batch, objective: Objective) -> Tensor:
        with self.running() as runner:
            return runner.measure(Batch(batch.groups), objective)["logp"].values
