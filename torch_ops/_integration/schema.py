"""The operators, and their arguments by name."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

import torch_ops._ops  # noqa: F401  (it defines them)

if TYPE_CHECKING:
    from torch._ops import OpOverload as Op
else:
    Op = type(torch.ops.torch_ops.linear.default)  # PyTorch has no public name for it.

__all__ = [
    "GATED_LINEAR",
    "GEMM",
    "LINEAR",
    "LINEAR_MULTI",
    "LINEAR_OUT",
    "PACKED_GATED_LINEAR",
    "PACKED_LINEAR",
    "PACKED_LINEAR_MULTI",
    "PACKED_LINEAR_OUT",
    "Op",
    "by_name",
    "split_formats",
]

LINEAR: Op = torch.ops.torch_ops.linear.default
LINEAR_OUT: Op = torch.ops.torch_ops.linear_out.default
GATED_LINEAR: Op = torch.ops.torch_ops.gated_linear.default
LINEAR_MULTI: Op = torch.ops.torch_ops.linear_multi.default
PACKED_LINEAR: Op = torch.ops.torch_ops.packed_linear.default
PACKED_LINEAR_OUT: Op = torch.ops.torch_ops.packed_linear_out.default
PACKED_GATED_LINEAR: Op = torch.ops.torch_ops.packed_gated_linear.default
PACKED_LINEAR_MULTI: Op = torch.ops.torch_ops.packed_linear_multi.default
GEMM: Op = torch.ops.torch_ops.gemm.default


@functools.cache
def _defaults(op: Op) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def by_name(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments in the schema's order. The dispatcher leaves out those at their default."""
    defaults = _defaults(op)
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def split_formats(formats: Sequence[int]) -> list[Sequence[int]]:
    """One format for each packed weight, as `Layout.operator_format` makes it."""
    return [formats[start : start + 8] for start in range(0, len(formats), 8)]
