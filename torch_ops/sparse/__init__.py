"""Products of a CSR matrix that is analysed once and applied many times."""

from torch_ops.sparse._matrix import CsrMatrix, spmm, spmv

__all__ = ["CsrMatrix", "spmm", "spmv"]

CsrMatrix.__module__ = __name__  # So that a pickle names the public class.
