"""Solves a Poisson problem by conjugate gradients, with the iterations inside a CUDA graph.

python -m examples.conjugate_gradients --side 1024
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor

from torch_ops import dot, saxpy_, scale_
from torch_ops.sparse import CsrMatrix, spmv

STEPS_PER_CHECK = 50


def laplacian(side: int, device: str) -> CsrMatrix:
    """The five-point stencil on a square grid that is 0 beyond its edges."""
    points = torch.arange(side * side, device=device)[:, None]
    down, across = torch.tensor([[-1, 0, 0, 0, 1], [0, -1, 0, 1, 0]], device=device)
    i, j = points // side + down, points % side + across
    inside = (i >= 0) & (i < side) & (j >= 0) & (j < side)
    weights = torch.tensor([-1, -1, 4, -1, -1], device=device, dtype=torch.float64)
    starts = torch.nn.functional.pad(inside.sum(1).cumsum(0), (1, 0))
    return CsrMatrix(starts, (i * side + j)[inside], weights.expand_as(i)[inside], (side**2,) * 2)


def as_graph(function: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def solve(a: CsrMatrix, b: Tensor, tolerance: float) -> tuple[Tensor, int]:
    """Returns x with |b - a x| <= tolerance |b|, and the number of steps."""
    x, residual, direction = torch.zeros_like(b), b.clone(), b.clone()
    squared_norm = dot(b, b)
    goal = tolerance**2 * squared_norm.item()

    def ratio(above: Tensor, below: Tensor) -> Tensor:
        return (above / below).nan_to_num_(0)  # 0 / 0 once the solution is exact.

    # Every scalar stays on the device, so nothing here waits for it.
    def iterate() -> None:
        old = squared_norm
        for _ in range(STEPS_PER_CHECK):
            image = spmv(a, direction)
            length = ratio(old, dot(direction, image))
            saxpy_(x, length, direction)
            saxpy_(residual, -length, image)
            new = dot(residual, residual)
            saxpy_(scale_(direction, ratio(new, old)), 1, residual)
            old = new
        squared_norm.copy_(old)

    advance = as_graph(iterate) if b.is_cuda else iterate
    steps = 0
    while squared_norm.item() > goal:
        advance()
        steps += STEPS_PER_CHECK
    return x, steps


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1024 if device == "cuda" else 128)
    side = parser.parse_args().side
    if side < 1:
        parser.error("--side must be positive")
    a = laplacian(side, device)
    b = torch.ones(side * side, device=device, dtype=a.dtype)
    start = time.perf_counter()
    x, steps = solve(a, b, tolerance=1e-8)
    seconds = time.perf_counter() - start
    error = spmv(a, x, b, alpha=-1).norm() / b.norm()
    print(f"{a}: {steps} steps in {seconds:.3f} s, relative residual {error:.1e}")


if __name__ == "__main__":
    main()
