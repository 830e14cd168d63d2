"""GPTQ: transposed matrices, with codes in words along K and zero points in words along N."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ops.nn._checkpoints.formats.layer_format import (
    WIDE_FLOATS,
    WORDS,
    Expected,
    Layer,
    LayerFormat,
    integer_format,
    require_one_of,
    scheme_of,
)
from torch_ops.nn._checkpoints.formats.words import count_words, from_words
from torch_ops.packing._codes import Codes


class Gptq(LayerFormat):
    SUFFIXES = frozenset({"qweight", "qzeros", "scales", "g_idx"})
    STORES_CONV1D = True

    def __init__(self, settings: dict[str, Any], layer: Layer) -> None:
        super().__init__(settings, layer)
        own = settings | _overrides(settings, layer.names[0])
        self.bits = own.get("bits", 0)
        self.scheme = scheme_of(integer_format(self.bits), own.get("group_size", 128))
        self.is_version_1 = _version(settings) == "gptq"
        self.borrows = "gptqmodel" in str(settings.get("meta"))
        groups = self.scale_shape[1]
        self.expected = {
            "qweight": Expected((count_words(self.k, self.bits), self.n), WORDS),
            "qzeros": Expected((groups, count_words(self.n, self.bits)), WORDS),
            "scales": Expected((groups, self.n), WIDE_FLOATS),
            "g_idx": Expected((self.k,), (torch.int32, torch.int64), not own.get("desc_act")),
        }

    @staticmethod
    def check(settings: dict[str, Any]) -> None:
        require_one_of("GPTQ's checkpoint_format", _version(settings), "gptq", "gptq_v2")
        require_one_of("GPTQ's number of bits", settings.get("bits"), 4, 8)
        for key in ("rotation", "adapter"):
            require_one_of(f"GPTQ's {key}", settings.get(key) or None, None)

    def codes(self, tensors: Mapping[str, Tensor]) -> Codes:
        codes = from_words(tensors["qweight"].t(), self.bits, self.k)
        zero_points = self._zero_points(tensors["qzeros"]).t()
        return self._codes(codes, tensors["scales"].t(), zero_points, tensors.get("g_idx"))

    def _zero_points(self, words: Tensor) -> Tensor:
        """Version 1 stores each zero point minus 1, and tools differ in how a 0 wraps around."""
        if not self.is_version_1:
            return from_words(words, self.bits, self.n)
        largest: int = 2**self.bits - 1
        if self.borrows:  # GPTQModel subtracts from whole words, so a 0 borrows from the next.
            return from_words(words + 0xFFFFFFFF // largest, self.bits, self.n)
        return from_words(words, self.bits, self.n).add(1).bitwise_and(largest)


def _version(settings: dict[str, Any]) -> object:
    if settings.get("is_marlin_format"):
        return "marlin"
    return settings.get("checkpoint_format") or settings.get("format") or "gptq"


def _overrides(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """The first pattern that matches counts. One that starts with "-:" leaves a layer dense."""
    for pattern, own in (settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), name):
            return dict(own)
    return {}
