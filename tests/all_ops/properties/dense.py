"""The linear ops on dense weights."""

import math

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import torch_ops
from tests.all_ops.properties.draws import (
    FLOATS,
    checked,
    draw_destination,
    new_bytes,
    settle,
    sizes,
)
from tests.all_ops.properties.layers import draw_invariance, draw_layer, draw_mode, may_be_refused
from tests.support.oracle import ACTIVATIONS


@checked(16_000)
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


@checked(6000)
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


@checked(5000)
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


@checked(4000, guards_result=False)
def linear_gradients(draw, operands):
    """K is at most 256, so that every dtype holds the forward pass's sums."""
    operands.is_exact = True
    m, k, dtype = draw(sizes(400)), min(draw(sizes(256)), 255), draw(FLOATS)
    op = draw(st.sampled_from(["linear", "gated_linear", "linear_multi"]))
    widths = [draw(sizes(400))] * (2 if op == "gated_linear" else 1)
    widths += draw(st.lists(sizes(140), max_size=3)) if op == "linear_multi" else []
    operands.declare("x", (m, k), dtype)
    for i, n in enumerate(widths):
        operands.declare(f"weight {i}", (n, k), dtype)
        operands.declare(f"upstream {i}", (m, n), dtype)
    operands.place()

    def each_of(kind, get):
        return [get(f"{kind} {i}").detach().requires_grad_() for i in range(len(widths))]

    x, weights = operands["x"].requires_grad_(), each_of("weight", operands.__getitem__)
    mode = {"batch_invariant": draw_invariance(draw, x)}
    if op == "linear_multi":
        results = torch_ops.linear_multi(x, weights, **mode)
    else:
        results = [getattr(torch_ops, op)(x, *weights, activation="relu", **mode)]
    upstream = each_of("upstream", operands.__getitem__)[: len(results)]
    of_x, *of_weights = torch.autograd.grad(results, [x, *weights], upstream)
    operands.check()

    xs = [operands.exact("x").clone().requires_grad_() for _ in widths]
    weights = each_of("weight", operands.exact)
    results = [*map(F.linear, xs, weights)]
    if op != "linear_multi":
        results = [math.prod(results[1:], start=results[0].relu())]
    upstream = each_of("upstream", operands.exact)[: len(results)]
    torch.autograd.backward(results, upstream)
    for gradient, weight in zip(of_weights, weights, strict=True):
        operands.assert_right(gradient, weight.grad, 0, dtype)
    # Each weight's share of x's gradient may be rounded before the shares are added.
    allowed = len(xs) * torch.finfo(dtype).eps / 2 * sum(each.grad.abs() for each in xs)
    assert ((of_x.cpu() - sum(each.grad for each in xs)).abs() <= allowed).all()
