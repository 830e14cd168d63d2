"""One quantised matrix of a checkpoint: a linear layer's weight, or a part of an expert's."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from torch_ops.nn._checkpoints.formats import format_of
from torch_ops.nn._checkpoints.formats.layer_format import (
    WIDE_FLOATS,
    CheckpointError,
    Layer,
    LayerFormat,
    reading_settings,
)
from torch_ops.packing._codes import Codes


class StoredMatrix:
    """Raises unless the stored tensors are those of its format."""

    def __init__(self, settings: dict[str, Any], layer: Layer) -> None:
        self.name, self.stored = layer.names[0], layer.stored
        with self._named(), reading_settings():
            self.format = format = format_of(settings)(settings, layer)
        for suffix, expected in format.expected.items():
            tensor, name = self.stored.get(suffix), f"{self.name}.{suffix}"
            if tensor is None and not expected.is_optional:
                raise CheckpointError(f"the checkpoint lacks {name}")
            if tensor is not None and not expected.fits(tensor):
                raise CheckpointError(
                    f"expected {name} of shape {[*expected.shape]} in "
                    f"{' or '.join(map(str, expected.dtypes))}, got {[*tensor.shape]} in "
                    f"{tensor.dtype}"
                )
        if unknown := self.stored.keys() - {*format.expected, *format.SUFFIXES, "bias"}:
            raise CheckpointError(f"{self.name}.{min(unknown)} is no part of its format")

    def codes(self, tensors: Mapping[str, Tensor]) -> Codes:
        """Decodes the loaded tensors. `tensors` has a bias only if the model's layer has none."""
        if "bias" in tensors and tensors["bias"].any():  # Some tools give every layer one.
            raise CheckpointError(f"{self.name}.bias is not zero, but the layer has no bias")
        shaped = {
            suffix: tensors[suffix].to(self.stored[suffix].dtype).reshape(expected.shape)
            for suffix, expected in self.format.expected.items()
            if suffix in tensors
        }
        with self._named():
            return self.format.codes(shaped)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise CheckpointError(f"{self.name}: {error}") from None


def may_be_codes(format: type[LayerFormat], suffix: str, tensor: Tensor) -> bool:
    is_of_input = suffix.startswith(("input", "output", "activation"))
    return (suffix in format.SUFFIXES and not is_of_input) or is_narrow(tensor)


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype not in WIDE_FLOATS
