"""The two collectives with which `distribute_tensor` hands a weight out.

Each rank's weight may have a layout of its own, so they send what a pickle holds.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_ops.packing._saving import from_record, to_record
from torch_ops.packing._weight import PackedWeight, implements, refusal


def _message(weight: Tensor) -> tuple[dict[str, Any], bool]:
    if not isinstance(weight, PackedWeight):
        raise refusal("a collective with dense tensors")
    return {**to_record(weight._contents), "device": None}, weight._is_transposed


def _receive(weight: Tensor, message: Any) -> None:
    record, is_transposed = message
    contents = from_record({**record, "device": torch.empty(0, device=weight.device)})
    weight.copy_(PackedWeight(contents, is_transposed))


def _finished(weight: Tensor, group: Any, root: int) -> Any:
    """The `Work` that a collective must return. Only a real one makes it, so this sends a byte."""
    byte = torch.zeros(1, dtype=torch.uint8, device=weight.device)
    return torch.ops.c10d.broadcast_([byte], group, root, 0, False)[1]


def _broadcast(weights: list[Tensor], group: Any, root: int, *options: object) -> Any:
    ranks = dist.ProcessGroup.unbox(group)
    messages = [_message(weights[0]) if ranks.rank() == root else None]
    dist.broadcast_object_list(messages, group=ranks, group_src=root)
    if ranks.rank() != root:
        _receive(weights[0], messages[0])
    return weights, _finished(weights[0], group, root)


def _scatter(
    weights: list[Tensor], inputs: list[list[Tensor]], group: Any, root: int, *options: object
) -> Any:
    received = [None]
    messages = [*map(_message, inputs[0])] if inputs else None
    ranks = dist.ProcessGroup.unbox(group)
    dist.scatter_object_list(received, messages, group=ranks, group_src=root)
    _receive(weights[0], received[0])
    return weights, _finished(weights[0], group, root)


if dist.is_available():
    implements(torch.ops.c10d.broadcast_.default)(_broadcast)
    implements(torch.ops.c10d.scatter_.default)(_scatter)
