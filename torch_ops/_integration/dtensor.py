"""Sharding rules for DTensor. The weight stays where it is, and the other operands come to it.

On each dimension of the mesh:

    weight               x                      result
    Shard(0)             Replicate              Shard(-1)     column parallelism
    Shard(1)             Shard(-1)              Partial       row parallelism
    Replicate            its rows' placement    the same      data and sequence parallelism

These are not `register_sharding` strategies, which cannot put a reduction before the epilogue.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_ops._integration.schema import (
    GATED_LINEAR,
    LINEAR,
    LINEAR_MULTI,
    LINEAR_OUT,
    Op,
    by_name,
)
from torch_ops._linear import TORCH_ACTIVATIONS


class _Sharding:
    """Where the operands of one product have to be."""

    def __init__(self, x: DTensor, weight: DTensor) -> None:
        self.mesh = weight.device_mesh
        self.rows_shape = x.shape[:-1]
        last, whole = x.dim() - 1, Replicate()
        columns: list[tuple[Placement, ...]] = []
        for of_x, of_weight in zip(x.placements, weight.placements, strict=True):
            if _sharded_dim(of_weight) == 0:
                columns.append((whole, Shard(0), Shard(0), Shard(last)))
            elif _sharded_dim(of_weight) == 1:
                columns.append((Shard(last), Shard(1), Partial(), Partial()))
            else:
                rows = whole if _sharded_dim(of_x) in (None, last) else of_x
                columns.append((rows, whole, whole, rows))
        self.x, self.weight, self.bias, self.result = zip(*columns, strict=True)
        self.splits_k = Partial() in self.result

    def wrap(self, local: Tensor, n: int) -> DTensor:
        shape = torch.Size([*self.rows_shape, n])
        stride = make_contiguous_strides_for(shape)
        return DTensor.from_local(local, self.mesh, self.result, shape=shape, stride=stride)


def _sharded_dim(placement: Placement) -> int | None:
    return placement.dim if type(placement) is Shard else None


def _reduced(placements: Sequence[Placement]) -> list[Placement]:
    return [Replicate() if each.is_partial() else each for each in placements]


def _moved(tensor: DTensor, placements: list[Placement]) -> DTensor:
    if [*tensor.placements] == placements:
        return tensor
    # These rules run below autograd, where redistribute must not record itself.
    if tensor.requires_grad:
        tensor = cast(DTensor, tensor.detach())
    return tensor.redistribute(placements=placements)


def _local(tensor: DTensor, placements: tuple[Placement, ...]) -> Tensor:
    if tensor.placements == placements:
        return tensor._local_tensor
    local = _moved(tensor, _reduced(placements))._local_tensor
    # As with addmm's bias, each rank of a partial sum gets an equal share.
    sizes = zip(tensor.device_mesh.shape, placements, strict=True)
    shares = math.prod(size for size, placement in sizes if placement.is_partial("sum"))
    return local / shares if shares > 1 else local


def _local_or_none(tensor: DTensor | None, placements: tuple[Placement, ...]) -> Tensor | None:
    return None if tensor is None else _local(tensor, placements)


def _reduced_sums(x: DTensor, weight: DTensor, batch_invariant: bool, plan: str | None) -> Tensor:
    """The product in fp32 or wider, summed over the ranks that share its K."""
    sharding = _Sharding(x, weight)
    wide = torch.promote_types(x.dtype, torch.float32)
    operands = (_local(x, sharding.x), _local(weight, sharding.weight))
    sums = LINEAR(*operands, None, None, None, wide, batch_invariant, plan)
    result = sharding.wrap(sums, weight.shape[0])
    if not batch_invariant:
        return _whole(result)
    # An all-reduce may order its terms by the size of the message, so gather them instead.
    for dim, placement in enumerate(sharding.result):
        if placement.is_partial():
            sums = functools.reduce(torch.add, _gathered(sums, sharding.mesh, dim).unbind())
    return DTensor.from_local(
        sums, sharding.mesh, _reduced(sharding.result), shape=result.shape, stride=result.stride()
    )


def _gathered(local: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    """The tensors of the ranks along one dimension of the mesh, stacked."""
    whole: list[Placement] = [Replicate()] * mesh.ndim
    stacked = DTensor.from_local(local[None], mesh, [*whole[:dim], Shard(0), *whole[dim + 1 :]])
    return _moved(stacked, whole)._local_tensor


def _linear(
    x: DTensor,
    weight: DTensor,
    bias: DTensor | None,
    activation: str | None,
    residual: DTensor | None,
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
    plan: str | None,
) -> Tensor:
    sharding = _Sharding(x, weight)
    if sharding.splits_k and (activation or residual is not None or batch_invariant):
        sums = _reduced_sums(x, weight, batch_invariant, plan)
        if bias is not None:
            sums = sums + _whole(bias)
        sums = TORCH_ACTIVATIONS[activation](sums)
        if residual is not None:
            sums = sums + _whole(residual)
        return sums.to(out_dtype or x.dtype)
    local = LINEAR(
        _local(x, sharding.x),
        _local(weight, sharding.weight),
        _local_or_none(bias, sharding.bias),
        activation,
        _local_or_none(residual, sharding.result),
        out_dtype,
        batch_invariant,
        plan,
    )
    return sharding.wrap(local, weight.shape[0])


def _whole(tensor: DTensor) -> DTensor:
    return _moved(tensor, _reduced(tensor.placements))


def _linear_out(out: DTensor, **arguments: Any) -> None:
    result = _linear(**arguments)
    assert isinstance(result, DTensor)
    out._local_tensor.copy_(_local(result, out.placements))


def _gated_linear(
    x: DTensor,
    gate_weight: DTensor,
    up_weight: DTensor,
    activation: str | None,
    batch_invariant: bool,
    plan: str | None,
) -> Tensor:
    sharding = _Sharding(x, gate_weight)
    if sharding.splits_k:
        gate, up = (_reduced_sums(x, w, batch_invariant, plan) for w in (gate_weight, up_weight))
        return (TORCH_ACTIVATIONS[activation](gate) * up).to(x.dtype)
    weights = [_local(weight, sharding.weight) for weight in (gate_weight, up_weight)]
    local = GATED_LINEAR(_local(x, sharding.x), *weights, activation, batch_invariant, plan)
    return sharding.wrap(local, gate_weight.shape[0])


def _linear_multi(
    x: DTensor,
    weights: list[DTensor],
    biases: list[DTensor | None],
    batch_invariant: bool,
    plan: str | None,
) -> list[Tensor]:
    biases = biases or [None] * len(weights)
    placements = {weight.placements for weight in weights}
    if len(placements) != 1 or (sharding := _Sharding(x, weights[0])).splits_k:
        return [
            _linear(x, weight, bias, None, None, None, batch_invariant, plan)
            for weight, bias in zip(weights, biases, strict=True)
        ]
    results = LINEAR_MULTI(
        _local(x, sharding.x),
        [_local(weight, sharding.weight) for weight in weights],
        [_local_or_none(bias, sharding.bias) for bias in biases],
        batch_invariant,
        plan,
    )
    return [sharding.wrap(y, weight.shape[0]) for y, weight in zip(results, weights, strict=True)]


def _checked(
    rule: Callable[..., Any],
    op: Op,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    arguments = by_name(op, args, kwargs)
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    meshes = {each.device_mesh if isinstance(each, DTensor) else None for each in tensors}
    if len(meshes) == 2 and None in meshes and DTensor._op_dispatcher._allow_implicit_replication:
        (mesh,) = meshes - {None}
        arguments = tree_map_only(Tensor, functools.partial(_replicated_on, mesh), arguments)
    elif len(meshes) > 1:
        found = "a plain tensor beside a DTensor" if None in meshes else f"the meshes {meshes}"
        raise RuntimeError(f"{op._opname}: expected DTensors of one mesh, got {found}")
    # The whole shapes are checked first, so that all ranks raise, and before any collective.
    op(*tree_map_only(Tensor, _meta_like, [*arguments.values()]))
    return rule(**arguments)


def _replicated_on(mesh: DeviceMesh | None, tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor.detach(), mesh)


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


for _op, _rule in (
    (LINEAR, _linear),
    (LINEAR_OUT, _linear_out),
    (GATED_LINEAR, _gated_linear),
    (LINEAR_MULTI, _linear_multi),
):
    DTensor._op_dispatcher._custom_op_handlers[_op] = functools.partial(_checked, _rule)
