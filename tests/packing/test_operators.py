"""The native operators on packed weights. Python packs the bytes, so each side checks the other."""

import functools
import itertools

import pytest
import torch

from tests.packing.native import (
    FLOATS,
    FP8,
    HOPPER_PLAN,
    INT4,
    INT8,
    LOSSLESS,
    MXFP4,
    exact,
    explain,
    operands,
    ops,
    quantized,
    with_field,
)
from tests.support.oracle import (
    ACTIVATIONS,
    assert_equal,
    gated_in_float64,
    in_float64,
    launched_kernels,
    nan_like,
    rounded_once,
    shifted,
    ternary,
)
from tests.support.packed import (
    BY_NAME,
    FEW,
    LOSSY,
    VARIANTS,
    in_12_bits,
    value_of,
)
from torch_ops import PackedWeight, _ops, linear, pack


def from_codes(format, codes, scales, dtype, device):
    weight = PackedWeight.from_codes(format, codes.to(device), scales.to(device), dtype=dtype)
    return *operands(weight), value_of(weight)


def narrowed(value, dtype):
    """Rounded once. PyTorch goes from float64 to 16 bits through float32, and so rounds twice."""
    if dtype.itemsize > 2:
        return value.to(dtype)
    nearest = value.float()
    toward_zero = nearest.view(torch.int32) - (nearest.abs() > value.abs()).int()
    return (toward_zero | (nearest != value).int()).view(torch.float32).to(dtype)


@pytest.fixture(
    params=[
        pytest.param(("cpu", None), id="cpu"),
        pytest.param(("cuda", None), id="planner", marks=pytest.mark.gpu),
        pytest.param(("cuda", "unpack"), id="unpack", marks=pytest.mark.gpu),
    ]
)
def route(request):
    return request.param


@pytest.mark.parametrize("variant", LOSSY, ids=str)
def test_unpack_rounds_the_exact_value_once(device, variant):
    for shape, made_for in [
        ((37, 2200), torch.float32),
        ((16, 64), torch.float16),
        ((3, 77), torch.bfloat16),
    ]:
        weight = variant.pack(torch.randn(shape, device=device, dtype=made_for))
        value = value_of(weight)
        for dtype in FLOATS:
            assert_equal(ops.unpack(*operands(weight), dtype), narrowed(value, dtype), dtype)


def test_unpack_does_not_round_through_float32(device):
    # 3 times this scale is just above a tie of float16, and rounds to that tie in float32.
    tie = 1 + 2.0**-11 + 2.0**-9
    scales = torch.tensor([[tie / 3]]).nextafter(torch.ones(())).expand(3, 1).clone()
    scales.view(torch.int32).add_(torch.tensor([[-2], [-1], [0]]))
    weight, format, value = from_codes(
        "int8", torch.full((3, 1), 3).char(), scales, torch.float32, device
    )
    expected = narrowed(value, torch.float16)
    assert not torch.equal(expected, value.float().half())
    assert_equal(ops.unpack(weight, format, torch.float16), expected)


def test_unpack_knows_every_code_and_exponent(device):
    bytes_ = torch.arange(256, dtype=torch.uint8)
    fp8 = bytes_[bytes_ & 0x7F != 0x7F].view(torch.float8_e4m3fn)[None]
    nibbles = (bytes_[:64] % 16).expand(255, 64)
    for arguments in [
        ("fp8", fp8, torch.ones(1, 1)),
        ("int8", bytes_[None], torch.ones(1, 1)),
        ("mxfp4", nibbles, torch.stack([bytes_[:255], bytes_[:255].flip(0)], dim=1)),
    ]:
        weight, format, value = from_codes(*arguments, torch.bfloat16, device)
        for dtype in FLOATS:
            assert_equal(ops.unpack(weight, format, dtype), narrowed(value, dtype), arguments[0])


def test_lossless_keeps_every_bit(device):
    weight = torch.randn(35, 4200, device=device).bfloat16()
    patterns = torch.arange(-(2**15), 2**15, device=device).short()
    weight.view(torch.int16).view(-1)[: 2**17 : 2] = patterns
    packed = operands(in_12_bits(weight))
    assert torch.equal(
        ops.unpack(*packed, torch.bfloat16).view(torch.int16), weight.view(torch.int16)
    )
    for dtype in (torch.float16, torch.float32, torch.float64):
        assert_equal(ops.unpack(*packed, dtype), weight.to(dtype))


