"""What a CsrMatrix shares with its transposed views."""

import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ops import _ops
from torch_ops.packing._tracing import outside_graphs
from torch_ops.sparse._arguments import check_dense, check_values
from torch_ops.sparse._entry_order import in_stored_order
from torch_ops.sparse._gradient_source import leaf_or_none

_TRANSPOSING = threading.Lock()


class Transpose(NamedTuple):
    values: Tensor
    pattern: Tensor
    traits: int


class Storage:
    """The values and the analysed pattern.

    The values never move, so a captured graph sees every update. `order` is as in
    `in_stored_order`, and `leaf` is the leaf tensor that gave the values, if one did.
    """

    def __init__(
        self,
        crow_indices: Tensor,
        col_indices: Tensor,
        values: Tensor,
        rows: int,
        columns: int,
        order: Tensor | None = None,
    ) -> None:
        check_values(values, col_indices)
        check_readable(values)
        self.rows, self.columns, self.order = rows, columns, order
        self.leaf = leaf_or_none(values)
        self.transpose: Transpose | None = None
        self._transposed_order: Tensor | None = None
        self._has_captured_update = False
        # Whatever mode the caller is in, the matrix may be trained through later.
        with torch.inference_mode(False), torch.enable_grad():
            self.values = in_stored_order(values, order).clone(
                memory_format=torch.contiguous_format
            )
            self.pattern, self.traits = self._analyse(crow_indices, col_indices, rows, columns)

    def coordinates(self) -> tuple[Tensor, Tensor]:
        return _ops.decode_pattern(self.pattern, self.rows, self.columns, len(self.values))

    def to(self, *args: Any, **kwargs: Any) -> "Storage":  # noqa: ANN401
        # An empty slice lets Tensor.to parse the arguments without copying anything.
        empty = self.values.detach()[:0]
        converted = empty.to(*args, **kwargs)
        return self if converted is empty else self._copy_like(converted)

    @outside_graphs
    def _copy_like(self, like: Tensor) -> "Storage":
        if self.values.is_complex() and not like.is_complex():
            raise RuntimeError(
                f"CsrMatrix: {like.dtype} would drop the imaginary parts of {self.values.dtype}"
            )
        with torch.inference_mode(False), torch.enable_grad():
            rows, columns = (each.to(like.device) for each in self.coordinates())
            starts, values = row_starts(rows, self.rows), self.values.to(like)
            copy = Storage(starts, columns, values, self.rows, self.columns)
            copy.leaf = self.leaf
            copy.order = None if self.order is None else self.order.to(like.device)
        if self.transpose:
            copy.prepare_transpose()
        return copy

    def nbytes(self) -> int:
        kept = [
            self.values,
            self.pattern,
            *(self.transpose or ())[:2],
            self._transposed_order,
            self.order,
        ]
        return sum(each.nbytes for each in kept if each is not None)

    @outside_graphs
    def prepare_transpose(self) -> None:
        with _TRANSPOSING, torch.inference_mode(False):
            if self.transpose is not None:
                return
            obstacle = _obstacle_to_analysis(self.values)
            if self._has_captured_update:  # Its replays would leave the transpose stale.
                obstacle = "capturing update_values_"
            if obstacle:
                raise RuntimeError(
                    "CsrMatrix: a transposed product or x's gradient needs the transposed pattern. "
                    f"Call prepare(transpose=True) before {obstacle}."
                )
            if self.values.is_cuda and len(self.values) >= 2**31:  # The limit of torch.sort.
                raise RuntimeError(
                    "CsrMatrix: transposing on the GPU takes fewer than 2^31 entries, "
                    f"got {len(self.values)}"
                )
            rows, columns = self.coordinates()
            columns, order = columns.sort(stable=True)
            starts = row_starts(columns, self.columns)
            values = self.values.detach()[order]
            self.transpose = Transpose(
                values, *self._analyse(starts, rows[order], self.columns, self.rows)
            )

    @outside_graphs
    def update_values(self, values: Tensor) -> None:
        check_dense("update_values_", "values", values)
        expected, got = (f"{[*v.shape]} {v.dtype} on {v.device}" for v in (self.values, values))
        if got != expected:
            raise RuntimeError(
                f"update_values_: expected values like the old, {expected}, got {got}"
            )
        with _TRANSPOSING, torch.inference_mode(False), torch.enable_grad():
            self._has_captured_update |= _is_capturing(values)
            order = self._order_of_transpose() if self.transpose else None
            self.values = self.values.detach().copy_(in_stored_order(values, self.order))
            self.leaf = leaf_or_none(values)
            if self.transpose and order is not None:
                torch.index_select(self.values.detach(), 0, order, out=self.transpose.values)

    def _order_of_transpose(self) -> Tensor:
        """Each transposed entry's place in `values`. It is large, so it is built only on update."""
        if self._transposed_order is not None:
            return self._transposed_order
        order = self.coordinates()[1].argsort(stable=True)
        order = narrowed(order)
        if not _is_capturing(order):  # A captured sort does not run until it is replayed.
            self._transposed_order = order
        return order

    def _analyse(
        self, starts: Tensor, indices: Tensor, rows: int, columns: int
    ) -> tuple[Tensor, int]:
        """Call it last: it synchronises, after which any stream may use what was built."""
        pattern, traits = _ops.analyse_csr(starts, indices, rows, columns, self.values.itemsize)
        if pattern.is_cuda:
            weakref.finalize(self, _ops.release_cusparse, pattern).atexit = False
        return pattern, traits


def check_readable(tensor: Tensor) -> None:
    if obstacle := _obstacle_to_analysis(tensor):
        raise RuntimeError(f"CsrMatrix: building one reads its data, so do it before {obstacle}")


def narrowed(order: Tensor) -> Tensor:
    return order.int() if len(order) < 2**31 else order


def row_starts(sorted_rows: Tensor, rows: int) -> Tensor:
    every_row = torch.arange(rows + 1, dtype=sorted_rows.dtype, device=sorted_rows.device)
    return torch.searchsorted(sorted_rows, every_row, out_int32=len(sorted_rows) < 2**31)


def _obstacle_to_analysis(values: Tensor) -> str | None:
    if _is_capturing(values):
        return "the capture"
    if torch.compiler.is_exporting():
        return "torch.export"
    is_transformed = torch._C._functorch.is_gradtrackingtensor(values.detach())
    return "torch.func's transform" if is_transformed else None


def _is_capturing(tensor: Tensor) -> bool:
    if not tensor.is_cuda:
        return False
    with torch.cuda.device(tensor.device):
        return torch.cuda.is_current_stream_capturing()
