"""The prefill of a few tokens, on the step's own blocks.

For so few, the host's launches are the bottleneck, and the model's forward makes three times as
many.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ops.nn._decoding.forward import attention_backends
from torch_ops.nn._decoding.network import Attention, Network
from torch_ops.nn._decoding.step import add_result, feed_forward, normalize, project_heads

# About where an H100 needs longer for an 8B model's forward than the host does.
_MOST_TOKENS = 1024


def is_short(network: Network, input_ids: Tensor) -> bool:
    """Whether the prompts are short, and plain causal attention will do (no window or sinks)."""
    width = input_ids.shape[1]
    fits_windows = all(width <= (each.window or width) for each, _ in network.layers)
    has_sinks = any(each.sinks is not None for each, _ in network.layers)
    return fits_windows and not has_sinks and input_ids.numel() <= _MOST_TOKENS


def run_short(
    network: Network,
    input_ids: Tensor,
    caches: Sequence[Tensor],
    tables: Sequence[Tensor],
    invariant: bool,
) -> Tensor:
    """Fills the start of each cache, and returns the normalised last states, ``[B, T, hidden]``."""
    batch_size, width = input_ids.shape
    rotations: dict[tuple[int, int], _Rotation] = {}
    h = network.embedding(input_ids.flatten())
    with attention_backends(width):
        for (attention, mlp), cache in zip(network.layers, caches, strict=True):
            if (kind := (attention.rope, attention.head_size)) not in rotations:
                rotations[kind] = _Rotation(tables[attention.rope][:width], attention.head_size)
            heads = project_heads(attention, h, invariant)
            mixed = _attend(attention, heads, cache.narrow(3, 0, width), rotations[kind])
            h = add_result(attention, mixed, h, invariant)
            h = feed_forward(mlp, h, h, invariant)
    return normalize(network.norm, h).view(batch_size, width, -1)


class _Rotation:
    """RoPE as ``x * cos + partners * sin``, in float32. Elements without a partner get 1 and 0."""

    def __init__(self, table: Tensor, head_size: int) -> None:
        cos, sin = table.unbind(-1)
        pairs = cos.shape[1]
        rest = (0, head_size - 2 * pairs)
        self.cos = F.pad(torch.cat([cos, cos], 1), rest, value=1)[:, None]
        self.sin = F.pad(torch.cat([-sin, sin], 1), rest)[:, None]
        self.partners = (torch.arange(head_size, device=table.device) + pairs) % (2 * pairs)

    def apply(self, x: Tensor, out: Tensor) -> None:
        """Both are ``[B, T, heads, D]``."""
        torch.addcmul(x * self.cos, x.index_select(3, self.partners), self.sin, out=out)


def _attend(
    attention: Attention, heads: Sequence[Tensor], cache: Tensor, rotation: _Rotation
) -> Tensor:
    keys, values = cache
    q, key, value = (each.unflatten(0, (len(keys), -1)) for each in heads)
    if attention.q_norm and attention.key_norm:
        q, key = normalize(attention.q_norm, q), normalize(attention.key_norm, key)
    rotation.apply(q, out=q)
    rotation.apply(key, out=keys.transpose(1, 2))
    values.transpose(1, 2).copy_(value)
    mixed = F.scaled_dot_product_attention(
        q.transpose(1, 2), keys, values, is_causal=True, scale=attention.scale, enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(0, 1).flatten(1)
