"""The native operators on packed weights name a bad argument, and write nothing."""

import functools

import pytest
import torch

from tests.packing.native import (
    INT4,
    LOSSLESS,
    exact,
    ops,
    with_field,
)

BAD_ARGUMENTS = [
    (
        "format",
        lambda format: format[:-1],
        "a format of 8 ints for each weight, so 8 in all, got 7",
    ),
    ("format", with_field(0, 2), "weight in layout version 1, got version 2"),
    ("format", with_field(1, -1), r"a known format for weight, .* got \[1, -1, 64,"),
    ("format", with_field(1, 2**62), "a known format for weight, with N and K below"),
    ("format", with_field(3, 0), "a known format"),
    ("format", with_field(3, 256 + 4), "a known format"),
    ("format", with_field(4, 1), "a known format"),
    ("format", with_field(6, 48), "a known format"),
    ("format", with_field(7, 4), "a known format"),
    ("format", with_field(1, 17), "weight to have 1408 bytes for its format .* got 832"),
    ("weight", lambda weight: weight[:-1], "weight to have 832 bytes for its format .* got 831"),
    ("weight", lambda weight: weight.char(), "weight to be a vector of uint8, got int8"),
    ("weight", lambda weight: weight[None], r"a vector of uint8, got uint8 of shape \[1, 832\]"),
    ("x", lambda x: x[:, :63], "x has 63 columns but weight has 64"),
    ("x", lambda x: x.int(), "x to be float16, bfloat16, float32 or float64, got int32"),
    ("bias", lambda bias: bias[:7], r"bias of shape \[8\], got \[7\]"),
    ("bias", lambda bias: bias.float(), "bias to have x's dtype bfloat16, got float32"),
    ("activation", lambda _: "tanh", "activation to be None, .* got 'tanh'"),
    ("out_dtype", lambda _: torch.float16, "out_dtype to be bfloat16 or float32, got float16"),
    ("plan", lambda _: "fastest", "fastest"),
    ("quantize_x", lambda _: True, "quantize_x=True needs FP8 weights, but weight has another"),
]


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bad_arguments_are_named_and_nothing_is_written(device):
    weight, format, _ = exact(INT4, 8, 64, "cpu")
    x, bias, out = (
        torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in [(3, 64), 8, (3, 8)]
    )
    good = {"x": x, "weight": weight.to(device), "format": format, "bias": bias}
    for name, spoil, message in BAD_ARGUMENTS:
        for call in (ops.packed_linear, functools.partial(ops.packed_linear_out, out)):
            with pytest.raises(RuntimeError, match=f"^packed_linear: .*{message}"):
                call(**good | {name: spoil(good.get(name))})
    assert out.is_meta or out.eq(1).all()


def test_the_other_operators_name_their_bad_arguments():
    weight, format, _ = exact(LOSSLESS, 8, 64, "cpu")
    taller, taller_format, _ = exact(INT4, 9, 64, "cpu")
    x = torch.ones(3, 64)
    for op, *arguments, message in [
        ("packed_linear", x, weight.to("meta"), format, "weight on x's device cpu, got meta"),
        ("packed_linear", x, weight[:1555], format, "weight to have at least 1556 bytes"),
        ("packed_gated_linear", x, weight, weight, format, "a format .* so 16 in all, got 8"),
        (
            "packed_gated_linear",
            x,
            weight,
            taller,
            format + taller_format,
            "up_weight .* 8 rows, got 9",
        ),
        (
            "packed_linear_multi",
            x,
            [weight, taller],
            format * 2,
            [],
            r"weights\[1\] to have at least",
        ),
        (
            "packed_linear_multi",
            x,
            [weight],
            format,
            [None] * 2,
            "a bias or None for each of the 1",
        ),
        (
            "_packed_transposed_product",
            x,
            weight,
            format,
            r"grad of shape \[..., 8\], got \[3, 64\]",
        ),
        ("unpack", weight, format, torch.int8, "dtype to be float16, .* got int8"),
        ("unpack", weight, [], torch.float16, "a format of 8 ints"),
    ]:
        with pytest.raises(RuntimeError, match=f"^{op}: expected {message}"):
            getattr(ops, op)(*arguments)
