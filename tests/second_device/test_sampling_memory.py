"""The sampler fits its batches to the device's free memory, and its completions do not depend on them."""

import pytest
import torch

from alignkit import UserError
from alignkit.api.infer.model import InferenceModel
from alignkit.config.model import Model
from alignkit.decoding.completions import Request
from alignkit.decoding.sample import Sample
from tests.support import tiny

REQUESTS = [Request((5 + index // 8,) * 60, seed=index) for index in range(24)]
#: 8 layers x 4 heads x 128 numbers x 4 bytes, for keys and for values, and 64 tokens with 32 spare positions.
ROW_BYTES = 8 * 4 * 128 * 4 * 2 * 96


@pytest.fixture
def sample(tmp_path, device):
    """Generates with memory for this many rows of the KV cache. Returns the tokens, and the sizes of the batches."""
    folder = tiny.save_model(tmp_path / "model", num_hidden_layers=8, num_key_value_heads=4, head_dim=128)
    model = InferenceModel(Model.parse({"name": folder, "dtype": "float32"}), {})
    sampler = model.sampler(Sample(max_new_tokens=4))

    def with_memory_for(rows):
        device.capacity = device.allocated + rows * ROW_BYTES
        sizes = []
        completions = sampler.answer(dict(enumerate(REQUESTS)), lambda batch: sizes.append(len(batch)))
        return [completions[index].tokens for index in range(len(REQUESTS))], sizes

    return with_memory_for


def test_a_batch_takes_half_of_the_free_memory(sample, caplog):
    expected, sizes = sample(rows=1000)
    assert sizes == [24] and len(set(expected)) > 12
    assert sample(rows=21) == (expected, [10, 10, 4])
    assert "Out of memory" not in caplog.text


def test_a_batch_that_runs_out_of_memory_is_redone_in_smaller_ones(sample, monkeypatch, caplog):
    expected, _ = sample(rows=1000)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (80 << 30, 80 << 30))
    tokens, sizes = sample(rows=10)
    assert tokens == expected and max(sizes) < 10 and "Out of memory" in caplog.text
    with pytest.raises(UserError, match=r"Lower decoder\.max_new_tokens"):
        sample(rows=0.5)
