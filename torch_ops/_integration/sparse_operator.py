"""Makes Dynamo trace ``@`` and ``@=`` with a CsrMatrix, which would otherwise break the graph.

A ``__torch_function__`` is the public way, but Dynamo hands it ``a @ x`` as ``x @ a``.
"""

import operator
from typing import Any

import wrapt
from torch._dynamo.variables.builtin import BuiltinVariable

from torch_ops.sparse import CsrMatrix


def _is_matrix(variable: Any) -> bool:
    return isinstance(getattr(variable, "value", None), CsrMatrix)


def _trace_operator(original: Any, builtin: Any, args: Any, kwargs: Any) -> Any:
    if builtin.fn in (operator.matmul, operator.imatmul) and len(args) == 3:
        translator, (left, right), _ = args
        if _is_matrix(left):
            return left.call_method(translator, "__matmul__", [right], {})
        if _is_matrix(right):
            return right.call_method(translator, "__rmatmul__", [left], {})
    return original(*args, **kwargs)


wrapt.wrap_function_wrapper(BuiltinVariable, "call_function", _trace_operator)
