"""Llama's decode step in plain PyTorch: the peer of bench/step.py.

It has every advantage that a fixed length allows: fused QKV and gate weights, no mask, and the
rotation and the embedding computed beforehand. All layers share one compiled function.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.model_cases import Model


class Weights(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


def layer(
    h: Tensor,
    weights: Weights,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float,
) -> Tensor:
    batch, kv_heads, _, size = keys.shape
    x = F.rms_norm(h, h.shape[1:], weights.attention_norm, eps)
    heads = F.linear(x, weights.qkv).view(batch, -1, 1, size)
    q, key, value = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)

    def rotated(each: Tensor) -> Tensor:
        return each * cos + torch.cat([-each[..., size // 2 :], each[..., : size // 2]], -1) * sin

    keys[:, :, position], values[:, :, position] = rotated(key), value
    mixed = F.scaled_dot_product_attention(rotated(q), keys, values, enable_gqa=True)
    h = h + F.linear(mixed.reshape(batch, -1), weights.out)
    x = F.rms_norm(h, h.shape[1:], weights.mlp_norm, eps)
    gate, up = F.linear(x, weights.gate_up).chunk(2, 1)
    return h + F.linear(F.silu(gate) * up, weights.down)


class PlainStep:
    """It holds a dense model's values, and none of its modules that packing changes."""

    @torch.no_grad()
    def __init__(self, model: Model, compiles: bool = True) -> None:
        trunk = model.model
        self.layers = [_weights_of(each) for each in trunk.layers]
        self.table, self.rotary = trunk.embed_tokens.weight.detach(), trunk.rotary_emb
        self.norm, self.head = trunk.norm.weight.detach(), model.lm_head.weight.clone()
        self.eps = model.config.rms_norm_eps
        self.layer = torch.compile(layer, fullgraph=True, dynamic=False) if compiles else layer

    def on(self, caches: list[Tensor], tokens: Tensor) -> Callable[[], Tensor]:
        """The step that puts ``tokens`` in the last place of each ``[2, B, Hkv, S, D]`` cache."""
        position = torch.tensor([caches[0].shape[3] - 1], device=tokens.device)
        embedded = self.table[tokens]
        cos, sin = (each.flatten() for each in self.rotary(embedded, position[None]))
        # Copies, since the compiler would not write in place into two views of one tensor.
        pairs = [(keys.clone(), values.clone()) for keys, values in caches]

        @torch.no_grad()
        def run() -> Tensor:
            h = embedded
            for weights, (keys, values) in zip(self.layers, pairs, strict=True):
                h = self.layer(h, weights, keys, values, position, cos, sin, self.eps)
            return F.linear(F.rms_norm(h, h.shape[1:], self.norm, self.eps), self.head)

        return run


def _weights_of(module: Model) -> Weights:
    attention, mlp = module.self_attn, module.mlp
    return Weights(
        module.input_layernorm.weight.detach(),
        torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]),
        attention.o_proj.weight.clone(),
        module.post_attention_layernorm.weight.detach(),
        torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
        mlp.down_proj.weight.clone(),
    )
