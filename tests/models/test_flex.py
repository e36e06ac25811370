"""The GPU's attention on a CPU: its block mask against brute force, and how often it is compiled."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import flex_attention

from alignkit.core.errors import UserError
from alignkit.models.packing import attention, flex
from alignkit.models.packing.layout import prefix_tree
from tests.models.test_packing import CPU, assert_equals_plain, load, sequences
from tests.support import tiny


@pytest.fixture
def compiled_on_cpu(monkeypatch):
    """Dynamo traces and guards FlexAttention as on a GPU, and its graph runs without Inductor."""
    monkeypatch.setattr(flex, "BACKEND", "aot_eager")
    monkeypatch.setattr(flex, "_compilations", 0)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it refuses gradients on a CPU
    monkeypatch.setattr(attention, "tree_attention", flex.FlexTreeAttention)
    flex._compiled.cache_clear()
    yield
    flex._compiled.cache_clear()
    torch.compiler.reset()


def listed_blocks(counts, indices):
    blocks = np.zeros(indices.shape[2:], dtype=bool)
    for row, count in enumerate(counts[0, 0]):
        blocks[row, indices[0, 0, row, :count].numpy()] = True
    return blocks


@given(sequences, st.sampled_from([None, 1, 3, 5]), st.sampled_from([1, 2, 4]))
def test_the_block_mask_shows_each_token_its_ancestors(given_sequences, window, block_size):
    tree = prefix_tree(given_sequences)
    with patch.object(flex, "BLOCK_SIZE", block_size):
        mask = flex.FlexTreeAttention(tree, CPU).block_mask(window)
    length = mask.shape[-1]
    expected = np.eye(length, dtype=bool)
    for path in tree.paths:
        for i, index in enumerate(path):
            expected[index, path[max(i + 1 - (window or 99), 0) : i + 1]] = True
    indices = torch.arange(length)
    assert (mask.mask_mod(0, 0, indices[:, None], indices[None, :]).numpy() == expected).all()

    blocks = expected.reshape(length // block_size, block_size, -1, block_size)
    full = listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices)
    partial = listed_blocks(mask.kv_num_blocks, mask.kv_indices)
    assert (full == blocks.all((1, 3))).all()
    assert not (full & partial).any()
    assert ((full | partial) >= blocks.any((1, 3))).all()


def test_blocks_of_other_sequences_are_skipped():
    mask = flex.FlexTreeAttention(prefix_tree([(token,) * 256 for token in range(4)]), CPU).block_mask(None)
    assert mask.kv_num_blocks.flatten().tolist() == [1] * 8
    assert mask.full_kv_num_blocks.flatten().tolist() == [0, 1] * 4


def test_networks_lengths_windows_and_modes_share_two_compilations(compiled_on_cpu, tmp_path):
    """The model has a soft cap, and layers with and without a sliding window."""
    folder = tiny.save_model(tmp_path, "gemma2", max_position_embeddings=2048)
    policy = load(folder)
    assert policy.packed
    assert flex.compilations() == 2
    assert_equals_plain(policy, folder, lora=True)

    other = load(folder, lora={"target_modules": ["v_proj"]})  # the first layer's keys have no gradient
    other.enable_activation_checkpointing()
    frozen = load(folder).requires_grad_(False)
    for length in (1, 128, 300, 512):
        other.train().hidden_states([(5,) * length])[0].sum().backward()
        frozen.hidden_states([(5,) * length])
        with torch.no_grad():
            policy.eval().hidden_states([(5,) * length, (6, 7)])
    assert flex.compilations() == 2


def test_uncompiled_flex_attention_never_runs(compiled_on_cpu, llama, caplog):
    query = torch.randn(1, 4, 3, 8)
    attend = flex.FlexTreeAttention(prefix_tree([(1, 2, 3)]), CPU)
    with torch.compiler.set_stance("force_eager"):
        assert not load(llama).packed
        with pytest.raises(UserError, match=r"Set train\.packing=false"):  # as in the middle of a run
            attend(query, query, query, 1.0, None, None)
    assert "would build the full score matrix" in caplog.text


def test_at_the_limit_of_compilations_a_model_is_padded_and_says_so(compiled_on_cpu, llama, monkeypatch, caplog):
    monkeypatch.setattr(flex, "MAX_COMPILATIONS", 0)
    assert not load(llama).packed
    assert "limit of 0 compilations" in caplog.text


def test_a_kernel_that_is_compiled_for_each_length_fails_its_trial(compiled_on_cpu, llama, monkeypatch, caplog):
    lengths = set()

    class CompiledForEachLength(attention.BranchAttention):
        def __init__(self, tree, device):
            super().__init__(tree, device)
            lengths.add(tree.tokens.size)

    monkeypatch.setattr(attention, "tree_attention", CompiledForEachLength)
    monkeypatch.setattr(flex, "compilations", lambda: len(lengths))
    assert not load(llama).packed
    assert "compiled again for a second length" in caplog.text
