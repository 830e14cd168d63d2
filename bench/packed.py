"""Packed weights beside F.linear, our 16-bit kernel, the floor and other narrow kernels.

python -m bench.packed                 # Llama-3.1-8B's four layers
python -m bench.packed --random 40     # other layers, at random M
python -m bench.packed --gated         # its gated layer, against two F.linear, silu and a product
"""

import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import torch_ops
from bench import command, packed_contenders, workloads
from bench.packed_contenders import HUMMING_CONFIGS, SCHEMES, Layer
from torch_ops import _timing

BATCH_SIZES = [1, 16, 32, 64, 128, 256, 2048]
MOST_INT4PACK_TOKENS = 64  # It reads the whole weight for every 16.
Row = dict[str, Any]


class Contender(NamedTuple):
    layers: list[Layer]
    value: Tensor  # Of the weight that it multiplies by.
    tolerance: float = 0.02  # Of its worst error, over the results' root mean square.
    most_tokens: float = float("inf")


def contenders_for(
    n: int, k: int, names: list[str], *, with_peers: bool
) -> tuple[dict[str, Contender], dict[str, int]]:
    """And the bytes of each format."""
    dense = torch.randn(n, k, device="cuda", dtype=torch.bfloat16) * k**-0.5
    copies = _timing.copies_of(dense, 100)
    contenders = {
        "torch": Contender([lambda x, w=w: F.linear(x, w) for w in copies], dense),  # type: ignore[misc]
        "bf16": Contender(packed_contenders.ours(SCHEMES["lossless"], copies), dense),
    }
    sizes = {}
    for name in names:
        scheme = SCHEMES[name]
        weight = scheme.pack(dense)
        sizes[name], value, copies = weight.nbytes, weight.unpack(), _timing.copies_of(weight, 100)
        tolerance = 0.2 if scheme.quantize_x else 0.04
        contenders[name] = Contender(packed_contenders.ours(scheme, copies), value, tolerance)
        if with_peers and name == "fp8+x":
            contenders["_scaled_mm"] = Contender(packed_contenders.scaled_mm(weight), value, 0.2)
        if with_peers and name == "int4":
            layers = packed_contenders.int4pack_mm(weight)
            contenders["_weight_int4pack_mm"] = Contender(layers, value, 0.04, MOST_INT4PACK_TOKENS)
        if with_peers and name in HUMMING_CONFIGS and packed_contenders.has_humming():
            layers = packed_contenders.humming(name, dense, len(copies))
            contenders[f"Humming {name}"] = Contender(layers, dense, 1)
    return contenders, sizes


def check(name: str, contender: Contender, x: Tensor) -> None:
    """On the last tokens and the last features, against float64."""
    exact = x[-16:].double() @ contender.value[-2048:].double().t()
    errors = contender.layers[-1](x)[-16:, -2048:] - exact
    error = (errors.abs().max() / exact.square().mean().sqrt()).item()
    if not error <= contender.tolerance:
        raise SystemExit(f"{name} is wrong at M={len(x)}: its worst error is {error:.3g}")


def floor_us(name: str, weight_bytes: int, m: int, n: int, k: int) -> float:
    tensor_us = _timing.tensor_core_us(2 * m * n * k) / (2 if SCHEMES[name].quantize_x else 1)
    return max(_timing.dram_us(weight_bytes + 2 * m * (n + k)), tensor_us)


def measure(
    n: int, k: int, batch_sizes: list[int], names: list[str], rounds: int, *, with_peers: bool
) -> Iterator[Row]:
    contenders, sizes = contenders_for(n, k, names, with_peers=with_peers)
    for m in batch_sizes:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        racing = {name: each for name, each in contenders.items() if m <= each.most_tokens}
        for name, contender in racing.items():
            check(name, contender, x)

        def call_of(layers: list[Layer], x: Tensor = x) -> _timing.Call:
            return lambda index: layers[index % len(layers)](x)

        calls = {name: call_of(each.layers) for name, each in racing.items()}
        count = max(2, min(100, round(3000 / _timing.floor_us(m, n, k))))
        floors = {name: floor_us(name, size, m, n, k) for name, size in sizes.items()}
        us = command.rounded(_timing.race(calls, count, rounds))
        yield {"n": n, "k": k, "m": m, "us": us, "floor_us": command.rounded(floors)}


