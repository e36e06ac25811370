"""Reading a range of a tensor whose pieces lie in several files."""

from itertools import combinations_with_replacement

import pytest
import torch

from alignkit.engine.tensor_files import Joined, save_tensors

WHOLE = torch.arange(15.0)


@pytest.mark.parametrize(
    "pieces",
    [
        [WHOLE.view(5, 3)],
        [*WHOLE.view(5, 3).chunk(3), torch.empty(0, 3)],
        [WHOLE[:4], None, WHOLE[4:]],
        [WHOLE[0], WHOLE[1:].view(7, 1, 2)],
    ],
    ids=["one process", "rows, as FSDP cuts them", "flat, as ZeRO cuts them", "a scalar and three dimensions"],
)
def test_every_range_equals_that_of_the_whole_tensor(pieces, tmp_path):
    paths = [tmp_path / f"{rank}.safetensors" for rank in range(len(pieces))]
    for path, piece in zip(paths, pieces, strict=True):
        save_tensors({} if piece is None else {"weight": piece.clone()}, path)
    weight = Joined(paths).unread()["weight"]
    for start, stop in combinations_with_replacement(range(len(WHOLE) + 2), 2):
        assert weight[start:stop].tolist() == WHOLE[start:stop].tolist()
