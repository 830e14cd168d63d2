"""For layers that `device_map` keeps on the CPU, and Accelerate's hook brings in for each call."""

from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter


def fetched(layer: Module, name: str) -> Tensor:
    hook = _offloading_hook(layer)
    tensor: Tensor = hook.weights_map[name] if hook else getattr(layer, name)
    return tensor.detach()


def give_to_hook(layer: Any) -> None:
    """The layer's new weight, in place of the tensors that it was made from."""
    if hook := _offloading_hook(layer):
        kept = {"weight": layer.weight.detach()}
        if layer.bias is not None:
            kept["bias"] = hook.weights_map["bias"]
        hook.weights_map = kept
        hook.original_devices = dict.fromkeys(kept, layer.weight.device)
        layer.weight = Parameter(layer.weight.to("meta"), requires_grad=False)


def _offloading_hook(layer: Module) -> Any:
    hook = getattr(layer, "_hf_hook", None)
    return hook if getattr(hook, "offload", False) else None
