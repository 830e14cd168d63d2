"""The linear ops on packed weights, and packing itself."""

import torch
from hypothesis import strategies as st

import torch_ops
from tests.all_ops.properties.draws import (
    FLOATS,
    ONE_IN_SIX,
    checked,
    draw_destination,
    new_bytes,
    settle,
    sizes,
)
from tests.all_ops.properties.layers import draw_invariance, draw_layer, draw_mode
from tests.support.oracle import ACTIVATIONS
from tests.support.packed import (
    FLOAT8,
    VARIANTS,
    exact_weight,
    random_codes,
    value_of,
    value_of_codes,
)


def draw_variant(draw, dtype):
    return draw(st.sampled_from([each for each in VARIANTS if each.takes(dtype)]))


def packed_weight(operands, variant, n, k, dtype, is_scattered=False):
    """And its value, on the CPU. Scattered groups are those of GPTQ's desc_act."""
    torch.manual_seed(int(torch.randint(2**31, (), generator=operands.random)))
    has_groups = variant.format in ("int4", "int8") and variant.group_size > 0
    if not (is_scattered and has_groups and k % variant.group_size == 0):
        weight, value = exact_weight(variant, n, k, dtype=dtype, device=operands.device)
        return weight, value.cpu()
    codes, *scaling = random_codes(variant, n, k, device=operands.device)
    order, size = torch.randperm(k, device=operands.device), variant.group_size
    weight = torch_ops.PackedWeight.from_codes(
        variant.format,
        codes[:, order],
        *scaling,
        dtype=dtype,
        group_size=size,
        group_indices=order // size,
    )
    operands.notes.add("scattered groups")
    return weight, value_of_codes(variant.format, codes, *scaling, size)[:, order].cpu()


def draw_packed_layer(draw, operands):
    """Declares x. Returns its shape, N, the dtype, the variant and whether x is quantised."""
    (shape, n), dtype = draw_layer(draw), draw(FLOATS)
    shape, variant = (*shape[:-1], max(shape[-1], 1)), draw_variant(draw, dtype)
    quantize_x = dtype.itemsize == 2 and draw(ONE_IN_SIX)
    if quantize_x:  # FP8 holds 7/8 exactly, at the scale that it then gets.
        operands.is_exact, variant = True, draw(st.sampled_from(FLOAT8))
    operands.terms = shape[-1]
    operands.declare("x", shape, dtype, factor=0.875 if quantize_x else 1)
    return shape, max(n, 1), dtype, variant, quantize_x


@checked(12_000)
def packed_linear(draw, operands):
    shape, n, dtype, variant, quantize_x = draw_packed_layer(draw, operands)
    out_dtype = torch.float32 if dtype.itemsize == 2 and draw(st.booleans()) else dtype
    activation = draw(st.sampled_from([None, "relu"]))
    if draw(st.booleans()):
        operands.declare("bias", (n,), dtype)
    written = draw_destination(draw, operands, "residual", (*shape[:-1], n), out_dtype)
    operands.place()
    weight, value = packed_weight(operands, variant, n, shape[-1], dtype, draw(ONE_IN_SIX))
    arguments = operands["x"], weight, operands["bias"]
    options = {"activation": activation, "residual": operands["residual"], "out_dtype": out_dtype}
    options["quantize_x"] = quantize_x
    mode = draw_mode(operands, *arguments, **options)
    returned = operands.run(
        lambda: torch_ops.linear(*arguments, **options, **mode, out=operands[written]),
        new_bytes((*shape[:-1], n), out_dtype, written),
    )

    x, bias, residual = map(operands.exact, ("x", "bias", "residual"))
    exact = ACTIVATIONS[activation](x @ value.T + bias) + residual
    magnitude = x.abs() @ value.abs().T + abs(bias) + abs(residual)
    operands.assert_right(settle(operands, written, returned), exact, magnitude, out_dtype)


