"""Pitched memory, and strided copies and fills. What lies around a region must stay as it was."""

import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torch_ops import _ops, cuda

# Each takes a [5, 12, 1040] tensor.
REGIONS = {
    "wide rows": lambda t: t[1, :, 16:1040],
    "wide rows in 3-D": lambda t: t[1:4, 2:9, :1024],
    "odd rows": lambda t: t[::2, 1::3, 3:700],
    "slices that are no multiple of the pitch": lambda t: t[:, ::5, :1024],
    "narrow rows": lambda t: t[..., 8:12],
    "a column": lambda t: t[..., 5],
    "transposed": lambda t: t[0, :, :600].t(),
    "four dimensions": lambda t: t.unflatten(2, (4, 260))[1:, ::5, 1:, :256],
    "contiguous": lambda t: t[2],
    "one element": lambda t: t[1, 2, 3],
    "empty": lambda t: t[:, :0],
}


def placed(tensor, place):
    return (
        tensor.cuda()
        if place == "cuda"
        else tensor.pin_memory()
        if place == "pinned"
        else tensor.clone()
    )


def noise(*shape, dtype=torch.float32):
    return torch.randint(100, shape).to(dtype)


def test_empty_pitched(device):
    tensor = cuda.empty_pitched((3, 5, 300), dtype=torch.float16, device=device)
    assert (tensor.shape, tensor.stride()) == ((3, 5, 300), (2560, 512, 1))
    assert device == "cpu" or tensor.data_ptr() % 512 == 0
    assert cuda.fill_(tensor, 2) is tensor
    assert cuda.copy_(tensor[0], torch.ones(300)).sum() == 1500
    assert tensor.float().sum() == 7500
    assert cuda.empty_pitched((2, 0), dtype=torch.uint8, device=device).shape == (2, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128], ids=str
)
@pytest.mark.parametrize("region", REGIONS)
def test_every_region_in_every_direction(region, dtype):
    cut, old, new = (
        REGIONS[region],
        noise(5, 12, 1040, dtype=dtype),
        noise(5, 12, 1040, dtype=dtype),
    )
    expected = old.clone()
    cut(expected).copy_(cut(new))
    for to, source in itertools.product(["cuda", "pinned", "pageable"], repeat=2):
        for values in (cut(placed(new, source)), placed(cut(new).contiguous(), source)):
            whole = placed(old, to)
            cuda.copy_(cut(whole), values)
            assert torch.equal(whole.cpu(), expected), (to, source)
    cut(expected).fill_(7)
    for to in ("cuda", "pinned", "pageable"):
        cuda.fill_(cut(whole := placed(old, to)), 7)
        assert torch.equal(whole.cpu(), expected), to


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("region", "engine"),
    [
        *((name, "dma") for name in ("wide rows", "wide rows in 3-D", "odd rows")),
        *((name, "kernel") for name in ("narrow rows", "a column", "four dimensions")),
    ],
)
def test_a_pinned_copy_has_no_temporary_and_does_not_block(region, engine):
    host = REGIONS[region](noise(5, 12, 1040).pin_memory())
    back = REGIONS[region](torch.zeros(5, 12, 1040).pin_memory())
    device = cuda.empty_pitched(host.shape, dtype=host.dtype)
    assert _ops.copy_strided(device, host, False, None) == engine
    device.zero_()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda._sleep(400_000_000)
    cuda.copy_(device, host, non_blocking=True)
    cuda.copy_(back, device, non_blocking=True)
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    torch.cuda.synchronize()
    assert torch.equal(back, host)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [4, 1024])
def test_a_dropped_pinned_source_is_not_reused_early(width):
    device = torch.zeros(64, width, device="cuda")
    cuda.copy_(device, torch.zeros(64, 2048).pin_memory()[:, :width])
    torch.cuda._sleep(200_000_000)
    cuda.copy_(device, torch.ones(64, 2048).pin_memory()[:, 8 : 8 + width], non_blocking=True)
    torch.full((64, 2048), 2.0).pin_memory()
    assert device.eq(1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2])
def test_many_tiny_rows_reach_the_host_in_stream_order(step):
    host, source = torch.zeros(2**19, 3).pin_memory(), noise(2**19 * step).cuda()[::step]
    assert _ops.copy_strided(host[:, 0], source, False, None) == "staging"
    source.add_(1)  # Loading a kernel would wait for the GPU, and so might pinning.
    [torch.zeros(2**19).pin_memory() for _ in range(3)]
    torch.cuda._sleep(400_000_000)
    with torch.inference_mode():
        cuda.copy_(host[:, 2], source.add_(1), non_blocking=True)
    assert not torch.cuda.current_stream().query()
    bystanders = [torch.zeros(2**19).pin_memory() for _ in range(2)]
    again = host.to("cuda", non_blocking=True)
    assert torch.equal(again, torch.stack([source - 2, 0 * source, source], 1))
    assert not any(each.any() for each in bystanders), "the staging buffer was handed on early"


