"""Packed weights of every format whose values are known exactly."""

from typing import NamedTuple

import torch

from tests.support.oracle import assert_equal, gated_in_float64, poison, rounded_once, ternary
from torch_ops import _C, PackedWeight, gated_linear, linear, linear_multi, pack
from torch_ops.packing import _lossless
from torch_ops.packing._contents import Contents
from torch_ops.packing._scheme import Scheme

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E2M1 = torch.cat([E2M1, -E2M1])


class Variant(NamedTuple):
    name: str
    format: str
    group_size: int | tuple[int, int] | None = None
    symmetric: bool = True
    # int4's scales are stored in float32 if the weight's dtype cannot hold them.
    has_wide_scales: bool = False

    def __str__(self):
        return self.name

    def takes(self, dtype):
        return self.format != "lossless" or dtype != torch.float16

    def pack(self, weight):
        return pack(weight, self.format, group_size=self.group_size, symmetric=self.symmetric)


VARIANTS = [
    Variant("lossless", "lossless"),
    Variant("fp8-row", "fp8", -1),
    Variant("fp8-tensor", "fp8", (-1, -1)),
    Variant("fp8-block", "fp8", (128, 128)),
    Variant("int8-row", "int8", -1),
    Variant("int8-row-zeros", "int8", -1, symmetric=False),
    Variant("int8-128", "int8", 128),
    Variant("int8-32-zeros", "int8", 32, symmetric=False),
    Variant("int4-32", "int4", 32),
    Variant("int4-64-zeros", "int4", 64, symmetric=False),
    Variant("int4-96", "int4", 96),
    Variant("int4-128", "int4", 128),
    Variant("int4-128-zeros", "int4", 128, symmetric=False),
    Variant("int4-row", "int4", -1),
    Variant("int4-row-zeros", "int4", -1, symmetric=False),
    Variant("int4-64-wide", "int4", 64, has_wide_scales=True),
    Variant("int4-32-zeros-wide", "int4", 32, symmetric=False, has_wide_scales=True),
    Variant("mxfp4", "mxfp4", 32),
]
LOSSY = VARIANTS[1:]
BY_NAME = {variant.name: variant for variant in VARIANTS}
# For tests in which only the kind of storage matters.
FEW = [BY_NAME[name] for name in ("lossless", "fp8-block", "int8-row", "int4-64-zeros", "mxfp4")]
FLOAT8 = [BY_NAME["fp8-row"], BY_NAME["fp8-block"]]
# One for each decoder of the Hopper kernel, with groups of every size between them.
DECODERS = [
    *(BY_NAME["lossless"], *FLOAT8, BY_NAME["int8-row"], BY_NAME["int8-32-zeros"]),
    *(BY_NAME[f"int4-{name}"] for name in ("128", "64-zeros", "row-zeros", "64-wide")),
    BY_NAME["mxfp4"],
]
ROW_CASES = [
    (index, variant, dtype)
    for index, row in enumerate(_C.KERNELS)
    for variant in (FLOAT8 if row.quantizes_x else DECODERS)
    for dtype in (torch.float16, torch.bfloat16)
    if row.is_packed and not row.is_grouped and variant.takes(dtype)
]


def in_12_bits(weight):
    """Lossless, however small or unsuited the weight is, where `pack` might leave it at 16."""
    data, layout = _lossless.encode_with_bases(weight, _lossless.choose_bases(weight)[0])
    return PackedWeight(Contents(data, layout, Scheme("lossless"), weight.dtype))


def value_of_codes(format, codes, scales, zero_points=None, group_size=None):
    """What `from_codes`' arguments mean, in float64. `group_size` is a PackedWeight's."""
    if format == "lossless":
        return codes.double()
    n, k = codes.shape[-2:]
    rows, columns = group_size if isinstance(group_size, tuple) else (1, group_size)

    def for_each_element(tensor):
        row = torch.arange(n, device=codes.device) // (rows if rows > 0 else n + 1)
        column = torch.arange(k, device=codes.device) // (columns if columns > 0 else k + 1)
        return tensor[..., row, :][..., column]

    if format == "mxfp4":
        powers = torch.tensor([2.0 ** (each - 127) for each in range(255)], dtype=torch.float64)
        scales = powers.to(codes.device)[scales.view(torch.uint8).long()]
        return E2M1.to(codes.device)[codes.long()] * for_each_element(scales)
    if zero_points is not None:
        zero = for_each_element(zero_points.double())
    else:
        zero = {"int4": 8, "int8": 128}[format] if codes.dtype == torch.uint8 else 0
    return (codes.double() - zero) * for_each_element(scales.double())