@checked(5000)
def packed_gated_linear(draw, operands):
    shape, n, dtype, variant, quantize_x = draw_packed_layer(draw, operands)
    operands.place()
    (gate, gate_value), (up, up_value) = (
        packed_weight(operands, variant, n, shape[-1], dtype) for _ in range(2)
    )
    options = {"activation": "relu", "quantize_x": quantize_x}
    mode = draw_mode(operands, operands["x"], gate, up_weight=up, **options)
    result = operands.run(
        lambda: torch_ops.gated_linear(operands["x"], gate, up, **options, **mode),
        new_bytes((*shape[:-1], n), dtype),
    )
    operands.check()

    x = operands.exact("x")
    gates, ups = x @ gate_value.T, x @ up_value.T
    magnitude = (x.abs() @ gate_value.abs().T) * ups.abs() + gates.abs() * (
        x.abs() @ up_value.abs().T
    )
    # The sums are exact, but their product is rounded to float32 first.
    exact = gates.relu() * ups
    exact = exact.float().double() if operands.is_exact and dtype != torch.float64 else exact
    operands.assert_right(result, exact, magnitude, dtype)


@checked(4000)
def packed_linear_multi(draw, operands):
    shape, n, dtype, variant, quantize_x = draw_packed_layer(draw, operands)
    widths = [n, *draw(st.lists(sizes(140).filter(bool), max_size=4))]
    for i, width in enumerate(widths):
        if draw(st.booleans()):
            operands.declare(f"bias {i}", (width,), dtype)
    operands.place()
    layers = [packed_weight(operands, variant, each, shape[-1], dtype) for each in widths]
    weights, biases = [e for e, _ in layers], [operands[f"bias {i}"] for i in range(len(widths))]
    mode = {"quantize_x": quantize_x, "batch_invariant": draw_invariance(draw, operands["x"])}
    results = operands.run(
        lambda: torch_ops.linear_multi(operands["x"], weights, biases, **mode),
        *(new_bytes((*shape[:-1], width), dtype) for width in widths),
    )
    operands.check()

    x = operands.exact("x")
    for i, (result, (_, value)) in enumerate(zip(results, layers, strict=True)):
        bias = operands.exact(f"bias {i}")
        magnitude = x.abs() @ value.abs().T + abs(bias)
        operands.assert_right(result, x @ value.T + bias, magnitude, dtype)


@checked(2000, guards_result=False)
def packed_input_gradient(draw, operands):
    (m, n, k), dtype = (draw(sizes(400).filter(bool)) for _ in range(3)), draw(FLOATS)
    operands.terms = n
    operands.declare("x", (m, k), dtype)
    operands.declare("upstream", (m, n), dtype)
    operands.place()
    weight, value = packed_weight(
        operands, draw_variant(draw, dtype), n, k, dtype, draw(ONE_IN_SIX)
    )
    x = operands["x"].requires_grad_()
    (result,) = torch.autograd.grad(torch_ops.linear(x, weight), x, operands["upstream"])
    operands.check()

    upstream = operands.exact("upstream")
    operands.assert_right(result, upstream @ value, upstream.abs() @ value.abs(), dtype)


# The most that rounding may change a weight, over the largest one.
ROUNDING = {"lossless": 0, "fp8": 1 / 27, "int8": 1 / 200, "int4": 1 / 7, "mxfp4": 1 / 4}


@checked(3000)
def pack_and_unpack(draw, operands):
    variant = draw(st.sampled_from(VARIANTS))
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    dtype = draw(st.sampled_from(dtypes[: 1 if variant.format == "lossless" else 3]))
    shape = (*draw(st.sampled_from([(), (), (3,)])), *(draw(sizes(400).filter(bool)) for _ in "nk"))
    operands.declare("weight", shape, dtype)
    operands.place()
    packed = variant.pack(operands["weight"])
    result = operands.run(lambda: packed.unpack(torch.float32), new_bytes(shape, torch.float32))
    operands.check()

    weight, value = operands.exact("weight"), value_of(packed).cpu()
    assert torch.equal(result.cpu(), value.float())
    assert (value - weight).abs().max() <= ROUNDING[variant.format] * weight.abs().max()
