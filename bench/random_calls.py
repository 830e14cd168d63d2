"""Random calls as models make them, each against the equivalent PyTorch: the mean and the losses.

python -m bench.random_calls --count 500 --seed 1

A call that seems to lose is timed again for longer, and that time counts.
"""

import collections
import functools
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import torch_ops
from bench import command
from bench.accuracy import TOLERANCE, worst_error
from torch_ops import _timing
from torch_ops._activations import TORCH_ACTIVATIONS

# Of published models: hidden sizes, heads, routers, MLPs and their shards. N may be a vocabulary.
WIDTHS = [
    64, 72, 128, 256, 384, 512, 576, 768, 896, 1024, 1280, 1376, 1536, 2048, 2304, 2560, 2880, 3072,
    3584, 4096, 4608, 4864, 5120, 6144, 7168, 8192, 8960, 11008, 13824, 14336, 16384, 18944, 28672,
]  # fmt: skip
VOCABULARIES = [32000, 50257, 128256]
ACTIVATIONS: dict[str, list[str | None]] = {
    "linear": [None, None, *TORCH_ACTIVATIONS],
    "gated_linear": ["silu", "gelu"],
}
MOST_FLOP, MOST_ELEMENTS = 2e12, 6e8
LEAST_RATIO = 0.97  # Anything lower is a loss.

Product = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


class Case(NamedTuple):
    op: str
    m: int
    widths: tuple[int, ...]  # Each weight's N.
    k: int
    dtype: str
    is_transposed: bool = False
    has_bias: bool = False
    activation: Any = None
    has_residual: bool = False
    batch_invariant: bool = False

    def __str__(self) -> str:
        flags = [name for name, value in self._asdict().items() if value is True]
        shape = f"{self.m} x {'+'.join(map(str, self.widths))} x {self.k}"
        return ", ".join(
            [f"{self.op} {shape}", self.dtype, *filter(None, [self.activation]), *flags]
        )


