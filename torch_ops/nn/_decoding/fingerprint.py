"""A value that changes whenever the check or a captured graph may no longer hold."""

import sys
from typing import Any

from torch import Tensor
from torch.nn import Module

from torch_ops.nn._class_change import original_class
from torch_ops.nn._decoding.network import Network
from torch_ops.nn._decoding.refusals import registered_attention
from torch_ops.packing import PackedWeight

_PLAIN_TYPES = frozenset({bool, int, float, str})

Fingerprint = list[object]


def fingerprint_of(model: Any, network: Network) -> Fingerprint:
    """The model's addresses, classes and settings. It keeps no module or tensor alive.

    The values of the weights are not in it, since a graph reads them anew.
    """
    functions = filter(callable, vars(sys.modules[type(model).__module__]).values())
    config = model.config.get_text_config()
    parts: Fingerprint = [repr(vars(config)), id(registered_attention(config)), *map(id, functions)]
    parts.append(_contents_of((network.layers, network.norm, network.head)))
    for module in model.modules():
        kind = type(module)
        # A fused class keeps its forward, and calls the original's once that is patched.
        parts += (kind, kind.forward, original_class(module).forward)
        parts += [each for each in vars(module).values() if type(each) in _PLAIN_TYPES]
        # A rotary module replaces its buffers as it runs, and each prefill asks it anew.
        if not hasattr(kind, "compute_default_rope_parameters"):
            parts += map(_place_of, tensors_of(module))
    return parts


def tensors_of(module: Module) -> list[Tensor]:
    """The module's parameters and buffers, without its children's."""
    tensors = (*module._parameters.values(), *module._buffers.values())
    return [each for each in tensors if each is not None]


def memory_of(tensor: Tensor) -> Tensor:
    return tensor._data if type(tensor) is PackedWeight else tensor


def _contents_of(part: object) -> object:
    """What a graph has baked in, whatever its type and wherever the model keeps it."""
    if isinstance(part, (tuple, list)):
        return [*map(_contents_of, part)]
    if isinstance(part, Tensor):
        return _place_of(part)
    return None if isinstance(part, Module) else part


def _place_of(tensor: Tensor) -> tuple[object, ...]:
    data = memory_of(tensor)
    layout = (tensor._contents.layout, tensor.dtype) if type(tensor) is PackedWeight else None
    return data.data_ptr(), data.device, data.dtype, data.shape, data.stride(), layout
