"""`pack`: the lossy formats round to nearest, and the lossless one keeps every bit."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support.oracle import assert_equal, shifted
from tests.support.packed import BY_NAME, E2M1, FEW, LOSSY, VARIANTS, in_12_bits, value_of_codes
from torch_ops import PackedWeight, pack
from torch_ops.packing import _chunks

ROUNDED = [variant for variant in LOSSY if not variant.has_wide_scales]
E4M3 = (
    torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().nan_to_num(0).unique()
)


def bits(tensor):
    return tensor.view(torch.int16)


def gaussian(*shape, device="cpu"):
    return (0.02 * torch.randn(shape, device=device)).bfloat16()


@pytest.mark.parametrize("variant", ROUNDED, ids=str)
def test_no_other_code_is_nearer(variant, device):
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        weight = (torch.randn(131, 200) * torch.rand(131, 1) + 0.1).to(device, dtype)
        packed = variant.pack(weight)
        assert (packed.shape, packed.dtype, packed.device) == (weight.shape, dtype, weight.device)
        codes, scales, zero_points = packed.to_codes()
        every_code = {
            "fp8": E4M3,
            "int8": torch.arange(-128, 128),
            "int4": torch.arange(-8, 8),
            "mxfp4": torch.arange(16),
        }[variant.format]

        def value(codes, arguments=(scales, zero_points, packed.group_size)):
            return value_of_codes(variant.format, codes, *arguments)

        ones = torch.full_like(codes, 2 if variant.format == "mxfp4" else 1, dtype=torch.int8)
        step = value(ones) - value(0 * ones)
        levels = (E2M1 if variant.format == "mxfp4" else every_code).double().sort().values
        levels = levels.to(device)
        wanted = (weight.double() - value(0 * ones)) / step
        nearest = levels[torch.bucketize(wanted, (levels[1:] + levels[:-1]) / 2)]
        error = (value(codes) - weight.double()).abs() / step
        assert (error <= (nearest - wanted).abs() + 1e-4).all()
        if variant.format.startswith("int"):
            assert error.max() <= 0.5001  # Nothing is clipped.
        assert_equal(packed.unpack(torch.float64), value(codes))


@pytest.mark.parametrize(
    ("name", "largest_code"),
    [("fp8-row", 448), ("fp8-tensor", 448), ("fp8-block", 448), ("int8-row", 127), ("int4-32", 7)],
)
def test_each_scale_is_the_smallest_that_covers_its_group(name, largest_code, dtype):
    weight = torch.randn(256, 256).to(dtype)
    scales = BY_NAME[name].pack(weight).to_codes()[1]
    rows, columns = scales.shape
    largest = weight.double().abs().view(rows, -1, columns, 256 // columns).amax(dim=(1, 3))
    assert scales.dtype == (dtype if name == "int4-32" else torch.float32)
    assert (scales.double() * largest_code >= largest).all()
    assert (scales.nextafter(0 * scales).double() * largest_code < largest).all()


def test_mxfp4_follows_ocp(device):
    values = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.5, -0.26, -5.5]
    rounded = [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -6]  # Ties go to even codes, and 7.5 saturates.
    weight = torch.tensor([values, [0] * 10], device=device) * 2.0**-20
    packed = pack(weight, "mxfp4")
    assert packed.to_codes()[1].tolist() == [[107], [0]]
    assert (packed.unpack()[0] * 2.0**20).tolist() == rounded


@pytest.mark.parametrize("variant", ROUNDED, ids=str)
def test_zeros_and_the_ends_of_the_range(variant, dtype):
    limits = torch.finfo(dtype)
    assert not variant.pack(torch.zeros(3, 70, dtype=dtype)).unpack().any()
    for size in (limits.tiny, limits.max if variant.symmetric else limits.max / 2):
        weight = torch.tensor([[size, -size, size / 2, 0]], dtype=dtype)
        error = variant.pack(weight).unpack().double() - weight.double()
        assert error.abs().max() <= 0.26 * size


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_strides_stacks_and_chunks_change_nothing(variant, device, monkeypatch):
    stack = gaussian(2, 143, 2200, device=device)
    expected = [variant.pack(matrix) for matrix in stack]
    assert expected[0].nbytes < stack[0].nbytes
    spread = torch.stack([stack[0], stack[1]], dim=-1)[..., 0]
    for other in (stack[0].t().contiguous().t(), shifted(stack[0]), spread):
        assert torch.equal(variant.pack(other)._data, expected[0]._data)
    monkeypatch.setattr(_chunks, "CHUNK_ELEMENTS", 48 * 2200)
    assert torch.equal(variant.pack(stack[0])._data, expected[0]._data)
    stacked = variant.pack(stack)
    assert_equal(stacked.unpack(), torch.stack([each.unpack() for each in expected]))


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_empty_weights(variant, device):
    for shape in [(0, 64), (5, 0), (0, 0), (0, 5, 64), (2, 0, 64)]:
        packed = variant.pack(gaussian(*shape, device=device))
        again = PackedWeight.from_codes(
            packed.format, *packed.to_codes(), dtype=packed.dtype, group_size=packed.group_size
        )
        assert packed.unpack().shape == again.shape == shape


@pytest.mark.parametrize("variant", FEW, ids=str)
def test_weights_without_values_get_the_usual_layout(variant):
    real = variant.pack(gaussian(64, 512))
    with FakeTensorMode():
        fake = variant.pack(gaussian(64, 512))
        assert fake.unpack().shape == (64, 512)
    for each in (fake, variant.pack(gaussian(64, 512, device="meta"))):
        assert (each._layout, each.nbytes, each.shape) == (real._layout, real.nbytes, real.shape)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_lossless_column_whose_last_stride_is_not_one(rows):
    column = torch.randn(2, rows).bfloat16().as_strided((rows, 1), (1, 2))
    assert torch.equal(pack(column, "lossless").unpack(), column)


def test_lossless_keeps_every_bit_pattern(device):
    patterns = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16)
    for weight in (patterns.view(512, 128), patterns[torch.randperm(2**16)].view(16, 4096)):
        assert torch.equal(bits(in_12_bits(weight).unpack()), bits(weight))
        assert torch.equal(bits(pack(weight, "lossless").unpack()), bits(weight))


def test_outliers_and_rows_of_zeros_cost_no_more_than_their_escapes(device):
    weight = gaussian(64, 4096, device=device)
    usual = pack(weight, "lossless").nbytes
    assert usual * 8 <= 12.1 * weight.numel()
    weight[:16] = 0
    weight[16:, 7] = 1e30
    weight[20, :3] = torch.tensor([torch.inf, torch.nan, -0.0])
    packed = pack(weight, "lossless")
    assert packed.nbytes == usual
    assert torch.equal(bits(packed.unpack()), bits(weight))


def test_weights_that_were_drawn_in_bfloat16_are_packed_despite_their_zeros():
    drawn = torch.randn(512, 512, dtype=torch.bfloat16)
    for weight in (drawn, torch.nn.Linear(512, 512, dtype=torch.bfloat16).weight):
        assert pack(weight, "lossless").nbytes < 0.8 * weight.nbytes


@pytest.mark.parametrize("unsuited", ["pruned", "small", "one crowded strip"])
def test_a_weight_that_does_not_suit_stays_at_16_bits(unsuited):
    weight = gaussian(8, 40) if unsuited == "small" else gaussian(2048, 256)
    if unsuited != "small":
        weight[: 16 if unsuited == "one crowded strip" else None, ::4] = 0
    packed = pack(weight, "lossless")
    assert (packed.format, packed.nbytes) == ("lossless", weight.nbytes)
    expected = weight.clone()
    weight.zero_()
    packed.unpack().zero_()
    assert_equal(packed.unpack(), expected)


@pytest.mark.parametrize("variant", FEW[1:], ids=str)
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_lossy_formats_refuse_what_is_not_finite(variant, bad, device):
    weight = gaussian(20, 100, device=device)
    weight[19, 99] = bad
    with pytest.raises(ValueError, match="pack: expected a finite weight"):
        variant.pack(weight)


@pytest.mark.parametrize(
    ("weight", "format", "options", "message"),
    [
        (gaussian(4, 64), "int3", {}, "'lossless', .* as format, got 'int3'"),
        (gaussian(64), "int4", {}, r"\[N, K\] or \[E, N, K\], got \[64\]"),
        (gaussian(4, 64).half(), "lossless", {}, "torch.bfloat16, got torch.float16"),
        (gaussian(4, 64).double(), "int8", {}, "got torch.float64"),
        (gaussian(4, 64).to_sparse(), "int8", {}, "dense tensor"),
        ([[1.0]], "int8", {}, "expected a tensor .* got list"),
        (pack(gaussian(4, 64), "int8"), "int4", {}, r"\.unpack\(\)"),
        (gaussian(4, 64), "int4", {"group_size": 48}, "multiple of 32.* got 48"),
        (gaussian(4, 64), "int4", {"group_size": 0}, "multiple of 32.* got 0"),
        (gaussian(4, 64), "fp8", {"group_size": (0, 32)}, r"got \(0, 32\)"),
        (gaussian(4, 64), "int8", {"group_size": "32"}, "got '32'"),
        (gaussian(4, 64), "mxfp4", {"group_size": 64}, "32 or None .* got 64"),
        (gaussian(4, 64), "lossless", {"group_size": 32}, "None .* got 32"),
        (gaussian(4, 64), "fp8", {"symmetric": False}, "symmetric=True for fp8"),
    ],
)
def test_bad_arguments(weight, format, options, message):
    with pytest.raises((TypeError, ValueError), match=f"pack: .*{message}"):
        pack(weight, format, **options)


def test_group_sizes():
    weight = gaussian(200, 1000)
    for format, given, reported, shape in [
        ("fp8", None, -1, (200, 1)),
        ("fp8", 128, (128, 128), (2, 8)),
        ("fp8", (1, 128), (1, 128), (200, 8)),
        ("fp8", (-1, -1), (-1, -1), (1, 1)),
        ("int8", None, -1, (200, 1)),
        ("int4", None, 128, (200, 8)),
        ("int4", 1000, -1, (200, 1)),
        ("mxfp4", None, 32, (200, 32)),
    ]:
        packed = pack(weight, format, group_size=given)
        assert (packed.group_size, packed.to_codes()[1].shape) == (reported, shape)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", FEW, ids=str)
def test_the_gpu_packs_as_the_cpu_does_in_little_memory(variant):
    weight = gaussian(14336, 4096, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    packed = variant.pack(weight)
    assert torch.cuda.max_memory_allocated() - before - packed.nbytes < 600 * 2**20
    last = weight[-128:]
    assert_equal(packed.unpack()[-128:].cpu(), variant.pack(last.cpu()).unpack())


def test_a_group_of_k_is_a_row_for_fp8_too_but_128_is_a_block():
    for k, scales in [(512, (256, 1)), (128, (2, 1))]:
        assert pack(torch.randn(256, k), "fp8", group_size=k).to_codes()[1].shape == scales


def test_symmetric_is_a_bool():
    with pytest.raises(TypeError, match="a bool as symmetric, got 'False'"):
        pack(torch.ones(4, 32), "int4", symmetric="False")
