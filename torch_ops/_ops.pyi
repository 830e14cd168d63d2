import enum
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor, device, dtype

class LinearExplanation:
    plan: str
    reason: str
    workspace_bytes: int

class Backend(enum.Enum):
    NONE = ...
    META = ...
    CPU = ...
    CUBLASLT = ...
    HOPPER = ...

class LinearRoute:
    backend: Backend
    reason: str

def linear_route(
    device: device, dtype: dtype, has_unaligned_transpose: bool, batch_invariant: bool, /
) -> LinearRoute: ...
def keeps_slopes(x: Tensor, weight: Tensor, batch_invariant: bool, /) -> bool: ...

_Result = TypeVar("_Result")
_Optional = Tensor | None

# The arguments of each schema, in its order.
_OfLinear = Callable[
    [Tensor, Tensor, _Optional, str | None, _Optional, dtype | None, bool, str | None], _Result
]
_OfGated = Callable[[Tensor, Tensor, Tensor, str | None, bool, str | None], _Result]
_OfMulti = Callable[[Tensor, Sequence[Tensor], Sequence[_Optional], bool, str | None], _Result]
_Format = Sequence[int]
_OfPacked = Callable[
    [
        Tensor,
        Tensor,
        _Format,
        _Optional,
        str | None,
        _Optional,
        dtype | None,
        bool,
        str | None,
        bool,
    ],
    _Result,
]
_OfPackedGated = Callable[
    [Tensor, Tensor, Tensor, _Format, str | None, bool, str | None, bool], _Result
]
_OfPackedMulti = Callable[
    [Tensor, Sequence[Tensor], _Format, Sequence[_Optional], bool, str | None, bool], _Result
]

# Every operator has a fast path, `try_<name>`, which takes its schema's arguments by position.
def __getattr__(name: str) -> Callable[..., Tensor | None]: ...

try_linear_multi: _OfMulti[list[Tensor] | None]
try_packed_linear_multi: _OfPackedMulti[list[Tensor] | None]

def check_storage(op: str, name: str, tensor: Tensor, /) -> None: ...
def analyse_csr(
    crow_indices: Tensor, col_indices: Tensor, rows: int, columns: int, value_bytes: int, /
) -> tuple[Tensor, int]: ...
def decode_pattern(
    pattern: Tensor, rows: int, columns: int, entries: int, /
) -> tuple[Tensor, Tensor]: ...

plan_names: _OfLinear[list[str]]
gated_plan_names: _OfGated[list[str]]
multi_plan_names: _OfMulti[list[str]]
packed_plan_names: _OfPacked[list[str]]
packed_gated_plan_names: _OfPackedGated[list[str]]
packed_multi_plan_names: _OfPackedMulti[list[str]]

explain: _OfLinear[LinearExplanation]
explain_gated: _OfGated[LinearExplanation]
explain_multi: _OfMulti[LinearExplanation]
explain_packed: _OfPacked[LinearExplanation]
explain_packed_gated: _OfPackedGated[LinearExplanation]
explain_packed_multi: _OfPackedMulti[LinearExplanation]

grouped_plan_names: Callable[..., list[list[str]]]
experts_plan_names: Callable[..., list[list[str]]]
explain_grouped: Callable[..., LinearExplanation]
explain_experts: Callable[..., LinearExplanation]

# Only in a build with CUDA.
_Dims = int | Sequence[int] | None

class KernelLibrary: ...

def kernel_library(image: bytes, /) -> KernelLibrary: ...

class CheckedKernel:
    def __init__(
        self, name: str, library: KernelLibrary, symbol: str, parameters: Sequence[object], /
    ) -> None: ...
    def __call__(
        self,
        *arguments: object,
        grid: _Dims = None,
        block: _Dims = None,
        threads: int | None = None,
        cluster: _Dims = None,
        shared_bytes: int = 0,
        cooperative: bool = False,
        pdl: bool = False,
    ) -> None: ...
    def _pack(self, *arguments: object) -> list[bytes]: ...
    def _occupancy(self, block: int | None, shared_bytes: int, /) -> list[int]: ...

def tensor_over(
    address: int, shape: Sequence[int], of: dtype, device: int, owner: object, alias: _Optional, /
) -> Tensor: ...
def copy_strided(dst: Tensor, src: Tensor, non_blocking: bool, engine: str | None, /) -> str: ...
def fill_strided(dst: Tensor, element: Tensor, non_blocking: bool, /) -> None: ...
def release_cusparse(pattern: Tensor, /) -> None: ...