def test_escapes_beyond_the_weight_are_ignored(device):
    weight, format, value = exact(LOSSLESS, 3, 5, device)
    # Row 3, column 5, the second k-tile, and a k-tile that no span has.
    positions = torch.tensor([12 << 1, 2 << 1 | 1, 1 << 10, 32 << 10], device=device)
    corrupt = torch.cat([weight, (positions << 16 | 0x7FC0).int().view(torch.uint8)])
    assert_equal(ops.unpack(corrupt, format, torch.float64), value)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_products_are_exact(route, variant):
    device, plan = route
    for dtype in FLOATS:
        weight, format, value = exact(variant, 37, 333, device, dtype)
        draw = functools.partial(ternary, dtype=dtype, device=device)
        x, bias, residual = draw(2, 5, 333), draw(37), draw(2, 5, 37)
        result = ops.packed_linear(x, weight, format, bias, "relu", residual, plan=plan)
        assert_equal(result, rounded_once(x, value, bias, activation="relu", residual=residual))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_into_float32(route, dtype, activation):
    device, plan = route
    weight, format, value = exact(INT4, 40, 64, device, dtype)
    x = ternary(7, 64, dtype=dtype, device=device) / 32
    result = ops.packed_linear(x, weight, format, None, activation, None, torch.float32, plan=plan)
    torch.testing.assert_close(
        result, in_float64(x, value, activation=activation).float(), rtol=1e-4, atol=1e-4
    )


def test_any_strides_and_an_out_that_shares_memory(route):
    device, plan = route
    weight, format, value = exact(INT8, 64, 64, device)
    x, bias = ternary(64, 6, device=device).t(), ternary(128, device=device)[::2]
    expected = rounded_once(x, value, bias, residual=x)
    for bytes_ in (weight, shifted(weight), weight.repeat_interleave(2)[::2]):
        assert_equal(ops.packed_linear(x, bytes_, format, bias, None, x, plan=plan), expected)
    wider = nan_like(x.repeat(1, 2))
    ops.packed_linear_out(wider[:, :64], x, weight, format, bias, None, x, plan=plan)
    assert_equal(wider, torch.cat([expected, nan_like(expected)], dim=1))
    residual = x.contiguous()
    ops.packed_linear_out(residual, x, weight, format, bias, None, residual, plan=plan)
    ops.packed_linear_out(x, x, weight, format, bias, None, x, plan=plan)
    assert_equal(residual, expected)
    assert_equal(x, expected)


@pytest.mark.parametrize(("m", "n", "k"), [((), 5, 9), ((0,), 5, 9), ((2,), 0, 9), ((2,), 5, 0)])
@pytest.mark.parametrize("variant", [INT4, FP8, LOSSLESS], ids=str)
def test_vectors_and_empty_sizes(device, variant, m, n, k):
    weight, format, value = exact(variant, n, k, device)
    x, bias = ternary(*m, k, device=device).requires_grad_(), ternary(n, device=device)
    result, expected = ops.packed_linear(x, weight, format, bias), rounded_once(x, value, bias)
    assert_equal(result, expected)
    assert_equal(*(torch.autograd.grad(each.sum(), x) for each in (result, expected)))
    gated = ops.packed_gated_linear(
        x, weight, weight, format * 2, "relu", quantize_x=variant is FP8
    )
    torch.testing.assert_close(gated, gated_in_float64(x, value, value, "relu").to(x.dtype))
    assert_equal(ops.unpack(weight, format, torch.float64), value)


@pytest.mark.parametrize(
    ("gate", "up"), [(INT4, INT4), (LOSSLESS, LOSSLESS), (MXFP4, INT8), (FP8, LOSSLESS)], ids=str
)
def test_gated_layers_of_one_format_or_two(route, dtype, gate, up):
    device, plan = route
    weights, formats, values = zip(
        *(exact(each, 40, 200, device, dtype) for each in (gate, up)), strict=True
    )
    x = ternary(3, 3, 200, dtype=dtype, device=device) / 8
    result = ops.packed_gated_linear(x, *weights, [*itertools.chain(*formats)], "relu", plan=plan)
    assert_equal(result, gated_in_float64(x, *values, "relu").float().to(dtype))


