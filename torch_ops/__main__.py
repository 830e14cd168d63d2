"""python -m torch_ops info | tune"""

import argparse
import platform
import re

import torch

import torch_ops
import torch_ops._build_info as build
from torch_ops import _C, _ops, _tuning_cache
from torch_ops._cache_directory import cache_directory


def weight_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected N x K such as 6144x4096, got '{text}'")
    return int(match[1]), int(match[2])


def describe_build() -> str:
    if not build.CUDA_VERSION:
        return "the CPU paths only: nvcc was not found"
    kernels = f"CUDA {build.CUDA_VERSION} kernels for {build.CUDA_TARGETS}"
    return kernels if build.CUDA_OPS else f"{kernels}, but CPU operators only, like this PyTorch"


def print_info() -> None:
    print(f"torch_ops  {torch_ops.__version__}")
    print(f"Python     {platform.python_version()}")
    print(f"PyTorch    {torch.__version__}")
    if build.CUDA_VERSION:
        print(f"cuBLASLt   {_C.cublaslt_version()}")
    print(f"built      {describe_build()}")
    print(f"glue       {_ops.__file__}")
    print(f"cache      {cache_directory()}")
    devices = torch.cuda.device_count() if build.CUDA_OPS and torch.cuda.is_available() else 0
    if devices == 0:
        print("device     no GPU in use: linear runs on the CPU")
    for index in range(devices):
        with torch.cuda.device(index):
            device = _C.describe_device(torch.cuda.current_stream().cuda_stream)
        obstacle = device.sm90_obstacle
        tuned = _tuning_cache.active_entries(_tuning_cache.Gpu(device.name, device.sm_count))
        print(
            f"cuda:{index}     {device.name}, sm_{device.compute_capability}, "
            f"{device.sm_count} SMs; "
            f"{f'cuBLASLt only, as {obstacle}' if obstacle else 'the Hopper kernel runs'}; "
            f"{len(tuned)} tuned plans"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, devices and what was built")
    tune = commands.add_parser("tune", help="measure plans on this GPU and keep the winners")
    tune.add_argument(
        "shapes",
        nargs="*",
        type=weight_shape,
        default=[(6144, 4096)],
        metavar="NxK",
        help="weight shapes (default: 6144x4096)",
    )
    tune.add_argument(
        "--dtype", nargs="+", choices=[*_C.DType.__members__], default=["bfloat16", "float16"]
    )
    tune.add_argument("--m", nargs="+", type=int, help="batch sizes (default: all up to 8192)")
    arguments = parser.parse_args()
    if arguments.command == "info":
        print_info()
        return
    try:
        entries = [
            entry
            for name in arguments.dtype
            for entry in torch_ops.tuning.tune(
                arguments.shapes, dtype=getattr(torch, name), batch_sizes=arguments.m
            )
        ]
    except (ValueError, RuntimeError) as error:
        parser.exit(1, f"{error}\n")
    for entry in entries:
        plan = entry.plan or "the planner's choice"
        print(f"{entry.dtype} {entry.n} x {entry.k}, M = {entry.m_min}..{entry.m_max}: {plan}")


if __name__ == "__main__":
    main()
