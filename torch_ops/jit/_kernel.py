"""A kernel. Its launch and all checks are in csrc/ops/jit/kernel_cuda.cpp."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from torch_ops import _ops
from torch_ops.jit._operator import LaunchOptions, define_operator
from torch_ops.jit._program import Binary

if TYPE_CHECKING:
    from torch._ops import OpOverloadPacket

    from torch_ops._ops import CheckedKernel
else:
    CheckedKernel = getattr(_ops, "CheckedKernel", object)  # A build without CUDA lacks it.


class Occupancy(NamedTuple):
    block: int  # The threads that the next two figures are for.
    blocks_per_sm: int
    resident_blocks: int  # On the current stream's SMs: the largest cooperative grid.
    best_block: int
    registers: int
    static_shared_bytes: int
    local_bytes: int


class strided:
    """Passes a tensor that is not contiguous, for a kernel that minds its strides."""

    def __init__(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"jit.strided: expected a tensor, got {type(tensor).__name__}")
        self.strided_tensor = tensor


class Kernel(CheckedKernel):
    """`kernel(*args, grid=, block=, cluster=None, shared_bytes=0, cooperative=False, pdl=False)`

    launches it on the current stream. `threads=n` may take the place of `grid`, and of `block`.
    """

    def __init__(self, name: str, binary: Binary) -> None:
        self.name = name
        symbol, self.parameters = binary.kernels[name]
        super().__init__(name, binary.library, symbol, self.parameters)

    def __repr__(self) -> str:
        return f"<jit.Kernel {self.name}({', '.join(map(str, self.parameters))})>"

    def occupancy(self, block: int | None = None, shared_bytes: int = 0) -> Occupancy:
        """On the current device, for blocks of that many threads or else for the best size."""
        return Occupancy(*self._occupancy(block, shared_bytes))

    def as_op(self, name: str, *, launch: LaunchOptions) -> "OpOverloadPacket":
        """Registers torch.ops.<ns>.<name>, which writes its non-const pointers and returns nothing.

        `launch` is the launch's keywords, or makes them from the arguments of each call.
        """
        return define_operator(name, self.parameters, self, launch)
