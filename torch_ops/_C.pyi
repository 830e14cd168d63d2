from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

class KernelConfig:
    max_rows: int
    gated: bool
    max_tokens: int
    blocks_per_sm: int

KERNEL_CONFIGS: list[KernelConfig]

class DType:
    __members__: ClassVar[dict[str, DType]]
    float16: ClassVar[DType]
    bfloat16: ClassVar[DType]
    float32: ClassVar[DType]
    float64: ClassVar[DType]

class DeviceDescription:
    name: str
    compute_capability: int
    sm_count: int
    resident_clusters: list[int]
    sm90_obstacle: str

class TunedPlan:
    def __init__(
        self,
        gpu: str,
        sm_count: int,
        dtype: DType,
        n: int,
        k: int,
        m_min: int,
        m_max: int,
        plan: str,
        /,
    ) -> None: ...

class CostModelFit:
    def __init__(
        self, resident_clusters: Sequence[int], trials: Sequence[tuple[int, int, int, str]], /
    ) -> None: ...
    def estimates_us(self, constants: Sequence[float], /) -> list[float]: ...

def choose_plan(m: int, n: int, k: int, dtype: DType, device: DeviceDescription, /) -> str: ...

_Vector = NDArray[np.floating[Any]]

def axpy_of_arrays(a: float, x: _Vector, y: _Vector | None, /) -> _Vector: ...
def dot_of_arrays(x: _Vector, y: _Vector, /) -> float: ...
def has_usable_device() -> bool: ...
def device_name() -> str: ...

# Only in a build with nvcc.
def use_tuned_plans(plans: Sequence[TunedPlan], /) -> None: ...
def cublaslt_version() -> int: ...
def describe_device(stream: int, /) -> DeviceDescription: ...
