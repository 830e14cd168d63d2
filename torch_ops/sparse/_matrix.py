"""The matrix and its products."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops import _ops
from torch_ops._numbers import plain_factors
from torch_ops.packing._tracing import outside_graphs
from torch_ops.sparse._arguments import (
    check_dense,
    check_edges,
    check_heads,
    check_nodes,
    check_sparse,
    checked_sides,
    kind_of,
)
from torch_ops.sparse._entry_order import in_given_order
from torch_ops.sparse._gradient_source import with_gradient_to
from torch_ops.sparse._storage import Storage, check_readable, narrowed, row_starts

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

Backend = Literal["auto", "native", "cusparse"]
Device = torch.device | str | int


class CsrMatrix:
    """A validated and analysed snapshot of a CSR matrix. Only ``update_values_`` changes it.

    Rows may be empty, and their columns unsorted or repeated. Gradients go to the tensor of values
    that was given last.

    Args:
        crow_indices: Where each row starts, and then the number of entries. int32 or int64.
        col_indices: Each entry's column. int32 or int64.
        values: float16, bfloat16, float32, float64, complex64 or complex128.
        shape: The rows and the columns, each below 2^31.
    """

    __array_ufunc__ = None  # Else NumPy would take it for a scalar in a @ array.
    _base: "CsrMatrix | None" = None  # Of a view, the matrix that it was taken from.

    @outside_graphs
    def __init__(
        self, crow_indices: Tensor, col_indices: Tensor, values: Tensor, shape: Sequence[int]
    ) -> None:
        given = {"crow_indices": crow_indices, "col_indices": col_indices, "values": values}
        for name, tensor in given.items():
            check_dense("CsrMatrix", name, tensor)
        self._storage = Storage(crow_indices, col_indices, values, *checked_sides(shape))
        self._is_transposed = self._is_conjugated = False

    @classmethod
    @outside_graphs
    def from_torch(cls, matrix: Tensor) -> "CsrMatrix":
        """From a two-dimensional sparse tensor in CSR, CSC or COO layout."""
        check_sparse(matrix)
        csr = matrix.to_sparse_csr()
        return cls(csr.crow_indices(), csr.col_indices(), csr.values(), csr.shape)

    @classmethod
    @outside_graphs
    def from_scipy(
        cls,
        matrix: "sparray | spmatrix",
        *,
        dtype: torch.dtype | None = None,
        device: Device | None = None,
    ) -> "CsrMatrix":
        """From any SciPy sparse format. Without a dtype, integers and booleans become float64."""
        if not hasattr(matrix, "tocsr"):
            raise TypeError(f"CsrMatrix: expected a SciPy sparse matrix, got {kind_of(matrix)}")
        checked_sides(matrix.shape)
        csr = matrix.tocsr()
        indptr, indices, values = (
            torch.tensor(each, device=device)
            for each in (csr.indptr, csr.indices[: csr.nnz], csr.data[: csr.nnz])
        )
        if values.is_complex() and dtype and not dtype.is_complex:
            raise RuntimeError(
                f"CsrMatrix: {dtype} would drop the imaginary parts of {values.dtype}"
            )
        is_inexact = values.is_floating_point() or values.is_complex()
        return cls(
            indptr,
            indices,
            values.to(dtype or (values.dtype if is_inexact else torch.float64)),
            csr.shape,
        )

    @classmethod
    @outside_graphs
    def from_edge_index(
        cls, edge_index: Tensor, values: Tensor | None = None, *, shape: Sequence[int]
    ) -> "CsrMatrix":
        """A graph's matrix: ``a @ x`` sums, for each target, its sources' rows of x.

        Args:
            edge_index: ``[2, edges]`` in int32 or int64, in any order. As in PyG, messages flow
                from the nodes in row 0 to those in row 1. An edge that is repeated counts twice.
            values: Each edge's weight, or else ones. Their gradient and ``update_values_`` keep
                the edges' order.
            shape: The numbers of targets and of sources.
        """
        if hasattr(edge_index, "as_tensor"):  # PyG's EdgeIndex.
            edge_index = edge_index.as_tensor()
        check_dense("CsrMatrix", "edge_index", edge_index)
        check_edges(edge_index, values)
        rows, columns = checked_sides(shape)
        check_readable(edge_index)
        sources, targets = edge_index
        check_nodes("source", sources, columns)
        check_nodes("target", targets, rows)
        with torch.inference_mode(False):
            targets, order = targets.sort(stable=True)
            if values is None:
                values = torch.ones_like(targets, dtype=torch.get_default_dtype())
            csr = (row_starts(targets, rows), sources[order], values)
            return cls._of(Storage(*csr, rows, columns, narrowed(order)))

    @classmethod
    def _of(
        cls, storage: Storage, is_transposed: bool = False, is_conjugated: bool = False
    ) -> "CsrMatrix":
        matrix = object.__new__(cls)
        matrix._storage = storage
        matrix._is_transposed, matrix._is_conjugated = is_transposed, is_conjugated
        return matrix

    @property
    def shape(self) -> torch.Size:
        sides = [self._storage.rows, self._storage.columns]
        return torch.Size(sides[::-1] if self._is_transposed else sides)

    @property
    def nnz(self) -> int:
        return self._storage.values.shape[0]

    @property
    def dtype(self) -> torch.dtype:
        return self._storage.values.dtype

    @property
    def device(self) -> torch.device:
        return self._storage.values.device

    @property
    def nbytes(self) -> int:
        """Its memory, with the transpose's, but without what ``backend="cusparse"`` adds."""
        return self._storage.nbytes()

    @property
    def T(self) -> "CsrMatrix":
        """A view: it shares the values, and sees their updates."""
        return _view(self, not self._is_transposed, self._is_conjugated)

    @property
    def H(self) -> "CsrMatrix":
        """The conjugate transpose, as a view."""
        return _view(self, not self._is_transposed, not self._is_conjugated)

    def to(self, *args: Any, **kwargs: Any) -> "CsrMatrix":  # noqa: ANN401
        """Takes ``Tensor.to``'s arguments. Returns a copy, or itself if nothing changes."""
        storage = self._storage.to(*args, **kwargs)
        if storage is self._storage:
            return self
        return self._of(storage, self._is_transposed, self._is_conjugated)

    def prepare(self, transpose: bool = False) -> "CsrMatrix":
        """Builds now what the first product would. Graph capture and ``fullgraph=True`` need that.

        ``transpose=True`` includes the products of ``T`` and ``H``, and the dense side's gradient.
        """
        if (transpose or self._is_transposed) and self._storage.transpose is None:
            if is_dynamo_compiling():  # With fullgraph=True, this becomes the error's text.
                torch._dynamo.graph_break(
                    "CsrMatrix: a transposed product or x's gradient needs the transposed pattern. "
                    "Call prepare(transpose=True) before compiling."
                )
            self._storage.prepare_transpose()
        return self

    def update_values_(self, values: Tensor) -> "CsrMatrix":
        """Copies in new values, in the order of the first, for the matrix and all its views."""
        self._storage.update_values(values)
        return self

    # Dynamo reaches these through _integration/sparse_operator.py.
    def __matmul__(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            return NotImplemented
        return (spmv if x.dim() == 1 else spmm)(self, x)

    def __rmatmul__(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            return NotImplemented
        check_dense("x @ CsrMatrix", "x", x)  # Flattening may copy it.
        if x.dim() < 2:
            return spmv(self.T, x)
        return torch.unflatten(spmm(self.T, x.flatten(0, -2).t()).t(), 0, x.shape[:-1])

    def __repr__(self) -> str:
        sizes = f"shape={[*self.shape]}, nnz={self.nnz}"
        return f"CsrMatrix({sizes}, dtype={self.dtype}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        """A view goes with its base, so that copies which are made together share their values."""
        shared = self._plain_csr() if self._base is None else {"base": self._base}
        return shared | self._orientation()

    @outside_graphs
    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of release 0.1.0 has called the constructor, and holds only the orientation.
        if "base" in state:
            self._base, self._storage = state["base"], state["base"]._storage
        elif "values" in state:
            values = state["values"]
            if state["requires_grad"]:
                values = with_gradient_to(state["leaf"], values)
            rows, columns = checked_sides(state["shape"])
            order = state.get("order")
            self._storage = Storage(state["crow"], state["col"], values, rows, columns, order)
            self._storage.leaf = state["leaf"]
            if state["has_transpose"]:
                self._storage.prepare_transpose()
        self._is_transposed, self._is_conjugated = state["_is_transposed"], state["_is_conjugated"]

    def __copy__(self) -> "CsrMatrix":
        twin = object.__new__(type(self))
        twin.__setstate__(self._plain_csr() | self._orientation())
        return twin

    def _orientation(self) -> dict[str, Any]:
        return {"_is_transposed": self._is_transposed, "_is_conjugated": self._is_conjugated}

    @outside_graphs
    def _plain_csr(self) -> dict[str, Any]:
        """The state as plain CSR, since the analysed form may change between releases."""
        storage = self._storage
        if storage.leaf is not None:  # Its owner may have freed it, and a copy reads it.
            check_dense("CsrMatrix", "values", storage.leaf)
        rows, columns = storage.coordinates()
        return {
            "crow": row_starts(rows, storage.rows),
            "col": columns,
            "values": in_given_order(storage.values.detach(), storage.order),
            "order": storage.order,
            "shape": (storage.rows, storage.columns),
            "requires_grad": storage.values.requires_grad,
            "leaf": storage.leaf,
            "has_transpose": storage.transpose is not None,
        }


def spmv(
    a: CsrMatrix | Tensor,
    x: Tensor,
    y: Tensor | None = None,
    *,
    alpha: complex = 1.0,
    beta: complex = 1.0,
    backend: Backend = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """``alpha * a @ x + beta * y`` for a vector x, computed in fp32 or wider and rounded once.

    Args:
        a: A ``CsrMatrix``. A sparse tensor works too, but is analysed at every call.
        x: With a's dtype and any strides.
        y: It broadcasts to the result's shape, and is not read if ``beta`` is 0.
        alpha: A number, which may be complex if a is.
        beta: The same.
        backend: ``"native"``, which ``"auto"`` picks, gives the same bits on every run.
            ``"cusparse"`` need not.
        out: Receives the result and is returned. It may be y, or share memory with any input.
    """
    return _multiply("spmv", a, x, y, alpha, beta, backend, out)


def spmm(
    a: CsrMatrix | Tensor,
    x: Tensor,
    y: Tensor | None = None,
    *,
    alpha: complex = 1.0,
    beta: complex = 1.0,
    backend: Backend = "auto",
    out: Tensor | None = None,
) -> Tensor:
    """``spmv`` for a dense matrix x. One that is not row-major is copied first.

    x may have more dimensions, such as ``[nodes, heads, channels]``. The sum runs over its first.
    """
    has_heads = isinstance(x, Tensor) and x.dim() > 2 and not x.is_nested
    if not has_heads:
        return _multiply("spmm", a, x, y, alpha, beta, backend, out)
    a = _as_matrix("spmm", a)
    check_heads(a.shape, x, y, out)
    shape = (a.shape[0], *x.shape[1:])
    flat_y = None if y is None else y.expand(shape).flatten(1)
    flat_out = None if out is None else out.flatten(1)
    flat = _multiply("spmm", a, x.flatten(1), flat_y, alpha, beta, backend, flat_out)
    if out is None:
        return flat.view(shape)
    # Flattening may have copied it.
    return out if out.is_contiguous() else out.copy_(flat.view(shape))


_FAST_PATHS = {
    "spmv": (_ops.try_spmv, _ops.try_spmv_out),
    "spmm": (_ops.try_spmm, _ops.try_spmm_out),
}


def _multiply(
    name: str,
    a: CsrMatrix | Tensor,
    x: Tensor,
    y: Tensor | None,
    alpha: complex,
    beta: complex,
    backend: Backend,
    out: Tensor | None,
) -> Tensor:
    a = _as_matrix(name, a)
    needs_transpose = a._is_transposed or (
        isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()
    )
    storage = a.prepare(needs_transpose)._storage
    matrix = (
        storage.values,
        storage.pattern,
        storage.rows,
        storage.columns,
        storage.traits,
    )
    transpose = storage.transpose if needs_transpose and storage.transpose else (None, None, 0)
    rest = (*matrix, *transpose, a._is_transposed, a._is_conjugated, backend)
    outs = () if out is None else (out,)
    if not is_dynamo_compiling():
        result = _FAST_PATHS[name][len(outs)](*outs, x, y, alpha, beta, *rest)
        if result is not None:
            return result
    op = getattr(torch.ops.torch_ops, name if out is None else f"{name}_out").default
    returned: Tensor = op(*outs, x, y, *plain_factors(name, alpha, beta), *rest)
    return returned if out is None else out


def _as_matrix(op: str, a: CsrMatrix | Tensor) -> CsrMatrix:
    if isinstance(a, CsrMatrix):
        return a
    if not isinstance(a, Tensor) or a.layout is torch.strided:
        raise TypeError(f"{op}: expected a CsrMatrix or a sparse tensor as a, got {kind_of(a)}")
    return CsrMatrix.from_torch(a)


def _view(matrix: CsrMatrix, is_transposed: bool, is_conjugated: bool) -> CsrMatrix:
    view = CsrMatrix._of(matrix._storage, is_transposed, is_conjugated)
    view._base = matrix if matrix._base is None else matrix._base
    return view