@pytest.mark.gpu
def test_dma_is_done_with_pageable_memory_when_it_returns():
    device, host = torch.full((8, 1024), 3.0, device="cuda"), torch.zeros(8, 2048)[:, :1024]
    torch.cuda._sleep(100_000_000)
    assert _ops.copy_strided(host, device, True, None) == "dma"
    assert host.eq(3).all()
    torch.cuda._sleep(100_000_000)
    assert _ops.copy_strided(device, host.fill_(4), True, None) == "dma"
    host.fill_(9)
    assert device.eq(4).all()


@pytest.mark.gpu
def test_a_dense_pinned_target_needs_no_staging():
    host, source = torch.zeros(1024, 512).pin_memory(), noise(512, 1024).cuda()
    for to, values in [(host, source.t()), (host.t(), source)]:
        assert _ops.copy_strided(to.zero_(), values, False, None) == "kernel"
        assert torch.equal(to, values.cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("target", [("cuda", torch.float16), ("cpu", torch.float32)], ids=str)
def test_a_fallback_reads_pinned_memory_in_stream_order(target):
    host = torch.zeros(50, 64).pin_memory()[:, :32]
    result = torch.zeros(50, 32, device=target[0], dtype=target[1])
    cuda.fill_(host, 1)
    torch.cuda._sleep(200_000_000)
    cuda.fill_(host, 5, non_blocking=True)
    assert cuda.copy_(result, host, non_blocking=True).eq(5).all()


@pytest.mark.gpu
def test_a_trace_holds_the_write():
    whole, ones = torch.zeros(8, 8, device="cuda"), torch.ones(8, 4, device="cuda")
    traced = make_fx(lambda to, source: cuda.copy_(to[:, :4], source))(whole.clone(), ones)
    traced(whole, ones)
    assert whole.sum() == 32


@pytest.mark.gpu
def test_copies_replay():
    host, device = torch.zeros(2, 50, 600).pin_memory(), torch.zeros(50, 504, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        cuda.copy_(device[:, :500], host[0, :, :500], non_blocking=True)
        cuda.copy_(device[:, 500:], host[0, :, 500:504], non_blocking=True)
        cuda.fill_(host[1, :, :3], 9, non_blocking=True)
    host[0].normal_()
    graph.replay()
    assert torch.equal(device.cpu(), host[0, :, :504])
    assert host[1].sum() == 1350


def test_it_means_what_pytorchs_copy_means(device):
    source = noise(6, 8).to(device)
    for values in (source[:1, :4], source[:, :4].double(), source[:, :4].cfloat().conj().imag):
        assert torch.equal(
            cuda.copy_(torch.zeros_like(source)[:, :4], values), values.float().expand(6, 4)
        )
    for to, values in [(source[:, :4], source), (source[:1].expand(6, 8), source + 1)]:
        with pytest.raises(RuntimeError, match=r"must match|more than one element"):
            cuda.copy_(to, values)
    for dtype, value in [(torch.uint8, 300), (torch.float16, 70_000)]:
        with pytest.raises(RuntimeError, match="overflow"):
            cuda.fill_(source.to(dtype)[:, :4], value)

    leaf = source.clone().requires_grad_()
    loss = (leaf * source).sum()
    cuda.copy_(torch.zeros_like(source)[:, :4], leaf[:, 4:]).sum().backward()
    assert leaf.grad.sum() == 24
    cuda.copy_(source[:, :4], torch.zeros_like(source)[:, :4])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_overlapping_regions():
    whole = noise(3000, 2048).cuda()
    expected = whole[:-1, :1024].clone()
    assert torch.equal(cuda.copy_(whole[1:, :1024], whole[:-1, :1024]), expected)


@pytest.mark.gpu
def test_rows_more_than_2_gib_apart():
    device = torch.empty(2**32 + 1024, dtype=torch.uint8, device="cuda").as_strided(
        (2, 1024), (2**32, 1)
    )
    host = noise(2, 1024, dtype=torch.uint8).pin_memory()
    assert torch.equal(cuda.copy_(device, host)[1].cpu(), host[1])
