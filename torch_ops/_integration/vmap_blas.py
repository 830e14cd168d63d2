"""torch.vmap's rules for gemm and the level-1 ops. Only a batch of factors takes a loop."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_ops._integration.schema import Op, by_name
from torch_ops._integration.vmap import batch_first, one_by_one

_ops = torch.ops.torch_ops


def _one_result(op: Op, in_dims: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
    """Runs one member of the batch on the meta device, so that errors show the caller's shapes."""
    # Autocast skips meta tensors, so its widening of the floating-point ones is imitated here.
    floats = [each.dtype for each in args if isinstance(each, Tensor) and each.is_floating_point()]
    is_cast = not args[0].is_meta and torch.is_autocast_enabled(args[0].device.type)
    widest = functools.reduce(torch.promote_types, floats) if is_cast and floats else None

    def member(value: Any, dim: int | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        shape = [size for index, size in enumerate(value.shape) if index != dim]
        dtype = widest if value.is_floating_point() else None
        return value.new_empty(shape, dtype=dtype, device="meta")

    return op(*map(member, args, in_dims))


def _gemm(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
    op, size = _ops.gemm.default, info.batch_size
    shape = _one_result(op, in_dims, args).shape
    a, b, c, *factors = by_name(op, args, {}).values()
    a_dim, b_dim, c_dim, *_ = *in_dims, None

    def with_rank(batch: Tensor, rank: int) -> Tensor:
        return batch[(slice(None), *[None] * (rank - batch.dim()))]

    a = batch_first(a, a_dim, size) if a_dim is not None or b_dim is None else a[None]
    b = b[None] if b_dim is None else b.movedim(b_dim, 0)
    if c is not None:
        c = with_rank(batch_first(c, c_dim, size), 1 + len(shape)).expand(size, *shape)
    # A batch of vectors would pass for a matrix.
    if b.dim() == 2:
        b, c = b.unsqueeze(-1), None if c is None else c.unsqueeze(-1)
    if a.dim() == 2:
        a, c = a.unsqueeze(-2), None if c is None else c.unsqueeze(-2)
    rank = max(a.dim(), b.dim())
    # One matrix for the whole batch makes the product a linear layer.
    b = b[0] if b_dim is None else with_rank(b, rank)
    return op(with_rank(a, rank), b, c, *factors).view(size, *shape), 0


def _dot(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
    """Multiplies and sums, since gemm follows the TF32 setting and cannot widen its result."""
    dtype = _one_result(_ops.dot.default, in_dims, args).dtype
    wide = torch.promote_types(dtype, torch.float32)
    x, y = (batch_first(args[index].to(wide), in_dims[index], info.batch_size) for index in (0, 1))
    return (x * y).sum(1).to(dtype), 0


def _elementwise(op: Op, info: Any, in_dims: tuple[Any, ...], *args: Any) -> Any:
    """For scale and saxpy. The factor is argument 1, and an in-place form writes argument 0."""
    size, is_in_place = info.batch_size, op._schema.is_mutable
    _one_result(op, in_dims, args)
    if is_in_place and in_dims[0] is None:
        raise RuntimeError(f"{op._opname}: under vmap, the tensor that it writes must be batched")
    if in_dims[1] is not None and not is_in_place:
        return one_by_one(op, size, in_dims, args), 0
    if in_dims[1] is not None:
        # Every member is read before any is written, since they may share memory.
        functional = getattr(_ops, op._opname.removesuffix("_")).Tensor
        # Autograd may save the inputs, which the write changes. Under an outer vmap,
        # requires_grad cannot tell whether it does.
        inputs = tuple(each.clone() for each in args) if torch.is_grad_enabled() else args
        args[0].movedim(in_dims[0], 0).copy_(one_by_one(functional, size, in_dims, inputs))
        return None, None
    first, *others = (batch_first(args[i], in_dims[i], size) for i in range(0, len(args), 2))
    return op(first, args[1], *others), None if is_in_place else 0


torch.library.register_vmap(_ops.gemm.default, _gemm)
torch.library.register_vmap(_ops.dot.default, _dot)
for _packet in (_ops.scale, _ops.scale_, _ops.saxpy, _ops.saxpy_):
    for _op in (_packet.default, _packet.Tensor):
        torch.library.register_vmap(_op, functools.partial(_elementwise, _op))
