"""Which rows make up each round: a pure function of the seed, so that resuming needs only the round's number."""

import math
from collections.abc import Iterator

import numpy as np

from alignkit.core.batch import Batch
from alignkit.core.hashing import derive_seed
from alignkit.data.tokenised import Tokenised

#: Rows with a more common prompt are shuffled apart, or data with few prompts would be trained one prompt at a time.
MOST_KEPT_TOGETHER = 16


class StepBatches:
    """Each epoch visits every row once; its last round may be smaller. Rows that share a prompt stay adjacent."""

    def __init__(self, data: Tokenised, size: int, seed: int) -> None:
        self.data, self._size, self._seed = data, size, seed
        self.per_epoch = math.ceil(len(data) / size)
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)

    def __getitem__(self, index: int) -> Batch:
        epoch, place = divmod(index, self.per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._shuffle(epoch)
        return Batch([self.data[int(row)] for row in self._order[place * self._size : (place + 1) * self._size]])

    def one_epoch(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(self.per_epoch))

    def _shuffle(self, epoch: int) -> np.ndarray:
        # RandomState's stream is frozen across NumPy releases, which a resumed run relies on.
        random = np.random.RandomState(derive_seed(self._seed, "order", epoch) % 2**32)
        _, prompt, counts = np.unique(self.data.prompt_keys, return_inverse=True, return_counts=True)
        apart = counts[prompt] > MOST_KEPT_TOGETHER
        bundle = np.where(apart, len(counts) + apart.cumsum() - 1, prompt)
        return np.lexsort((random.permutation(len(bundle)), random.permutation(bundle.max() + 1)[bundle]))