def test_siblings_of_any_number_size_and_format(route, dtype):
    device, plan = route
    layers = [
        *[(INT4, 8 + n) for n in range(5)],
        (FP8, 130),
        (FP8, 0),
        (LOSSLESS, 40),
        (LOSSLESS, 3),
    ]
    weights, formats, values = zip(
        *(exact(*each, 200, device, dtype) for each in layers), strict=True
    )
    x = ternary(9, 200, dtype=dtype, device=device)
    biases = [ternary(n, dtype=dtype, device=device) if n % 2 else None for _, n in layers]
    results = ops.packed_linear_multi(x, weights, [*itertools.chain(*formats)], biases, plan=plan)
    assert_equal(results, [rounded_once(x, *each) for each in zip(values, biases, strict=True)])
    assert ops.packed_linear_multi(x, [], [], []) == []


def overflowing(kind, device):
    """Codes at their largest, whose rows have scales of 1e-4, 2^-24 and 2^15."""
    scales = torch.tensor([[1e-4], [2.0**-24], [2.0**15]]).half()
    if kind == "mxfp4":
        exponents = torch.tensor([[114], [103], [142]], dtype=torch.uint8).expand(3, 8)
        return from_codes(kind, torch.full((3, 256), 7).byte(), exponents, torch.float16, device)
    format, groups = kind.split("-")
    largest = {"int4": 7, "int8": 127, "fp8": 448}[format]
    codes = torch.full((3, 256), largest).to(torch.float8_e4m3fn if format == "fp8" else torch.int8)
    return from_codes(format, codes, scales.expand(3, int(groups)), torch.float16, device)


@pytest.mark.parametrize("kind", ["int4-2", "int8-1", "int8-2", "fp8-1", "fp8-2", "mxfp4"])
def test_no_sum_or_scale_passes_through_16_bits(route, kind):
    device, plan = route
    weight, format, value = overflowing(kind, device)
    x = torch.full((3, 256), 200.0, dtype=torch.float16, device=device, requires_grad=True)
    result = ops.packed_linear(x, weight, format, out_dtype=torch.float32, plan=plan)
    torch.testing.assert_close(result, in_float64(x, value).float(), rtol=2**-10, atol=0)
    # Each token's gradient comes from one row, and suits that row's scale.
    grad = torch.tensor([200, 2.0**15, 2.0**-14], device=device).diag()
    expected = (grad.double() @ value).half()
    torch.testing.assert_close(*torch.autograd.grad(result, x, grad), expected, rtol=2**-9, atol=0)


@pytest.mark.parametrize(
    ("dtype", "span"), [(torch.float16, 19), (torch.float16, 39), (torch.bfloat16, 150)]
)
def test_a_rows_small_scales_survive_beside_its_large_ones(device, dtype, span):
    scales = (
        torch.tensor([[2.0**15, 2.0 ** (15 - span)]])
        if span < 100
        else torch.tensor([[2.0**60, 2.0 ** (60 - span)]])
    )
    weight, format, value = from_codes("int4", torch.full((1, 64), 7).char(), scales, dtype, device)
    x = torch.eye(64, dtype=dtype, device=device)
    result = ops.packed_linear(x, weight, format, out_dtype=torch.float32)
    assert_equal(result, value.t().float())


def test_a_lossless_weight_beyond_float16s_range(device):
    value = torch.tensor([[2.0**20, 2.0**-30]], dtype=torch.bfloat16, device=device)
    x = torch.eye(2, dtype=torch.float16, device=device)
    result = ops.packed_linear(x, *operands(in_12_bits(value)), out_dtype=torch.float32)
    assert_equal(result, value.t().float())


@pytest.mark.parametrize(("variant", "block"), [("fp8-row", 256), ("fp8-block", 128)])
def test_quantize_x_multiplies_by_the_rounded_rows_or_blocks(device, dtype, variant, block):
    weight, format, value = exact(BY_NAME[variant], 24, 256, device, dtype)
    x = torch.randn(4, 256, device=device) * torch.tensor([[1], [0], [1e-3], [3]], device=device)
    x = x.to(dtype).requires_grad_()
    expected = in_float64(quantized(x, block), value)
    close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=0.3)
    result = ops.packed_linear(x, weight, format, out_dtype=torch.float32, quantize_x=True)
    close(result, expected.float())
    assert not torch.allclose(result, in_float64(x, value).float(), rtol=1e-3, atol=0.3)
    (sibling,) = ops.packed_linear_multi(x, [weight], format, [], quantize_x=True)
    close(sibling, expected.to(dtype), rtol=2**-7)
    grad = ternary(4, 24, dtype=torch.float32, device=device)
    assert_equal(*torch.autograd.grad(result, x, grad), (grad.double() @ value).to(dtype))


