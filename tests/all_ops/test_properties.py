"""Every tensor op against float64, over shapes, dtypes, strides, offsets and options.

The cases follow from --seed and from the test files that are collected, since Hypothesis borrows
constants from imported modules. With --long there are 36,400 on the GPU.
"""

import collections
import contextlib
import math
import os
from types import SimpleNamespace

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import torch_ops
from tests.support.attention_oracle import HEAD_SIZES, Case
from tests.support.experts_oracle import experts_in_float64, grouped_in_float64
from tests.support.guarded import Operands
from tests.support.norm_oracle import assert_rms_norm_right
from tests.support.oracle import ACTIVATIONS
from tests.support.packed import VARIANTS, exact_weight
from torch_ops import cuda, sparse, tuning

SHARDS = 8  # For pytest-xdist to spread.
FLOATS = st.sampled_from([torch.float16, torch.bfloat16] * 2 + [torch.float32, torch.float64])
FACTORS = st.sampled_from([1, 1, 0, -1, 2, 0.5, -1.25])
TEXEL_DTYPES = [torch.uint8, torch.float16, torch.float32]
PROPERTIES = {}
# The temporaries of the last three's slower paths may take the result's place.
PARTLY_GUARDED = {
    "sparse_values_gradient",
    "textures_and_surfaces",
    "rms_norm",
    "decode_attention",
    "experts",
}


def checked(cases):
    return lambda function: PROPERTIES.setdefault(function.__name__, (function, cases))


