"""Tells `save_pretrained` what to write for a packed model."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_ops.nn._checkpoints.formats import compressed_tensors_writer as writer
from torch_ops.packing import PackedWeight


class Saver(HfQuantizer):
    """A packed model's `hf_quantizer`. Users' pickles name this class, so it must stay here."""

    is_trainable = is_compileable = True

    def __init__(self) -> None:
        super().__init__(QuantizationConfigMixin("torch_ops"))  # type: ignore[arg-type]
        self.has_changed_config = False

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """transformers calls it before it writes anything, the config included."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # Only the adapters are written.
        tensors, groups = _plain_state(model)
        self.restore_config(model)
        if groups:
            layers = [n for n, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
            dense_layers = [name for name in layers if name not in groups]
            model.config.quantization_config = writer.settings(groups, dense_layers)
            self.has_changed_config = True
        return tensors, {}

    def restore_config(self, model: Any) -> None:
        if self.has_changed_config:
            vars(model.config).pop("quantization_config", None)
            self.has_changed_config = False


def _plain_state(model: Module) -> tuple[dict[str, Tensor], dict[str, writer.Group]]:
    """The state dict without packed weights, and the scheme of each lossy layer."""
    tensors: dict[str, Tensor] = {}
    groups: dict[str, writer.Group] = {}
    unpacked: dict[int, Tensor] = {}  # So that tied weights stay tied.
    for key, tensor in model.state_dict().items():
        if not isinstance(tensor, PackedWeight):
            tensors[key] = tensor
            continue
        name, _, attribute = key.rpartition(".")
        layer: Any = model.get_submodule(name)
        if tensor.is_meta:  # Accelerate has offloaded it.
            tensor = layer._hf_hook.weights_map[attribute]
        if tensor.format == "lossless":
            identity = hash((id(tensor._contents), tensor._is_transposed))
            if identity not in unpacked:
                unpacked[identity] = tensor.unpack().contiguous().cpu()
            tensors[key] = unpacked[identity]
        elif isinstance(layer, torch.nn.Linear) and attribute == "weight":
            parts, groups[name] = writer.stored(tensor, getattr(layer, "quantize_x", False))
            tensors |= {f"{name}.{suffix}": part for suffix, part in parts.items()}
        else:
            raise ValueError(
                f"save_pretrained: compressed-tensors holds nn.Linear's weights only, and {key} "
                f"is a {type(layer).__name__}'s, packed as {tensor.format}. Use torch.save, or "
                "call torch_ops.nn.unpack(model) first."
            )
    return tensors, groups
