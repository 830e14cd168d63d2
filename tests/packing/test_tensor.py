"""A PackedWeight moves, copies and is overwritten like the weight that it stands for."""

import copy

import pytest
import torch
from torch import nn

from tests.support.oracle import assert_equal, in_float64, ternary
from tests.support.packed import BY_NAME, FEW, exact_weight
from torch_ops import PackedWeight, linear, pack

pytestmark = [pytest.mark.filterwarnings("error:PackedWeight")]
each_format = pytest.mark.parametrize("variant", FEW, ids=str)


def gaussian(*shape, device="cpu"):
    return torch.randn(shape, device=device).bfloat16()


def layer_of(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def assert_packed_like(weight, original):
    assert type(weight) is PackedWeight
    assert (weight.format, weight.nbytes) == (original.format, original.nbytes)
    assert_equal(weight.unpack(torch.float64).cpu(), original.unpack(torch.float64).cpu())


@each_format
def test_copies_stay_packed_and_own_their_bytes(variant, device):
    weight = variant.pack(gaussian(32, 256))
    assert weight.nbytes < 0.8 * 32 * 256 * 2
    assert f"'{variant.format}'" in repr(weight) == f"{weight}"
    assert_equal(weight.new_zeros(3), torch.zeros(3, dtype=torch.bfloat16))
    assert weight.to("cpu") is weight.contiguous() is weight
    for copied in (weight.clone(), copy.deepcopy(weight), weight.to(device, copy=True)):
        assert_packed_like(copied, weight)
        copied.copy_(gaussian(32, 256))
        assert not torch.equal(copied.cpu(), weight)


@each_format
def test_a_module_moves_and_converts_its_parameter(variant, device):
    weight, value = exact_weight(variant, 32, 256)
    layer = layer_of(weight)
    parameter = layer.weight
    for dtype in (torch.float32, torch.float16, torch.float64, torch.bfloat16):
        if not variant.takes(dtype):
            with pytest.raises(ValueError, match=r"got torch.float16.*\.unpack\(\)"):
                layer.to(device, dtype)
            continue
        layer.to(device, dtype)
        assert layer.weight is parameter
        assert isinstance(parameter, nn.Parameter)
        assert (parameter.dtype, parameter.device.type) == (dtype, device)
        assert_packed_like(parameter, weight)
        x = ternary(3, 256, dtype=dtype, device=device)
        assert_equal(layer(x), in_float64(x, value.to(device)).to(dtype))
    assert isinstance(copy.deepcopy(layer).weight, nn.Parameter)
    assert layer.cpu().share_memory().weight.is_shared()


def test_int4_scales_follow_a_change_between_the_16_bit_dtypes():
    powers_of_two = exact_weight(BY_NAME["int4-32"], 16, 64)[0]
    assert powers_of_two.half()._contents.layout.group_scale == torch.float16
    fine = pack(torch.randn(16, 256).half(), "int4")
    assert fine.bfloat16()._contents.layout.group_scale == torch.float32
    assert_equal(fine.bfloat16().unpack(torch.float64), fine.unpack(torch.float64))


@pytest.mark.gpu
def test_pinned_memory():
    weight = pack(gaussian(32, 256), "int4")
    pinned = weight.pin_memory()
    assert (weight.is_pinned(), pinned.is_pinned()) == (False, True)
    assert_packed_like(pinned.cuda(non_blocking=True), weight)


@each_format
def test_state_dicts_load_in_place(variant, device):
    dense = gaussian(32, 256, device=device)
    saved = layer_of(variant.pack(dense))
    empty = layer_of(variant.pack(gaussian(32, 256, device="meta")))
    for state in (saved.state_dict(), {"weight": dense}, {"weight": dense.float().cpu()}):
        layer = copy.deepcopy(empty).to_empty(device=device)
        address = layer.weight._data.data_ptr()
        layer.load_state_dict(state)
        assert layer.weight._data.data_ptr() == address
        assert_packed_like(layer.weight, saved.weight)
    empty.load_state_dict(saved.state_dict(), assign=True)
    assert_packed_like(empty.weight, saved.weight)
    plain = layer_of(torch.empty_like(dense))
    plain.load_state_dict(saved.state_dict())
    assert_equal(plain.weight, saved.weight.unpack())


def crowded(zeros):
    """Its first strip has this many escapes more than a Gaussian weight."""
    weight = gaussian(256, 512)
    weight[0, :zeros] = 0
    return weight


def test_a_roomier_layout_takes_a_smaller_one_in_place():
    wide_scales = exact_weight(BY_NAME["int4-64-wide"], 64, 512)[0]
    for target, source in [
        (pack(crowded(100), "lossless"), pack(crowded(0), "lossless")),
        (pack(ternary(256, 512, device="cpu"), "lossless"), pack(crowded(0), "lossless")),
        (wide_scales, pack(gaussian(64, 512), "int4", group_size=64)),
    ]:
        address = target._data.data_ptr()
        assert target.nbytes > source.nbytes
        assert torch.equal(target.copy_(source), source)
        assert target._data.data_ptr() == address


@pytest.mark.parametrize("source", ["more escapes", "pruned", "another format"])
def test_what_does_not_fit_moves_the_weight_and_all_its_aliases(source):
    source = {
        "more escapes": crowded(100),
        "pruned": ternary(256, 512, device="cpu"),
        "another format": pack(crowded(0), "int4"),
    }[source]
    weight = pack(crowded(0), "lossless")
    aliases = [weight.detach(), weight.t().t(), weight[:]]
    with pytest.warns(UserWarning, match="CUDA graphs that captured it are stale"):
        weight.data.copy_(source)
    assert all(torch.equal(each, source) for each in [weight, *aliases])
    weight.copy_(torch.zeros(()))
    assert source.unpack().any() if isinstance(source, PackedWeight) else source.any()


def test_a_refused_copy_leaves_the_weight_alone():
    weight = pack(gaussian(16, 128), "int4")
    before = weight.clone()
    with pytest.raises(ValueError, match="copy_: expected a finite weight"):
        weight.copy_(torch.full((16, 128), torch.nan))
    with pytest.raises(RuntimeError, match=r"shape \[16, 128\], got \[8, 128\]"):
        weight.copy_(before[:8])
    assert torch.equal(weight, before)
    with pytest.raises(ValueError, match="values that bfloat16 holds"):
        pack(gaussian(16, 128), "lossless").float().copy_(torch.randn(16, 128))


def test_writes_through_a_transpose_and_through_data():
    weight, dense = pack(gaussian(16, 128), "int8"), gaussian(16, 128)
    weight.t().copy_(dense.t())
    assert torch.equal(weight, pack(dense, "int8"))
    weight.data = other = pack(gaussian(8, 64).half(), "int4")
    assert (weight.shape, weight.dtype) == (other.shape, other.dtype)
    assert_packed_like(weight, other)


def test_it_stays_frozen():
    weight = pack(gaussian(16, 128).requires_grad_(), "int8")
    with pytest.warns(UserWarning, match="requires_grad stays False") as caught:
        parameter, weight.requires_grad = nn.Parameter(weight), True
    assert (len(caught), parameter.requires_grad, weight.requires_grad) == (2, False, False)


def test_a_trainable_source_leaves_it_frozen():
    weight, source = pack(gaussian(16, 128), "int8"), nn.Parameter(gaussian(16, 128))
    weight[:] = source
    assert weight.copy_(source) is weight
    assert (weight.is_leaf, weight.requires_grad) == (True, False)
    assert torch.equal(weight, pack(source, "int8"))
    assert not weight.copy_(0).unpack().any()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_it_cannot_be_a_dense_parameters_data(mode):
    dense = gaussian(16, 128)
    parameter = nn.Parameter(dense.clone())
    with mode(), pytest.raises(RuntimeError, match="incompatible tensor type"):
        parameter.data = pack(dense, "int8")
    assert_equal(parameter.detach().clone(), dense)


def test_backward_notices_that_the_weight_was_overwritten():
    weight = pack(gaussian(16, 128), "int8")
    result = linear(gaussian(3, 128).requires_grad_(), weight)
    weight.copy_(gaussian(16, 128))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_inference_mode_on_either_side():
    outside = pack(gaussian(32, 128), "int4")
    with torch.inference_mode():
        inside = outside.clone()
        for weight in (outside, inside):
            weight.copy_(outside.unpack())
            assert torch.equal(
                weight.detach().t()[:, :16].to(torch.float32).t(), weight[:16].float()
            )
    assert torch.equal(inside.t().t()[:16], inside.detach()[:16])


@pytest.mark.parametrize(
    "operation",
    [
        lambda w: w + 1,
        lambda w: w * w,
        lambda w: w.mul_(2),
        lambda w: w.data.zero_(),
        lambda w: w.sum(),
        lambda w: w[0],
        lambda w: w[[0, 1]],
        lambda w: w.view(-1),
        lambda w: w.reshape(64, 32),
        lambda w: w.t().contiguous(),
        lambda w: w.to(torch.int8),
        lambda w: torch.zeros_like(w),
        lambda w: torch.cat([w, w.unpack()]),
        lambda w: torch.zeros(16, 128).add_(w),
        lambda w: nn.init.normal_(w),
        lambda w: setattr(w, "data", w.unpack()),
        lambda w: w.new_zeros(8, 128),
        lambda w: w.new_empty(w.shape),
        lambda w: w.numpy(),
        lambda w: w.tolist(),
    ],
)
def test_nothing_expands_silently(operation):
    weight = pack(gaussian(16, 128), "int4")
    with pytest.raises((NotImplementedError, ValueError), match=r"\.unpack\(\)"):
        operation(weight)


@pytest.mark.gpu
def test_memory_stays_at_the_packed_size():
    weight = exact_weight(BY_NAME["int4-128"], 8192, 4096, device="cuda")[0].cpu()
    x = gaussian(4, 4096, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layer = layer_of(weight).cuda()
    layer.load_state_dict({"weight": weight})
    layer(x)
    torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert torch.cuda.memory_allocated() - before < 1.1 * weight.nbytes
    assert torch.cuda.max_memory_allocated() - before < 2 * weight.numel()


@pytest.mark.gpu
@each_format
def test_a_graph_replays_with_the_weights_that_were_loaded(variant):
    x = ternary(4, 512)
    layer = layer_of(variant.pack(gaussian(256, 512, device="cuda")))
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(x)
    dense = gaussian(2, 256, 512, device="cuda")
    for new, state in zip(dense, [dense[0], variant.pack(dense[1].cpu())], strict=True):
        layer.load_state_dict({"weight": state})
        graph.replay()
        assert_equal(result, linear(x, variant.pack(new)))


@pytest.mark.gpu
@each_format
def test_a_product_directly_after_a_write_reads_the_new_weight(variant):
    x = ternary(4, 2048)
    dense = gaussian(2, 1024, 2048, device="cuda")
    sources = [variant.pack(each) for each in dense]
    expected = [linear(x, each) for each in sources]
    weight = sources[0].clone()
    torch.cuda.synchronize()
    results = [linear(x, weight.copy_(sources[i % 2])) for i in range(40)]
    results += [linear(x, variant.pack(dense[i % 2])) for i in range(4)]
    assert_equal(results, expected * 22)
