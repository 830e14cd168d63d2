"""Times spmv and spmm beside cuSPARSE at its fastest, torch.sparse and the floor.

python -m bench.sparse
python -m bench.sparse --matrices "5-point x 10" --widths 1
python -m bench.sparse --matrices --files *.mtx --widths 1
"""

import functools
import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bench import command, cusparse, sparse_matrices
from torch_ops._timing import race
from torch_ops.bench._floor import dram_us
from torch_ops.sparse import CsrMatrix, spmm, spmv
from torch_ops.sparse._matrix import Backend

Product = Callable[[], Tensor]
BACKENDS: dict[str, Backend] = {"through cusparse": "cusparse", "ours": "auto"}


class Analysis(NamedTuple):
    us: float
    transposing_us: float
    size: float  # Over the CSR's bytes.
    size_with_transpose: float


def csr_bytes(a: Tensor) -> int:
    return a.crow_indices().nbytes + a.col_indices().nbytes + a.values().nbytes


def analyse(a: Tensor) -> tuple[CsrMatrix, Analysis]:
    """By the wall clock, as both steps synchronise. The first round fills the allocator's cache."""
    rounds = []
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        matrix = CsrMatrix.from_torch(a)
        built, size = time.perf_counter(), matrix.nbytes
        matrix.prepare(transpose=True)
        rounds.append((built - start, time.perf_counter() - built))
    us, transposing_us = (1e6 * statistics.median(each) for each in zip(*rounds[1:], strict=True))
    return matrix, Analysis(us, transposing_us, size / csr_bytes(a), matrix.nbytes / csr_bytes(a))


def queued_us(product: Product, count: int) -> float:
    """For torch.sparse, outside a graph. The calls queue behind a delay, to hide the host."""
    product()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(count * 300_000)
    start.record()
    for _ in range(count):
        product()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end) * 1e3 / count)


def check(name: str, product: Product, exact: Tensor, magnitude: Tensor) -> None:
    result = product()
    error = ((result - exact).abs_() / magnitude.clamp(min=1e-30)).max().item()
    if not error <= 200 * torch.finfo(result.dtype).eps:
        raise RuntimeError(f"{name} is off by {error:.3g} of the terms' sum")
    if name == "ours" and not torch.equal(result.clone(), product()):
        raise RuntimeError(f"{name} gives other bits on another run")


def measure(a: Tensor, matrix: CsrMatrix, width: int, rounds: int) -> dict[str, float]:
    """Chained, on one matrix: a solver's is in L2 too, if it fits."""
    columns = [] if width == 1 else [width]
    out, x = (torch.randn(side, *columns, device="cuda", dtype=a.dtype) for side in a.shape)
    left, left_out = torch.randn_like(out), torch.empty_like(x)
    ours = spmv if width == 1 else spmm
    algorithms = cusparse.SPMV_ALGORITHMS if width == 1 else cusparse.SPMM_ALGORITHMS
    exact, magnitude = a.double() @ x.double(), a.double().abs() @ x.double().abs()
    products: dict[str, Product] = {}
    for name, algorithm in algorithms.items():
        try:
            product = cusparse.prepared_product(a, x, out.zero_(), algorithm)
            check(name, product, exact, magnitude)
            products[name] = product
        except RuntimeError as error:
            print(f"{name} is left out: {error}")
    for name, backend in BACKENDS.items():
        products[name] = functools.partial(
            ours, matrix, x, backend=backend, out=out.fill_(torch.nan)
        )
        check(name, products[name], exact, magnitude)
    products["ours transposed"] = functools.partial(ours, matrix.T, left, out=left_out)
    # <left, A x> = <A.T left, x>
    gap = (left * exact).sum() - (products["ours transposed"]().double() * x).sum()
    if not gap.abs() <= 10 * torch.finfo(a.dtype).eps * (left * magnitude).abs().sum():
        sys.exit(f"the transposed product is off by {gap:.3g}")

    floor = dram_us(csr_bytes(a) + x.nbytes + out.nbytes)
    count = max(1, min(50, round(500 / floor)))
    calls = {name: functools.partial(lambda f, _: f(), each) for name, each in products.items()}
    return {"floor": floor, "torch": queued_us(lambda: a @ x, count)} | race(calls, count, rounds)


def best_baseline(us: dict[str, float]) -> float:
    return min(time for name, time in us.items() if name.startswith(("torch", "cusparse")))


def main() -> None:
    generated = sparse_matrices.LARGE | sparse_matrices.TENFOLD
    parser = command.new_parser(__doc__, "sparse", rounds=5)
    parser.add_argument(
        "--matrices", nargs="*", choices=generated, default=[*sparse_matrices.LARGE]
    )
    parser.add_argument("--files", nargs="+", type=Path, default=[], help="in Matrix Market format")
    parser.add_argument("--widths", nargs="+", type=command.positive, default=[1, 64], help="of x")
    parser.add_argument(
        "--dtypes", nargs="+", choices=command.DTYPES[2:], default=["float64", "float32"]
    )
    arguments = command.start(parser)
    if missing := [str(path) for path in arguments.files if not path.is_file()]:
        parser.error(f"no such files: {', '.join(missing)}")
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    makers = {name: generated[name] for name in arguments.matrices} | {
        path.name.split(".")[0]: functools.partial(sparse_matrices.from_file, path)
        for path in arguments.files
    }

    titles = ["floor", "torch", "cusparse", "ours", "ours.T", "analysis", "gain", "repaid"]
    print(f"{'microseconds':30}" + "".join(f"{title:>10}" for title in titles))
    rows, gains = [], {}
    for name, make in makers.items():
        with torch.device("cuda"):
            ones = make()
        for dtype in arguments.dtypes:
            a = ones.to(getattr(torch, dtype), copy=True)
            a.values().normal_()
            matrix, analysis = analyse(a)
            for width in arguments.widths:
                us = measure(a, matrix, width, arguments.rounds)
                fastest = min(time for key, time in us.items() if key.startswith("cusparse"))
                shown = (
                    us["floor"],
                    us["torch"],
                    fastest,
                    us["ours"],
                    us["ours transposed"],
                    analysis.us,
                )
                saved, gains[name, dtype, width] = (
                    best_baseline(us) - us["ours"],
                    best_baseline(us) / us["ours"],
                )
                repaid = f"{analysis.us / saved:.1f}" if saved > 0 else "never"
                times = "".join(f"{each:10.1f}" for each in shown)
                verdict = f"{gains[name, dtype, width]:10.2f}{repaid:>10}"
                print(f"{name:17}{dtype:9}{width:4}{times}{verdict}", flush=True)
                labels = {"matrix": name, "nnz": matrix.nnz, "dtype": dtype, "width": width}
                rows.append(
                    labels
                    | {"us": command.rounded(us), "analysis": command.rounded(analysis._asdict())}
                )
        torch.cuda.empty_cache()
    print("\nrepaid: the products after which the analysis has paid for itself")
    for dtype, width in itertools.product(arguments.dtypes, arguments.widths) if makers else ():
        group = [gains[name, dtype, width] for name in makers]
        mean = statistics.geometric_mean(group)
        print(f"{dtype}, width {width}: mean gain {mean:.2f}, worst {min(group):.2f}")
    command.write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
