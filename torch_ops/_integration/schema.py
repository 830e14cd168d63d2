"""The operators, and their arguments by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

import torch_ops._ops  # noqa: F401  (it defines them)

LINEAR: OpOverload = torch.ops.torch_ops.linear.default
LINEAR_OUT: OpOverload = torch.ops.torch_ops.linear_out.default
GATED_LINEAR: OpOverload = torch.ops.torch_ops.gated_linear.default
LINEAR_MULTI: OpOverload = torch.ops.torch_ops.linear_multi.default


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments in the schema's order. The dispatcher leaves out those at their default."""
    named = {argument.name: argument.default_value for argument in op._schema.arguments}
    return named | dict(zip(named, args, strict=False)) | dict(kwargs)