def random_cases(count: int, seed: int) -> Iterator[Case]:
    draw = random.Random(seed)
    while count > 0:
        op = draw.choices(["linear", "gated_linear", "linear_multi", "gemm"], [6, 2, 1, 1])[0]
        dtype = draw.choices(["bfloat16", "float16", "float32"], [6, 3, 1])[0]
        m, k = round(16384 ** draw.random()), draw.choice(WIDTHS)
        n = draw.choice(WIDTHS + VOCABULARIES if op in ("linear", "gemm") else WIDTHS)
        kv = max(64, n // draw.choice([1, 4, 8]))
        widths = {"gated_linear": (n, n), "linear_multi": (n, kv, kv)}.get(op, (n,))
        case = Case(
            *(op, m, widths, k, dtype),
            is_transposed=draw.random() < (0.5 if op == "gemm" else 0.1),
            has_bias=op in ("linear", "linear_multi") and draw.random() < 0.3,
            activation=draw.choice(ACTIVATIONS.get(op, [None])),
            has_residual=op in ("linear", "gemm") and draw.random() < 0.25,
            batch_invariant=op != "gemm" and dtype != "float32" and draw.random() < 0.15,
        )
        cost = 2 * m * sum(widths) * k * (16 if dtype == "float32" else 1)
        if cost <= MOST_FLOP and sum(widths) * max(m, k) <= MOST_ELEMENTS:
            count -= 1
            yield case


class Operands(NamedTuple):
    x: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    residual: Tensor | None


def random_operands(case: Case) -> Operands:
    randn = functools.partial(torch.randn, device="cuda", dtype=getattr(torch, case.dtype))
    weights = [randn(n, case.k) * case.k**-0.5 for n in case.widths]
    if case.is_transposed:
        weights = [each.t().contiguous().t() for each in weights]
    biases = [randn(n) if case.has_bias else None for n in case.widths]
    residual = randn(case.m, case.widths[0]) if case.has_residual else None
    return Operands(randn(case.m, case.k), weights, biases, residual)


def ours(
    case: Case, biases: Sequence[Tensor | None], residual: Tensor | None, plan: str | None = None
) -> Product:
    mode: dict[str, Any] = {"batch_invariant": case.batch_invariant, "plan": plan}
    if case.op == "gemm":
        return lambda x, weights: [torch_ops.gemm(x, weights[0].t(), residual)]
    if case.op == "linear_multi":
        return functools.partial(torch_ops.linear_multi, biases=biases, **mode)
    mode["activation"] = case.activation
    if case.op == "gated_linear":
        return lambda x, weights: [torch_ops.gated_linear(x, *weights, **mode)]
    return lambda x, weights: [torch_ops.linear(x, *weights, *biases, residual=residual, **mode)]


def pytorchs(case: Case, biases: Sequence[Tensor | None], residual: Tensor | None) -> Product:
    def product(x: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        if case.op == "gemm" and residual is not None:
            return [torch.addmm(residual, x, weights[0].t())]
        results = [F.linear(x, *layer) for layer in zip(weights, biases, strict=True)]
        if case.op == "linear_multi":
            return results
        result = TORCH_ACTIVATIONS[case.activation](results[0])
        if case.op == "gated_linear":
            return [result * results[1]]
        return [result if residual is None else result + residual]

    return product


def check(
    case: Case,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    residual: Tensor | None,
) -> None:
    """On the last tokens, against float64."""
    wide_biases = [each if each is None else each.double() for each in biases]
    exact = pytorchs(case, wide_biases, residual if residual is None else residual[-8:].double())
    expected = exact(x[-8:].double(), [each.double() for each in weights])
    for result, right in zip(ours(case, biases, residual)(x, weights), expected, strict=True):
        if not (error := worst_error(result[-8:], right)) <= TOLERANCE:
            raise SystemExit(f"ours is off by {error:.3g} for {case}")


def racer(
    case: Case, operands: Operands
) -> Callable[[Mapping[str, Product], int], dict[str, float]]:
    """A function that races products, each in a chain over copies of the weights."""
    count = max(2, min(32, round(500 / _timing.nominal_us(case.m, sum(case.widths), case.k))))
    layers = [[each.clone() for each in operands.weights] for _ in range(count)]
    flush = _timing.l2_flusher()  # These few copies of a small weight would stay in L2.

    def call_of(product: Product) -> _timing.Call:
        return lambda index: product(operands.x, layers[index])

    return lambda products, rounds: _timing.race(
        {name: call_of(product) for name, product in products.items()}, count, rounds, flush
    )


def measure(case: Case, rounds: int) -> dict[str, float]:
    torch.cuda.empty_cache()  # Earlier graphs left their pools, and a capture cannot free them.
    operands = random_operands(case)
    check(case, *operands)
    race = racer(case, operands)
    products = {"torch": pytorchs(case, *operands[2:]), "ours": ours(case, *operands[2:])}
    us = race(products, rounds)
    return race(products, 5 * rounds) if us["torch"] < LEAST_RATIO * us["ours"] else us


def summary(ratios: Sequence[tuple[float, Case]]) -> str:
    kinds: dict[str, list[float]] = collections.defaultdict(list)
    for ratio, case in ratios:
        flags = [name for name in ("is_transposed", "batch_invariant") if getattr(case, name)]
        for kind in ("all", case.op, case.dtype, *flags):
            kinds[kind].append(ratio)
    lines = [f"{'torch / ours':16}{'calls':>7}{'mean':>7}{'losses':>8}{'worst':>7}"]
    for kind, each in sorted(kinds.items()):
        mean, losses = statistics.geometric_mean(each), sum(r < LEAST_RATIO for r in each)
        lines.append(f"{kind:16}{len(each):7}{mean:7.2f}{losses / len(each):8.1%}{min(each):7.2f}")
    worst = sorted(ratios, key=lambda each: each[0])[:10]
    return "\n".join([*lines, "", *(f"{ratio:.2f}  {case}" for ratio, case in worst)])


def main() -> None:
    parser = command.new_parser(__doc__, "random_calls", rounds=5)
    parser.add_argument("--count", type=command.positive, default=500)
    parser.add_argument("--seed", type=int, default=0)
    arguments = command.start(parser)
    cases = [*random_cases(arguments.count, arguments.seed)]
    times = [(case, measure(case, arguments.rounds)) for case in tqdm(cases, unit="call")]
    print(summary([(us["torch"] / us["ours"], case) for case, us in times]))
    rows = ({"call": str(case), "us": command.rounded(us)} for case, us in times)
    command.write_results(arguments.out, rows, f"seed {arguments.seed}")


if __name__ == "__main__":
    main()
