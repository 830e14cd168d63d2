"""What ``python -m torch_ops bench`` does with its arguments."""

import importlib.util
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

import torch_ops._build_info as build
from torch_ops.bench import _floor, _report, _workload
from torch_ops.bench._experts_layer import ExpertsLayer
from torch_ops.bench._formats import FORMATS
from torch_ops.bench._measure import Timing, contenders_for, measure
from torch_ops.bench._workload import Entry, Workload
from torch_ops.nn._experts import runs_portably

TOTAL = "all these layers together"


class Options(NamedTuple):
    batch_sizes: Sequence[int]
    formats: Sequence[str]
    dtype: torch.dtype
    batch_invariant: bool
    rounds: int
    json_path: Path | None = None
    plot_path: Path | None = None
    device: str = "cuda"


def bench_shapes(
    shapes: Sequence[tuple[tuple[int, ...], int]], is_gated: bool, options: Options
) -> None:
    workload = _workload.of_shapes(shapes, options.formats, is_gated)
    _check(options)
    _run(workload, options)


def bench_model(name_or_path: str, options: Options) -> None:
    _check(options)
    _require("transformers", "a model's name")
    model = _workload.empty_model(name_or_path, options.dtype)
    # Elsewhere PyTorch's grouped product waits for the GPU, so a graph cannot hold it.
    with_experts = options.dtype is torch.bfloat16 and not runs_portably(
        torch.device(options.device), options.dtype
    )
    _run(_workload.of_model(model, options.formats, with_experts), options, name_or_path)


def _check(options: Options) -> None:
    """Fails now, rather than after the measurement."""
    if "lossless" in options.formats and options.dtype is not torch.bfloat16:
        raise ValueError("the lossless format takes only bfloat16")
    paths = [each for each in (options.json_path, options.plot_path) if each]
    if len({each.resolve() for each in paths}) < len(paths):
        raise ValueError(f"expected two files for --json and --plot, got {paths[0]} for both")
    for path in paths:
        if path.is_dir():
            raise ValueError(f"expected a file's name, but {path} is a folder")
        try:
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise ValueError(f"cannot write to {path.parent}: {error.strerror}") from error
    if options.plot_path:
        _require("matplotlib", "--plot")
        from torch_ops.bench._plot import check_suffix

        check_suffix(options.plot_path)
    if options.device == "cuda" and not (build.CUDA_OPS and torch.cuda.is_available()):
        raise RuntimeError("bench needs a CUDA device. See `python -m torch_ops info`.")


def _require(package: str, purpose: str) -> None:
    if not importlib.util.find_spec(package):
        raise RuntimeError(f"{purpose} needs {package}: run `pip install {package}`")


def _run(workload: Workload, options: Options, *subject: str) -> None:
    torch.manual_seed(0)
    mode = ["batch-invariant"] if options.batch_invariant else []
    setting = _report.setting(*subject, str(options.dtype).removeprefix("torch."), *mode)
    terabytes_a_second = 1e6 / _floor.dram_us(1e12)
    teraflop_a_second = 1e6 / _floor.tensor_core_us(1e12, options.dtype)
    print(
        f"{setting}\nThe floor is for {terabytes_a_second:.2f} TB/s and {teraflop_a_second:.0f} "
        "TFLOP/s, as just measured. Each result is checked against float64 before it is timed.\n"
        "torch is F.linear (torch.matmul) on each dense weight, or transformers' grouped_mm.",
        flush=True,
    )
    results = dict(_measure_all(workload.entries, options))
    rows = [
        {"name": entry.name, "layer": str(entry.layer), "calls": entry.calls}
        | _report.fields_of(timing)
        for entry, timings in results.items()
        for timing in timings
    ]
    panels = {entry.title: timings for entry, timings in results.items()}
    if workload.share is not None:
        panels[TOTAL] = totals = _report.totals(results, options.formats)
        rows += [{"name": "total"} | _report.fields_of(each) for each in totals]
        print(f"\n{_report.table(TOTAL, totals)}")
        print("Attention, norms and the host's time come on top.")
        if workload.share < 0.995:
            print(f"{1 - workload.share:.0%} of the model's matrix weights were NOT timed.")
    print(f"\n{_report.verdict(results)}")
    if options.json_path:
        _report.write_json(options.json_path, setting, rows)
    if options.plot_path:
        from torch_ops.bench._plot import plot

        plot(panels, setting, options.plot_path)


def _measure_all(
    entries: Sequence[Entry], options: Options
) -> Iterator[tuple[Entry, list[Timing]]]:
    """Prints each layer's table once it is complete, so an interrupted run still shows those."""
    with tqdm(total=len(entries) * len(options.batch_sizes), unit="case", leave=False) as bar:
        for entry in entries:
            bar.set_description(str(entry.layer))
            timings = []
            try:
                for timing in _measure_entry(entry, options):
                    timings.append(timing)
                    bar.update()
            except torch.OutOfMemoryError as error:
                raise RuntimeError(
                    f"the GPU ran out of memory for {entry.layer}. Try fewer --formats, or a "
                    "smaller --m."
                ) from error
            bar.write(f"\n{_report.table(entry.title, timings)}")
            yield entry, timings


def _measure_entry(entry: Entry, options: Options) -> Iterator[Timing]:
    names = dict.fromkeys(name if name in entry.formats else "dense" for name in options.formats)
    packings = {name: FORMATS[name] for name in names}
    if isinstance(entry.layer, ExpertsLayer):  # It never rounds x.
        packings = {name: each._replace(quantize_x=False) for name, each in packings.items()}
    contenders = contenders_for(
        entry.layer, packings, options.dtype, options.batch_invariant, options.device
    )
    for m in options.batch_sizes:
        yield measure(entry.layer, contenders, m, options.rounds)
