"""FP8 in blocks, as DeepSeek and Qwen publish it, or with one scale for each layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ops.nn._checkpoints.formats.layer_format import (
    WIDE_FLOATS,
    Expected,
    Layer,
    LayerFormat,
    require_one_of,
    scheme_of,
)
from torch_ops.packing._codes import Codes
from torch_ops.packing._scheme import WHOLE


class Float8(LayerFormat):
    SUFFIXES = frozenset({"weight_scale_inv", "weight_scale", "input_scale", "activation_scale"})
    activations = "fp8"

    def __init__(self, settings: dict[str, Any], layer: Layer) -> None:
        super().__init__(settings, layer)
        # Either one multiplies the codes.
        self.scale = "weight_scale" if "weight_scale" in layer.stored else "weight_scale_inv"
        is_one = self.scale in layer.stored and layer.stored[self.scale].numel() == 1
        unstated = None if is_one else (128, 128)
        rows, columns = settings.get("weight_block_size", unstated) or (WHOLE, WHOLE)
        self.scheme = scheme_of("fp8", columns, rows)
        self.expected = {
            "weight": Expected((self.n, self.k), (torch.float8_e4m3fn,)),
            self.scale: Expected(self.scale_shape, (*WIDE_FLOATS, torch.float8_e8m0fnu)),
        }

    @staticmethod
    def check(settings: dict[str, Any]) -> None:
        require_one_of("FP8's fmt", settings.get("fmt") or "e4m3", "e4m3", "float8_e4m3fn")

    def codes(self, tensors: Mapping[str, Tensor]) -> Codes:
        return self._codes(tensors["weight"], tensors[self.scale])
