"""The bytes behind a packed weight, and what they mean."""

import weakref

import torch
from torch import Tensor

from torch_ops.packing import _lossless, _lossy
from torch_ops.packing._codes import Codes
from torch_ops.packing._layout import Layout
from torch_ops.packing._scheme import Scheme

# A weight in no particular layout: a lossless one's bfloat16 values, or a lossy one's codes.
Plain = Tensor | Codes


class Contents:
    """Shared by a weight and its aliases (`.data`, `.detach()`, `.t()`), as a storage would be."""

    def __init__(
        self, data: Tensor, layout: Layout | None, scheme: Scheme, dtype: torch.dtype
    ) -> None:
        """Without a layout, `data` is a lossless weight that stayed at 16 bits."""
        self.dtype = dtype
        self.source: weakref.ref[Contents] | None = None  # The weight of which this is a shard.
        self.trains_if_unpacked = False  # The `requires_grad` that a parameter was last asked for.
        self.replace(data, layout, scheme)

    def replace(self, data: Tensor, layout: Layout | None, scheme: Scheme) -> None:
        self.data, self.layout, self.is_view = data, layout, False
        self._scheme = [scheme]  # One list for all that share the bytes.
        self.operator_format = layout.operator_format if layout else ()
        self.is_packed_matrix = layout is not None and data.dim() == 1 and not layout.column_order

    @property
    def scheme(self) -> Scheme:
        return self._scheme[0]

    @scheme.setter
    def scheme(self, scheme: Scheme) -> None:
        self._scheme[0] = scheme

    @staticmethod
    def encode(plain: Plain, dtype: torch.dtype, like: Layout | None = None) -> "Contents":
        """Lays the values out in memory, reusing the layout `like` if that can hold them."""
        if isinstance(plain, Codes):
            return Contents(*_lossy.encode(plain, dtype, like), plain.scheme, dtype)
        encoded = _lossless.encode(plain, like)
        data, layout = encoded or (plain.clone(memory_format=torch.contiguous_format), None)
        return Contents(data, layout, Scheme("lossless"), dtype)

    def decode(self) -> Plain:
        if self.layout is None or self.scheme.format == "lossless":
            return unpack(self.data, self.layout, torch.bfloat16)
        return _lossy.decode(self.data, self.layout, self.scheme)

    def with_data(self, data: Tensor, dtype: torch.dtype | None = None) -> "Contents":
        contents = Contents(data, self.layout, self.scheme, dtype or self.dtype)
        contents.trains_if_unpacked = self.trains_if_unpacked
        return contents

    def view(self, matrices: Tensor) -> "Contents":
        """Contents for some matrices of this stack. They follow when `copy_` changes its scheme."""
        contents = self.with_data(matrices)
        contents._scheme, contents.is_view = self._scheme, True
        return contents


def matrix_of(stack: Tensor, index: int, layout: Layout | None) -> Tensor:
    return stack[index, : layout.nbytes] if layout else stack[index]


def unpack(data: Tensor, layout: Layout | None, dtype: torch.dtype) -> Tensor:
    if layout is None:
        return data.to(dtype, copy=True)
    if layout.column_order:
        as_stored = unpack(data[: layout.operator_bytes], layout._replace(column_order=0), dtype)
        return as_stored.index_select(1, layout.order(data).argsort())
    if data.dim() == 1:
        matrix: Tensor = torch.ops.torch_ops.unpack.default(data, layout.operator_format, dtype)
        return matrix
    matrices = data.new_empty((len(data), layout.n, layout.k), dtype=dtype)
    for index in range(len(data)):
        matrices[index] = unpack(matrix_of(data, index, layout), layout, dtype)
    return matrices
