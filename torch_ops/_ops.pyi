from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor, dtype

class LinearExplanation:
    plan: str
    reason: str
    workspace_bytes: int

_Result = TypeVar("_Result")
_Optional = Tensor | None

# The arguments of each schema, in its order.
_OfLinear = Callable[
    [Tensor, Tensor, _Optional, str | None, _Optional, dtype | None, bool, str | None], _Result
]
_OfGated = Callable[[Tensor, Tensor, Tensor, str | None, bool, str | None], _Result]
_OfMulti = Callable[[Tensor, Sequence[Tensor], Sequence[_Optional], bool, str | None], _Result]

try_linear: _OfLinear[Tensor | None]
try_linear_out: Callable[
    [Tensor, Tensor, Tensor, _Optional, str | None, _Optional, dtype | None, bool, str | None],
    Tensor | None,
]
try_gated_linear: _OfGated[Tensor | None]
try_linear_multi: _OfMulti[list[Tensor] | None]
try_gemm: Callable[[Tensor, Tensor, _Optional, float, float], Tensor | None]
try_gemm_out: Callable[[Tensor, Tensor, Tensor, _Optional, float, float], Tensor | None]
try_scale: Callable[[Tensor, float | Tensor], Tensor | None]
try_scale_: Callable[[Tensor, float | Tensor], Tensor | None]
try_saxpy: Callable[[Tensor, float | Tensor, Tensor], Tensor | None]
try_saxpy_: Callable[[Tensor, float | Tensor, Tensor], Tensor | None]
try_dot: Callable[[Tensor, Tensor, dtype | None], Tensor | None]
try_spmv: Callable[..., Tensor | None]
try_spmm: Callable[..., Tensor | None]
try_spmv_out: Callable[..., Tensor | None]
try_spmm_out: Callable[..., Tensor | None]

def analyse_csr(
    crow_indices: Tensor, col_indices: Tensor, rows: int, columns: int, value_bytes: int, /
) -> tuple[Tensor, int]: ...
def decode_pattern(
    pattern: Tensor, rows: int, columns: int, entries: int, /
) -> tuple[Tensor, Tensor]: ...
def release_cusparse(pattern: Tensor, /) -> None: ...

plan_names: _OfLinear[list[str]]
gated_plan_names: _OfGated[list[str]]
multi_plan_names: _OfMulti[list[str]]

explain: _OfLinear[LinearExplanation]
explain_gated: _OfGated[LinearExplanation]
explain_multi: _OfMulti[LinearExplanation]
