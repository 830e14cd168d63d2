"""`from_codes` rounds nothing, and `to_codes` gives back what it took."""

import pytest
import torch

from tests.support.oracle import assert_equal
from tests.support.packed import LOSSY, random_codes, value_of_codes
from torch_ops import PackedWeight

SHAPES = [(1, 1), (8, 2880), (137, 1376), (3, 17, 200)]
FP16_TOO_NARROW, BF16_TOO_NARROW = 1, 2


def from_codes(format, *tensors, dtype=torch.bfloat16, **options):
    return PackedWeight.from_codes(format, *tensors, dtype=dtype, **options)


def assert_round_trip(format, codes, scales, zero_points=None, **options):
    given = [codes, scales, zero_points]
    copies = [None if each is None else each.clone() for each in given]
    weight = from_codes(format, *given, **options)
    for returned, kept, copy in zip(weight.to_codes(), given, copies, strict=True):
        if copy is None:
            assert returned is None
        else:
            assert returned.dtype == copy.dtype
            assert returned.is_contiguous()
            assert_equal(returned.double(), copy.double())
            assert_equal(kept.double(), copy.double())
    value = value_of_codes(format, *given, weight.group_size)
    assert_equal(weight.unpack(torch.float64), value)
    return weight


def any_bytes(*shape, below=256, device="cpu"):
    return torch.randint(below, shape, device=device).byte()


@pytest.mark.parametrize("variant", LOSSY, ids=str)
def test_every_code_with_any_scale(variant, dtype, device):
    for shape in SHAPES:
        codes, scales, zero_points = random_codes(variant, *shape, device=device)
        if variant.format == "mxfp4":
            scales = any_bytes(*scales.shape, below=255, device=device)
        else:
            scales = torch.randn_like(scales).to(
                torch.float32 if variant.has_wide_scales else dtype
            )
        if variant.format == "fp8":
            codes = any_bytes(*shape, device=device)
            codes = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)
        elif variant.format == "int8":
            codes = any_bytes(*shape, device=device).view(torch.int8)
        options = {"dtype": dtype, "group_size": variant.group_size}
        assert_round_trip(variant.format, codes, scales, zero_points, **options)


