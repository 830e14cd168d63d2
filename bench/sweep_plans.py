"""Times many plans on many layers, as data for bench.fit_cost_model.

python -m bench.sweep_plans build/sweep.json
"""

import argparse
import itertools
import json
import random
from pathlib import Path

import torch
from tqdm import tqdm

from bench import workloads
from torch_ops import _C
from torch_ops._timing import floor_us
from torch_ops.tuning._tuner import PlanStopwatch

# Beside the listed layers: other models' projections and tensor-parallel shards.
OTHER_SHAPES = [
    (64, 2048), (384, 7168), (512, 3072), (1024, 1024), (1024, 4096), (1280, 8192), (1536, 8960),
    (2560, 2560), (3072, 768), (3584, 18944), (4096, 1024), (4608, 3584), (5120, 5120),
    (8192, 8192), (9216, 2304), (12288, 4096), (17920, 1536), (22016, 4096), (49152, 2048),
]  # fmt: skip
M_BAND_EDGES = [0, 8, 32, 64, 100, 150, 200, 256, 600, 1500, 5000]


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--plans", type=int, default=36, help="of the best-ranked, for each M")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw = random.Random(arguments.seed)
    races = []
    for (n, k), sizes in tqdm(choose_workloads(draw).items(), unit="layer"):
        stopwatch = PlanStopwatch(n, k, torch.bfloat16)
        for m in sizes:
            x = stopwatch.inputs(m)
            own = [plan for plan in stopwatch.plans(x) if plan.startswith("sm90")]
            # Long products meet the power limit, which is noisy: fewer plans and more rounds.
            is_long = m > 256 and floor_us(m, n, k) > 30
            count = arguments.plans // (3 if is_long else 1)
            # Some that the model thinks little of, or its blind spots would stay.
            doubted = own[count : 5 * count]
            plans = ["cublaslt", *own[:count], *draw.sample(doubted, min(len(doubted), count // 3))]
            draw.shuffle(plans)
            races.append(
                {"m": m, "n": n, "k": k, "us": stopwatch.time_us(x, plans, 11 if is_long else 3)}
            )
        torch.cuda.empty_cache()
    device = _C.describe_device(0)
    arguments.out.write_text(
        json.dumps({"resident_clusters": device.resident_clusters, "races": races})
    )


if __name__ == "__main__":
    main()
