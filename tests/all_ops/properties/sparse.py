"""Sparse products, and their gradient."""

import torch
from hypothesis import strategies as st

from tests.all_ops.properties.draws import (
    FACTORS,
    FLOATS,
    checked,
    draw_destination,
    new_bytes,
    settle,
    sizes,
)
from torch_ops import sparse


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


@checked(5000)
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


@checked(1000, guards_result=False)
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
