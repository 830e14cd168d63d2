"""Holds the step against the model's own forward.

Rounding errors grow through the layers until they would hide a real difference. So each block gets
the input that it had in the model, and only its own result is compared. What rounding explains
differs a lot between blocks, and is measured: the block runs again with noise on its inputs.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops.nn._decoding.forward import run_forward
from torch_ops.nn._decoding.network import Mixture, Network
from torch_ops.nn._decoding.refusals import CannotDecode
from torch_ops.nn._decoding.rotation import fill_table
from torch_ops.nn._decoding.step import attend, feed_forward, head, mix, normalize, route

_TOKENS = 16
# float32's products may be TF32's, which are as coarse as float16's.
_LEAST_EPS = torch.finfo(torch.float16).eps
# A result may be off by this many times what the noise does to it, and by one eps.
_MARGIN = 2.0


class Inconclusive(CannotDecode):
    """A failed check that is not remembered, since new weights with one fingerprint may pass."""


class _Comparison(NamedTuple):
    what: str
    theirs: Tensor  # Each has a row for each token.
    ours: Tensor
    with_noise: Tensor


def check(model: Module, network: Network) -> None:
    """Raises ``CannotDecode`` at the first place where the step departs from the model."""
    eps = max(torch.finfo(network.dtype).eps, _LEAST_EPS)
    names, distances = [], []
    for what, theirs, ours, with_noise in _comparisons(model, network, eps):
        if theirs.shape != ours.shape:
            raise CannotDecode(f"{what} has the shape {[*theirs.shape]}, not {[*ours.shape]}")
        names.append(what)
        distances += [_distance(theirs, ours), _distance(with_noise, ours)]
    pairs = torch.stack(distances).view(-1, 2).tolist()
    for what, (error, effect_of_noise) in zip(names, pairs, strict=True):
        if not math.isfinite(error):
            raise Inconclusive(f"{what} is not finite on random tokens, so it cannot be checked")
        if not error <= (allowed := _MARGIN * effect_of_noise + eps):
            raise CannotDecode(
                f"{what} differs from the model's own forward by {error:.1%}, "
                f"where rounding explains {allowed:.1%}"
            )


def _distance(values: Tensor, reference: Tensor) -> Tensor:
    """The mean of each token's relative error, so that a huge first token hides no others."""
    values, reference = values.flatten(1).float(), reference.flatten(1).float()
    return torch.mean((values - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30))


def _comparisons(model: Any, network: Network, eps: float) -> Iterator[_Comparison]:
    """The model runs one prompt. The step runs each of its prefixes, as one batch."""
    device, count = network.device, min(_TOKENS, network.most_tokens)
    generator = torch.Generator(device).manual_seed(0)  # The global one belongs to the user.

    def noisy(x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=generator, device=device)
        return (x * (1 + eps / 2 * noise)).to(x.dtype)

    tokens = torch.randint(network.embedded_tokens, (count,), generator=generator, device=device)
    caches = [
        torch.zeros(2, 1, each.kv_heads, count, each.head_size, dtype=network.dtype, device=device)
        for each, _ in network.layers
    ]
    norms = [*(block.norm for layer in network.layers for block in layer), network.norm]
    experts = [mlp.module for _, mlp in network.layers if isinstance(mlp, Mixture)]
    with (
        _recorded_inputs([norm.module for norm in norms]) as inputs,
        _recorded_inputs(experts) as routings,
    ):
        logits = run_forward(model, tokens[None], caches).logits[0]
    states = [each[0][0] for each in inputs]
    if len(states) != len(norms) or len(routings) != len(experts):
        raise CannotDecode("the model's forward does not run each of its blocks once")
    rotations = [
        logits.new_empty(count, rope.pairs, 2, dtype=torch.float32) for rope in network.ropes
    ]
    for rope, table in zip(network.ropes, rotations, strict=True):
        fill_table(rope, table)
    lengths = torch.arange(1, count + 1, device=device)

    embedded = network.embedding(tokens)
    yield _Comparison("the embedding", states[0], embedded, embedded)
    for index, ((attention, mlp), cache) in enumerate(zip(network.layers, caches, strict=True)):
        before, between, after = states[2 * index : 2 * index + 3]
        prefixes = cache.repeat(1, count, 1, 1, 1)
        noisy_prefixes = noisy(prefixes)
        attended = [
            attend(attention, x, before, each, lengths, rotations[attention.rope], False)
            for x, each in ((before, prefixes), (noisy(before), noisy_prefixes))
        ]
        written = [each[0].diagonal(0, 0, 2).movedim(-1, 0) for each in (prefixes, noisy_prefixes)]
        yield _Comparison(f"layer {index}'s key", cache[0, 0].transpose(0, 1), *written)
        yield _Comparison(f"layer {index}'s attention", between, *attended)
        if isinstance(mlp, Mixture):
            yield from _of_mixture(f"layer {index}'s", mlp, between, after, routings.pop(0), noisy)
            continue
        fed = [feed_forward(mlp, x, between, False) for x in (between, noisy(between))]
        yield _Comparison(f"layer {index}'s MLP", after, *fed)
    last = states[-1]
    heads = [head(network, normalize(network.norm, x), False) for x in (last, noisy(last))]
    yield _Comparison("the head", logits, *heads)


def _of_mixture(
    whose: str,
    mixture: Mixture,
    before: Tensor,
    after: Tensor,
    experts_inputs: list[Tensor],
    noisy: Callable[[Tensor], Tensor],
) -> Iterator[_Comparison]:
    """The comparisons for a block of experts.

    Rounding can make a router choose the other of two nearly equal experts. So its choice is judged
    by the logits and weights, and our experts run on the model's own choice.
    """
    _, indices, weights = experts_inputs
    inputs = [normalize(mixture.norm, x) for x in (before, noisy(before))]
    routes = [route(mixture, x, False) for x in inputs]

    def ranked(values: Tensor) -> Tensor:
        return values.sort(descending=True).values

    chosen = [logits.gather(1, own) for logits, _, own in routes]
    yield _Comparison(
        f"{whose} choice of experts", ranked(routes[0][0].gather(1, indices)), *chosen
    )
    yield _Comparison(f"{whose} routing weights", ranked(weights), *(each[1] for each in routes))
    mixed = [mix(mixture, x, indices, weights, before, False) for x in inputs]
    yield _Comparison(f"{whose} experts", after, *mixed)


@contextlib.contextmanager
def _recorded_inputs(modules: list[Module]) -> Iterator[list[list[Tensor]]]:
    inputs: list[list[Tensor]] = []
    thread = threading.get_ident()

    def record(module: Module, arguments: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:
            inputs.append([each.clone() for each in arguments])

    with contextlib.ExitStack() as hooks:
        for module in dict.fromkeys(modules):
            hooks.enter_context(module.register_forward_pre_hook(record))
        yield inputs
