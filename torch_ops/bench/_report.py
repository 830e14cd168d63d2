"""Timings as tables for a reader, and as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from torch_ops.bench._measure import BASELINE, Timing
from torch_ops.bench._workload import Entry

Results = Mapping[Entry, Sequence[Timing]]


def is_loss(speedup: float) -> bool:
    """As it is printed."""
    return round(speedup, 2) < 1


def table(title: str, timings: Sequence[Timing]) -> str:
    columns = ("torch, us", "ours, us", "floor, us", "speed-up")
    lines = [title, f"{'M':>7}  {'weights':12}" + "".join(f"{each:>11}" for each in columns)]
    for timing in timings:
        for name, floor in timing.floor_us.items():
            times = "".join(f"{us:11.1f}" for us in (timing.us[BASELINE], timing.us[name], floor))
            speedup = timing.speedup(name)
            mark = "  LOSS" if is_loss(speedup) else ""
            lines.append(f"{timing.m:7}  {name:12}{times}{speedup:11.2f}{mark}")
    return "\n".join(lines)


def totals(results: Results, formats: Sequence[str]) -> list[Timing]:
    """A forward pass's time in these layers. One that a format leaves dense counts as dense."""

    def total(by_layer: Iterable[Mapping[str, float]], names: Sequence[str]) -> dict[str, float]:
        counted = [*zip((entry.calls for entry in results), by_layer, strict=True)]
        return {
            name: sum(calls * us[name if name in us else "dense"] for calls, us in counted)
            for name in names
        }

    return [
        Timing(
            at_m[0].m,
            total((each.us for each in at_m), [BASELINE, *formats]),
            total((each.floor_us for each in at_m), formats),
        )
        for at_m in zip(*results.values(), strict=True)
    ]


def verdict(results: Results) -> str:
    cases = [
        (timing.speedup(name), f"{entry.layer}, {name}, M = {timing.m}")
        for entry, timings in results.items()
        for timing in timings
        for name in timing.floor_us
    ]
    losses = sum(is_loss(speedup) for speedup, _ in cases)
    return "\n".join(
        [
            f"Slower than PyTorch in {losses} of {len(cases)} cases.",
            "Best:  {:.2f} for {}".format(*max(cases)),
            "Worst: {:.2f} for {}".format(*min(cases)),
        ]
    )


def rounded(us: Mapping[str, float]) -> dict[str, float]:
    return {name: round(time, 2) for name, time in us.items()}


def fields_of(timing: Timing) -> dict[str, object]:
    return {"m": timing.m, "us": rounded(timing.us), "floor_us": rounded(timing.floor_us)}


def setting(*details: str) -> str:
    return ", ".join([torch.cuda.get_device_name(), f"PyTorch {torch.__version__}", *details])


def write_json(path: Path, setting: str, rows: Iterable[Mapping[str, object]]) -> None:
    """With a line for each row, so that two runs compare well in a diff."""
    lines = ",\n".join(map(json.dumps, rows))
    path.write_text(f'{{"setting": {json.dumps(setting)}, "results": [\n{lines}\n]}}\n')
