"""The GEMM benchmark's results as a table and as a plot."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from bench.workloads import GROUPS, Workload


@dataclass
class Result:
    n: int
    k: int
    m: int
    mode: str
    plan: str
    floor_us: float
    us: dict[str, float]

    @property
    def workload(self) -> Workload:
        return Workload(self.n, self.k, self.m)

    def speedup(self, contender: str) -> float:
        return self.us["torch"] / self.us[contender]


def table(results: list[Result]) -> str:
    """The times of one mode, then each contender's speed-up over torch by group."""
    names = list(results[0].us)
    lines = [
        f"{results[0].mode}, microseconds",
        f"{'N x K':>15}{'M':>7}{'floor':>9}"
        + "".join(f"{name:>10}" for name in names)
        + "  torch/ours       plan",
    ]
    for each in results:
        ratio = each.speedup("ours")
        lines.append(
            f"{f'{each.n} x {each.k}':>15}{each.m:7}{each.floor_us:9.1f}"
            + "".join(f"{each.us[name]:10.1f}" for name in names)
            + f"{ratio:12.2f} {'LOSS' if ratio < 1 else '':5} {each.plan}"
        )

    rivals = [name for name in names if name != "torch"]
    lines += [
        "",
        f"{results[0].mode}, geometric mean of torch's time over each contender's",
        f"{'':22}{'cases':>6}" + "".join(f"{name:>10}" for name in rivals) + "  our worst  losses",
    ]
    for group, holds in GROUPS.items():
        if members := [each for each in results if holds(each.workload)]:
            means = (statistics.geometric_mean(e.speedup(name) for e in members) for name in rivals)
            ours = [each.speedup("ours") for each in members]
            lines.append(
                f"{group:22}{len(members):6}"
                + "".join(f"{mean:10.3f}" for mean in means)
                + f"{min(ours):11.3f}{sum(ratio < 1 for ratio in ours):8}"
            )
    return "\n".join(lines)


def plot(results: list[Result], title: str, path: Path) -> None:
    """Speed-up over torch against M, one panel for each weight shape."""
    from matplotlib.figure import Figure

    shapes = list(dict.fromkeys((each.n, each.k) for each in results))
    columns = min(len(shapes), 4)
    rows = math.ceil(len(shapes) / columns)
    figure = Figure(figsize=(max(4 * columns, 7), 3 * rows + 1), layout="constrained")
    figure.suptitle(title)
    for index, (n, k) in enumerate(shapes):
        axes = figure.add_subplot(rows, columns, index + 1)
        points = sorted((e for e in results if (e.n, e.k) == (n, k)), key=lambda e: e.m)
        ms = [each.m for each in points]
        axes.axhline(1, color="black", linewidth=0.8)
        for name in (name for name in points[0].us if name != "torch"):
            speedups = [each.speedup(name) for each in points]
            axes.plot(ms, speedups, ".-", label=name, linewidth=2.2 if name == "ours" else 1)
        limits = axes.get_ylim()  # A tiny layer's floor would flatten everything else.
        ceilings = [each.us["torch"] / each.floor_us for each in points]
        axes.plot(ms, ceilings, ":", color="grey", label="floor")
        axes.set_ylim(limits[0], min(axes.get_ylim()[1], 1.25 * limits[1]))
        axes.set_xscale("log", base=2)
        axes.set(title=f"{n} x {k}", xlabel="M", ylabel="speed-up over torch")
        if index == 0:
            figure.legend(loc="outside lower center", ncols=7)
    figure.savefig(path, dpi=90)
