from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, overload

import numpy as np
from numpy.typing import NDArray

class UnsupportedError(RuntimeError): ...
class OutOfMemoryError(RuntimeError): ...

class KernelRow:
    max_features: int
    max_tokens: int
    blocks_per_sm: int
    is_packed: bool
    quantizes_x: bool
    is_transposed: bool
    has_transposed_x: bool
    sums_segments: bool
    is_summed: bool
    is_grouped: bool
    keeps_slopes: bool
    is_ping_pong: bool
    is_gated: bool
    has_siblings: bool

KERNELS: list[KernelRow]
MAX_LAYERS: int

class DType:
    __members__: ClassVar[dict[str, DType]]
    float16: ClassVar[DType]
    bfloat16: ClassVar[DType]
    float32: ClassVar[DType]
    float64: ClassVar[DType]

class DeviceRates:
    dram_bytes_per_us: float
    flop_per_sm_us: float

class DeviceDescription:
    rates: DeviceRates
    name: str
    sm_count: int
    resident_clusters: list[int]
    sm90_obstacle: str

class WeightEncoding:
    __members__: ClassVar[dict[str, WeightEncoding]]

class GroupScale:
    __members__: ClassVar[dict[str, GroupScale]]
    name: str
    def __init__(self, value: int, /) -> None: ...

class WeightFormat:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self,
        encoding: WeightEncoding,
        group_scale: GroupScale,
        has_zero_points: bool,
        group_size: int,
        /,
    ) -> None: ...
    def is_packed(self) -> bool: ...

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
        weight_format: WeightFormat,
        is_gated: bool,
        siblings: Sequence[int],
        /,
    ) -> None: ...

class Workload:
    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        format: WeightFormat | None,
        quantize_x: bool,
        is_gated: bool,
        siblings: Sequence[int],
        is_transposed: bool,
        activates: bool,
        adds_residual: bool,
        batch_invariant: bool,
        /,
    ) -> None: ...

class CostModelFit:
    def __init__(
        self,
        resident_clusters: Sequence[int],
        rates: Sequence[float],
        trials: Sequence[tuple[Workload, str]],
        /,
    ) -> None: ...
    def estimates_us(self, constants: Sequence[float], /) -> list[float]: ...

def choose_plan(
    m: int,
    n: int,
    k: int,
    dtype: DType,
    device: DeviceDescription,
    is_gated: bool = False,
    siblings: Sequence[int] = (),
) -> str: ...
def invariant_segments(n: int, k: int, /) -> int: ...

_Vector = NDArray[np.floating[Any]]

def axpy_of_arrays(a: float, x: _Vector, y: _Vector | None, /) -> _Vector: ...
def dot_of_arrays(x: _Vector, y: _Vector, /) -> float: ...
def has_usable_device() -> bool: ...
def device_name() -> str: ...

# Only in a build with nvcc.
def use_tuned_plans(plans: Sequence[TunedPlan], /) -> None: ...
def cublaslt_version() -> int: ...
def describe_device(stream: int, /) -> DeviceDescription: ...

class CompilerLog(RuntimeError): ...

class Compiled:
    cubin: bytes
    ptx: str
    log: bytes
    symbols: list[str]

def compile(
    text: str,
    file_name: str,
    headers: Mapping[str, str],
    options: Sequence[str],
    names: Sequence[str],
    /,
) -> Compiled: ...
def nvrtc_version() -> int: ...
def nvrtc_path() -> str: ...
def demangle(symbol: str, /) -> str: ...
def load_parameter_bytes(image: bytes, /) -> dict[str, list[int]]: ...
def check_kernels_load(device: int, /) -> None: ...
def device_features(device: int, /) -> dict[str, bool]: ...

class PhysicalMemory:
    bytes: int
    def __init__(self, descriptor: int, size_bytes: int, /) -> None: ...
    def export_descriptor(self) -> int: ...

class GrowableBuffer:
    address: int
    mapped_bytes: int
    def __init__(self, device: int, max_bytes: int, /) -> None: ...
    def grow_to(self, size_bytes: int, /) -> None: ...
    def shrink_to(self, size_bytes: int, /) -> None: ...
    def chunks_of(self, size_bytes: int, /) -> list[PhysicalMemory]: ...
    def map_next(self, memory: PhysicalMemory, /) -> None: ...

class MulticastBuffer:
    addresses: list[int]
    def __init__(self, devices: Sequence[int], size_bytes: int, /) -> None: ...
    def broadcast(self, source: int, size_bytes: int, stream: int, /) -> None: ...

class SmGroups:
    count: int
    group_sms: int
    spare_sms: int
    def __init__(self, device: int, /) -> None: ...

class SmPartition:
    stream: int
    sm_count: int
    def __init__(self, groups: SmGroups, first: int, count: int, with_spare: bool, /) -> None: ...

class CudaArray:
    format: list[int]
    extents: list[list[int]]
    surface: int
    def __init__(
        self, device: int, format: Sequence[int], extent: Sequence[int], has_mipmaps: bool, /
    ) -> None: ...
    def write(self, data: int, channels: int, strides: Sequence[int], stream: int, /) -> None: ...
    def read(
        self, level: int, data: int, channels: int, strides: Sequence[int], stream: int, /
    ) -> None: ...

class TextureObject:
    handle: int
    descriptor: list[int]
    def __init__(self, array: CudaArray, filter: int, addressing: int, /) -> None: ...
    def sample(
        self,
        grid: int,
        out: int,
        channels: int,
        sides: Sequence[int],
        align_corners: bool,
        level: float | None,
        stream: int,
        /,
    ) -> None: ...

class ProfiledRange:
    def __init__(self, name: str, /) -> None: ...
    def close(self) -> None: ...
