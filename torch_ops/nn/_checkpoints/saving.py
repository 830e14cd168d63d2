"""Gives the transformers models within a module their `Saver`, and takes it away."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from torch_ops.packing import PackedWeight


def enable_saving(module: Module) -> None:
    for model in _transformers_models(module):
        from torch_ops.nn._checkpoints.saver import Saver

        # With any quantizer, save_pretrained ignores its state_dict argument.
        is_packed = any(isinstance(each, PackedWeight) for each in model.parameters())
        if is_packed and getattr(model, "hf_quantizer", None) is None:
            model.hf_quantizer = Saver()


def disable_saving(module: Module) -> None:
    for model in _transformers_models(module):
        from torch_ops.nn._checkpoints.saver import Saver

        if isinstance(saver := vars(model).get("hf_quantizer"), Saver):
            saver.restore(model)
            del model.hf_quantizer


def _transformers_models(module: Module) -> Iterator[Any]:
    if library := sys.modules.get("transformers.modeling_utils"):
        yield from (each for each in module.modules() if isinstance(each, library.PreTrainedModel))