def sizes(most):
    """Tiny, anything, or around the edge of a tile."""
    units = st.sampled_from([unit for unit in (8, 16, 64, 128, 256) if unit <= most])
    edges = units.flatmap(lambda unit: st.integers(1, most // unit).map(lambda n: n * unit))
    beside = st.builds(int.__add__, edges, st.sampled_from([-1, 1, 4]))
    return st.one_of(edges, st.integers(1, most), beside, st.integers(0, 9))


# cuBLASLt splits a long K among its blocks. The second kind leaves a few terms beyond whole blocks.
LONG_K = st.one_of(
    st.integers(525, 4096).map((8).__mul__),
    st.integers(66, 511).map(lambda blocks: 64 * blocks + 8),
    st.integers(4200, 32768),
)
ONE_IN_SIX = st.sampled_from([False] * 5 + [True])


def draw_layer(draw):
    """x's shape, and N."""
    if draw(ONE_IN_SIX):
        return (draw(st.integers(1, 16)), draw(LONG_K)), draw(sizes(96))
    batch = draw(st.sampled_from([(), (), (), (2,), (1, 3), None]))
    m, n = draw(sizes(300)) // math.prod(batch or ()), draw(sizes(600))
    k = draw(
        sizes(max(64, min(4200, 12_000_000 // (max(m * math.prod(batch or ()), 32) * max(n, 1)))))
    )
    return ((k,) if batch is None else (*batch, m, k)), n


ANY_PLAN = st.builds(
    "sm90_{}x{}x{}_cluster{}x{}_split{}_{}".format,
    st.integers(1, 16).map((8).__mul__),
    st.sampled_from([8, 16, 24, 32, 40, 64, 104, 128, 256]),
    st.sampled_from([64, 128, 256, 512]),
    *[st.integers(1, 2)] * 2,
    st.sampled_from([1, 1, 2, 3, 4, 8]),
    st.sampled_from(["half", "full"]),
)


def draw_invariance(draw, x):
    is_hopper = x.is_cuda and torch.cuda.get_device_capability() == (9, 0)
    is_own = is_hopper and x.dtype.itemsize == 2 and not os.environ.get("TORCH_OPS_DISABLE_SM90")
    return draw(st.sampled_from([False, False, True])) and (is_own or x.is_cpu)


def draw_mode(operands, x, weight, *arguments, **options):
    """The planner's choice, one of the listed plans, or any well-formed one that is accepted."""
    draw = operands.data.draw
    choice, index, unlisted = draw(st.integers(0, 3)), draw(st.integers(0, 999)), draw(ANY_PLAN)
    mode = {"batch_invariant": draw_invariance(draw, x)}
    is_dense = not isinstance(weight, torch_ops.PackedWeight)
    is_long = x.is_cuda and x.shape[-1] >= 4200
    if is_dense and is_long and choice != 3 and not mode["batch_invariant"]:
        listed = tuning.plans(x, weight, *arguments, **options)
        plans = [plan for plan in listed if plan.startswith("cublaslt")] or ["cublaslt"]
        return mode | {"plan": plans[index % len(plans)]}
    if choice == 2 and (plans := tuning.plans(x, weight, *arguments, **options, **mode)):
        mode["plan"] = plans[index % len(plans)]
    if choice == 3 and x.is_cuda:
        try:
            tuning.explain(x, weight, *arguments, **options, **mode, plan=unlisted)
        except RuntimeError as error:
            if "cannot run" not in str(error):
                raise
        else:
            mode["plan"] = unlisted
            operands.notes.add("unlisted plan")
    return mode


@contextlib.contextmanager
def may_be_refused(operands, mode, if_given):
    """An algorithm of cuBLASLt's may not suit an argument that `tuning.plans` cannot be told of."""
    try:
        yield
    except RuntimeError as error:
        is_named = mode.get("plan", "").startswith("cublaslt_")
        if not (if_given and is_named and "cannot run" in str(error)):
            raise
        operands.check()
        operands.notes.add("refused")


def draw_destination(draw, operands, term, shape, dtype):
    """Declares the optional added term and the output, which may be one. Returns the latter."""
    written = draw(st.sampled_from(["out", "out", term, None]))
    if written == term or draw(st.booleans()):
        operands.declare(term, shape, dtype, is_written=written == term)
    if written == "out":
        operands.declare("out", shape, dtype, is_read=False, is_written=True)
    return written


def new_bytes(shape, dtype, written=None):
    return 0 if written else math.prod(shape) * dtype.itemsize


def settle(operands, written, returned):
    in_place = operands.check(written)
    return in_place if written else returned


@checked(7200)
def linear(draw, operands):
    (shape, n), dtype = draw_layer(draw), draw(FLOATS)
    operands.terms = shape[-1]
    out_dtype = torch.float32 if dtype.itemsize == 2 and draw(st.integers(0, 3)) == 3 else dtype
    activation = draw(st.sampled_from([None, *ACTIVATIONS]))
    operands.declare("x", shape, dtype)
    operands.declare("weight", (n, shape[-1]), dtype)
    if draw(st.booleans()):
        operands.declare("bias", (n,), dtype)
    written = draw_destination(draw, operands, "residual", (*shape[:-1], n), out_dtype)
    operands.place()
    arguments = operands["x"], operands["weight"], operands["bias"]
    options = {"activation": activation, "residual": operands["residual"], "out_dtype": out_dtype}
    mode = draw_mode(operands, *arguments, **options)
    with may_be_refused(operands, mode, if_given=written):
        returned = operands.run(
            lambda: torch_ops.linear(*arguments, **options, **mode, out=operands[written]),
            new_bytes((*shape[:-1], n), out_dtype, written),
        )
    if "refused" in operands.notes:
        return

    x, weight, bias, residual = map(operands.exact, ("x", "weight", "bias", "residual"))
    exact = ACTIVATIONS[activation](x @ weight.T + bias) + residual
    magnitude = x.abs() @ weight.abs().T + abs(bias) + abs(residual)
    is_smooth = activation not in (None, "relu")
    operands.assert_right(
        settle(operands, written, returned), exact, magnitude, out_dtype, is_smooth=is_smooth
    )


@checked(2400)
def packed_linear(draw, operands):
    (shape, n), dtype = draw_layer(draw), draw(FLOATS)
    variant = draw(st.sampled_from([each for each in VARIANTS if each.takes(dtype)]))
    shape, n = (*shape[:-1], max(shape[-1], 1)), max(n, 1)
    operands.terms = shape[-1]
    out_dtype = torch.float32 if dtype.itemsize == 2 and draw(st.booleans()) else dtype
    activation = draw(st.sampled_from([None, "relu"]))
    operands.declare("x", shape, dtype)
    if draw(st.booleans()):
        operands.declare("bias", (n,), dtype)
    written = draw_destination(draw, operands, "residual", (*shape[:-1], n), out_dtype)
    operands.place()
    torch.manual_seed(operands.random.initial_seed())
    weight, value = exact_weight(variant, n, shape[-1], dtype=dtype, device=operands.device)
    arguments = operands["x"], weight, operands["bias"]
    options = {"activation": activation, "residual": operands["residual"], "out_dtype": out_dtype}
    mode = draw_mode(operands, *arguments, **options)
    returned = operands.run(
        lambda: torch_ops.linear(*arguments, **options, **mode, out=operands[written]),
        new_bytes((*shape[:-1], n), out_dtype, written),
    )

    (x, bias, residual), value = map(operands.exact, ("x", "bias", "residual")), value.cpu()
    exact = ACTIVATIONS[activation](x @ value.T + bias) + residual
    magnitude = x.abs() @ value.abs().T + abs(bias) + abs(residual)
    operands.assert_right(settle(operands, written, returned), exact, magnitude, out_dtype)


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


@checked(2400)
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


@checked(2400)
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

    exact = {name: operands.exact(name) for name in ("x", "routing_weights", *given)}
    exact = experts_in_float64(
        gate_up=values[0], down=values[1], indices=indices, **exact, **options
    )
    # The layer rounds its gate's result, and by parts the gate's two factors too.
    error, size = (result.cpu() - exact).norm(), exact.norm() + exact.numel() ** 0.5
    assert error <= (2 if dtype.itemsize == 2 else 64) * torch.finfo(dtype).eps * size


@checked(2400)
def gated_linear(draw, operands):
    (shape, n), dtype = draw_layer(draw), draw(FLOATS)
    operands.terms = shape[-1]
    activation = draw(st.sampled_from(["relu", *ACTIVATIONS]))
    for name, of in {"x": shape, "gate": (n, shape[-1]), "up": (n, shape[-1])}.items():
        operands.declare(name, of, dtype)
    operands.place()
    x, gate, up = operands["x"], operands["gate"], operands["up"]
    mode = draw_mode(operands, x, gate, up_weight=up, activation=activation)
    result = operands.run(
        lambda: torch_ops.gated_linear(x, gate, up, activation=activation, **mode),
        new_bytes((*shape[:-1], n), dtype),
    )
    operands.check()

    x, gate, up = map(operands.exact, ("x", "gate", "up"))
    gates, ups = x @ gate.T, x @ up.T
    magnitude = (x.abs() @ gate.abs().T) * ups.abs() + gates.abs() * (x.abs() @ up.abs().T)
    exact = ACTIVATIONS[activation](gates) * ups
    operands.assert_right(
        result, exact, magnitude, dtype, is_smooth=activation not in (None, "relu")
    )


@checked(2000)
def linear_multi(draw, operands):
    (shape, n), dtype = draw_layer(draw), draw(FLOATS)
    operands.terms = shape[-1]
    widths = [n, *draw(st.lists(sizes(140), max_size=5))]
    operands.declare("x", shape, dtype)
    for i, width in enumerate(widths):
        operands.declare(f"weight {i}", (width, shape[-1]), dtype)
        if draw(st.booleans()):
            operands.declare(f"bias {i}", (width,), dtype)
    operands.place()
    weights, biases = (
        [operands[f"{of} {i}"] for i in range(len(widths))] for of in ("weight", "bias")
    )
    mode = draw_mode(operands, operands["x"], weights) if any(widths) else {}
    # Plans are listed for the first launch, and the float32 kernel may refuse the second's layouts.
    if dtype is torch.float32 and len(weights) > 4 and mode.get("plan", "").startswith("sm90"):
        del mode["plan"]
    with may_be_refused(operands, mode, if_given=any(bias is not None for bias in biases)):
        results = operands.run(
            lambda: torch_ops.linear_multi(operands["x"], weights, biases, **mode),
            *(new_bytes((*shape[:-1], width), dtype) for width in widths),
        )
    if "refused" in operands.notes:
        return
    operands.check()

    assert len(results) == len(widths)
    for i, result in enumerate(results):
        x, weight, bias = map(operands.exact, ("x", f"weight {i}", f"bias {i}"))
        operands.assert_right(
            result, x @ weight.T + bias, x.abs() @ weight.abs().T + abs(bias), dtype
        )


@checked(3200)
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


def shapes(most):
    small = st.lists(st.sampled_from([1, 2, 3, 8, 16, 17, 0]), max_size=4)
    return st.one_of(st.tuples(sizes(most)), st.tuples(sizes(70), sizes(520)), small.map(tuple))


@checked(3200)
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


@checked(1600)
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


@checked(1600)
def rms_norm(draw, operands):
    shape, dtype = draw(shapes(20_000).filter(len)), draw(FLOATS)
    operands.declare("x", shape, dtype)
    if draw(st.integers(0, 3)) < 3:
        operands.declare("weight", shape[-1:], draw(FLOATS) if draw(ONE_IN_SIX) else dtype)
    if draw(st.booleans()):
        operands.declare("residual", shape, dtype)
    operands.place()
    arguments = operands["x"], operands["weight"], draw(st.sampled_from([1e-6, 0.5, None]))
    options = {"weight_offset": draw(FACTORS), "residual": operands["residual"]}
    result = operands.run(
        lambda: torch_ops.rms_norm(*arguments, **options), new_bytes(shape, dtype)
    )
    operands.check()
    assert_rms_norm_right(*arguments, **options, result=result)


@checked(1600)
def decode_attention(draw, operands):
    batch, kv_heads, group = draw(st.integers(0, 5)), draw(st.integers(1, 3)), draw(sizes(20))
    size = draw(sizes(80) if draw(ONE_IN_SIX) else st.sampled_from(HEAD_SIZES))
    capacity, dtype = draw(sizes(3000 // max(batch * kv_heads, 1))), draw(FLOATS)
    shape = batch, kv_heads * group, size
    operands.declare("q", shape, dtype)
    for name in ("keys", "values"):
        operands.declare(name, (batch, kv_heads, capacity, size), dtype)
    if draw(st.booleans()):
        operands.declare("sinks", shape[1:2], draw(FLOATS))
    operands.place()
    lengths = torch.tensor(
        [capacity - draw(st.integers(-1, capacity + 1)) for _ in range(batch)],
        dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        device=operands.device,
    )
    arguments = operands["q"], operands["keys"], operands["values"], lengths
    options = {
        "scale": draw(st.one_of(st.none(), FACTORS)),
        "window": draw(st.one_of(st.none(), st.integers(1, capacity + 1))),
        "sinks": operands["sinks"],
    }
    result = operands.run(
        lambda: torch_ops.decode_attention(*arguments, **options), new_bytes(shape, dtype)
    )
    operands.check()
    Case(*arguments, options).check(result)


def draw_matrix(draw, operands):
    """The matrix, and on the CPU its entries' rows, columns and values."""
    dtype = draw(st.one_of(FLOATS, st.sampled_from([torch.complex64, torch.complex128])))
    runs = draw(
        st.lists(
            st.tuples(st.sampled_from([3, 0, 1, 9, 40, 128, 129, 2000]), sizes(900)), max_size=4
        )
    )
    lengths = [length for length, rows in runs for _ in range(min(rows, 4000 // max(length, 1)))]
    columns = draw(st.one_of(st.integers(1, 3000), st.just(70_001)))
    starts = (
        torch.tensor([0, *lengths]).cumsum(0).to(draw(st.sampled_from([torch.int32, torch.int64])))
    )
    rows = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths, dtype=torch.int64))
    # Steps of a prime repeat no column until a row has them all, so cuSPARSE gets its turn.
    firsts = torch.randint(columns, (len(lengths),), generator=operands.random)
    indices = (firsts[rows] + 7919 * torch.arange(len(rows))) % columns
    values = operands.values(indices.shape, dtype)
    given = (each.to(operands.device) for each in (starts, indices.to(starts.dtype), values))
    return sparse.CsrMatrix(*given, (len(lengths), columns)), rows, indices, values


@checked(3200)
def sparse_products(draw, operands):
    a, rows, indices, values = draw_matrix(draw, operands)
    dtype, columns = a.dtype, a.shape[1]
    view = draw(st.sampled_from(["plain", "plain", "T", "H"]))
    if view != "plain":
        a, rows, indices, values = (
            getattr(a, view).prepare(),  # Now, or its temporaries would soil the result's guards.
            indices,
            rows,
            values.conj() if view == "H" else values,
        )

    width = draw(st.one_of(st.just(()), st.tuples(sizes(72 if columns <= 3000 else 8))))
    operands.declare("x", (a.shape[1], *width), dtype)
    written = draw_destination(draw, operands, "y", (a.shape[0], *width), dtype)
    operands.place()
    alpha, beta = draw(FACTORS) * (1j if dtype.is_complex else 1), draw(FACTORS)
    backend = draw(st.sampled_from(["auto", "auto", "cusparse"][: 2 + (operands.device == "cuda")]))
    multiply = sparse.spmm if width else sparse.spmv
    options = {"alpha": alpha, "beta": beta, "backend": backend, "out": operands[written]}
    returned = operands.run(
        lambda: multiply(a, operands["x"], operands["y"], **options),
        new_bytes((a.shape[0], *width), dtype, written),
    )

    x, y = operands.exact("x"), operands.exact("y")
    terms = alpha * x[indices] * values.to(x.dtype).view(-1, *[1] * len(width))
    exact, magnitude = (
        each.new_zeros(a.shape[0], *width).index_add_(0, rows, each)
        for each in (terms, terms.abs())
    )
    operands.terms = 2 * int(rows.bincount(minlength=1).max())
    magnitude = magnitude + abs(beta * y)
    operands.assert_right(settle(operands, written, returned), exact + beta * y, magnitude, dtype)


@checked(800)
def sparse_values_gradient(draw, operands):
    a, rows, indices, values = draw_matrix(draw, operands)
    operands.terms = draw(sizes(72 if a.shape[1] <= 3000 else 8))
    for name, side in zip(("upstream", "x"), a.shape, strict=True):
        operands.declare(name, (side, operands.terms), a.dtype)
    operands.place()
    leaf = values.to(operands.device).requires_grad_()
    (a.update_values_(leaf) @ operands["x"]).backward(operands["upstream"])
    operands.check()
    operands.notes.add("result outside its guards")  # Autograd allocates it.

    terms = operands.exact("upstream")[rows] * operands.exact("x")[indices].conj()
    operands.assert_right(leaf.grad, terms.sum(1), 2 * terms.abs().sum(1), a.dtype)


def draw_elsewhere(operands, name, shape, dtype):
    """An operand in a buffer of its own: pageable, pinned or on the device."""
    place = operands.data.draw(st.sampled_from(["cpu", "pinned", operands.device]))
    other = Operands(operands.data, "cpu" if place == "pinned" else place)
    other.declare(name, shape, dtype, is_written=True)
    other.place()
    if place == "pinned" and operands.device == "cuda":
        other.buffer = other.buffer.pin_memory()
    return other


@checked(1200)
def copy_and_fill(draw, operands):
    shape, non_blocking = draw(shapes(5000)), draw(st.booleans())
    dtype = draw(st.one_of(FLOATS, st.sampled_from([torch.int8, torch.complex128])))
    operands.declare("device", shape, dtype, is_written=True)
    operands.place()
    sides = [(operands, "device"), (draw_elsewhere(operands, "other", shape, dtype), "other")]
    (to, to_name), (source, source_name) = draw(st.permutations(sides))
    expected = source.exact(source_name)
    if draw(st.integers(0, 3)) == 3:
        cuda.fill_(to[to_name], 3, non_blocking)
        expected = torch.full_like(expected, 3)
    else:
        cuda.copy_(to[to_name], source[source_name], non_blocking)
    if non_blocking and operands.device == "cuda":
        torch.cuda.synchronize()
    source.check()
    assert torch.equal(to.check(to_name), expected.to(dtype))


@checked(1200)
def textures_and_surfaces(draw, operands):
    if operands.device == "cpu":
        pytest.skip("they exist only on a GPU")
    dims, dtype = draw(st.integers(2, 3)), draw(st.sampled_from(TEXEL_DTYPES))
    shape = draw(st.integers(1, 9)), *(draw(st.integers(1, 140 // dims)) for _ in range(dims))
    source = draw_elsewhere(operands, "data", shape, dtype)
    data = source.exact("data")
    points = draw(st.lists(sizes(40), min_size=1, max_size=3))
    operands.is_exact = False  # Integers would be the edges alone.
    operands.declare("grid", (*points, dims), torch.float32)
    operands.place()
    padding = draw(st.sampled_from(["zeros", "border", "reflection"]))
    texture = cuda.Texture(source["data"], padding=padding, mipmaps=draw(st.booleans()))
    aligned = draw(st.booleans())
    result = operands.run(
        lambda: texture.sample(operands["grid"], align_corners=aligned, level=0),
        new_bytes((shape[0], *points), torch.float32) * operands["grid"].is_contiguous(),
    )
    surface = cuda.Surface(source["data"][:4].shape, dtype=dtype)
    surface.write(source["data"][:4])
    assert torch.equal(surface.read().cpu().double(), data[:4])
    assert torch.equal(texture.level(0).cpu().double(), data)
    operands.check()
    source.check()
    if not operands["grid"].is_contiguous():  # Its copy would take the result's place.
        operands.notes.add("result outside its guards")

    data = data / (255 if dtype == torch.uint8 else 1)
    grid = operands.exact("grid").reshape(*[1] * dims, math.prod(points), dims)
    exact = F.grid_sample(data[None], grid, "bilinear", padding, aligned).view(shape[0], *points)
    spread = data.max().clamp(min=0) - data.min().clamp(max=0)  # The padding may be 0.
    torch.testing.assert_close(
        result.cpu().double(), exact, atol=dims / 256 * spread.item(), rtol=0
    )


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("name", PROPERTIES)
def test_property(name, shard, device, pytestconfig, record_property):
    function, cases = PROPERTIES[name]
    cases //= SHARDS * (1 if pytestconfig.getoption("--long") else 16)
    counts = collections.Counter()

    @hypothesis.seed(SHARDS * pytestconfig.getoption("--seed") + shard)
    @hypothesis.settings(
        max_examples=cases,
        print_blob=True,
        deadline=None,
        database=None,
        phases=["generate"] if device == "cuda" else ["generate", "shrink"],  # A fault lingers.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        function(data.draw, operands := Operands(data, device))
        counts.update(["cases", *operands.notes])

    run()
    for each in counts.items():
        record_property(*each)
    assert counts["cases"] >= cases
    if name not in PARTLY_GUARDED:
        # Under --long this leaves 20,000 cases that were computed between guards.
        assert counts["result outside its guards"] + counts["refused"] <= max(cases // 6, 10)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [-1, 100, 512])
def test_a_write_beside_a_new_result_is_seen(offset):
    def stray():
        result = torch.zeros(100, dtype=torch.uint8, device="cuda")
        byte = {"shape": (1,), "typestr": "|u1", "data": (result.data_ptr() + offset, False)}
        torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=byte | {"version": 2}), device="cuda"
        ).zero_()
        return result

    torch.cuda.empty_cache()
    with pytest.raises(AssertionError, match="guard was written"):
        Operands(SimpleNamespace(draw=lambda *_, **__: 0), "cuda").run(stray, 100)
