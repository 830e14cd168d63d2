"""What the formats have in common."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torch_ops.packing._codes import Codes, from_tensors
from torch_ops.packing._scheme import WHOLE, Format, Scheme

WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
WORDS = (torch.int32,)


class CheckpointError(ValueError):
    """The checkpoint is damaged, or stored in a way that torch_ops cannot run."""


@contextlib.contextmanager
def reading_settings() -> Iterator[None]:
    """Any value of a `quantization_config` may have the wrong type, be absent or be no pattern."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, re.error) as error:
        raise CheckpointError(f"its quantization_config is malformed: {error!r}") from error


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    is_optional: bool = False

    def fits(self, tensor: Tensor) -> bool:
        """Ignores dimensions of size 1, on which the tools disagree."""
        return tensor.dtype in self.dtypes and _squeezed(tensor.shape) == _squeezed(self.shape)


class Layer(NamedTuple):
    names: tuple[str, str]  # In the checkpoint, and in the model.
    n: int
    k: int
    stored: Mapping[str, Tensor]  # On the meta device, by the last part of their names.


class LayerFormat:
    """One layer of a checkpoint. Its tensors go by the last parts of their names."""

    # All that the format may add to a layer's weight and bias.
    SUFFIXES: ClassVar[frozenset[str]]
    # Whether transformers' Conv1D is stored as a Linear would be.
    STORES_CONV1D: ClassVar[bool] = False

    scheme: Scheme
    expected: dict[str, Expected]  # The tensors that we read. Other SUFFIXES are ignored.
    activations: str | None = None  # What the checkpoint would have x rounded to.

    def __init__(self, settings: dict[str, Any], layer: Layer) -> None:
        self.n, self.k = layer.n, layer.k

    @staticmethod
    def check(settings: dict[str, Any]) -> None:
        """Raises for settings under which no layer could be read."""
        raise NotImplementedError

    def codes(self, tensors: Mapping[str, Tensor]) -> Codes:
        """Decodes the tensors of `expected`, which come in the shapes given there."""
        raise NotImplementedError

    @property
    def scale_shape(self) -> tuple[int, int]:
        return self.scheme.scale_shape(self.n, self.k)

    def _codes(
        self,
        codes: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        group_indices: Tensor | None = None,
    ) -> Codes:
        scheme = self.scheme
        default = scheme.middle_code if codes.dtype == torch.uint8 else 0
        if not scheme.has_zero_points and zero_points is not None:
            # Some tools store them for symmetric weights too, which would be larger and slower.
            zero_points = None if (zero_points.float() == default).all() else zero_points
        return from_tensors(
            scheme.format, codes, scales, zero_points, scheme.group_size, group_indices
        )


def scheme_of(format: Format, columns: object, rows: object = 1) -> Scheme:
    """With groups of that size, where -1 is the whole extent."""
    if not (isinstance(columns, int) and (columns == WHOLE or (columns > 0 and columns % 32 == 0))):
        raise CheckpointError(f"expected groups of a multiple of 32 columns, got {columns!r}")
    if not (isinstance(rows, int) and (rows == WHOLE or rows > 0)):
        raise CheckpointError(f"expected blocks of 1 or more rows, got {rows!r}")
    return Scheme(format, rows, columns)


def integer_format(bits: object) -> Format:
    require_one_of("the number of bits", bits, 4, 8)
    return "int4" if bits == 4 else "int8"


def require_one_of(setting: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise CheckpointError(
            f"expected {' or '.join(map(repr, supported))} as {setting}, got {value!r}"
        )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
