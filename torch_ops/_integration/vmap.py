"""Rules for torch.vmap. A batch of inputs is just more rows; a batch of weights takes a loop."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from torch_ops._integration.schema import (
    GATED_LINEAR,
    LINEAR,
    LINEAR_MULTI,
    PACKED_GATED_LINEAR,
    PACKED_LINEAR,
    PACKED_LINEAR_MULTI,
    Op,
    by_name,
)

_WITH_ROWS = ("x", "residual")


def _batched(op: Op, info: Any, in_dims: tuple[Any, ...], *args: Any) -> Any:
    arguments = by_name(op, args, {})
    dims = dict(zip(arguments, in_dims, strict=False))

    if arguments["x"].dim() == 1 and dims["x"] is not None:
        raise RuntimeError(f"{op._opname}: expected x of shape [..., in], got a scalar")
    layer_dims = tree_leaves([dim for name, dim in dims.items() if name not in _WITH_ROWS])
    if all(dim is None for dim in layer_dims):
        for name in arguments.keys() & _WITH_ROWS:
            arguments[name] = batch_first(arguments[name], dims.get(name), info.batch_size)
        results = op(*arguments.values())
    else:
        results = one_by_one(op, info.batch_size, in_dims, args)
    return results, tree_map(lambda _: 0, results)


def batch_first(value: Any, dim: int | None, size: int) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)


def one_by_one(op: Op, size: int, in_dims: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    members = [
        op(*tree_map(functools.partial(_member, index), args, in_dims))
        for index in range(max(size, 1))
    ]
    return tree_map(lambda *each: torch.stack(each)[:size], *members)


def _member(index: int, value: Any, dim: int | None) -> Any:
    if dim is None:
        return value
    # An empty batch still runs once for the result's shape. Summing over it gives zeros to run on.
    return value.select(dim, index) if value.size(dim) > 0 else value.sum(dim)


for _op in (
    LINEAR,
    GATED_LINEAR,
    LINEAR_MULTI,
    PACKED_LINEAR,
    PACKED_GATED_LINEAR,
    PACKED_LINEAR_MULTI,
    torch.ops.torch_ops._gather_columns.default,
    torch.ops.torch_ops.rms_norm.default,
):
    torch.library.register_vmap(_op, functools.partial(_batched, _op))
