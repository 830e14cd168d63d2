"""Grouped products, and whole layers of experts."""

import torch
from hypothesis import strategies as st

import torch_ops
from tests.all_ops.properties.draws import FLOATS, ONE_IN_SIX, checked, new_bytes, sizes
from tests.support.experts_oracle import experts_in_float64, grouped_in_float64
from tests.support.packed import (
    VARIANTS,
    exact_weight,
)
from torch_ops import tuning


def draw_stack(draw, operands, name, shape, dtype):
    """Declares it if it is dense. Returns a function that gives it and its value, once placed."""
    variant = draw(st.sampled_from([None] * 12 + [each for each in VARIANTS if each.takes(dtype)]))
    if variant is None or 0 in shape:
        operands.declare(name, shape, dtype)
        return lambda: (operands[name], operands.exact(name))
    torch.manual_seed(operands.random.initial_seed())
    stack, value = exact_weight(variant, *shape, dtype=dtype, device=operands.device)
    return lambda: (stack, value.cpu())


def draw_widths(draw, count):
    """Mostly such as the Hopper kernel takes."""
    unit = draw(st.sampled_from([16, 16, 8, 1]))
    return [unit * draw(st.integers(0, 320 // unit)) for _ in range(count)]


@checked(6000)
def grouped_linear(draw, operands):
    (n, k), dtype, m = draw_widths(draw, 2), draw(FLOATS), draw(sizes(400))
    offsets = draw(st.lists(st.integers(-2, m + 2), min_size=1, max_size=9))
    offsets = torch.tensor(offsets if draw(ONE_IN_SIX) else sorted(offsets))
    operands.terms = k
    operands.declare("x", (m, k), dtype)
    placed = draw_stack(draw, operands, "weights", (len(offsets), n, k), dtype)
    if draw(st.booleans()):
        operands.declare("bias", (len(offsets), n), dtype)
    operands.place()
    weights, value = placed()
    arguments = operands["x"], weights, offsets.to(operands.device), operands["bias"]
    mode = {"batch_invariant": draw(st.booleans())}
    mode["plan"] = draw(st.sampled_from([None, *tuning.grouped_plans(*arguments, **mode)]))
    result = operands.run(
        lambda: torch_ops.grouped_linear(*arguments, **mode), new_bytes((m, n), dtype)
    )
    operands.check()

    x, bias = operands.exact("x"), operands.exact("bias") + torch.zeros(len(offsets), n)
    exact = grouped_in_float64(x, value, offsets, bias)
    magnitude = grouped_in_float64(x.abs(), value.abs(), offsets, bias.abs())
    operands.assert_right(result, exact, magnitude, dtype)


@checked(5000, guards_result=False)
def experts(draw, operands):
    (hidden, inner), dtype = (
        draw_widths(draw, 2),
        draw(FLOATS.filter(lambda each: each != torch.float16)),
    )
    tokens, count, each = draw(sizes(150)), draw(st.integers(1, 9)), draw(st.integers(1, 9))
    operands.declare("x", (tokens, hidden), dtype)
    operands.declare("routing_weights", (tokens, each), draw(FLOATS))
    first = draw_stack(draw, operands, "gate_up", (count, 2 * inner, hidden), dtype)
    second = draw_stack(draw, operands, "down", (count, hidden, inner), dtype)
    optional = {
        "gate_up_bias": (count, 2 * inner),
        "down_bias": (count, hidden),
        "residual": (tokens, hidden),
    }
    given = draw(st.lists(st.sampled_from([*optional]), unique=True))
    for name in given:
        operands.declare(name, optional[name], dtype)
    operands.place()
    stacks, values = zip(first(), second(), strict=True)
    indices = torch.randint(-1, count + 1, (tokens, each), generator=operands.random)
    options = {
        "activation": draw(st.sampled_from([None, "relu"])),
        "interleaved": draw(st.booleans()),
    }
    arguments = operands["x"], *stacks, indices.to(operands.device), operands["routing_weights"]
    result = operands.run(
        lambda: torch_ops.experts(
            *arguments, **options, **{name: operands[name] for name in given}
        ),
        new_bytes((tokens, hidden), dtype),
    )
    operands.check()

    options |= {name: operands.exact(name) for name in ("x", "routing_weights", *given)}

    def is_close(**rounding):
        exact = experts_in_float64(
            gate_up=values[0], down=values[1], indices=indices, **options, **rounding
        )
        error, size = (result.cpu() - exact).norm(), exact.norm() + exact.numel() ** 0.5
        return error <= (2 if dtype.itemsize == 2 else 64) * torch.finfo(dtype).eps * size

    # The layer rounds its gate's result, and by parts the gate's two factors too. That shows where
    # the terms cancel in the same way in every element, as with an expanded `down`.
    if not is_close():
        assert is_close(rounding=dtype) or is_close(rounding=dtype, rounds_factors=True)
        operands.notes.add("right only as the layer rounds")


@checked(2000, guards_result=False)
def grouped_linear_gradients(draw, operands):
    (n, k), dtype, m = draw_widths(draw, 2), draw(FLOATS), draw(sizes(400))
    offsets = torch.tensor(sorted(draw(st.lists(st.integers(0, m), min_size=1, max_size=9))))
    operands.terms = max(m, n)
    operands.declare("x", (m, k), dtype)
    operands.declare("upstream", (m, n), dtype)
    placed = draw_stack(draw, operands, "weights", (len(offsets), n, k), dtype)
    operands.place()
    x, (weights, value) = operands["x"].requires_grad_(), placed()
    leaves = [x] if isinstance(weights, torch_ops.PackedWeight) else [x, weights.requires_grad_()]
    result = torch_ops.grouped_linear(x, weights, offsets.to(operands.device))
    gradients = torch.autograd.grad(result, leaves, operands["upstream"])
    operands.check()

    def in_float64(change):
        wide = [change(each).requires_grad_() for each in (operands.exact("x"), value)]
        upstream = change(operands.exact("upstream"))
        return torch.autograd.grad(grouped_in_float64(*wide, offsets), wide, upstream)

    for each in zip(gradients, in_float64(torch.clone), in_float64(torch.abs), strict=False):
        operands.assert_right(*each, dtype)