@pytest.mark.parametrize("variant", [LOSSLESS, INT4, MXFP4], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_batch_invariance_gives_the_dense_operators_bits(device, variant):
    draw = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    dense, x, bias = draw(70, 500), draw(33, 500), draw(70)
    packed = operands(in_12_bits(dense) if variant is LOSSLESS else variant.pack(dense))
    options = {"activation": "gelu", "out_dtype": torch.float32, "batch_invariant": True}
    whole = ops.packed_linear(x, *packed, bias, **options)
    assert_equal(whole, linear(x, ops.unpack(*packed, x.dtype), bias, **options))
    assert_equal(ops.packed_linear(x[17], *packed, bias, **options), whole[17])


def peak_bytes(function, device):
    """The most memory that a call holds at once, and its result."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = function()
        return torch.cuda.max_memory_allocated() - before, result
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        result = function()
    events = [
        each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"
    ]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return max(itertools.accumulate(changes)), result


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("variant", [INT4, LOSSLESS], ids=str)
def test_no_pass_unpacks_a_whole_weight(device, variant):
    # On the CPU the dense operator would itself widen 16-bit slices.
    dtype, n = (torch.float32, 4100) if device == "cpu" else (torch.bfloat16, 16400)
    limit = 32e6 if device == "cpu" else 64e6  # Ours, and the dense operator's own workspace.
    weight, format, value = exact(variant, n, 4100, device)
    assert value.numel() * dtype.itemsize > 2 * limit
    x, grad = (ternary(2, size, dtype=dtype, device=device) for size in (4100, n))
    x.requires_grad_()
    used, result = peak_bytes(lambda: ops.packed_linear(x, weight, format, plan="unpack"), device)
    assert 0 < explain(x, weight, format, plan="unpack").workspace_bytes <= used < limit
    assert_equal(result, rounded_once(x, value))
    used, (x_grad,) = peak_bytes(lambda: torch.autograd.grad(result, x, grad), device)
    assert used < limit
    assert_equal(x_grad, (grad.double() @ value).to(dtype))


@pytest.mark.parametrize("quantize_x", [False, True])
def test_many_tokens_go_in_panels(device, quantize_x):
    # With quantize_x there are two batches, and either way the sums take several panels.
    m, n, k = 70_000, 48, 64
    weight, format, value = exact(FP8, n, k, device)
    x, residual = ternary(m, k, device=device), ternary(m, n, device=device)
    x *= 2 ** torch.randint(3, (m, 1), device=device) * 7  # Over 448, a power of two.
    options = {"plan": "unpack", "quantize_x": quantize_x}
    result = ops.packed_linear(x, weight, format, residual=residual, **options)
    assert_equal(result, rounded_once(x, value, residual=residual))
    assert explain(x, weight, format, **options).workspace_bytes < 15e6


def test_long_rows_go_in_slices_of_less_than_a_strip(device):
    k = 2**18 + 8
    (gate, gate_format, gate_value), (up, up_format, up_value) = (
        exact(each, 21, k, device) for each in (LOSSLESS, INT4)
    )
    x, bias = (ternary(*shape, dtype=torch.float64, device=device) for shape in [(2, k), (21,)])
    assert_equal(ops.packed_linear(x, up, up_format, bias), in_float64(x, up_value, bias))
    result = ops.packed_gated_linear(x, gate, up, gate_format + up_format, None)
    assert_equal(result, gated_in_float64(x, gate_value, up_value, None))


def test_fast_paths_and_the_forms_without_a_dtype(device):
    weight, format, value = exact(INT4, 8, 64, device)
    x = ternary(3, 64, device=device)
    expected = rounded_once(x, value, out_dtype=torch.float32)
    options = (None, None, None, torch.float32, False, None, False)
    assert_equal(_ops.try_packed_linear(x, weight, tuple(format), *options), expected)
    assert _ops.try_packed_linear(x, weight, [*format[:-1], 0.0], *options) is None
    assert_equal(ops._packed_linear_float32(x, weight, format), expected)
    ops._packed_linear_float32_out(out := nan_like(expected), x, weight, format)
    assert_equal(out, expected)
    assert_equal(_ops.try_unpack(weight, format, torch.float16), value.half())
    assert_equal(ops._unpack_named(weight, format, "float16"), value.half())


def test_the_cpu_has_one_plan_and_says_that_it_is_no_faster():
    weight, format, _ = exact(INT4, 8, 64, "cpu")
    x, options = torch.ones(3, 64), (False, None, False)
    for explain_call, plan_names, arguments in [
        (_ops.explain_packed, _ops.packed_plan_names, (weight, format, *[None] * 4)),
        (
            _ops.explain_packed_gated,
            _ops.packed_gated_plan_names,
            (weight, weight, format * 2, None),
        ),
        (_ops.explain_packed_multi, _ops.packed_multi_plan_names, ([weight], format, [])),
    ]:
        explanation = explain_call(x, *arguments, *options)
        assert [explanation.plan] == plan_names(x, *arguments, *options) == ["unpack"]
        assert "on the CPU" in explanation.reason
        assert "no faster than 16 bits" in explanation.reason
    with pytest.raises(RuntimeError, match="needs CUDA tensors"):
        ops.packed_linear(x, weight, format, plan=HOPPER_PLAN)


@pytest.mark.gpu
def test_what_slices_cannot_do_on_a_gpu_raises():
    weight, format, _ = exact(INT4, 8, 64, "cuda")
    x = torch.ones(3, 64, device="cuda")
    assert explain(x, weight, format).plan == "unpack"
    for options, message in [
        ({"batch_invariant": True}, "batch_invariant=True needs the Hopper kernel, but"),
        ({"plan": HOPPER_PLAN}, f"plan '{HOPPER_PLAN}' cannot run"),
    ]:
        with pytest.raises(RuntimeError, match=f"^packed_linear: {message}"):
            ops.packed_linear(x, weight, format, **options)
    with pytest.raises(RuntimeError, match="batch_invariant=True needs"):
        ops.packed_linear(x.bfloat16(), weight, format, batch_invariant=True, plan="unpack")


@pytest.mark.hopper
@pytest.mark.parametrize("variant", FEW, ids=str)
def test_the_hopper_kernel_takes_each_call_in_one_launch(variant):
    weight, format, _ = exact(variant, 256, 512, "cuda")
    x = ternary(4, 512)
    for call in (
        lambda: ops.packed_linear(x, weight, format),
        lambda: ops.packed_gated_linear(x, weight, weight, format * 2),
        lambda: ops.packed_linear_multi(x, [weight] * 3, format * 3, []),
    ):
        assert len(launched_kernels(call)) == 1
    *ours, last = _ops.packed_plan_names(x, weight, format, *[None] * 4, False, None, False)
    assert (ours[0], last) == (explain(x, weight, format).plan, "unpack")
    assert _ops.packed_plan_names(x, weight, format, *[None] * 4, True, None, False)[-1] != "unpack"


@pytest.mark.gpu
def test_slices_can_be_captured_and_never_go_stale():
    weight, format, _ = exact(FP8, 40, 256, "cuda", torch.float16)
    x = 7 * ternary(5, 256, dtype=torch.float16)
    grad = ternary(5, 40, dtype=torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.packed_linear(x, weight, format, plan="unpack", quantize_x=True)
        x_grad = ops._packed_transposed_product(grad, weight, format)
    other, _, value = exact(FP8, 40, 256, "cuda", torch.float16)
    weight.copy_(other)
    graph.replay()
    assert_equal(result, rounded_once(x, value))
    assert_equal(x_grad, (grad.double() @ value).half())


@pytest.mark.gpu
@pytest.mark.long
def test_unpack_reaches_the_last_of_over_2_31_values():
    n, k = 2**15 + 16, 2**16
    weight, format = operands(pack(torch.randn(16, k, device="cuda"), "int8"))
    codes, factors = weight.split([16 * k, 64])
    tall = torch.cat([codes.new_zeros((n - 16) * k), codes, factors.repeat(n // 16)])
    result = ops.unpack(tall, with_field(1, n)(format), torch.float16)
    assert_equal(result[-16:], ops.unpack(weight, format, torch.float16))
