"""Formulas for FlopCounterMode. Like PyTorch's own, they count the products and no epilogue."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Size
from torch.utils.flop_counter import register_flop_formula

from torch_ops._integration.schema import Op, by_name, split_formats


def _linear(x: Size, weight: Size, *_: object, **__: object) -> int:
    return 2 * math.prod(x) * weight[0]


def _linear_out(out: Size, x: Size, weight: Size, *_: object, **__: object) -> int:
    return _linear(x, weight)


def _gated_linear(x: Size, gate_weight: Size, *_: object, **__: object) -> int:
    return 2 * _linear(x, gate_weight)


def _linear_with_slopes(
    x: Size, weight: Size, up_weight: Size | None, *_: object, **__: object
) -> int:
    return _linear(x, weight) if up_weight is None else _gated_linear(x, weight)


def _linear_multi(x: Size, weights: Sequence[Size], *_: object, **__: object) -> int:
    return sum(_linear(x, weight) for weight in weights)


def _packed(x: Size, _: object, formats: Sequence[int], *__: object, **___: object) -> int:
    """For packed layers, siblings and input gradients. N and K come from the formats."""
    return sum(2 * math.prod(x[:-1]) * n * k for _, n, k, *_ in split_formats(formats))


def _packed_out(
    out: Size, x: Size, weight: Size, format: Sequence[int], *_: object, **__: object
) -> int:
    return _packed(x, weight, format)


def _packed_gated(
    x: Size, gate_weight: Size, up_weight: Size, formats: Sequence[int], *_: object, **__: object
) -> int:
    return _packed(x, gate_weight, formats)


def _gemm(a: Size, b: Size, *_: object, **__: object) -> int:
    columns = b[-1] if len(b) > 1 else 1
    return 2 * math.prod(torch.broadcast_shapes(a[:-2], b[:-2])) * math.prod(a[-2:]) * columns


def _gemm_out(out: Size, a: Size, b: Size, *_: object, **__: object) -> int:
    return _gemm(a, b)


def _attention(op: Op, *args: object, **kwargs: object) -> int:
    """Counts full caches, since the real lengths are on the device."""
    arguments = by_name(op, args, kwargs)
    capacity: int = arguments["key_cache"][2]
    q: Size = arguments["q"]
    return 4 * math.prod(q) * min(arguments["window"] or capacity, capacity)


def _stacked(op: Op, *args: object, **kwargs: object) -> int:
    """Counts every row, or every (token, expert) pair, since the routing is on the device."""
    arguments = by_name(op, args, kwargs)

    def weights(stack: str, format: str) -> int:
        return math.prod((arguments[format] or arguments[stack])[1:3])

    if "indices" not in arguments:
        rows: int = arguments["x" if "x" in arguments else "grad"][0]
        return 2 * rows * weights("weights", "format")
    each = weights("gate_up", "gate_up_format") + weights("down", "down_format")
    return 2 * math.prod(arguments["indices"]) * each


def _outer(left: Size, right: Size, *_: object, **__: object) -> int:
    return 2 * math.prod(left) * right[1]


_FORMULAS: dict[str, Callable[..., int]] = {
    "gemm": _gemm,
    "gemm_out": _gemm_out,
    "linear": _linear,
    "linear_out": _linear_out,
    "gated_linear": _gated_linear,
    "linear_multi": _linear_multi,
    "_linear_with_slopes": _linear_with_slopes,
    "packed_linear": _packed,
    "packed_linear_out": _packed_out,
    "packed_gated_linear": _packed_gated,
    "packed_linear_multi": _packed,
    "_packed_transposed_product": _packed,
    "_grouped_outer_product": _outer,
}
# These take the operator first, to find its arguments by name.
_FORMULAS_OF_SEVERAL: dict[str, Callable[..., int]] = {
    "grouped_linear": _stacked,
    "experts": _stacked,
    "_grouped_transposed_product": _stacked,
    "decode_attention": _attention,
    "_append_and_attend": _attention,
}

for _name, _formula in _FORMULAS.items():
    register_flop_formula(getattr(torch.ops.torch_ops, _name))(_formula)
for _name, _formula in _FORMULAS_OF_SEVERAL.items():
    _op = getattr(torch.ops.torch_ops, _name)
    register_flop_formula(_op)(functools.partial(_formula, _op.default))
