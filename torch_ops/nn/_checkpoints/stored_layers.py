"""Finds a checkpoint's quantised layers from its headers, and has transformers load their tensors.

Each such layer gets the stored tensors as parameters in place of its weight. transformers fills
those like any others, and then they become one packed weight.
"""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from torch_ops.nn._checkpoints.formats import format_of
from torch_ops.nn._checkpoints.formats.layer_format import (
    WIDE_FLOATS,
    CheckpointError,
    Layer,
)
from torch_ops.nn._checkpoints.offloading import fetched, give_to_hook
from torch_ops.nn._checkpoints.stored_matrix import StoredMatrix, is_narrow, may_be_codes
from torch_ops.nn._linear import matrix_of
from torch_ops.packing import PackedWeight
from torch_ops.packing._contents import Contents


class StoredLayer:
    def __init__(
        self,
        module: Module,
        names: tuple[str, str],
        stored: Mapping[str, Tensor],
        settings: dict[str, Any],
    ) -> None:
        """`names` are the layer's in the checkpoint and in the model."""
        self.module, self.stored, self.name = module, stored, names[1]
        weight = matrix_of(module)
        self.dtype, (n, k) = weight.dtype, weight.shape
        self.matrix = StoredMatrix(settings, Layer(names, n, k, stored))
        self.format = self.matrix.format

    def make_room(self) -> None:
        """Replaces the weight by an empty parameter for each stored tensor, to be loaded into."""
        module: Any = self.module
        stand_in = module._parameters.pop("weight").detach()
        # Models' own initialisers need its shape. As a parameter or buffer it would get memory.
        if "weight" not in self.stored:
            module.weight = stand_in
        self._extras = [each for each in self.stored if each != "bias" or module.bias is None]
        for suffix in self._extras:
            room = torch.empty_like(self.stored[suffix])
            module.register_parameter(suffix, Parameter(room, requires_grad=False))
        module._is_hf_initialized = True

    def pack(self) -> None:
        module: Any = self.module
        tensors = {suffix: fetched(module, suffix) for suffix in self._extras}
        # Not an inference tensor, so that adapters can be trained on top.
        with torch.inference_mode(False):
            packed = PackedWeight(Contents.encode(self.matrix.codes(tensors), self.dtype))
            weight = Parameter(packed.t() if isinstance(module, Conv1D) else packed, False)
        packed._contents.trains_if_unpacked = True
        for suffix in {*self._extras, "weight"}:
            delattr(module, suffix)
        bias = module._parameters.pop("bias", None)  # So that it stays the second parameter.
        module.register_parameter("weight", weight)
        module.register_parameter("bias", bias)
        give_to_hook(module, "weight")
        if self.format.activations:
            module.checkpoint_activations = self.format.activations


def name_finder(model: Any, conversions: list[Any]) -> Callable[[str], tuple[str, bool]]:
    """A function from a stored tensor's name to the model's for it."""
    state = model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]

    @functools.cache
    def in_model(key: str) -> tuple[str, bool]:
        """And whether transformers would split, merge or reorder it on its way there."""
        target, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        return (key, False) if target not in state and key in state else (target, bool(pattern))

    return in_model


def find_stored_layers(
    model: Any,
    headers: Mapping[str, Tensor],
    in_model: Callable[[str], tuple[str, bool]],
    settings: dict[str, Any],
) -> list[StoredLayer]:
    """Raises for anything quantised that the model would take otherwise, or silently drop."""
    format, state, modules = format_of(settings), model.state_dict(), dict(model.named_modules())
    layers = []
    for stored_name, stored in _by_module(headers).items():
        suspects = [suffix for suffix, each in stored.items() if may_be_codes(format, suffix, each)]
        if not suspects:
            continue
        target, is_converted = in_model(f"{stored_name}.weight")
        name = target.removesuffix(".weight")
        module = modules.get(name)
        kinds = (torch.nn.Linear, Conv1D) if format.STORES_CONV1D else torch.nn.Linear
        if isinstance(module, kinds) and not is_converted:
            layers.append(StoredLayer(module, (stored_name, name), stored, settings))
            continue
        for suffix in suspects:
            own = state.get(in_model(f"{stored_name}.{suffix}")[0])
            is_dropped = own is None and suffix in format.SUFFIXES and (module or target in state)
            is_misread = own is not None and own.dtype in WIDE_FLOATS and is_narrow(stored[suffix])
            if is_dropped or is_misread:
                raise CheckpointError(
                    f"{stored_name}.{suffix} is quantised, but is no part of a plain linear layer"
                    + (": transformers merges or splits it" if is_converted else "")
                )
    return layers


def _by_module(headers: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for key, tensor in headers.items():
        name, _, suffix = key.rpartition(".")
        modules[name][suffix] = tensor
    return modules
