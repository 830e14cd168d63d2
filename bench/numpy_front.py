"""Times torch_ops.numpy beside NumPy alone, a round trip through PyTorch, and the floor.

python -m bench.numpy_front
python -m bench.numpy_front --log2-sizes 26 --dtype float64
"""

import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from bench import command
from torch_ops import numpy as ours
from torch_ops.numpy import Vector

Operation = Callable[[Vector, Vector], Vector | np.floating | float]


def on_gpu(array: Vector) -> Tensor:
    return torch.from_numpy(array).cuda()


CASES: dict[str, dict[str, Operation]] = {
    "scale_array": {
        "numpy": lambda x, _: 2.5 * x,
        "torch": lambda x, _: on_gpu(x).mul_(2.5).cpu().numpy(),
        "ours": lambda x, _: ours.scale_array(x, 2.5),
    },
    "saxpy": {
        "numpy": lambda x, y: 2.5 * x + y,
        "torch": lambda x, y: on_gpu(y).add_(on_gpu(x), alpha=2.5).cpu().numpy(),
        "ours": lambda x, y: ours.saxpy(y, 2.5, x),
    },
    "dot": {
        "numpy": np.dot,
        "torch": lambda x, y: torch.dot(on_gpu(x), on_gpu(y)).item(),
        "ours": ours.dot,
    },
}


def median_us(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """By the wall clock. Each call is repeated, since threads of the last contender still spin."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            start = time.perf_counter()
            call()
            samples[name].append((time.perf_counter() - start) * 1e6)
    return {name: statistics.median(each) for name, each in samples.items()}


def upload_bytes_per_us() -> float:
    """From pinned memory. The inputs have to go up; the result could come down beside them."""
    pinned = torch.zeros(64 << 20, dtype=torch.uint8).pin_memory()
    return len(pinned) / median_us({"upload": pinned.cuda}, rounds=3)["upload"]


def device_mb_kept(x: Vector) -> float:
    """By the driver's count, beyond the context. Nothing is freed, so it is the peak too."""
    free_before = torch.cuda.mem_get_info()[0]
    ours.saxpy(x, 2.5, x)
    return (free_before - torch.cuda.mem_get_info()[0]) / 1e6


def main() -> None:
    parser = command.new_parser(__doc__, "numpy_front", rounds=5)
    parser.add_argument(
        "--log2-sizes", nargs="+", type=command.positive, default=[10, 16, 20, 22, 24, 26]
    )
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    arguments = command.start(parser)

    whole = np.random.default_rng(0).standard_normal(
        (2, 2 ** max(arguments.log2_sizes)), dtype=arguments.dtype
    )
    device_mb = device_mb_kept(whole[0])
    upload_rate = upload_bytes_per_us()
    titles = "".join(f"{title:>12}" for title in ("floor", "numpy", "torch", "ours"))
    print(f"{'microseconds':20}{titles}{'numpy/ours':>12}{'torch/ours':>12}")
    rows = []
    for name, contenders in CASES.items():
        for log2_size in arguments.log2_sizes:
            x, y = whole[:, : 2**log2_size]
            exact = contenders["numpy"](x.astype(np.float64), y.astype(np.float64))
            size = len(x) ** 0.5 if name == "dot" else 1
            if not np.allclose(contenders["ours"](x, y), exact, rtol=1e-6, atol=1e-5 * size):
                sys.exit(f"{name} is wrong for 2^{log2_size} elements")
            calls = {key: functools.partial(each, x, y) for key, each in contenders.items()}
            floor = (1 if name == "scale_array" else 2) * x.nbytes / upload_rate
            us = {"floor": floor} | median_us(calls, arguments.rounds)
            times = "".join(f"{each:12.0f}" for each in us.values())
            ratios = "".join(f"{us[other] / us['ours']:12.2f}" for other in ("numpy", "torch"))
            print(f"{name:14}2^{log2_size:<4}{times}{ratios}")
            rows.append({"op": name, "size": len(x), "us": command.rounded(us)})
    details = (
        f"NumPy {np.__version__} on {len(os.sched_getaffinity(0))} cores",
        arguments.dtype,
        f"{upload_rate / 1e3:.0f} GB/s to the GPU",
        f"{device_mb:.0f} MB of device memory",
    )
    command.write_results(arguments.out, rows, *details)


if __name__ == "__main__":
    main()
