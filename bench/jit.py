"""Times a run-time kernel's compilation, its loading from the cache, and its launch beside CuPy's.

python -m bench.jit
"""

import importlib.util
import os
import tempfile
import uuid

import torch

from bench import command
from bench.timing import host, wall_us
from torch_ops import jit
from torch_ops._timing import Call

SOURCE = """
extern "C" __global__ void axpy(const float* x, float a, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
"""


def time_to_first_launch(header: str) -> dict[str, float]:
    """Under a new name, which no cache knows: neither ours nor the driver's."""
    name, x = f"axpy_{uuid.uuid4().hex}", torch.zeros(256, device="cuda")

    def first_launch() -> None:
        jit.compile(header + SOURCE.replace("axpy", name))[name](x, 2.5, x, 256, threads=256)

    return {"compile": wall_us(first_launch) / 1e3, "from the cache": wall_us(first_launch) / 1e3}


def launchers() -> dict[str, Call]:
    x, y = torch.zeros(2, 256, device="cuda")
    axpy = jit.compile(SOURCE).axpy
    operator = axpy.as_op("bench::axpy", launch={"grid": 1, "block": 256})
    calls: dict[str, Call] = {
        "ours": lambda _: axpy(x, 2.5, y, 256, grid=1, block=256),
        "ours, threads=": lambda _: axpy(x, 2.5, y, 256, threads=256),
        "ours, as an op": lambda _: operator(x, 2.5, y, 256),
        "Tensor.add_": lambda _: y.add_(x, alpha=2.5),
    }
    if importlib.util.find_spec("cupy"):
        import cupy

        raw = cupy.RawKernel(SOURCE, "axpy")
        arguments = (cupy.asarray(x), cupy.float32(2.5), cupy.asarray(y), cupy.int32(256))
        calls["CuPy's RawKernel"] = lambda _: raw((1,), (256,), arguments)
    return calls


def main() -> None:
    arguments = command.start(command.new_parser(__doc__, "jit", rounds=15))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCH_OPS_CACHE_DIR"] = cache
        headers = {
            "the process's first kernel": "",
            "a later one": "",
            "with fp16 and bf16": "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n",
        }
        rows = [
            {"case": case, "ms": command.rounded(time_to_first_launch(header))}
            for case, header in headers.items()
        ]
        calls = launchers()
    medians = host(calls, 1, arguments.rounds)
    rows.append({"case": "a launch's host time", "us": command.rounded(medians)})
    print(*rows, sep="\n")
    command.write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
