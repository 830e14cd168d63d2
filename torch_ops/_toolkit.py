"""Where CUDA's headers are on the machine that runs us."""

import functools
import os
import shutil
from pathlib import Path

from torch_ops import _C

# A distribution may put CUDA's here, among libc's. NVRTC cannot read those, and naming the folder
# to a C++ compiler breaks its #include_next.
SYSTEM_HEADERS = Path("/usr/include")


@functools.cache
def include_directories() -> tuple[Path, ...]:
    """First the headers beside the loaded NVRTC, which in PyTorch's wheels lack CCCL and crt."""
    nvcc = shutil.which("nvcc")
    homes = [
        Path(_C.nvrtc_path()).resolve().parent.parent,
        os.environ.get("CUDA_HOME"),
        nvcc and Path(nvcc).resolve().parent.parent,
        "/usr/local/cuda",
    ]
    found = [Path(home, part) for home in homes if home for part in ("include", "include/cccl")]
    markers = ("cuda_fp16.h", "cuda/std")
    usable = (each.resolve() for each in found if any((each / name).exists() for name in markers))
    return tuple(each for each in dict.fromkeys(usable) if each != SYSTEM_HEADERS)
