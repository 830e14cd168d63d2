"""The GEMM benchmark's results as a table, with each group's means."""

import statistics
from typing import NamedTuple

from bench.workloads import GROUPS, Workload
from torch_ops.bench._measure import BASELINE, Timing
from torch_ops.bench._report import is_loss, rounded


class Result(NamedTuple):
    workload: Workload
    mode: str
    plan: str
    timing: Timing

    def fields(self) -> dict[str, object]:
        times = {"floor_us": round(self.timing.floor_us["ours"], 2), "us": rounded(self.timing.us)}
        return {**self.workload._asdict(), "mode": self.mode, "plan": self.plan, **times}


def table(results: list[Result]) -> str:
    """The times of one mode, then each contender's speed-up over torch by group."""
    names = list(results[0].timing.us)
    lines = [
        f"{results[0].mode}, microseconds",
        f"{'N x K':>15}{'M':>7}{'floor':>9}"
        + "".join(f"{name:>10}" for name in names)
        + "  torch/ours       plan",
    ]
    for (n, k, m), _, plan, timing in results:
        ratio = timing.speedup("ours")
        lines.append(
            f"{f'{n} x {k}':>15}{m:7}{timing.floor_us['ours']:9.1f}"
            + "".join(f"{timing.us[name]:10.1f}" for name in names)
            + f"{ratio:12.2f} {'LOSS' if is_loss(ratio) else '':5} {plan}"
        )

    rivals = [name for name in names if name != BASELINE]
    lines += [
        "",
        f"{results[0].mode}, geometric mean of torch's time over each contender's",
        f"{'':22}{'cases':>6}" + "".join(f"{name:>10}" for name in rivals) + "  our worst  losses",
    ]
    for group, holds in GROUPS.items():
        if members := [each.timing for each in results if holds(each.workload)]:
            means = (statistics.geometric_mean(e.speedup(name) for e in members) for name in rivals)
            ours = [each.speedup("ours") for each in members]
            lines.append(
                f"{group:22}{len(members):6}"
                + "".join(f"{mean:10.3f}" for mean in means)
                + f"{min(ours):11.3f}{sum(map(is_loss, ours)):8}"
            )
    return "\n".join(lines)
