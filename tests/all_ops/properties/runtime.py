"""Strided copies, textures and surfaces."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.all_ops.properties.draws import (
    FLOATS,
    checked,
    new_bytes,
    shapes,
    sizes,
)
from tests.support.guarded import Operands
from torch_ops import cuda

TEXEL_DTYPES = [torch.uint8, torch.float16, torch.float32]


def draw_elsewhere(operands, name, shape, dtype):
    """An operand in a buffer of its own: pageable, pinned or on the device."""
    place = operands.data.draw(st.sampled_from(["cpu", "pinned", operands.device]))
    other = Operands(operands.data, "cpu" if place == "pinned" else place)
    other.declare(name, shape, dtype, is_written=True)
    other.place()
    if place == "pinned" and operands.device == "cuda":
        other.buffer = other.buffer.pin_memory()
    return other


@checked(2000)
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


@checked(2000, guards_result=False)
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
