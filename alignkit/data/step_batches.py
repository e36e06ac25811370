"""Which rows make up each step's batch. It follows from the seed and the rows, so a resume needs only the step."""

import math
from collections.abc import Iterator

import numpy as np

from alignkit.core.batch import Batch
from alignkit.core.hashing import derive_seed
from alignkit.data.tokenised import Tokenised

#: Rows with a more common prompt are shuffled apart, or data with few prompts would be trained one prompt at a time.
MOST_KEPT_TOGETHER = 16


class StepBatches:
    """The batch of every step, by the step's index. Each epoch visits every row once; its last batch may be smaller.

    Rows that share a prompt stay adjacent, so that the prompt is computed once. The order therefore depends on the
    prompts' tokens: if one of them changes, all rows are shuffled anew.
    """

    def __init__(self, data: Tokenised, size: int, seed: int) -> None:
        self.data = data
        #: The number of steps in an epoch.
        self.per_epoch = math.ceil(len(data) / size)
        self._batch_size = size
        self._seed = seed
        # The order of the rows in the epoch that was last asked for.
        self._epoch = -1
        self._order = np.empty(0, dtype=np.int64)

    def __getitem__(self, index: int) -> Batch:
        epoch, step_in_epoch = divmod(index, self.per_epoch)
        if epoch != self._epoch:
            self._order = self._shuffle(epoch)
            self._epoch = epoch
        start = step_in_epoch * self._batch_size
        row_indices = self._order[start : start + self._batch_size]
        return Batch([self.data[int(row_index)] for row_index in row_indices])

    def one_epoch(self) -> Iterator[Batch]:
        """The batches of the first epoch."""
        for step in range(self.per_epoch):
            yield self[step]

    def _shuffle(self, epoch: int) -> np.ndarray:
        """The indices of all rows, in their order for this epoch. Stored runs depend on it: never change it."""
        # RandomState's stream is frozen across NumPy releases, which a resumed run relies on.
        random = np.random.RandomState(derive_seed(self._seed, "order", epoch) % 2**32)

        # A bundle is a set of rows that stay adjacent: all rows of one prompt, or one row of a very common prompt.
        _, prompt_of_row, rows_per_prompt = np.unique(self.data.prompt_keys, return_inverse=True, return_counts=True)
        stands_alone = rows_per_prompt[prompt_of_row] > MOST_KEPT_TOGETHER
        single_row_bundle = len(rows_per_prompt) + stands_alone.cumsum() - 1
        bundle_of_row = np.where(stands_alone, single_row_bundle, prompt_of_row)

        rank_within_bundle = random.permutation(len(bundle_of_row))
        rank_of_bundle = random.permutation(bundle_of_row.max() + 1)
        return np.lexsort((rank_within_bundle, rank_of_bundle[bundle_of_row]))  # the last key sorts first
