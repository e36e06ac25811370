"""The second device computes as the CPU does, refuses what CUDA refuses, and counts memory and synchronisations."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from tests.second_device.device import second_device


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


REFUSED = {
    "a sum with a CPU tensor": (lambda: ones(2) + torch.ones(2), "same device"),
    "a product with a CPU tensor": (lambda: ones(2, 2) @ torch.ones(2, 2), "same device"),
    "a list with a CPU tensor": (lambda: torch.cat([ones(2), torch.ones(2)]), "same device"),
    "writing to a CPU scalar": (lambda: torch.zeros(()).add_(ones(())), "same device"),
    "CPU ids in an embedding": (lambda: F.embedding(torch.tensor([0]), ones(2, 2)), "same device"),
    "device indices into a CPU tensor": (lambda: torch.ones(2)[ones(1, dtype=torch.long)], "same device"),
    "assigning CPU values": (lambda: ones(2).index_put_((torch.tensor([0, 1]),), torch.ones(2)), "same device"),
    "a CPU generator": (lambda: torch.rand(2, device="cuda", generator=torch.Generator()), "generator"),
    "a device generator on the CPU": (lambda: torch.rand(2, generator=torch.Generator("cuda")), "cuda:0"),
    "numpy": (lambda: ones(2).numpy(), "to numpy"),
    "a product of integers": (lambda: ones(2, 2).long() @ ones(2, 2).long(), "integers"),
}


@pytest.mark.parametrize(("operation", "message"), REFUSED.values(), ids=REFUSED)
def test_it_refuses_what_cuda_refuses(operation, message, device):
    with pytest.raises((RuntimeError, TypeError), match=message):
        operation()


def test_it_accepts_cpu_scalars_and_indices(device):
    values = torch.arange(4.0, device="cuda") * torch.tensor(2.0)
    values[torch.tensor([0])] = 7
    assert values[torch.tensor([3, 0])].tolist() == [6, 7]


def test_views_share_memory_and_copies_do_not(device):
    values = ones(2, 3)
    on_cpu, duplicate = values.cpu(), copy.deepcopy(values)
    values.view(6)[4:].zero_()
    assert values.tolist() == [[1, 1, 1], [1, 0, 0]]
    assert on_cpu.sum() == 6
    assert duplicate.is_cuda and duplicate.sum() == 6


def test_a_generator_draws_what_the_cpus_does(device):
    drawn = torch.rand(5, device="cuda", generator=torch.Generator("cuda").manual_seed(3))
    assert torch.equal(drawn.cpu(), torch.rand(5, generator=torch.Generator().manual_seed(3)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_autocast_follows_cudas_rules(softmax, dtype, device):
    weight = torch.tensor([[1.0, 0.5], [-1.0, 2.0]], requires_grad=True)
    (expected,) = torch.autograd.grad(softmax(weight @ weight, -1)[:, 0].sum(), weight)
    with torch.autocast("cuda", dtype):
        logits = weight.cuda() @ weight.cuda()
        result = softmax(logits, -1)  # the CPU's autocast would leave it in `dtype`
    assert (logits.dtype, result.dtype) == (dtype, torch.float32)
    torch.testing.assert_close(torch.autograd.grad(result[:, 0].sum(), weight)[0], expected, atol=0.03, rtol=0.03)


def test_memory_is_counted_and_runs_out(device):
    before = torch.cuda.memory_allocated()
    device.capacity = before + 10_000
    first = ones(1000)
    first + first
    assert torch.cuda.memory_allocated() == before + 4000
    assert torch.cuda.max_memory_allocated() == before + 8000
    with pytest.raises(torch.OutOfMemoryError):
        ones(2000)


def test_synchronizations_are_counted(device):
    values, lengths = ones(3), ones(3, dtype=torch.long)
    waiting = [values.tolist, values.nonzero, lambda: values[values > 0], lambda: values.repeat_interleave(lengths)]
    for operation in [*waiting, lambda: bool(values[0])]:
        with device.counting_synchronizations() as counts:
            operation()
        assert (counts.reads.total(), counts.uploads.total()) == (1, 0)
    with device.counting_synchronizations() as counts:
        values.repeat_interleave(lengths, output_size=3) + torch.ones(3).to("cuda", non_blocking=True)
        torch.tensor([1, 2], device="cuda")
    assert (counts.reads.total(), counts.uploads.total()) == (0, 1)


def test_flex_attention_follows_its_mask_and_skips_unlisted_blocks(device):
    query, key, value = torch.randn(3, 1, 2, 256, 16, generator=torch.Generator().manual_seed(0))
    expected = F.scaled_dot_product_attention(query, key, value, is_causal=True)
    inputs = (query.cuda(), key.cuda(), value.cuda())
    causal = create_block_mask(lambda batch, head, row, column: column <= row, None, None, 256, 256, "cuda")
    torch.testing.assert_close(flex_attention(*inputs, block_mask=causal).cpu(), expected)

    diagonal = BlockMask.from_kv_blocks(
        causal.kv_num_blocks, causal.kv_indices, mask_mod=causal.mask_mod, seq_lengths=(256, 256)
    )
    alone = F.scaled_dot_product_attention(*(part[:, :, 128:] for part in (query, key, value)), is_causal=True)
    torch.testing.assert_close(flex_attention(*inputs, block_mask=diagonal).cpu()[:, :, 128:], alone)


def test_the_device_is_gone_afterwards():
    with second_device(capability=(7, 5)):
        assert torch.accelerator.current_accelerator().type == "cuda"
        assert not torch.cuda.is_bf16_supported(including_emulation=False)
    assert not torch.cuda.is_available()
    assert torch.accelerator.current_accelerator() is None
