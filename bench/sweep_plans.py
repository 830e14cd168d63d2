"""Times many plans on many layers, as data for bench.fit_cost_model.

python -m bench.sweep_plans build/sweep.json
python -m bench.sweep_plans build/calls_sweep.json --calls 600 --plans 9 --seed 100
python -m bench.sweep_plans build/packed_sweep.json --packed
"""

import argparse
import itertools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from bench import random_calls, workloads
from torch_ops import _C, _timing, gated_linear, linear, tuning
from torch_ops.bench._formats import PACKINGS
from torch_ops.tuning._layers import Layer
from torch_ops.tuning._stopwatch import PlanStopwatch
from torch_ops.tuning._weight_format import WeightFormat

# Beside the listed layers: other models' projections and tensor-parallel shards.
OTHER_SHAPES = [
    (64, 2048), (384, 7168), (512, 3072), (1024, 1024), (1024, 4096), (1280, 8192), (1536, 8960),
    (2560, 2560), (3072, 768), (3584, 18944), (4096, 1024), (4608, 3584), (5120, 5120),
    (8192, 8192), (9216, 2304), (12288, 4096), (17920, 1536), (22016, 4096), (49152, 2048),
]  # fmt: skip
LLAMA_GATED = (14336, 4096)
M_BAND_EDGES = [0, 8, 32, 64, 100, 150, 200, 256, 600, 1500, 5000]
PACKED_M_BAND_EDGES = [0, 8, 16, 32, 64, 128, 256, 600, 3000]