def measure_gated(
    n: int, k: int, batch_sizes: list[int], names: list[str], rounds: int
) -> Iterator[Row]:
    dense = torch.randn(n, k, device="cuda", dtype=torch.bfloat16) * k**-0.5
    weights = {"torch": dense, **{name: SCHEMES[name].pack(dense) for name in names}}
    copies = {name: _timing.copies_of(weight, 100) for name, weight in weights.items()}

    def call_of(name: str, x: Tensor) -> Callable[[int], Tensor]:
        def call(index: int) -> Tensor:
            gate, up = (copies[name][(2 * index + i) % len(copies[name])] for i in range(2))
            if name == "torch":
                return F.silu(F.linear(x, gate)) * F.linear(x, up)
            return torch_ops.gated_linear(x, gate, up, quantize_x=SCHEMES[name].quantize_x)

        return call

    for m in batch_sizes:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        calls = {name: call_of(name, x) for name in weights}
        for name in names:
            sums = x[-16:].double() @ copies[name][0].unpack(torch.float64).t()  # type: ignore[attr-defined]
            exact = F.silu(sums) * sums
            if not (calls[name](0)[-16:] - exact).norm() < 0.1 * exact.norm():
                raise SystemExit(f"{name} is wrong at M={m}")
        count = max(2, min(100, round(1500 / _timing.floor_us(m, n, k))))
        us = command.rounded(_timing.race(calls, count, rounds))
        yield {"n": n, "k": k, "m": m, "us": us, "floor_us": {}}


def layer_ratios(rows: list[Row]) -> str:
    """F.linear's time over each contender's, both summed over the layers."""
    by_m = {m: [row for row in rows if row["m"] == m] for m in sorted({row["m"] for row in rows})}

    def line(label: str, column: str, name: str) -> str:
        cells = [
            f"{sum(e['us']['torch'] for e in each) / sum(e[column][name] for e in each):8.2f}"
            if name in each[0][column]
            else " " * 8
            for each in by_m.values()
        ]
        return f"{label:24}" + "".join(cells)

    lines = [f"{'M':24}" + "".join(f"{m:8}" for m in by_m)]
    for name in list(rows[0]["us"])[1:]:
        lines.append(line(name, "us", name))
        if name in rows[0]["floor_us"]:
            lines.append(line("  its floor", "floor_us", name))
    return "\n".join(lines)


def ratios_by_band(rows: list[Row]) -> str:
    """F.linear's time over each contender's: the geometric mean, and the worst."""
    bands = {"1..16": (1, 16), "17..64": (17, 64), "65..256": (65, 256), "257..": (257, 1 << 30)}
    lines = [f"{'M':24}" + "".join(f"{band:>14}" for band in bands)]
    for name in list(rows[0]["us"])[1:]:
        cells = []
        for low, high in bands.values():
            ratios = [e["us"]["torch"] / e["us"][name] for e in rows if low <= e["m"] <= high]
            cells.append(f"{statistics.geometric_mean(ratios):7.2f} ({min(ratios):.2f})")
        lines.append(f"{name:24}" + "".join(cells))
    return "\n".join(lines)


def random_layers(count: int, seed: int) -> Iterator[tuple[int, int, list[int]]]:
    """Of 8 to 200 million weights, with one M from each band."""
    draw = random.Random(seed)
    for _ in range(count):
        n = k = 0
        while not 8e6 <= n * k <= 200e6:
            n, k = (64 * round(2 ** draw.uniform(4, 9)) for _ in range(2))
        bands = [(1, 16), (17, 64), (65, 256), (257, 3000)]
        yield n, k, [round(low * (high / low) ** draw.random()) for low, high in bands]


def main() -> None:
    parser = command.new_parser(__doc__, "packed", rounds=7)
    parser.add_argument("--formats", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--m", nargs="+", type=command.positive, default=BATCH_SIZES)
    parser.add_argument("--random", type=command.positive, help="this many layers, without peers")
    parser.add_argument("--gated", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = command.start(parser)
    shapes = [(14336, 4096)] if arguments.gated else workloads.LLAMA
    layers = [(n, k, arguments.m) for n, k in shapes]
    if arguments.random:
        layers = list(random_layers(arguments.random, arguments.seed))
    rows: list[Row] = []
    for layer in tqdm(layers, unit="layer"):
        case = (*layer, arguments.formats, arguments.rounds)
        has_peers = not arguments.random
        rows += measure_gated(*case) if arguments.gated else measure(*case, with_peers=has_peers)
        torch.cuda.empty_cache()
    print(ratios_by_band(rows) if arguments.random else layer_ratios(rows))
    command.write_results(arguments.out, rows, f"torch_ops {torch_ops.__version__}")


if __name__ == "__main__":
    main()
