"""For layers that `device_map` keeps on the CPU, and Accelerate's hook brings in for each call."""

from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter


def fetched(layer: Module, name: str) -> Tensor:
    """The layer's tensor of that name, from the hook's store if it is offloaded."""
    hook = _offloading_hook(layer)
    tensor: Tensor = hook.weights_map[name] if hook else getattr(layer, name)
    return tensor.detach()


def give_to_hook(layer: Module, name: str) -> None:
    """Offloads the layer's new packed weight, in place of the tensors that it was made from."""
    if hook := _offloading_hook(layer):
        weight = getattr(layer, name)
        others = [key for key, _ in layer.named_parameters(recurse=False) if key != name]
        kept = {name: weight.detach()} | {key: hook.weights_map[key] for key in others}
        hook.weights_map = kept
        hook.original_devices = dict.fromkeys(kept, weight.device)
        setattr(layer, name, Parameter(weight.to("meta"), requires_grad=False))


def _offloading_hook(layer: Module) -> Any:
    hook = getattr(layer, "_hf_hook", None)
    return hook if getattr(hook, "offload", False) else None
