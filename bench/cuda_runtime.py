"""The figures of torch_ops.cuda: growth, latency in a partition, sampling and strided copies.

python -m bench.cuda_runtime
python -m bench.cuda_runtime --parts copies
"""

import collections
import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import command
from bench.timing import wall_race, wall_us
from torch_ops import cuda, linear
from torch_ops._timing import race

Row = dict[str, object]
MIB = 1 << 20


def growth(rounds: int) -> Iterator[Row]:
    rows = min(60 << 10, int(0.9 * torch.cuda.mem_get_info()[0]) // MIB)
    cache, spare = cuda.GrowableTensor((2 * rows, MIB), dtype=torch.uint8), []

    def grow() -> None:
        for size in [*range(0, rows, 100), rows]:
            cache.resize(size)
            spare.append(cache.mapped_bytes // MIB - size)

    seconds = wall_us(grow) / 1e6
    yield {"case": "growing", "GiB": rows / 1024, "s": seconds, "most MiB beyond": max(spare)}
    cache.resize(0)
    yield {"case": "trimming it all", "s": wall_us(cache.trim) / 1e6}
    tokens = cuda.GrowableTensor((1 << 20, 8, 128), dtype=torch.bfloat16)
    token = torch.zeros(8, 128, dtype=torch.bfloat16, device="cuda")
    yield {"case": "appending 2 KiB", "us": wall_us(lambda: tokens.append(token), 1000 * rounds)}


def latency(rounds: int) -> Iterator[Row]:
    """From the small job's submission to its end, while large products keep their stream busy."""
    large, weight = (torch.randn(8192, 8192, device="cuda").bfloat16() for _ in range(2))
    small, layer, out = (
        large[:8, :1024].clone(),
        weight[:1024, :1024].clone(),
        torch.empty_like(large),
    )
    few, rest = cuda.partition_sms([16, None])
    settings = {
        "alone": (torch.cuda.Stream(), None),
        "plain streams": (torch.cuda.Stream(), torch.cuda.Stream()),
        "a priority stream": (torch.cuda.Stream(priority=-5), torch.cuda.Stream()),
        f"{few.sm_count} and {rest.sm_count} SMs": (few.stream, rest.stream),
    }
    torch.cuda.synchronize()
    for name, (urgent, bulk) in settings.items():
        queued: collections.deque[torch.cuda.Event] = collections.deque()
        samples, products, began = [], 0, time.perf_counter()
        for _ in range(100 * rounds):
            while queued and queued[0].query():
                queued.popleft()
            while bulk is not None and len(queued) < 4:
                with torch.cuda.stream(bulk):
                    linear(large, weight, out=out)
                queued.append(bulk.record_event())
                products += 1
            time.sleep(random.random() * 1e-3)
            with torch.cuda.stream(urgent):
                start = time.perf_counter()
                linear(small, layer)
                urgent.synchronize()
                samples.append(1e6 * (time.perf_counter() - start))
        torch.cuda.synchronize()
        tflops = products * 2 * 8192**3 / (time.perf_counter() - began) / 1e12
        percentiles = statistics.quantiles(samples, n=100)
        yield {
            "case": name,
            "p50 us": percentiles[49],
            "p99 us": percentiles[98],
            "TFLOP/s": tflops,
        }


def grid_sample(data: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(data[None], grid[None], align_corners=False)[0]


def sampling(rounds: int) -> Iterator[Row]:
    turn = 0.4  # About (1, 1, 1), by 40 degrees.
    rotation = torch.tensor([[0, -turn, turn], [turn, 0, -turn], [-turn, turn, 0]]).matrix_exp()
    affine = F.pad(rotation, (0, 1))[None].cuda()
    grid = F.affine_grid(affine, [1, 1, 256, 256, 256], align_corners=False)[0]
    for channels in (1, 4):
        volume = torch.rand(channels, 256, 256, 256, device="cuda")
        texture = cuda.Texture(volume)
        calls = {
            "grid_sample us": functools.partial(grid_sample, volume, grid),
            "sample us": functools.partial(texture.sample, grid),
            "write us": functools.partial(texture.write, volume),
        }
        us = race(
            {name: functools.partial(lambda f, _: f(), f) for name, f in calls.items()}, 3, rounds
        )
        yield {"case": f"a rotated 256^3 volume, C = {channels}", **us} | {
            "gain": us["grid_sample us"] / us["sample us"],
            "creating us": wall_us(functools.partial(cuda.Texture, volume), 3),
            "largest error": (texture.sample(grid) - grid_sample(volume, grid)).abs().max().item(),
        }
    for side in (2048, 2004):
        noise = torch.rand(3, side, side, device="cuda")
        shrunk = [1, 1, side // 8, side // 8]
        grid = F.affine_grid(torch.eye(2, 3, device="cuda")[None], shrunk, align_corners=False)[0]
        average = F.interpolate(noise[None], shrunk[2:], mode="area")[0]
        results = {
            "grid_sample dB": grid_sample(noise, grid),
            "mipmaps dB": cuda.Texture(noise, mipmaps=True).sample(grid),
        }
        errors = {name: (each - average).square().mean().item() for name, each in results.items()}
        psnr = {name: -10 * math.log10(max(error, 1e-30)) for name, error in errors.items()}
        yield {"case": f"shrinking {side}^2 noise 8 times", **psnr}


def copies(rounds: int) -> Iterator[Row]:
    """GB/s of a pinned region. It is small enough for PyTorch's temporary to need no new pages."""
    pinned = torch.ones(48 * MIB // 4).pin_memory()
    device = torch.empty_like(pinned, device="cuda")
    widths = [4**power for power in range(1, 11)]
    layouts = [(width, 2 * width) for width in widths] + [(width, 256) for width in widths[:3]]
    for width, pitch in layouts:
        strided = pinned.view(-1, pitch // 4)[:, : width // 4]
        dense, packed = (each[: strided.numel()].view(strided.shape) for each in (device, pinned))
        for way, (region, block) in {
            "to the GPU": ((dense, strided), (dense, packed)),
            "to the host": ((strided, dense), (packed, dense)),
        }.items():
            calls: dict[str, Callable[[], object]] = {
                "contiguous": functools.partial(Tensor.copy_, *block, True),
                "PyTorch": functools.partial(Tensor.copy_, *region, True),
                "ours": functools.partial(cuda.copy_, *region, True),
            }
            rates = {name: dense.nbytes / us / 1e3 for name, us in wall_race(calls, rounds).items()}
            yield {"case": f"rows of {width} bytes, {pitch} apart, {way}", **rates}


def main() -> None:
    parts = {part.__name__: part for part in (growth, latency, sampling, copies)}
    parser = command.new_parser(__doc__, "cuda_runtime", rounds=5)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    arguments = command.start(parser)
    rows = []
    for name in arguments.parts:
        for row in parts[name](arguments.rounds):
            rows.append(
                {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}
            )
            print(", ".join(f"{key}: {value}" for key, value in rows[-1].items()), flush=True)
    command.write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
