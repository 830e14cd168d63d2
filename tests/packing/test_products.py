"""Every way to multiply by a PackedWeight reaches the packed operators, and is exact."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.oracle import (
    assert_equal,
    gated_in_float64,
    in_float64,
    nan_like,
    our_calls,
    ternary,
)
from tests.support.packed import BY_NAME, FEW, LOSSY, VARIANTS, exact_weight, value_of_codes
from torch_ops import FixedGemm, PackedWeight, gated_linear, linear, linear_multi, pack

INT4, FP8 = BY_NAME["int4-64-zeros"], BY_NAME["fp8-row"]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_shapes_that_other_kernels_refuse(variant, device):
    for n, k in [(50257, 32), (40, 2880), (130, 1376), (8, 100), (0, 64), (5, 0)]:
        weight, value = exact_weight(variant, n, k, device=device)
        x = ternary(3, k, device=device)
        assert_equal(linear(x, weight), in_float64(x, value).bfloat16(), (n, k))


@pytest.mark.parametrize("variant", FEW, ids=str)
def test_every_option_and_dtype(variant, any_dtype, device):
    if not variant.takes(any_dtype):
        pytest.skip("lossless is for bfloat16")
    weight, value = exact_weight(variant, 72, 200, dtype=any_dtype, device=device)
    x, bias, residual = (
        ternary(*shape, dtype=any_dtype, device=device)
        for shape in [(2, 5, 200), (72,), (2, 5, 72)]
    )
    options = {"activation": "relu", "residual": residual}
    expected = in_float64(x, value, bias, **options).to(any_dtype)
    assert_equal(linear(x, weight, bias, **options), expected)
    out = nan_like(expected)
    assert linear(x, weight, bias, **options, out=out) is out
    assert_equal(out, expected)
    wide = torch.promote_types(any_dtype, torch.float32)
    assert_equal(linear(x, weight, out_dtype=wide), in_float64(x, value).to(wide))


SPELLINGS = {
    "F.linear": lambda x, w, b: F.linear(x, w, b),
    "keywords": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "operator": lambda x, w, b: torch.ops.torch_ops.linear(x, w, b),
    "overload": lambda x, w, b: torch.ops.torch_ops.linear.default(x, w, bias=b),
    "aten": lambda x, w, b: torch.ops.aten.linear(x, w, b),
    "FixedGemm": lambda x, w, b: FixedGemm(24, 64, x.dtype)(x, w) + b,
    "@": lambda x, w, b: x @ w.t() + b,
    "matmul": lambda x, w, b: torch.matmul(x[None], w.T)[0] + b,
    "mm": lambda x, w, b: x.mm(w.transpose(0, 1)) + b,
    "addmm": lambda x, w, b: torch.addmm(b, x, w.mT),
    "scaled addmm": lambda x, w, b: torch.addmm(b[None], x / 2, w.t(), alpha=2),
    "from the left": lambda x, w, b: (w @ x.t()).t() + b,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_pytorchs_spellings(spelling, device):
    weight, value = exact_weight(INT4, 24, 64, dtype=torch.float32, device=device)
    x, bias = (ternary(*shape, dtype=torch.float32, device=device) for shape in [(5, 64), (24,)])
    expected = in_float64(x, value, bias).float()
    with torch.inference_mode():
        assert_equal(SPELLINGS[spelling](x, weight, bias), expected)
        with torch._C.DisableTorchFunctionSubclass():  # As inside another subclass.
            assert_equal(SPELLINGS[spelling](x, weight, bias), expected)
    calls = our_calls(lambda: SPELLINGS[spelling](x, weight, bias))
    assert calls["packed_linear"] == 1
    assert "unpack" not in calls

    result = SPELLINGS[spelling](x.requires_grad_(), weight, bias.requires_grad_())
    grad = ternary(5, 24, dtype=torch.float32, device=device)
    result.backward(grad)
    assert_equal([x.grad, bias.grad], [(grad.double() @ value).float(), grad.sum(0)])


@pytest.mark.parametrize("variant", FEW, ids=str)
def test_the_product_without_a_transpose(variant, device):
    weight, value = exact_weight(variant, 40, 100, device=device)
    x = ternary(2, 3, 40, device=device)
    assert_equal(x @ weight, (x.double() @ value).bfloat16())


def mixed_layers(device):
    """Two formats, a dense weight, and a lossless one that stayed at 16 bits."""
    layers = [exact_weight(variant, 24, 100, device=device) for variant in (INT4, FP8)]
    dense, pruned = ternary(2, 24, 100, device=device)
    return [*layers, (dense, dense), (pack(pruned, "lossless"), pruned)]


def test_gated_layers_of_mixed_formats(device):
    x, layers = ternary(5, 100, device=device), mixed_layers(device)
    for gate, gate_value in layers:
        for up, up_value in layers:
            expected = gated_in_float64(x, gate_value, up_value, "relu").bfloat16()
            assert_equal(gated_linear(x, gate, up, activation="relu"), expected)
            assert_equal(torch.ops.torch_ops.gated_linear(x, gate, up, "relu"), expected)
            with torch.autocast(device, torch.bfloat16):
                assert_equal(gated_linear(x.float(), gate, up, activation="relu"), expected)
    assert our_calls(lambda: gated_linear(x, layers[0][0], layers[1][0])) == {
        "packed_gated_linear": 1
    }


@pytest.mark.parametrize("order", [[0, 1], [2, 0, 3, 1, 0], [3]])
def test_siblings_of_mixed_formats(order, device):
    x, layers = ternary(5, 100, device=device), mixed_layers(device)
    weights, values = zip(*(layers[index] for index in order), strict=True)
    biases = [None if index % 2 else ternary(24, device=device) for index in order]
    expected = [in_float64(x, *layer).bfloat16() for layer in zip(values, biases, strict=True)]
    assert_equal(linear_multi(x, weights, biases), expected)
    assert_equal(torch.ops.torch_ops.linear_multi(x, weights, biases), expected)
    assert_equal(linear_multi(x, weights), [in_float64(x, each).bfloat16() for each in values])
    calls = our_calls(lambda: linear_multi(x, weights))
    assert calls.get("packed_linear_multi", 0) == (0 in order)


@pytest.mark.parametrize("variant", LOSSY, ids=str)
@pytest.mark.parametrize("scale", [1e-4, 2.0**-24, 2.0**15])
def test_no_sum_or_scale_passes_through_float16(variant, scale, device):
    like = variant.pack(torch.ones(16, 1024, device=device))
    codes, scales, zero_points = like.to_codes()
    if variant.format == "mxfp4":
        codes, scales = torch.full_like(codes, 7), (torch.tensor(scale).log2() + 127).to(scales)
    else:
        scales = torch.tensor(scale, dtype=torch.float16, device=device)
    tensors = (codes, scales.expand(like.to_codes()[1].shape), zero_points)
    weight = PackedWeight.from_codes(
        variant.format, *tensors, dtype=torch.float16, group_size=variant.group_size
    )
    x = torch.full((3, 1024), 200.0, dtype=torch.float16, device=device)
    expected = in_float64(x, value_of_codes(variant.format, *tensors, variant.group_size))
    result = linear(x, weight, out_dtype=torch.float32)
    torch.testing.assert_close(result.double(), expected, rtol=1e-3, atol=0)


def test_a_row_keeps_its_small_scales_beside_large_ones(device):
    scales = torch.tensor([[2.0**-24, 2.0**15]], device=device)
    codes = torch.full((1, 64), 7, dtype=torch.int8, device=device)
    weight = PackedWeight.from_codes("int4", codes, scales, dtype=torch.float16)
    x = 200 * torch.eye(2, dtype=torch.float16, device=device).repeat_interleave(32, dim=1)
    assert_equal(linear(x, weight, out_dtype=torch.float32), 200 * 32 * 7 * scales.t())


def test_quantize_x_reaches_every_op(device):
    weight, value = exact_weight(FP8, 32, 64, device=device)
    x = ternary(5, 64, device=device) * 17  # Which e4m3 rounds to 16, when the scale is 1.
    x[:, 0] = 448
    rounded = x.to(torch.float8_e4m3fn)
    expected = in_float64(rounded, value).bfloat16()
    assert not torch.equal(linear(x, weight), expected)
    assert_equal(linear(x, weight, quantize_x=True), expected)
    assert_equal(linear(x, weight, quantize_x=True, out=nan_like(expected)), expected)
    assert_equal(linear_multi(x, [weight], quantize_x=True), [expected])
    gated = gated_linear(x, weight, weight, activation="relu", quantize_x=True)
    assert_equal(gated, gated_in_float64(rounded, value, value, "relu").float().bfloat16())


@pytest.mark.parametrize("variant", FEW, ids=str)
def test_embedding_from_a_tied_head(variant, device):
    weight, value = exact_weight(variant, 50, 2200, device=device)
    for indices in ([[49, 0, 17], [17, 8, 31]], 3, []):
        indices = torch.tensor(indices, device=device, dtype=torch.int32)
        assert_equal(F.embedding(indices, weight, padding_idx=0), value[indices].bfloat16())
    if device == "cpu":
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([50]), weight)


def test_bad_arguments():
    x, dense = ternary(3, 64, device="cpu"), ternary(8, 64, device="cpu")
    weight = pack(dense, "int4")
    for call, message in [
        (lambda: linear(x.half(), weight), "linear: .*x's dtype torch.float16, got torch.bfloat16"),
        (lambda: gated_linear(x, weight, weight.half()), "gated_linear: expected up_weight in"),
        (lambda: linear_multi(x, [dense, weight.half()]), r"linear_multi: expected weights\[1\]"),
        (lambda: linear(x[:, :32], weight), "linear: .*32.*64|linear: .*64.*32"),
        (lambda: linear(x, torch.stack([weight] * 2)), r"linear: .*\[N, K\], got \[2, 8, 64\]"),
        (lambda: linear(x, weight, activation=F.relu), "linear: expected a name"),
        (lambda: linear(x, dense, quantize_x=True), "linear: expected an fp8 weight .* dense"),
        (lambda: linear(x, weight, quantize_x=True), "linear: .*quantize_x=True"),
        (lambda: linear(x, dense, quantize_x=True, out=x[:, :8]), "expected an fp8 weight"),
        (lambda: gated_linear(x, dense, dense, quantize_x=True), "expected an fp8 gate_weight"),
        (lambda: linear_multi(x, [dense], quantize_x=True), r"expected an fp8 weights\[0\]"),
        (lambda: gated_linear(x, weight, dense[:1]), r"gated_linear: .*\[8, 64\], got \[1, 64\]"),
        (lambda: linear_multi(x, [weight, dense], [None]), "linear_multi: .*2 weights, got 1"),
        (lambda: linear(weight, dense), r"anything but a weight.*\.unpack\(\)"),
        (lambda: weight @ weight.t(), r"anything but a weight.*\.unpack\(\)"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def test_pytorchs_out_out_dtype_and_broadcast_bias():
    weight, value = exact_weight(BY_NAME["int4-32"], 16, 64)
    x, bias = ternary(4, 64, device="cpu"), ternary(16, device="cpu")
    product, out = in_float64(x, value), x.new_empty(0)
    assert torch.addmm(bias, x, weight.t(), out=out) is out
    assert_equal(out, (product + bias).bfloat16())
    assert_equal(torch.mm(x, weight.t(), out_dtype=torch.float32), product.float())
    assert_equal(torch.addmm(bias, x, weight.t(), torch.float32), (product + bias).float())
    for other in (x.new_ones(1), ternary(4, 16, device="cpu")):
        assert_equal(F.linear(x, weight, other), product.bfloat16() + other)
    with pytest.raises(RuntimeError, match=r"out in torch.bfloat16 on cpu, got torch.int32"):
        torch.mm(x, weight.t(), out=out.int())
    for function in (linear, F.linear):
        with pytest.raises(RuntimeError, match="shape"):
            function(out, weight.t(), x.new_ones(7, 1, 64))


def test_the_plan_unpack_takes_weights_in_16_bits():
    x, dense = ternary(4, 64, device="cpu"), ternary(16, 64, device="cpu")
    pruned, small = pack(dense, "lossless"), exact_weight(BY_NAME["int4-32"], 16, 64)[0]
    for call in (
        lambda plan: linear(x, pruned, plan=plan),
        lambda plan: linear(x, pruned, plan=plan, out=x.new_empty(4, 16)),
        lambda plan: gated_linear(x, pruned, pruned, plan=plan),
        lambda plan: gated_linear(x, small, dense, plan=plan),
        lambda plan: linear_multi(x, [small, dense, pruned], plan=plan),
    ):
        assert_equal(call("unpack"), call(None))