@pytest.mark.parametrize(("format", "largest"), [("int4", 15), ("int8", 255)])
def test_zero_points_at_both_ends_in_both_conventions(format, largest, device):
    codes = any_bytes(20, 128, below=largest + 1, device=device)
    zero_points = torch.tensor([0, largest], device=device).byte().expand(20, 2)
    scales = torch.ones(20, 2, device=device)
    unsigned = assert_round_trip(format, codes, scales, zero_points)
    assert unsigned.unpack()[:, :64].min() == 0 == unsigned.unpack()[:, 64:].max()

    def signed(tensor):
        return (tensor.int() - (largest + 1) // 2).to(torch.int8)

    assert torch.equal(
        assert_round_trip(format, signed(codes), scales, signed(zero_points)), unsigned
    )
    assert torch.equal(from_codes(format, codes, scales, zero_points.int()), unsigned)
    assert_equal(assert_round_trip(format, codes, scales).unpack(), signed(codes).bfloat16())


@pytest.mark.parametrize(
    ("shape", "scale_shape", "group_size"),
    [
        ((300, 256), (), (-1, -1)),
        ((300, 256), (1,), (-1, -1)),
        ((300, 256), (300,), -1),
        ((300, 256), (300, 1), -1),
        ((300, 256), (3, 2), (128, 128)),
        ((100, 256), (1, 2), (128, 128)),
        ((300, 1376), (300, 11), (1, 128)),
        ((300, 2880), (300, 23), (1, 128)),
        ((300, 2880), (300, 30), (1, 96)),
        ((4, 300, 256), (4,), (-1, -1)),
        ((4, 300, 256), (4, 300), -1),
    ],
)
def test_groups_follow_from_the_shape_of_the_scales(shape, scale_shape, group_size):
    codes, scales = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(scale_shape)
    weight = from_codes("fp8", codes, scales)
    assert weight.group_size == group_size
    assert_equal(weight.to_codes()[1].flatten(), scales.flatten())


@pytest.mark.parametrize("k", [32, 40, 2880])
def test_mxfp4_takes_two_codes_to_a_byte_and_e8m0_scales(k):
    codes, scales = any_bytes(20, k, below=16), 120 + any_bytes(20, -(-k // 32), below=10)
    expected = assert_round_trip("mxfp4", codes, scales.view(torch.float8_e8m0fnu))
    joined = codes[:, ::2] | codes[:, 1::2] << 4
    assert torch.equal(from_codes("mxfp4", joined, scales), expected)
    assert torch.equal(from_codes("mxfp4", joined.view(torch.float4_e2m1fn_x2), scales), expected)


@pytest.mark.parametrize(
    ("dtype", "scales", "stored_in", "too_wide"),
    [
        (torch.float16, [0.5, 3], torch.float16, 0),
        (torch.float16, [0.5, 0.1], torch.float32, 0),
        (torch.float16, [2.0**-24, 1], torch.float16, 0),
        (torch.float16, [2.0**-24, 2.0**15], torch.float16, FP16_TOO_NARROW),
        (torch.float16, [0, 2.0**15], torch.float16, 0),
        (torch.bfloat16, [-0.5, 3], torch.bfloat16, 0),
        (torch.bfloat16, [2.0**-60, 2.0**60], torch.bfloat16, FP16_TOO_NARROW | BF16_TOO_NARROW),
        (torch.bfloat16, [2.0**-100, 2.0**100], torch.float32, FP16_TOO_NARROW | BF16_TOO_NARROW),
        (torch.bfloat16, [2.0**-130, 2.0**-131], torch.float32, 0),
    ],
)
def test_scales_take_16_bits_only_if_that_loses_nothing(dtype, scales, stored_in, too_wide):
    codes = torch.ones(1, 64, dtype=torch.int8)
    layout = assert_round_trip("int4", codes, torch.tensor([scales]), dtype=dtype)._contents.layout
    assert (layout.group_scale, layout.too_wide) == (stored_in, too_wide)


def test_the_scale_of_a_group_of_zeros_does_not_make_a_row_too_wide():
    def too_wide(format, zero, scales, zero_points=None):
        codes = torch.tensor([[zero] * 32 + [1] * 32], dtype=torch.uint8)
        return from_codes(format, codes, scales, zero_points)._contents.layout.too_wide

    exponents, scales = torch.tensor([[0, 127]]).byte(), torch.tensor([[2.0**-110, 1]])
    assert too_wide("mxfp4", 8, exponents) == too_wide("int4", 8, scales) == 0
    assert too_wide("int4", 3, scales, torch.tensor([[3, 0]])) == 0
    assert too_wide("mxfp4", 1, exponents) == too_wide("int4", 3, scales) == BF16_TOO_NARROW


INTEGERS, ONES = torch.zeros(4, 64, dtype=torch.int8), torch.ones(4, 2)
FP8 = INTEGERS.to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("format", "tensors", "options", "message"),
    [
        ("int4", (INTEGERS + 8, ONES), {}, "codes of signed int4 from -8 to 7, got 8 to 8"),
        ("int4", (INTEGERS.byte() + 16, ONES), {}, "from 0 to 15, got 16 to 16"),
        ("int4", (INTEGERS.byte(), ONES, -ONES.int()), {}, "zero_points .* 0 to 15, got -1"),
        ("int8", (INTEGERS, ONES, 128 * ONES.int()), {}, "zero_points .* -128 to 127, got 128"),
        ("int4", (INTEGERS, ONES, ONES), {}, "zero_points in .* got torch.float32"),
        ("int4", (INTEGERS, ONES, ONES[:, :1].int()), {}, r"zero_points of shape \[4, 2\]"),
        ("int4", (INTEGERS.int(), ONES), {}, "int4 codes in .* got torch.int32"),
        ("int4", (INTEGERS[0], ONES), {}, r"\[N, K\] or \[E, N, K\], got \[64\]"),
        ("int4", (INTEGERS, None), {}, "a tensor as int4 scales"),
        ("int4", (INTEGERS, ONES * torch.inf), {}, "finite scales"),
        ("int4", (INTEGERS, ONES.double() / 3), {}, "float32 holds exactly"),
        ("int4", (INTEGERS, ONES.to("meta")), {}, "scales on cpu, got meta"),
        ("int4", (INTEGERS, torch.ones(4, 4)), {}, r"\[4, 4\] scales for \[4, 64\] codes"),
        ("int4", (INTEGERS, torch.ones(3, 2)), {}, r"\[3, 2\] scales for \[4, 64\] codes"),
        ("int4", (INTEGERS, torch.ones(5, 4, 2)), {}, r"scales of shape \[4, 2\]"),
        ("int4", (INTEGERS, ONES), {"group_size": 64}, r"scales of shape \[4, 1\]"),
        ("int4", (INTEGERS.repeat(1, 3), ONES), {}, r"groups of \[96, 128\], so group_size"),
        ("int4", (INTEGERS, ONES), {"dtype": torch.int8}, "dtype .* got torch.int8"),
        ("fp8", ((INTEGERS - 1).view(FP8.dtype), ONES), {}, "finite fp8 codes, got NaN"),
        ("fp8", (FP8, ONES, ONES.int()), {}, "no zero_points for fp8"),
        ("mxfp4", (INTEGERS.byte(), 255 * ONES.byte()), {}, "0 to 254, got 255"),
        ("mxfp4", (INTEGERS.byte() + 16, ONES.byte()), {}, "0 to 15, got 16"),
        ("mxfp4", (INTEGERS.byte(), ONES), {}, "scales in torch.uint8"),
        ("lossless", (INTEGERS.bfloat16(), ONES), {}, "no scales"),
    ],
)
def test_bad_arguments(format, tensors, options, message):
    with pytest.raises((TypeError, ValueError), match=f"from_codes: .*{message}"):
        from_codes(format, *tensors, **options)
