"""Checks every contender's result against float64, and only then times them."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ops import _timing
from torch_ops.bench import _floor
from torch_ops.bench._formats import Packing
from torch_ops.bench._layer import Layer, Product, Work

BASELINE = "torch"
PEER_TOLERANCE = 0.1  # Others may add partial sums in 16 bits.
CHAIN_US = 3000
CHECKED_AT_ONCE = 2048  # Tokens. It bounds the float64 temporaries.

Timer = Callable[[Mapping[str, Callable[[int], Any]], int, int], dict[str, float]]
"""Takes the contenders' calls, a chain's length and a number of rounds, as ``race`` does."""


class WrongResultError(RuntimeError):
    pass


class Contender(NamedTuple):
    product: Product
    copies: Sequence[Sequence[Any]]
    """Of the layer's weights. A loop over one copy would measure L2."""
    tolerance: float = PEER_TOLERANCE
    values: Sequence[Tensor] | None = None
    """What the weights stand for, if a peer keeps them in a form of its own."""
    packing: Packing | None = None
    """For ours, which then gets a floor."""

    @property
    def weight_bytes(self) -> int:
        return sum(each.nbytes for each in self.copies[0])


class Timing(NamedTuple):
    """Microseconds a call, by contender."""

    m: int
    us: dict[str, float]
    floor_us: dict[str, float]

    def speedup(self, contender: str) -> float:
        return self.us[BASELINE] / self.us[contender]


def with_copies(layer: Layer, weights: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    count = layer.copies_needed(sum(each.nbytes for each in weights))
    return [weights, *([each.clone() for each in weights] for _ in range(count - 1))]


def contenders_for(
    layer: Layer,
    packings: Mapping[str, Packing],
    dtype: torch.dtype = torch.bfloat16,
    batch_invariant: bool = False,
    device: str = "cuda",
) -> dict[str, Contender]:
    """PyTorch on dense weights, and ours on the same weights in each of the packings."""
    dense = with_copies(layer, layer.random_weights(dtype, device))
    contenders = {BASELINE: Contender(layer.pytorchs(), dense)}
    for name, packing in packings.items():
        copies = with_copies(layer, [*map(packing.pack, dense[0])]) if packing.format else dense
        tolerance = layer.tolerance + packing.tolerance
        product = layer.ours(packing, batch_invariant)
        contenders[name] = Contender(product, copies, tolerance, packing=packing)
    return contenders


def check(layer: Layer, name: str, contender: Contender, inputs: Sequence[Tensor]) -> None:
    """In every element."""
    results = contender.product(*inputs, *contender.copies[-1])
    result = results if isinstance(results, Tensor) else torch.cat([*results], dim=1)
    rounding = torch.finfo(result.dtype).eps
    for part, *tokens in zip(*(e.split(CHECKED_AT_ONCE) for e in (result, *inputs)), strict=True):
        exact, sensitivity = layer.reference(tokens, contender.values or contender.copies[0])
        allowed = exact.abs().mul_(rounding).add_(contender.tolerance * sensitivity)
        is_wrong = ~((part - exact).abs_() <= allowed)
        if is_wrong.any():
            first = tuple(is_wrong.nonzero()[0])
            raise WrongResultError(
                f"{name} is wrong for {layer} at M = {len(result)}: "
                f"it gives {part[first]:.5g} where float64 gives {exact[first]:.5g}"
            )


def floor_us(work: Work, dtype: torch.dtype, is_fp8: bool = False) -> float:
    tensor_us = _floor.tensor_core_us(work.flop, dtype) / (2 if is_fp8 else 1)
    return max(_floor.dram_us(work.bytes_moved), tensor_us)


def chain_length(contenders: Mapping[str, Contender], call_us: float) -> int:
    """Every copy, and at least 32 calls, unless that takes more than some 3 ms."""
    wanted = max(32, *(len(each.copies) for each in contenders.values()))
    return max(2, min(wanted, round(CHAIN_US / call_us)))


def measure(
    layer: Layer,
    contenders: Mapping[str, Contender],
    m: int,
    rounds: int = 7,
    timer: Timer = _timing.race,
) -> Timing:
    baseline = contenders[BASELINE]
    dtype, device = baseline.copies[0][0].dtype, baseline.copies[0][0].device.type
    inputs = layer.random_inputs(m, dtype, device)
    for name, contender in contenders.items():
        check(layer, name, contender, inputs[0])
    count = chain_length(contenders, floor_us(layer.work(inputs[0], baseline.weight_bytes), dtype))
    floors = {
        name: statistics.mean(
            floor_us(layer.work(each, contender.weight_bytes), dtype, contender.packing.quantize_x)
            for each in inputs[:count]
        )
        for name, contender in contenders.items()
        if contender.packing
    }

    def call_of(contender: Contender) -> _timing.Call:
        product, copies = contender.product, contender.copies
        return lambda index: product(*inputs[index % len(inputs)], *copies[index % len(copies)])

    torch.cuda.empty_cache()  # The checks' temporaries and earlier graphs' pools.
    calls = {name: call_of(each) for name, each in contenders.items()}
    # At the power limit the clock swings by a tenth within a race.
    return Timing(m, timer(calls, count, 3 * rounds if m > 256 else rounds), floors)
