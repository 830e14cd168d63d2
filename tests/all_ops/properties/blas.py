"""gemm and the level-1 ops."""

import torch
from hypothesis import strategies as st

import torch_ops
from tests.all_ops.properties.draws import (
    FACTORS,
    FLOATS,
    LONG_K,
    ONE_IN_SIX,
    checked,
    draw_destination,
    new_bytes,
    settle,
    shapes,
    sizes,
)


@checked(6000)
def gemm(draw, operands):
    dtype, batch = draw(FLOATS), draw(st.lists(st.integers(0, 3), max_size=2))
    m, n, k = draw(sizes(140)), draw(sizes(140)), draw(sizes(520))
    if draw(ONE_IN_SIX):
        batch, m, n, k = batch[:1], draw(st.integers(1, 16)), draw(sizes(64)), draw(LONG_K)
    of_a, of_b = (
        [size if draw(st.booleans()) else 1 for size in batch][draw(st.integers(0, 2)) :]
        for _ in "ab"
    )
    shape = (*torch.broadcast_shapes(of_a, of_b), m, n)
    operands.terms = k
    operands.declare("a", (*of_a, m, k), dtype)
    operands.declare("b", (*of_b, k, n), dtype)
    written = draw_destination(draw, operands, "c", shape, dtype)
    if "c" not in operands.views and draw(st.booleans()):
        operands.declare("c", draw(st.sampled_from([(), (n,), (m, 1)])), dtype)
    operands.place()
    alpha, beta = draw(FACTORS), draw(FACTORS)
    inputs = operands["a"], operands["b"], operands["c"]
    returned = operands.run(
        lambda: torch_ops.gemm(*inputs, alpha=alpha, beta=beta, out=operands[written]),
        new_bytes(shape, dtype, written),
    )

    a, b, c = map(operands.exact, "abc")
    exact, magnitude = alpha * (a @ b) + beta * c, abs(alpha) * (a.abs() @ b.abs()) + abs(beta * c)
    operands.assert_right(settle(operands, written, returned), exact, magnitude, dtype)


@checked(6000)
def scale_and_saxpy(draw, operands):
    shape, dtype, a = draw(shapes(70_000)), draw(FLOATS), draw(FACTORS)
    name = draw(st.sampled_from(["scale", "scale_", "saxpy", "saxpy_"]))
    written = {"scale_": "x", "saxpy_": "y"}.get(name)
    for each in "xy" if "saxpy" in name else "x":
        operands.declare(each, shape, dtype, is_written=each == written)
    if draw(st.booleans()):
        operands.declare("a", draw(st.sampled_from([(), (1,)])), draw(FLOATS))
    operands.place()
    factor = a if operands["a"] is None else operands["a"]
    arguments = (
        (operands["y"], factor, operands["x"]) if "saxpy" in name else (operands["x"], factor)
    )
    returned = operands.run(
        lambda: getattr(torch_ops, name)(*arguments), new_bytes(shape, dtype, written)
    )

    a = a if operands["a"] is None else operands.exact("a").item()
    x, y = operands.exact("x"), operands.exact("y")
    operands.assert_right(
        settle(operands, written, returned), a * x + y, abs(a * x) + abs(y), dtype
    )


@checked(3000)
def dot(draw, operands):
    size, dtype = draw(sizes(300_000)), draw(FLOATS)
    out_dtype = torch.float32 if dtype.itemsize == 2 and draw(st.booleans()) else dtype
    operands.terms = size
    for name in "xy":
        operands.declare(name, (size,), dtype)
    operands.place()
    result = operands.run(
        lambda: torch_ops.dot(operands["x"], operands["y"], out_dtype=out_dtype), out_dtype.itemsize
    )
    operands.check()
    x, y = operands.exact("x"), operands.exact("y")
    operands.assert_right(result, x @ y, x.abs() @ y.abs(), out_dtype)
