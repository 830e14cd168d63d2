"""Formulas for FlopCounterMode. Like PyTorch's own, they count the products and no epilogue."""

import math
from collections.abc import Sequence

import torch
from torch import Size
from torch.utils.flop_counter import register_flop_formula


def _linear(x: Size, weight: Size, *_: object, **__: object) -> int:
    return 2 * math.prod(x) * weight[0]


def _linear_out(out: Size, x: Size, weight: Size, *_: object, **__: object) -> int:
    return _linear(x, weight)


def _gated_linear(x: Size, gate_weight: Size, *_: object, **__: object) -> int:
    return 2 * _linear(x, gate_weight)


def _linear_multi(x: Size, weights: Sequence[Size], *_: object, **__: object) -> int:
    return sum(_linear(x, weight) for weight in weights)


def _gemm(a: Size, b: Size, *_: object, **__: object) -> int:
    columns = b[-1] if len(b) > 1 else 1
    return 2 * math.prod(torch.broadcast_shapes(a[:-2], b[:-2])) * math.prod(a[-2:]) * columns


def _gemm_out(out: Size, a: Size, b: Size, *_: object, **__: object) -> int:
    return _gemm(a, b)


register_flop_formula(torch.ops.torch_ops.gemm)(_gemm)
register_flop_formula(torch.ops.torch_ops.gemm_out)(_gemm_out)
register_flop_formula(torch.ops.torch_ops.linear)(_linear)
register_flop_formula(torch.ops.torch_ops.linear_out)(_linear_out)
register_flop_formula(torch.ops.torch_ops.gated_linear)(_gated_linear)
register_flop_formula(torch.ops.torch_ops.linear_multi)(_linear_multi)
