"""python -m torch_ops info | tune"""

import argparse
import platform
import re
import sys
from typing import get_args

import torch

import torch_ops
import torch_ops._build_info as build
from torch_ops import _C, _ops
from torch_ops._cache_directory import cache_directory
from torch_ops.packing._scheme import Format
from torch_ops.tuning._cache import Gpu, active_entries, expired_entries
from torch_ops.tuning._layers import Shape
from torch_ops.tuning._tuner import tunable_dtype


def weight_shape(text: str) -> Shape:
    if not (match := re.fullmatch(r"([1-9]\d*(?:\+[1-9]\d*)*)[xX]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected N x K such as 6144x4096, got '{text}'")
    widths = tuple(map(int, match[1].split("+")))
    return widths if len(widths) > 1 else widths[0], int(match[2])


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
        print(f"cuda:{index}     {describe_gpu(index)}")


def describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    hardware = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"
    try:
        _C.check_kernels_load(index)
        with torch.cuda.device(index):
            device = _C.describe_device(torch.cuda.current_stream().cuda_stream)
    except RuntimeError as error:
        return f"{hardware}; our kernels cannot run: {error}"
    obstacle = device.sm90_obstacle
    route = f"cuBLASLt only, as {obstacle}" if obstacle else "the Hopper kernel runs"
    return f"{hardware}; {route}; {describe_tuning(Gpu(device.name, device.sm_count))}"


def describe_tuning(gpu: Gpu) -> str:
    tuned = f"{len(active_entries(gpu))} tuned plans"
    expired = len(expired_entries(gpu))
    return f"{tuned}, and {expired} for another cuBLASLt: tune again" if expired else tuned


def with_shapes_first(words: list[str]) -> list[str]:
    """An option that takes a list would swallow a shape after it. No other value has an x."""
    command, rest = words[:1], [word for word in words[1:] if word != "--"]
    return command + sorted(rest, key=lambda word: not re.match(r"\d.*[xX]", word))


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
        help="weight shapes, or siblings such as 4096+1024+1024x4096 (default: 6144x4096)",
    )
    tune.add_argument(
        "--dtype",
        nargs="+",
        action="extend",
        help="bfloat16, float16, float32 or float64, or bf16 and so on (default: the first two)",
    )
    tune.add_argument(
        "--m", nargs="+", action="extend", type=int, help="batch sizes (default: all up to 8192)"
    )
    tune.add_argument("--format", choices=get_args(Format), help="for packed weights")
    tune.add_argument("--group-size", type=int, help="as in pack")
    tune.add_argument("--zero-points", action="store_true", help="pack's symmetric=False")
    tune.add_argument("--gated", action="store_true", help="the shapes are gated_linear's")
    arguments = parser.parse_args(with_shapes_first(sys.argv[1:]))
    if arguments.command == "info":
        print_info()
        return
    try:
        usual = ["bfloat16"] if arguments.format == "lossless" else ["bfloat16", "float16"]
        dtypes = dict.fromkeys(map(tunable_dtype, arguments.dtype or usual))
        entries = [
            entry
            for dtype in dtypes
            for entry in torch_ops.tuning.tune(
                arguments.shapes,
                dtype=dtype,
                batch_sizes=arguments.m,
                format=arguments.format,
                group_size=arguments.group_size,
                symmetric=not arguments.zero_points,
                gated=arguments.gated,
            )
        ]
    except (ValueError, RuntimeError) as error:
        parser.exit(1, f"{error}\n")
    for entry in entries:
        plan = entry.plan or "the planner's choice"
        print(f"{entry.scope}: {plan} ({entry.untuned_us:.1f} -> {entry.tuned_us:.1f} us)")


if __name__ == "__main__":
    main()
