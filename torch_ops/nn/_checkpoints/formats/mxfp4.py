"""MXFP4 as gpt-oss is published: blocks of 32 codes in 16 bytes, with an exponent each."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ops.nn._checkpoints.formats.layer_format import Expected, Layer, LayerFormat, scheme_of
from torch_ops.packing._codes import Codes, split_nibbles
from torch_ops.packing._scheme import SMALLEST_GROUP


class MxFloat4(LayerFormat):
    SUFFIXES = frozenset({"weight_blocks", "weight_scales"})

    def __init__(self, settings: dict[str, Any], layer: Layer) -> None:
        super().__init__(settings, layer)
        self.scheme = scheme_of("mxfp4", SMALLEST_GROUP)
        self.expected = {
            "weight_blocks": Expected((*self.scale_shape, SMALLEST_GROUP // 2), (torch.uint8,)),
            "weight_scales": Expected(self.scale_shape, (torch.uint8, torch.float8_e8m0fnu)),
        }

    @staticmethod
    def check(settings: dict[str, Any]) -> None:
        """It has no settings."""

    def codes(self, tensors: Mapping[str, Tensor]) -> Codes:
        codes = split_nibbles(tensors["weight_blocks"].flatten(1))[:, : self.k]
        return self._codes(codes, tensors["weight_scales"])
