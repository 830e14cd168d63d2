"""Sparse patterns aimed at the tiles' edges, and SciPy's answer for them."""

import functools

import numpy as np
import pytest
import scipy.sparse
import torch

from tests.support.oracle import assert_equal
from torch_ops.sparse import CsrMatrix, spmm, spmv

DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
BACKENDS = [
    pytest.param(("cpu", "auto"), id="cpu"),
    pytest.param(("cuda", "auto"), id="native", marks=pytest.mark.gpu),
    pytest.param(("cuda", "cusparse"), id="cusparse", marks=pytest.mark.gpu),
]
TILE, SHORT_ROW = 896, 128

# The rows' lengths and the number of columns.
PATTERNS = {
    "no rows": lambda rng: ([], 5),
    "no columns": lambda rng: ([0] * 3, 0),
    "no entries": lambda rng: ([0] * 2000, 7),
    "one entry": lambda rng: ([1], 1),
    "even rows": lambda rng: ([5] * 700, 700),
    "every lane count": lambda rng: (
        [n for n in (1, 6, 13, 27, 55, 111, 128) for _ in range(2000 // n)],
        300,
    ),
    "mostly empty": lambda rng: ((rng.random(9000) < 0.02) * 3, 50),
    "power law": lambda rng: (rng.zipf(1.6, 1500).clip(max=4000) - 1, 5000),
    "around a short row": lambda rng: (rng.integers(SHORT_ROW - 2, SHORT_ROW + 3, 90), 400),
    "around a tile": lambda rng: (
        [TILE - 1, TILE, 0, TILE - 3, TILE + 1, 2 * TILE - 1, TILE],
        2000,
    ),
    "fullest tile": lambda rng: ([0] * (TILE - SHORT_ROW) + [SHORT_ROW, 5 * TILE], 5000),
    "huge rows at the ends": lambda rng: ([70_000, 0, 3, 0, 66_000], 70_000),
    "wide columns": lambda rng: (rng.integers(0, 20, 400), 200_000),
    "scattered, of every length": lambda rng: (
        [*(rng.zipf(1.6, 500).clip(max=3000) - 1), *[0] * 2000, 9],
        300_000,
    ),
    "one column": lambda rng: ([1] * 3000, 1),
}


def ternary_array(rng, shape, is_complex):
    values = rng.integers(-1, 2, shape).astype(np.float64)
    return values + 1j * rng.integers(-1, 2, shape) if is_complex else values


def make_pattern(name, dtype, repeats=False):
    """With values from {-1, 0, 1}, so that every sum is exact. The columns are not sorted."""
    rng = np.random.default_rng(0)
    lengths, columns = PATTERNS[name](rng)
    starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    rows = [rng.choice(columns, length, replace=repeats) for length in lengths if length]
    indices = np.concatenate([np.zeros(0, np.int64), *rows])
    values = ternary_array(rng, len(indices), dtype.is_complex)
    return scipy.sparse.csr_array((values, indices, starts), (len(lengths), columns))


@functools.cache
def popular_pattern():
    """Just large enough for a table of popular columns, which have half of its entries."""
    rng, entries, columns = np.random.default_rng(0), 2**23 + 5, 1_000_003
    starts = np.cumsum([0, *rng.zipf(1.7, 500_000).clip(max=20_000) - 1])
    starts = np.append(starts[starts < entries], entries)
    indices = (rng.random(entries) ** 7 * columns).astype(np.int64) * 7919 % columns
    arrays = (ternary_array(rng, entries, False), indices, starts)
    return scipy.sparse.csr_array(arrays, (len(starts) - 1, columns))


def to_numpy(tensor):
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to("cpu", wide).resolve_conj().resolve_neg().numpy()


def dense(shape, matrix):
    rng = np.random.default_rng(int(torch.randint(2**31, ())))
    values = ternary_array(rng, shape, matrix.dtype.is_complex)
    return torch.from_numpy(values).to(matrix.device, matrix.dtype)


def assert_product_exact(matrix, reference, x, y=None, alpha=1, beta=1, out=None, **options):
    """Both forms give SciPy's float64 result, rounded once, in every element."""
    exact = alpha * (reference @ to_numpy(x)) + (0 if y is None else beta * to_numpy(y))
    expected = torch.from_numpy(exact).to(x.device, x.dtype)
    multiply = spmv if x.dim() == 1 else spmm
    torch.full_like(expected, torch.nan)  # Poisons what the allocator hands out next.
    result = multiply(matrix, x, y, alpha=alpha, beta=beta, **options)
    out = torch.full_like(expected, torch.nan) if out is None else out
    assert multiply(matrix, x, y, alpha=alpha, beta=beta, out=out, **options) is out
    for each in (result, out):
        if not torch.equal(each, expected):
            assert_equal(each, expected, f"{matrix} {x.shape} {x.stride()} {alpha} {beta}")


def load(name, dtype, device, repeats=False):
    reference = make_pattern(name, dtype, repeats)
    return CsrMatrix.from_scipy(reference, dtype=dtype, device=device), reference
