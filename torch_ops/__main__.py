"""python -m torch_ops info | bench | tune"""

import argparse
import itertools
import platform
import re
import sys
from pathlib import Path
from typing import get_args

import torch

import torch_ops
import torch_ops._build_info as build
from torch_ops import _C, _ops
from torch_ops._cache_directory import cache_directory
from torch_ops.bench._command import Options, bench_model, bench_shapes
from torch_ops.bench._formats import FORMATS
from torch_ops.packing._scheme import Format
from torch_ops.tuning._cache import Gpu, active_entries, expired_entries
from torch_ops.tuning._tuner import tunable_dtype

BENCH_BATCH_SIZES = [1, 8, 32, 128, 512, 2048]
SIXTEEN_BITS = ["bfloat16", "float16", "bf16", "fp16"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return int(text)


def weight_shape(text: str) -> tuple[tuple[int, ...], int]:
    """The N of each sibling, and K."""
    if not (match := re.fullmatch(r"([1-9]\d*(?:\+[1-9]\d*)*)[xX]([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected N x K such as 6144x4096, got '{text}'")
    return tuple(map(int, match[1].split("+"))), int(match[2])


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


def add_tune_arguments(tune: argparse.ArgumentParser) -> None:
    tune.add_argument(
        "shapes",
        nargs="*",
        type=weight_shape,
        default=[weight_shape("6144x4096")],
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


def run_tune(arguments: argparse.Namespace) -> None:
    usual = ["bfloat16"] if arguments.format == "lossless" else ["bfloat16", "float16"]
    for dtype in dict.fromkeys(map(tunable_dtype, arguments.dtype or usual)):
        entries = torch_ops.tuning.tune(
            arguments.shapes,
            dtype=dtype,
            batch_sizes=arguments.m,
            format=arguments.format,
            group_size=arguments.group_size,
            symmetric=not arguments.zero_points,
            gated=arguments.gated,
        )
        for entry in entries:
            plan = entry.plan or "the planner's choice"
            print(f"{entry.scope}: {plan} ({entry.untuned_us:.1f} -> {entry.tuned_us:.1f} us)")


def add_bench_arguments(bench: argparse.ArgumentParser) -> None:
    bench.add_argument(
        "targets",
        nargs="*",
        default=["6144x4096"],
        metavar="MODEL|NxK",
        help="a model's name on the Hugging Face hub, its folder or its config.json; or weight "
        "shapes, with siblings as in 4096+1024+1024x4096 (default: 6144x4096)",
    )
    bench.add_argument(
        "--m",
        nargs="+",
        action="extend",
        type=positive,
        help=f"tokens in a call (default: {' '.join(map(str, BENCH_BATCH_SIZES))})",
    )
    bench.add_argument(
        "--formats",
        nargs="+",
        action="extend",
        choices=FORMATS,
        metavar="FORMAT",
        help=f"of our weights: {', '.join(FORMATS)} (default: dense lossless int4)",
    )
    bench.add_argument("--dtype", choices=SIXTEEN_BITS, default="bfloat16")
    bench.add_argument("--gated", action="store_true", help="the shapes are gated_linear's")
    bench.add_argument("--batch-invariant", action="store_true", help="time that mode of ours")
    bench.add_argument("--rounds", type=positive, default=7, help="of which the median counts")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the times there")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="also draw them: .png, .svg, .pdf")


def run_bench(arguments: argparse.Namespace) -> None:
    dtype = tunable_dtype(arguments.dtype)
    usual = ["dense", "lossless", "int4"] if dtype is torch.bfloat16 else ["dense", "int4"]
    options = Options(
        sorted({*(arguments.m or BENCH_BATCH_SIZES)}),
        [*dict.fromkeys(arguments.formats or usual)],
        dtype,
        arguments.batch_invariant,
        arguments.rounds,
        arguments.json,
        arguments.plot,
    )
    first, *others = arguments.targets
    if others or (re.fullmatch(r"[\d+*,xX -]*", first) and not Path(first).is_dir()):
        shapes = [*map(weight_shape, arguments.targets)]
        bench_shapes(shapes, arguments.gated, options)
    elif arguments.gated:
        raise ValueError("expected --gated only with shapes. A model's gated layers are found.")
    else:
        bench_model(first, options)


def with_shapes_first(words: list[str]) -> list[str]:
    """An option that takes a list would swallow a shape, or a model's path, after it."""
    command, rest = words[:1], [word for word in words[1:] if word != "--"]
    shapes: list[str] = []
    options: list[str] = []
    for before, word in itertools.pairwise(["", *rest]):
        is_shape = re.match(r"\d.*[xX]|[^-].*/|/", word) and before not in ("--json", "--plot")
        (shapes if is_shape else options).append(word)
    return command + shapes + options


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, devices and what was built")
    add_bench_arguments(
        commands.add_parser("bench", help="time a model's layers, or shapes, beside PyTorch")
    )
    add_tune_arguments(
        commands.add_parser("tune", help="measure plans on this GPU and keep the winners")
    )
    arguments = parser.parse_args(with_shapes_first(sys.argv[1:] if words is None else words))
    try:
        if arguments.command == "info":
            print_info()
        elif arguments.command == "tune":
            run_tune(arguments)
        else:
            run_bench(arguments)
    except (ValueError, RuntimeError, OSError, argparse.ArgumentTypeError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
