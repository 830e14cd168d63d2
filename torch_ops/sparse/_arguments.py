"""Checks of a matrix's and a product's arguments."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops import _ops

_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)
_ARRAYS_OF_LAYOUT = {
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_coo: ("_indices", "_values"),  # The public ones refuse an uncoalesced tensor.
}


def kind_of(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"a {'nested ' if value.is_nested else ''}tensor with layout {value.layout}"


def checked_sides(shape: Sequence[int]) -> tuple[int, int]:
    try:
        rows, columns = map(operator.index, shape)
    except (TypeError, ValueError):
        raise TypeError(f"CsrMatrix: expected two integers as shape, got {shape!r}") from None
    if not (0 <= rows < 2**31 and 0 <= columns < 2**31):
        raise RuntimeError(
            f"CsrMatrix: expected a shape with sides from 0 to 2^31 - 1, got {[rows, columns]}"
        )
    return rows, columns


def check_dense(op: str, name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{op}: expected a dense tensor as {name}, got {kind_of(tensor)}")
    if not torch.compiler.is_dynamo_compiling():
        _ops.check_storage(op, name, tensor)


def check_sparse(matrix: Tensor) -> None:
    if not isinstance(matrix, Tensor) or matrix.layout not in _ARRAYS_OF_LAYOUT:
        raise TypeError(f"CsrMatrix: expected a CSR, CSC or COO tensor, got {kind_of(matrix)}")
    if matrix.dim() != 2 or matrix.dense_dim() != 0:
        raise RuntimeError(
            f"CsrMatrix: expected just two sparse dimensions, got shape {[*matrix.shape]}"
        )
    checked_sides(matrix.shape)
    for name in _ARRAYS_OF_LAYOUT[matrix.layout]:
        check_dense("CsrMatrix", name.removeprefix("_"), getattr(matrix, name)())


def check_edges(edge_index: Tensor, values: Tensor | None) -> None:
    if edge_index.dim() != 2 or len(edge_index) != 2:
        raise RuntimeError(
            f"CsrMatrix: expected edge_index of shape [2, edges], got {[*edge_index.shape]}"
        )
    if edge_index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(
            f"CsrMatrix: expected edge_index in int32 or int64, got {edge_index.dtype}"
        )
    if values is not None:
        check_dense("CsrMatrix", "values", values)
        expected = f"{[edge_index.shape[1]]} on {edge_index.device}"
        if (got := f"{[*values.shape]} on {values.device}") != expected:
            raise RuntimeError(f"CsrMatrix: expected a value for each edge, {expected}, got {got}")


def check_nodes(role: str, nodes: Tensor, count: int) -> None:
    """Checks that the nodes are in range. It reads the data, and so waits for the device."""
    strays = ((nodes < 0) | (nodes >= count)).nonzero()
    if len(strays):
        edge = int(strays[0])
        raise RuntimeError(
            f"CsrMatrix: edge {edge} has the {role} {int(nodes[edge])}, but the shape, which is "
            f"(targets, sources), has {count} {role}s"
        )


def check_values(values: Tensor, col_indices: Tensor) -> None:
    if values.dtype not in _DTYPES:
        names = ", ".join(str(each).removeprefix("torch.") for each in _DTYPES)
        raise RuntimeError(f"CsrMatrix: expected values in one of {names}, got {values.dtype}")
    if values.shape != col_indices.shape:
        shapes = f"{[*values.shape]} and {[*col_indices.shape]}"
        raise RuntimeError(f"CsrMatrix: expected values and col_indices of one shape, got {shapes}")
    if values.device != col_indices.device:
        raise RuntimeError(
            f"CsrMatrix: expected col_indices on {values.device}, got {col_indices.device}"
        )


def check_heads(sides: Sequence[int], x: Tensor, y: Tensor | None, out: Tensor | None) -> None:
    """Checks the shapes as the caller gave them. The operator sees them only flattened to 2-D."""
    for name, tensor in [("x", x), ("y", y), ("out", out)]:
        if tensor is not None:
            check_dense("spmm", name, tensor)
    rows, columns = sides
    if x.shape[0] != columns:
        raise RuntimeError(
            f"spmm: expected x of shape [{columns}, ...] for a matrix of shape {[rows, columns]}, "
            f"got {[*x.shape]}"
        )
    shape = (rows, *x.shape[1:])
    if out is not None and out.shape != shape:
        raise RuntimeError(f"spmm: expected out of shape {[*shape]}, got {[*out.shape]}")
    if y is not None:
        sizes = zip(reversed(y.shape), reversed(shape), strict=False)
        if y.dim() > len(shape) or any(own != 1 and own != full for own, full in sizes):
            raise RuntimeError(f"spmm: expected y to broadcast to {[*shape]}, got {[*y.shape]}")
