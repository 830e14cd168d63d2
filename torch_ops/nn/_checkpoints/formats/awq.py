"""AutoAWQ's GEMM layout: matrices of `[K, N]`, with eight rows of the weight in a word."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_ops.nn._checkpoints.formats.layer_format import (
    WIDE_FLOATS,
    WORDS,
    Expected,
    Layer,
    LayerFormat,
    require_one_of,
    scheme_of,
)
from torch_ops.nn._checkpoints.formats.words import count_words, from_words
from torch_ops.packing._codes import Codes


class Awq(LayerFormat):
    SUFFIXES = frozenset({"qweight", "qzeros", "scales"})

    def __init__(self, settings: dict[str, Any], layer: Layer) -> None:
        super().__init__(settings, layer)
        self.scheme = scheme_of("int4", settings.get("group_size", 128))
        groups, words = self.scale_shape[1], count_words(self.n, 4)
        self.expected = {
            "qweight": Expected((self.k, words), WORDS),
            "qzeros": Expected((groups, words), WORDS),
            "scales": Expected((groups, self.n), WIDE_FLOATS),
        }

    @staticmethod
    def check(settings: dict[str, Any]) -> None:
        require_one_of("AWQ's number of bits", settings.get("bits", 4), 4)
        for key in ("version", "format", "checkpoint_format"):
            require_one_of(f"AWQ's {key}", str(settings.get(key) or "gemm").lower(), "gemm")

    def codes(self, tensors: Mapping[str, Tensor]) -> Codes:
        codes, zero_points = self._rows(tensors["qweight"]), self._rows(tensors["qzeros"])
        return self._codes(codes, tensors["scales"].t(), zero_points)

    def _rows(self, words: Tensor) -> Tensor:
        """A word holds rows 0, 2, 4, 6, 1, 3, 5 and 7."""
        nibbles = from_words(words, 4, 8 * words.shape[1]).view(*words.shape, 2, 4)
        return nibbles.permute(1, 3, 2, 0).flatten(0, 2)[: self.n]