def choose_workloads(draw: random.Random) -> dict[workloads.Shape, list[int]]:
    bands = list(itertools.pairwise(M_BAND_EDGES))
    chosen = {shape: [draw.randint(low + 1, high) for low, high in bands] for shape in OTHER_SHAPES}
    for shape in dict.fromkeys(each[:2] for each in workloads.LISTED):
        # The kernel works in groups of 8 tokens, so one M for each group will do.
        groups = {(each.m + 7) // 8: each.m for each in workloads.LISTED if each[:2] == shape}
        sizes = list(groups.values())
        chosen[shape] = sizes[:4] + draw.sample(sizes[4:], min(len(sizes) - 4, 20))
    assert not chosen.keys() & workloads.HELD_OUT
    return chosen


def some_of(ranked: list[str], count: int, draw: random.Random) -> list[str]:
    """The best-ranked, and some that the model thinks little of, or its blind spots would stay."""
    doubted = ranked[count : 5 * count]
    return [*ranked[:count], *draw.sample(doubted, min(len(doubted), count // 3))]


def is_long(m: int, n: int, k: int) -> bool:
    """Such products meet the power limit, which is noisy: fewer plans and more rounds."""
    return m > 256 and _timing.nominal_us(m, n, k) > 30


def packed_race(
    weights: list[Tensor], m: int, count: int, draw: random.Random, *, gated: bool, quantize_x: bool
) -> dict[str, Any]:
    n, k = weights[0].shape
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    up = weights[1] if gated else None
    ranked = tuning.plans(x, weights[0], up_weight=up, quantize_x=quantize_x)[:-1]
    plans = some_of(ranked, count // (3 if is_long(m, n, k) else 1), draw)
    draw.shuffle(plans)
    each = 1 + gated

    def call_with(plan: str) -> _timing.Call:
        op: Callable[..., Tensor] = gated_linear if gated else linear
        return lambda i: op(
            x, *weights[i * each : (i + 1) * each], plan=plan, quantize_x=quantize_x
        )

    # How blocks crowd on the SMs shows only once a chain has settled.
    chain = min(len(weights) // each, 24 if m <= 256 else 2)
    flush = None if chain * each * weights[0].nbytes > 200e6 else _timing.l2_flusher()
    us = _timing.race({plan: call_with(plan) for plan in plans}, chain, 3, flush)
    format = astuple(WeightFormat.of(weights[0]))  # type: ignore[arg-type]
    options = {"format": format, "gated": gated, "quantize_x": quantize_x}
    return {"m": m, "n": n, "k": k, **options, "us": us}


def packed_races(count: int, draw: random.Random) -> Iterator[dict[str, Any]]:
    """Llama's layers meet every format, and the others a few. Wide layers may be gated."""
    for n, k in tqdm([*workloads.LLAMA, LLAMA_GATED, *OTHER_SHAPES], unit="layer"):
        dense = torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
        is_llama = (n, k) in (*workloads.LLAMA, LLAMA_GATED)
        for scheme in draw.sample([*PACKINGS.values()], len(PACKINGS) if is_llama else 3):
            gated = (n, k) == LLAMA_GATED if is_llama else n >= 2 * k and draw.random() < 0.5
            weights = _timing.copies_of(scheme.pack(dense), 24)
            for low, high in itertools.pairwise(PACKED_M_BAND_EDGES):
                m = draw.randint(low + 1, high)
                yield packed_race(
                    weights, m, count, draw, gated=gated, quantize_x=scheme.quantize_x
                )
        torch.cuda.empty_cache()


def dense_races(most_plans: int, draw: random.Random) -> Iterator[dict[str, Any]]:
    for (n, k), sizes in tqdm(choose_workloads(draw).items(), unit="layer"):
        stopwatch = PlanStopwatch(Layer(n, k, torch.bfloat16))
        for m in sizes:
            x = stopwatch.inputs(m)
            own = [plan for plan in stopwatch.plans(x) if plan.startswith("sm90")]
            long = is_long(m, n, k)
            plans = ["cublaslt", *some_of(own, most_plans // (3 if long else 1), draw)]
            draw.shuffle(plans)
            yield {"m": m, "n": n, "k": k, "us": stopwatch.time_us(x, plans, 11 if long else 3)}
        torch.cuda.empty_cache()


def call_race(case: random_calls.Case, count: int, draw: random.Random) -> dict[str, Any]:
    """PyTorch and cuBLASLt race too, for the planner's rules on when to hand a call over."""
    x, weights, biases, residual = operands = random_calls.random_operands(case)
    is_gated, is_multi = case.op == "gated_linear", case.op == "linear_multi"
    options: dict[str, Any] = {"activation": case.activation, "residual": residual}
    ranked = tuning.plans(
        x,
        weights if is_multi else weights[0],
        None if is_multi else biases[0],
        up_weight=weights[1] if is_gated else None,
        batch_invariant=case.batch_invariant,
        **options,
    )
    own = [plan for plan in ranked if plan.startswith("sm90")]
    best_of_kinds = {plan.rpartition("_")[2]: plan for plan in reversed(own[: 10 * count])}
    plans = {*some_of(own, count, draw), *best_of_kinds.values(), *{"cublaslt"} & {*ranked}}
    products = {
        plan: random_calls.ours(case, biases, residual, plan)
        for plan in draw.sample(sorted(plans), len(plans))
    }
    products["torch"] = random_calls.pytorchs(case, biases, residual)
    return {
        **{"m": case.m, "n": case.widths[0], "k": case.k, "dtype": case.dtype, "gated": is_gated},
        "siblings": case.widths[1:] if is_multi else (),
        "is_transposed": case.is_transposed,
        "has_bias": case.has_bias,
        "activates": case.activation is not None,
        "adds_residual": case.has_residual,
        "batch_invariant": case.batch_invariant,
        "us": random_calls.racer(case, operands)(products, 3),
    }


def call_races(calls: int, count: int, seed: int) -> Iterator[dict[str, Any]]:
    draw = random.Random(seed)
    for case in tqdm([*random_calls.random_cases(calls, seed)], unit="call"):
        yield call_race(case._replace(op="linear") if case.op == "gemm" else case, count, draw)
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--packed", action="store_true", help="packed weights instead of dense ones"
    )
    parser.add_argument("--calls", type=int, help="so many random calls instead of those layers")
    parser.add_argument("--plans", type=int, default=36, help="of the best-ranked, for each M")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.calls:
        races = list(call_races(arguments.calls, arguments.plans, arguments.seed))
    else:
        sweep = packed_races if arguments.packed else dense_races
        races = list(sweep(arguments.plans, random.Random(arguments.seed)))
    device = _C.describe_device(0)
    rates = [device.rates.dram_bytes_per_us, device.rates.flop_per_sm_us]
    gpu = {"resident_clusters": device.resident_clusters, "rates": rates}
    arguments.out.write_text(json.dumps(gpu | {"races": races}))


if __name__ == "__main__":
    main()
