"""The sparse benchmark's patterns. Each is a sorted CSR tensor of ones, with int32 indices."""

import itertools
from collections.abc import Callable
from pathlib import Path

import scipy.io
import torch
from torch import Tensor


def from_coordinates(rows: Tensor, columns: Tensor, side: int) -> Tensor:
    """Square. It drops repeated entries and those outside."""
    rows, columns = torch.broadcast_tensors(rows, columns)
    places = (rows * side + columns)[(columns >= 0) & (columns < side)].unique()
    starts = torch.searchsorted(places, torch.arange(side + 1, device=places.device) * side)
    ones = torch.ones(len(places), device=places.device)
    return torch.sparse_csr_tensor(starts.int(), (places % side).int(), ones, (side, side))


def stencil(side: int, dims: int, with_corners: bool) -> Tensor:
    points = torch.arange(side**dims)
    neighbours = []
    for steps in itertools.product((-1, 0, 1), repeat=dims):
        if with_corners or sum(map(abs, steps)) <= 1:
            neighbour = points + sum(step * side**dim for dim, step in enumerate(steps))
            for dim, step in enumerate(steps):
                position = points // side**dim % side + step
                neighbour[(position < 0) | (position >= side)] = -1
            neighbours.append(neighbour)
    return from_coordinates(points, torch.stack(neighbours), len(points))


def rmat(scale: int, degree: int = 16) -> Tensor:
    """Graph500's power-law graph: each bit picks a quadrant by 0.57, 0.19, 0.19 and 0.05."""
    rows, columns = torch.zeros(2, degree << scale, dtype=torch.int64)
    for _ in range(scale):
        draw = torch.rand(len(rows))
        rows = 2 * rows + (draw >= 0.76)
        columns = 2 * columns + ((draw >= 0.57) & (draw < 0.76) | (draw >= 0.95))
    return from_coordinates(rows, columns, 1 << scale)


def fem_like(rows: int) -> Tensor:
    """Nodes of 7 unknowns, each coupled to itself and 3 to 10 others up to 20,000 nodes away."""
    nodes = rows // 7
    steps = torch.randint(-20_000, 20_001, (nodes, 11))
    steps[torch.arange(11) >= torch.randint(4, 12, (nodes, 1))] = 0
    steps[:, 0] = 0
    coupled = (torch.arange(nodes)[:, None] + steps) % nodes
    columns = (7 * coupled[..., None] + torch.arange(7)).view(nodes, 1, 77)
    return from_coordinates(torch.arange(7 * nodes).view(nodes, 7, 1), columns, 7 * nodes)


def circuit_like(rows: int) -> Tensor:
    """The diagonal, 7 entries near it and 2 anywhere, and one supply rail to every fifth node."""
    nodes = torch.arange(rows)
    near, far = nodes + torch.randint(-1000, 1001, (7, rows)), torch.randint(rows, (2, rows))
    columns = torch.cat([nodes, near.flatten(), far.flatten(), nodes[::5]])
    owners = torch.cat([nodes.repeat(10), torch.full_like(nodes[::5], rows // 2)])
    return from_coordinates(owners, columns, rows)


def from_file(path: Path) -> Tensor:
    """The pattern of a Matrix Market file."""
    csr = scipy.sparse.csr_array(scipy.io.mmread(path))
    starts, columns = (torch.tensor(each, dtype=torch.int32) for each in (csr.indptr, csr.indices))
    return torch.sparse_csr_tensor(starts, columns, torch.ones(csr.nnz), csr.shape)


LARGE: dict[str, Callable[[], Tensor]] = {
    "5-point": lambda: stencil(2048, 2, with_corners=False),
    "27-point": lambda: stencil(128, 3, with_corners=True),
    "r-mat": lambda: rmat(21),
    "fem-like": lambda: fem_like(950_000),
    "circuit-like": lambda: circuit_like(5_000_000),
}
# Ten times the entries of "5-point", to see how the analysis grows.
TENFOLD = {"5-point x 10": lambda: stencil(6476, 2, with_corners=False)}
