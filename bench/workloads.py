"""What the GEMM benchmark runs, and the groups by which it sums up."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Shape = tuple[int, int]


class Workload(NamedTuple):
    n: int
    k: int
    m: int


def cross(shapes: list[Shape], batch_sizes: list[int]) -> list[Workload]:
    return [Workload(n, k, m) for n, k in shapes for m in batch_sizes]


# The file names its source, FlashInfer-Bench.
_LAYERS = json.loads(Path(__file__).with_name("gemm-workloads.json").read_text())["shapes"]
LISTED = [Workload(layer["n"], layer["k"], m) for layer in _LAYERS for m in layer["m"]]
LLAMA = [(layer["n"], layer["k"]) for layer in _LAYERS if layer["layer"].startswith("llama")]
ROUTERS = [(layer["n"], layer["k"]) for layer in _LAYERS if "router" in layer["layer"]]
FLAGSHIP = LLAMA[0]

# Layers that the cost model's fit never sees.
HELD_OUT = [
    (10240, 8192),
    (8192, 3584),
    (7168, 5120),
    (5120, 17408),
    (16384, 3072),
    (768, 4096),
    (2304, 768),
    (151936, 4096),
]
ODD_N = [(50257, 768), (4099, 4096)]
ODD_K = [(4096, 4100)]

SETS = {
    "listed": LISTED,
    "decode": [each for each in LISTED if each[:2] in LLAMA and each.m <= 32],
    "held-out": cross(HELD_OUT, [1, 8, 24, 64, 128, 256, 1000, 4000]),
    "odd": cross(ODD_N + ODD_K, [16, 2048]),
}

GROUPS: dict[str, Callable[[Workload], bool]] = {
    "6144 x 4096, M <= 32": lambda each: each[:2] == FLAGSHIP and each.m <= 32,
    "Llama, M <= 32": lambda each: each[:2] in LLAMA and each.m <= 32,
    "Llama, M = 33..256": lambda each: each[:2] in LLAMA and 32 < each.m <= 256,
    "Llama, M > 256": lambda each: each[:2] in LLAMA and each.m > 256,
    "Llama, all M": lambda each: each[:2] in LLAMA,
    "routers, M <= 256": lambda each: each[:2] in ROUTERS and each.m <= 256,
    "routers, all M": lambda each: each[:2] in ROUTERS,
    "listed workloads": lambda each: each in LISTED,
    "held-out layers": lambda each: each[:2] in HELD_OUT,
    "odd N": lambda each: each[:2] in ODD_N,
    "odd K": lambda each: each[:2] in ODD_K,
    "everything run": lambda each: True,
}
