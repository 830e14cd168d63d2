"""What the properties draw from, and the list of them."""

import math

import torch
from hypothesis import strategies as st

FLOATS = st.sampled_from([torch.float16, torch.bfloat16] * 2 + [torch.float32, torch.float64])
FACTORS = st.sampled_from([1, 1, 0, -1, 2, 0.5, -1.25])
PROPERTIES = {}


def checked(cases, guards_result=True):
    """So many run under --long. Some slower paths' temporaries take the place of the result."""

    def register(function):
        PROPERTIES[function.__name__] = function, cases, guards_result
        return function

    return register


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


def shapes(most):
    small = st.lists(st.sampled_from([1, 2, 3, 8, 16, 17, 0]), max_size=4)
    return st.one_of(st.tuples(sizes(most)), st.tuples(sizes(70), sizes(520)), small.map(tuple))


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
