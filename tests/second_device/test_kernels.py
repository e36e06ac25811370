"""The kernel trial on CUDA's branches."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

import alignkit
from alignkit.models.kernels.results import ATTENTION


def test_a_kernel_that_is_wrong_only_in_later_blocks_is_caught(recipe, device, monkeypatch):
    kernel = flex_attention.flex_attention_hop

    def wrong_after_two_blocks(*arguments):
        output, *statistics = kernel(*arguments)
        is_late = torch.arange(output.shape[2], device=output.device) >= 256
        return output.masked_fill(is_late[:, None], 0), *statistics

    monkeypatch.setattr(flex_attention, "flex_attention_hop", wrong_after_two_blocks)
    summary = alignkit.train(recipe, {"model.dtype": "bfloat16", "train.max_steps": 1})
    assert not summary["packed"]
    assert [fallback["kernel"] for fallback in summary["kernel_fallbacks"]] == [ATTENTION]


@pytest.mark.parametrize("decoder", ["sample", "contrastive_search"])
def test_generation_leaves_out_cudnn_and_grouped_heads(decoder, llama, device, monkeypatch):
    """With a mask, only cuDNN and the plain formula take grouped heads."""
    attend = F.scaled_dot_product_attention
    calls = set()

    def record(query, key, value, attn_mask=None, **options):
        if attn_mask is not None:
            calls.add((torch.backends.cuda.cudnn_sdp_enabled(), query.shape[1] == key.shape[1]))
        return attend(query, key, value, attn_mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    torch.backends.cuda.enable_cudnn_sdp(True)
    alignkit.generate(llama, ["the red cat", "a dog"], [f"decoder.name={decoder}", "decoder.max_new_tokens=3"])
    assert calls == {(False, True)}
