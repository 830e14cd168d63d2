"""Tells `save_pretrained` what to write for a packed model."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_ops.nn._checkpoints import experts_writer
from torch_ops.nn._checkpoints.formats import compressed_tensors_writer as writer
from torch_ops.nn._experts import is_experts
from torch_ops.packing import PackedWeight


class Saver(HfQuantizer):
    """A packed model's `hf_quantizer`. Users' pickles name this class, so it must stay here."""

    is_trainable = is_compileable = True

    def __init__(self) -> None:
        super().__init__(QuantizationConfigMixin("torch_ops"))  # type: ignore[arg-type]
        self.has_changed_model = False
        self.conversions: list[Any] | None = None  # The model's own, while it is changed.

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """transformers calls it before it writes anything, the config included."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # Only the adapters are written.
        is_as_gpt_oss = _is_as_gpt_oss(model)
        tensors, groups = _plain_state(model, is_as_gpt_oss)
        _copy_what_is_no_longer_tied(model, tensors)
        self.restore(model)
        if groups or is_as_gpt_oss:
            layers = [n for n, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
            dense_layers = [name for name in layers if name not in groups]
            _stop_sharing_config(model)
            model.config.quantization_config = (
                {"quant_method": "mxfp4", "modules_to_not_convert": dense_layers}
                if is_as_gpt_oss
                else writer.settings(groups, dense_layers)
            )
            self.conversions = getattr(model, "_weight_conversions", None)
            self.has_changed_model = True
            if _reshapes_when_saved(model) or groups.keys() - set(layers):
                # transformers would merge and split codes as if they were weights, and give the
                # stacks of experts linear layers' names. Beside integer layers, it also leaves
                # dense experts random if they are stored one by one.
                model._weight_conversions = []
        return tensors, {}

    def restore(self, model: Any) -> None:
        if self.has_changed_model:
            _stop_sharing_config(model)
            vars(model.config).pop("quantization_config", None)
            model._weight_conversions = self.conversions
            self.has_changed_model = False


def _stop_sharing_config(model: Any) -> None:
    """Copies the config, so that our changes reach no other model that was built from it."""
    shared = model.config
    own = copy.copy(shared)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own


def _reshapes_when_saved(model: Any) -> bool:
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:  # It was not loaded from files.
        conversions = get_model_conversion_mapping(model)
    return any(isinstance(each, WeightConverter) for each in conversions)


def _copy_what_is_no_longer_tied(model: Any, tensors: dict[str, Tensor]) -> None:
    """A quantised head turns off all of the config's ties, so the others need their own tensors."""
    tied_by_config = model.get_expanded_tied_weights_keys(all_submodels=True)
    for key in (model.all_tied_weights_keys.keys() - tied_by_config.keys()) & tensors.keys():
        tensors[key] = tensors[key].clone()


def _is_as_gpt_oss(model: Module) -> bool:
    """Whether all of its experts are in MXFP4, and nothing else is lossy."""
    weights = [
        (module, each)
        for module in model.modules()
        for each in module.parameters(recurse=False)
        if (isinstance(each, PackedWeight) and each.format != "lossless")
        or (is_experts(module) and each.dim() == 3)
    ]
    return bool(weights) and all(experts_writer.is_as_gpt_oss(*each) for each in weights)


def _plain_state(
    model: Module, is_as_gpt_oss: bool
) -> tuple[dict[str, Tensor], dict[str, writer.Group]]:
    """The state dict without packed weights, and the scheme of each lossy layer."""
    tensors: dict[str, Tensor] = {}
    groups: dict[str, writer.Group] = {}
    stacks: list[experts_writer.WrittenStack] = []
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
        elif is_as_gpt_oss:
            tensors |= experts_writer.as_gpt_oss(key, tensor)
        elif is_experts(layer):
            stacks.append(stack := experts_writer.stored(model, key, tensor))
            for matrix, parts in stack.matrices.items():
                groups[matrix] = stack.group
                tensors |= parts
        elif isinstance(layer, torch.nn.Linear) and attribute == "weight":
            parts, groups[name] = writer.stored(tensor, getattr(layer, "quantize_x", False))
            tensors |= {f"{name}.{suffix}": part for suffix, part in parts.items()}
        else:
            raise ValueError(
                f"save_pretrained: compressed-tensors holds nn.Linear's weights only, and {key} "
                f"is a {type(layer).__name__}'s, packed as {tensor.format}. Use torch.save, or "
                "call torch_ops.nn.unpack(model) first."
            )
    experts_writer.warn_unless_transformers_reads(stacks)
    return tensors, groups