def value_of(weight):
    """Through `to_codes`, so for a lossy weight without the native decoder."""
    return value_of_codes(weight.format, *weight.to_codes(), weight.group_size)


def random_codes(variant, *shape, device="cpu"):
    """Codes, scales and zero points of a lossy weight: multiples of 1/4, of at most 32."""

    def integers(low, high, size=shape, dtype=torch.int8):
        return torch.randint(low, high + 1, size, device=device).to(dtype)

    group = variant.group_size if isinstance(variant.group_size, tuple) else (1, variant.group_size)
    counts = [1 if g < 0 else -(-size // g) for size, g in zip(shape[-2:], group, strict=True)]
    groups = (*shape[:-2], *counts)
    if variant.format == "mxfp4":
        return integers(0, 15, dtype=torch.uint8), integers(126, 128, groups, torch.uint8), None
    scales = torch.tensor([0.5, 1, 2], device=device)[integers(0, 2, groups, torch.int64)]
    if variant.format == "fp8":
        return integers(-8, 8, dtype=torch.float32).to(torch.float8_e4m3fn), scales, None
    return integers(-8, 7), scales, None if variant.symmetric else integers(-8, 7, groups)


def exact_weight(variant, *shape, dtype=torch.bfloat16, device="cpu"):
    """A random packed weight and its value in float64.

    The values are multiples of 1/4 of at most 32. So every dtype holds them, and with ternary x
    every sum over a K below 2^17 is exact in float32. A lossless one has zeros as its escapes.
    """
    if variant.format == "lossless":
        values = (
            torch.randint(1, 9, shape, device=device) * torch.randn(shape, device=device).sign()
        )
        values = values.masked_fill(torch.rand(shape, device=device) < 0.003, 0)
        return in_12_bits(values.bfloat16()).to(dtype), values.double()
    codes = random_codes(variant, *shape, device=device)
    made_for = torch.float32 if variant.has_wide_scales else dtype
    weight = PackedWeight.from_codes(
        variant.format, *codes, dtype=made_for, group_size=variant.group_size
    )
    return weight.to(dtype), value_of_codes(variant.format, *codes, variant.group_size)


def exact_x(m, k, dtype=torch.bfloat16, device="cpu"):
    """Ternary times 7/8 or 7/4, for each 128 columns of a row: quantize_x rounds none of it."""
    doubled = torch.randint(1, 3, (m, -(-k // 128)), device=device).repeat_interleave(128, dim=1)
    return ternary(m, k, dtype=dtype, device=device) * (doubled[:, :k] * 0.875).to(dtype)


def row_call(row, x, weights, plan, bias=None):
    """The results of the op that reaches this row of the table, for two weights."""
    options = {"plan": plan, "quantize_x": row.quantizes_x}
    if row.is_gated:
        return [gated_linear(x, *weights, activation="relu", **options)]
    if row.has_siblings:
        return linear_multi(x, weights, [None, bias], **options)
    return [linear(x, weights[1], bias, **options)]


def assert_row_exact(row, variant, dtype, batch_sizes, n, k, plans):
    rows = (n if row.is_gated else 24, n)
    layers = [exact_weight(variant, each, k, dtype=dtype, device="cuda") for each in rows]
    (weights, values), bias = zip(*layers, strict=True), ternary(n, dtype=dtype)
    for m in batch_sizes:
        x = exact_x(m, k, dtype, "cuda")
        expected = [rounded_once(x, values[0]), rounded_once(x, values[1], bias)]
        if row.is_gated:
            expected = [gated_in_float64(x, *values, "relu").float().to(dtype)]
        elif not row.has_siblings:
            del expected[0]
        for plan in plans:
            poison(expected)
            for result, right in zip(row_call(row, x, weights, plan, bias), expected, strict=True):
                if not torch.equal(result, right):
                    assert_equal(result, right, f"{plan} at {m}, {n}, {k}")
