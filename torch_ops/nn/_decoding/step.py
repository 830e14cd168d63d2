"""The decode step: one new token of each sequence, through every layer.

A PyTorch kernel between two of ours ends their overlap, so the layers avoid them where they can.
"""

from typing import Any

import torch
from torch import Tensor

from torch_ops._attention import append_and_attend
from torch_ops._experts import experts, top_experts
from torch_ops._linear import TORCH_ACTIVATIONS, gated_linear, linear, linear_multi
from torch_ops._norm import rms_norm
from torch_ops.nn._decoding.network import Attention, Mixture, Mlp, Network, Norm, Projection
from torch_ops.packing import PackedWeight


class Buffers:
    """All that a step reads and writes but the weights. A graph holds their addresses."""

    def __init__(self, network: Network, batch_size: int, capacity: int) -> None:
        def empty(*shape: int, dtype: torch.dtype = network.dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=network.device)

        # Keys, then values. A sequence's tokens start at index 0, whatever its padding was.
        self.caches = [
            empty(2, batch_size, attention.kv_heads, capacity, attention.head_size)
            for attention, _ in network.layers
        ]
        self.rotations = [
            empty(capacity, rope.pairs, 2, dtype=torch.float32).zero_() for rope in network.ropes
        ]
        self.lengths = empty(batch_size, dtype=torch.int32).zero_()
        self.tokens = empty(batch_size, dtype=torch.int64).zero_()
        self.logits = empty(batch_size, network.vocabulary, dtype=torch.float32)


def cache_bytes(network: Network, batch_size: int, capacity: int) -> int:
    width = sum(attention.kv_heads * attention.head_size for attention, _ in network.layers)
    return 2 * batch_size * capacity * width * network.dtype.itemsize


def step(network: Network, buffers: Buffers, invariant: bool) -> None:
    """Appends ``buffers.tokens`` to the sequences, and fills ``buffers.logits``."""
    lengths = buffers.lengths
    rotations = [table.index_select(0, lengths) for table in buffers.rotations]
    lengths += 1
    h = network.embedding(buffers.tokens)
    for (attention, mlp), cache in zip(network.layers, buffers.caches, strict=True):
        h = attend(attention, h, h, cache, lengths, rotations[attention.rope], invariant)
        h = feed_forward(mlp, h, h, invariant)
    head(network, normalize(network.norm, h), invariant, out=buffers.logits)


def attend(
    attention: Attention,
    x: Tensor,
    residual: Tensor,
    cache: Tensor,
    lengths: Tensor,
    rotation: Tensor,
    invariant: bool,
) -> Tensor:
    q, key, value = project_heads(attention, x, invariant)
    norms: dict[str, Any] = {}
    if attention.q_norm and attention.key_norm:
        norms = {
            "q_weight": attention.q_norm.weight,
            "key_weight": attention.key_norm.weight,
            "eps": attention.q_norm.eps,
            "weight_offset": attention.q_norm.weight_offset,
        }
    mixed = append_and_attend(
        *(q, key, value, cache[0], cache[1], lengths, rotation),
        scale=attention.scale,
        window=attention.window,
        sinks=attention.sinks,
        batch_invariant=invariant,
        **norms,
    )
    return add_result(attention, mixed.flatten(1), residual, invariant)


def project_heads(attention: Attention, x: Tensor, invariant: bool) -> list[Tensor]:
    """Queries, keys and values, each ``[tokens, heads, D]``."""
    products = _project_each(attention.qkv, normalize(attention.norm, x), invariant)
    heads = [each.view(len(x), -1, attention.head_size) for each in products]
    if len(heads) == 1:
        return [*heads[0].split([attention.q_heads, attention.kv_heads, attention.kv_heads], 1)]
    return heads


def feed_forward(mlp: Mlp | Mixture, x: Tensor, residual: Tensor, invariant: bool) -> Tensor:
    x = normalize(mlp.norm, x)
    if isinstance(mlp, Mlp):
        return add_result(mlp, _gate(mlp, x, invariant), residual, invariant)
    _, weights, indices = route(mlp, x, invariant)
    return mix(mlp, x, indices, weights, residual, invariant)


def route(mixture: Mixture, x: Tensor, invariant: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, the routing weights and the indices."""
    logits = _project(mixture.router, x, invariant)
    options = {"normalize": mixture.normalizes, "in_float32": mixture.routes_in_float32}
    return logits, *top_experts(logits, mixture.experts_per_token, **options)


def mix(
    mixture: Mixture, x: Tensor, indices: Tensor, weights: Tensor, residual: Tensor, invariant: bool
) -> Tensor:
    operands = mixture.experts
    options: dict[str, Any] = operands.options()
    options |= {"residual": residual, "batch_invariant": invariant}
    return experts(x, operands.gate_up, operands.down, indices, weights, **options)


def head(network: Network, x: Tensor, invariant: bool, out: Tensor | None = None) -> Tensor:
    logits = _project(network.head, x, invariant, out_dtype=torch.float32, out=out)
    if cap := network.logit_cap:
        logits.div_(cap).tanh_().mul_(cap)
    return logits


def normalize(norm: Norm, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return rms_norm(x, norm.weight, norm.eps, weight_offset=norm.weight_offset, residual=residual)


def _gate(mlp: Mlp, x: Tensor, invariant: bool) -> Tensor:
    layers = mlp.gate_up
    weights = [each.weight for each in layers]
    if len(layers) == 1 and not isinstance(weights[0], PackedWeight):  # Slicing would copy that.
        weights = [*weights[0].chunk(2)]
    if len(weights) == 2 and _round_alike(layers) and all(each.bias is None for each in layers):
        return gated_linear(
            *(x, weights[0], weights[1]),
            activation=mlp.activation,
            batch_invariant=invariant,
            quantize_x=layers[0].quantize_x,
        )
    products = _project_each(layers, x, invariant)
    gate, up = products if len(products) == 2 else products[0].chunk(2, -1)
    return TORCH_ACTIVATIONS[mlp.activation](gate) * up


def add_result(block: Attention | Mlp, x: Tensor, residual: Tensor, invariant: bool) -> Tensor:
    if block.result_norm:
        return normalize(block.result_norm, _project(block.out, x, invariant), residual)
    return _project(block.out, x, invariant, residual=residual)


def _project(layer: Projection, x: Tensor, invariant: bool, **options: Any) -> Tensor:
    weight, bias, quantize_x = layer
    return linear(x, weight, bias, batch_invariant=invariant, quantize_x=quantize_x, **options)


def _project_each(layers: list[Projection], x: Tensor, invariant: bool) -> list[Tensor]:
    if len(layers) == 1 or not _round_alike(layers):
        return [_project(each, x, invariant) for each in layers]
    weights, biases, quantize_x = zip(*layers, strict=True)
    return linear_multi(x, weights, biases, batch_invariant=invariant, quantize_x=quantize_x[0])


def _round_alike(layers: list[Projection]) -> bool:
    """Whether the layers agree on ``quantize_x``, as those in one launch must."""
    return len({each.quantize_x for each in layers}) == 1
