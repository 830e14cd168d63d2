"""decode_attention beside SDPA's cuDNN and flash back ends, and the floor.

python -m bench.attention                # Llama-3.1-8B's heads
python -m bench.attention --random 60    # other heads, batches and lengths
"""

import functools
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_ops
from bench import command
from torch_ops import _timing
from torch_ops.bench._floor import dram_us

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
# Query heads, cache heads and head size, as in Llama, Qwen, Phi-3, Gemma 3 and gpt-oss.
HEADS = [(32, 8, 128), (64, 8, 128), (28, 4, 128), (32, 32, 96), (8, 4, 256), (64, 8, 64)]


class Case(NamedTuple):
    batch: int
    tokens: int
    q_heads: int
    kv_heads: int
    head_size: int

    @property
    def cache_bytes(self) -> int:
        return 4 * self.batch * self.kv_heads * self.tokens * self.head_size


def sdpa(backend: SDPBackend, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q[:, :, None], keys, values, enable_gqa=True)[:, :, 0]


def check(name: str, attention: Attention, q: Tensor, cache: Tensor) -> None:
    """On the last sequence, against float64."""
    exact = sdpa(SDPBackend.MATH, q[-1:].double(), *cache[:, -1:].double())
    error = ((attention(q, *cache)[-1:] - exact).norm() / exact.norm()).item()
    if not error <= 0.01:
        raise SystemExit(f"{name} is off by {error:.3g} for a cache of {[*cache.shape[1:]]}")


def measure(case: Case, rounds: int) -> dict[str, Any]:
    randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    q = randn(case.batch, case.q_heads, case.head_size)
    cache = randn(2, case.batch, case.kv_heads, case.tokens, case.head_size)
    caches = _timing.copies_of(cache, 400)
    lengths = torch.full((case.batch,), case.tokens, device="cuda")
    ours = functools.partial(torch_ops.decode_attention, lengths=lengths)
    contenders: dict[str, Attention] = {
        "ours": ours,
        "invariant": functools.partial(ours, batch_invariant=True),
        **{name: functools.partial(sdpa, backend) for name, backend in PEERS.items()},
    }
    for name, attention in contenders.items():
        check(name, attention, q, cache)

    def call_of(attention: Attention) -> _timing.Call:
        return lambda index: attention(q, *caches[index])

    calls = {name: call_of(attention) for name, attention in contenders.items()}
    us = _timing.race(calls, len(caches), rounds)
    us["floor"] = dram_us(case.cache_bytes)
    return {**case._asdict(), "us": command.rounded(us)}


def random_cases(count: int, seed: int) -> Iterator[Case]:
    draw = random.Random(seed)
    while count > 0:
        batch, tokens = round(2 ** draw.uniform(0, 7)), round(2 ** draw.uniform(6, 15))
        case = Case(batch, tokens, *draw.choice(HEADS))
        if case.cache_bytes < 2e9:
            count -= 1
            yield case


def main() -> None:
    parser = command.new_parser(__doc__, "attention", rounds=7)
    parser.add_argument("--random", type=command.positive, help="this many cases")
    parser.add_argument("--seed", type=int, default=0)
    arguments = command.start(parser)
    sizes = itertools.product((1, 16, 64), (128, 1024, 16384))
    cases = [Case(*size, *HEADS[0]) for size in sizes]
    if arguments.random:
        cases = list(random_cases(arguments.random, arguments.seed))
    rows, ratios = [], []
    for case in cases:
        rows.append(measure(case, arguments.rounds))
        us = rows[-1]["us"]
        ratios.append(min(us[name] for name in PEERS) / us["ours"])
        times = ", ".join(f"{name} {time:.1f}" for name, time in us.items())
        print(f"{tuple(case)}: {times} us; {ratios[-1]:.2f} of the faster peer", flush=True)
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    command.write_results(arguments.out, rows, "bfloat16")


if __name__ == "__main__":
    main()
