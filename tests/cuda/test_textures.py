"""Textures and surfaces, against grid_sample and pooling in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from torch_ops import cuda, jit

pytestmark = pytest.mark.gpu

DTYPES = [torch.uint8, torch.float16, torch.float32]


def image(*shape, dtype=torch.float32):
    values = torch.rand(shape, device="cuda")
    return (values * 256).to(dtype) if dtype == torch.uint8 else values.to(dtype)


def as_sampled(data):
    return data.double() / (255 if data.dtype == torch.uint8 else 1)


def identity_grid(*sides):
    axes = [(2 * torch.arange(side, device="cuda") + 1) / side - 1 for side in sides]
    return torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1)


def area_average(data, sides):
    """With fractional coverage, which adaptive pooling lacks."""
    for dim, side in enumerate(sides, 1):
        fine = data.double().repeat_interleave(side, dim)
        data = fine.unflatten(dim, (side, -1)).mean(dim + 1)
    return data


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 9, 14), (2, 1, 5), (7, 6, 3), (3, 4, 5, 6), (5, 1, 7, 2)], ids=str
)
def test_it_samples_as_grid_sample_does(shape, dtype):
    data, dims = image(*shape, dtype=dtype), len(shape) - 1
    grid = 7 * torch.rand(*(3, 17, 45)[-dims:], dims, device="cuda") - 3.5
    for mode, padding, aligned in itertools.product(
        ["linear", "nearest"], ["zeros", "border", "reflection"], [False, True]
    ):
        result = cuda.Texture(data, filter=mode, padding=padding).sample(
            grid, align_corners=aligned
        )
        torch_mode = mode.replace("linear", "bilinear")
        expected = F.grid_sample(
            as_sampled(data)[None], grid.double()[None], torch_mode, padding, aligned
        )
        # A weight has 8 fractional bits.
        tolerance = dims / 256 if mode == "linear" else 1e-6
        assert result.dtype == torch.float32
        torch.testing.assert_close(result.double(), expected[0], atol=tolerance, rtol=0)


@pytest.mark.parametrize("side", [14, 2047, 4000, 16001, 30001, 32768])
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 0), (torch.float16, 0.5)], ids=str)
def test_the_filters_stated_precision(side, dtype, rounding):
    data = (1024 + torch.arange(side, device="cuda") % 2).to(dtype).view(1, 1, side)
    grid = F.pad(2 * torch.rand(1, 500_000, 1, device="cuda") - 1, (0, 1))
    exact = F.grid_sample(data.double()[None], grid.double()[None], "bilinear", "border", False)[0]
    error = (cuda.Texture(data, padding="border").sample(grid) - exact).abs().max()
    assert error <= (1 if side <= 2048 else 2) / 256 + rounding


def test_ties_wrapping_and_wild_coordinates():
    data = torch.tensor([[[1.0, 2, 3, 4]]], device="cuda")

    def along_x(xs, **options):
        points = torch.tensor([[x, 0.0] for x in xs], device="cuda")
        return cuda.Texture(data, **options).sample(points)[0].tolist()

    assert along_x([-1, -0.5, 0, 0.5, 1], filter="nearest") == [1, 1, 3, 3, 0]
    assert along_x([-1, 1.25, -4.25, 1000.75], padding="wrap") == [2.5, 1, 2, 4]
    wild = [1e30, -1e30, torch.inf, -torch.inf, torch.nan]
    assert along_x(wild) == [0] * 5
    assert along_x(wild, padding="border") == [4, 1, 4, 1, 1]


@pytest.mark.parametrize("sides", [(), (0,), (70_001,), (3000, 1), (2, 0), (3, 2, 33, 35)], ids=str)
def test_any_grid(sides):
    data = image(6, 8, 8)
    grid = (2 * torch.rand(2, *sides, device="cuda") - 1).movedim(0, -1)
    result = cuda.Texture(data).sample(grid)
    flat = F.grid_sample(data[None], grid.reshape(1, 1, -1, 2), align_corners=False)
    torch.testing.assert_close(result, flat.view(6, *sides), atol=2 / 256, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 16, 64), (3, 13, 7), (6, 5, 1, 10)], ids=str)
def test_each_mipmap_is_the_area_average_of_the_last(shape, dtype):
    data = image(*reversed(shape), dtype=dtype).permute(*reversed(range(len(shape))))
    texture = cuda.Texture(data, mipmaps=True, padding="border")
    extents = tuple(
        tuple(max(1, n >> i) for n in shape[1:]) for i in range(max(shape[1:]).bit_length())
    )
    channels = {1: (1,), 3: (4,), 6: (4, 2)}[shape[0]]
    anisotropy = 16 if len(shape) == 3 else 1
    described = (
        dtype,
        channels,
        extents,
        "linear",
        "border",
        True,
        dtype == torch.uint8,
        anisotropy,
    )
    assert texture.info == cuda.TextureInfo(*described)
    assert torch.equal(texture.level(0), data)
    for index, sides in enumerate(extents[1:], 1):
        level, expected = texture.level(index), area_average(texture.level(index - 1), sides)
        tolerance = {torch.uint8: 0.501, torch.float16: 5e-4, torch.float32: 1e-6}[dtype]
        torch.testing.assert_close(level.double(), expected, atol=tolerance, rtol=0)
        sampled = texture.sample(identity_grid(*sides), level=index)
        torch.testing.assert_close(sampled.double(), as_sampled(level), atol=3 / 256, rtol=0)
    texture.write(torch.zeros_like(data).cpu())
    assert not texture.level(-1).any()


@pytest.mark.parametrize(
    ("sides", "shrunk"),
    [
        ((512, 512), (64, 64)),
        ((500, 300), (62, 37)),
        ((64, 512), (64, 64)),
        ((64, 64, 64), (8, 8, 8)),
    ],
    ids=str,
)
def test_shrinking_is_antialiased(sides, shrunk):
    data, grid = image(3, *sides), identity_grid(*shrunk)
    texture, expected = (
        cuda.Texture(data, mipmaps=True, padding="border"),
        area_average(data, shrunk),
    )
    plain = F.grid_sample(data[None], grid[None], align_corners=False)[0]
    ours, theirs = ((each - expected).square().mean() for each in (texture.sample(grid), plain))
    assert 10 * torch.log10(theirs / ours) >= 10
    torch.testing.assert_close(texture.sample(identity_grid(*sides)), data, atol=0.02, rtol=0)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.int8, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(5, 70), (2, 9, 33), (3, 2, 3, 4)], ids=str)
def test_a_surface_keeps_every_bit(shape, dtype):
    surface = cuda.Surface(shape, dtype=dtype)
    assert torch.equal(surface.read(), torch.zeros(shape, dtype=dtype, device="cuda"))
    bits = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8, device="cuda")
    surface.write(bits.view(dtype)[..., 0])
    assert torch.equal(surface.read()[..., None].view(torch.uint8), bits)
    assert surface.info.dtype == dtype


def test_a_run_time_kernel_reads_a_texture_and_writes_a_surface():
    source = """
        __global__ void flip(cudaTextureObject_t from, cudaSurfaceObject_t to) {
          const int x = threadIdx.x, y = blockIdx.x;
          const float u = (x + 0.5f) / blockDim.x, v = (y + 0.5f) / gridDim.x;
          const float2 value = tex2D<float2>(from, 1 - u, v);
          surf2Dwrite(value, to, x * sizeof(value), y);
        }"""
    flip, data = jit.compile(source).flip, image(2, 5, 24)
    texture, surface = (
        cuda.Texture(data, filter="nearest"),
        cuda.Surface((2, 5, 24), dtype=torch.float32),
    )
    torch.cuda._sleep(20_000_000)
    flip(texture, surface, grid=5, block=24)
    with pytest.raises(TypeError, match=r"\(cudaTextureObject_t from\) expects a cuda.Texture"):
        flip(surface, texture, grid=5, block=24)
    with pytest.raises(ValueError, match="at most 4 channels, got 5"):
        flip(cuda.Texture(image(5, 2, 2)), surface, grid=5, block=24)
    del texture
    assert torch.equal(surface.read(), data.flip(-1))


def test_a_pitched_pinned_source_is_read_in_stream_order():
    host = cuda.fill_(cuda.empty_pitched((1, 50, 100), dtype=torch.float32, pin_memory=True), 1)
    texture, surface = cuda.Texture(host), cuda.Surface(host.shape, dtype=host.dtype)
    for write, read in [(texture.write, lambda: texture.level(0)), (surface.write, surface.read)]:
        new = image(*host.shape)
        torch.cuda._sleep(200_000_000)
        write(cuda.copy_(host, new, non_blocking=True))
        assert torch.equal(read(), new)


def test_writing_and_sampling_replay():
    data, grid = image(1, 8, 8), identity_grid(4, 4)
    texture = cuda.Texture(data, mipmaps=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        texture.write(data)
        out = texture.sample(grid)
        with pytest.raises(RuntimeError, match="Creating a Texture cannot be done while"):
            cuda.Texture(data)
    data.uniform_()
    graph.replay()
    torch.testing.assert_close(out, F.avg_pool2d(data, 2), atol=0.01, rtol=0)


def test_bad_input():
    data, grid = image(1, 4, 4), identity_grid(2, 2)
    texture = cuda.Texture(data)
    for action, error, message in [
        (lambda: cuda.Texture(data[0]), ValueError, r"expected \[C, H, W\]"),
        (lambda: cuda.Texture(data[:, :0]), ValueError, "sizes from 1"),
        (lambda: cuda.Texture(data.bfloat16()), ValueError, "got torch.bfloat16"),
        (lambda: cuda.Texture(data, filter="cubic"), ValueError, "a filter among"),
        (lambda: cuda.Texture(image(1, 1, 2**20)), RuntimeError, "Texture: .* a width from 1 to"),
        (lambda: cuda.Texture(data.clone().requires_grad_()), RuntimeError, "requires grad"),
        (lambda: texture.sample(grid.clone().requires_grad_()), RuntimeError, "requires grad"),
        (lambda: texture.sample(grid.half()), ValueError, "in torch.float16"),
        (lambda: texture.sample(grid.cpu()), ValueError, "on cpu"),
        (lambda: texture.sample(identity_grid(2, 2, 2)), ValueError, r"a grid of \[..., 2\]"),
        (lambda: texture.sample(grid, level=1), ValueError, "a level from 0 to 0"),
        (lambda: texture.level(1), IndexError, "1 levels"),
        (lambda: texture.write(data[:, 1:]), ValueError, r"expected \[1, 4, 4\]"),
        (lambda: cuda.Surface((5, 2, 2), dtype=torch.uint8), ValueError, "C <= 4"),
        (lambda: cuda.Surface((4, *[8192] * 3), dtype=torch.int32), torch.OutOfMemoryError, "Surf"),
    ]:
        with pytest.raises(error, match=message):
            action()
    assert torch.equal(texture.level(0), data)
