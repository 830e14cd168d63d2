"""Attention for one new token of each sequence."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._numbers import plain_number
from torch_ops._ops import try__append_and_attend, try_decode_attention


def decode_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """``softmax(scale * q @ keys.T) @ values`` over each sequence's own tokens, as ``[B, Hq, D]``.

    It is for inference, and refuses inputs that need gradients. Whatever the caches hold beyond a
    length or before the window, NaN included, does not reach the result.

    Args:
        q: ``[B, Hq, D]`` in float16, bfloat16, float32 or float64.
        key_cache: ``[B, Hkv, S, D]``, with q's dtype. Query head h reads head ``h // (Hq // Hkv)``.
        value_cache: Of the same shape and dtype.
        lengths: ``[B]`` in int32 or int64, on q's device. Each is clamped to ``[0, S]``, and a
            length of 0 gives zeros.
        scale: ``D ** -0.5`` by default.
        window: Attend only to the last so many of a sequence's tokens.
        sinks: ``[Hq]``: one more logit in each head's softmax, unscaled and with no value.
        batch_invariant: Make a sequence's bits independent of the other sequences, of B and of S.
            Raises where that cannot be kept.
    """
    arguments = (q, key_cache, value_cache, lengths, scale, window, sinks, batch_invariant)
    result = None if is_dynamo_compiling() else try_decode_attention(*arguments)
    if result is None:
        result = torch.ops.torch_ops.decode_attention.default(*map(plain_number, arguments))
    return result


def append_and_attend(
    q: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    lengths: Tensor,
    rotation: Tensor,
    *,
    q_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 0.0,
    weight_offset: float = 0.0,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """``decode_attention`` with the work that precedes it in a decoder's layer.

    Each head of q and ``key`` is normalised as by ``rms_norm`` if it has a weight, rotated, and
    rounded once. Then ``key`` and ``value`` go to the caches as each sequence's last token.

    Args:
        key: ``[B, Hkv, D]``, as is ``value``. Neither may share memory with the caches.
        lengths: They count the new token. A length of 0 writes nothing.
        rotation: ``[B, P, 2]`` of (cos, sin) in float32, with 2 P <= D. Pair i is elements i and
            i + P, and the elements from 2 P on are not rotated.
        q_weight: ``[D]``, with q's dtype, as is ``key_weight``.
    """
    arguments = (
        *(q, key, value, key_cache, value_cache, lengths, rotation),
        *(q_weight, key_weight, eps, weight_offset, scale, window, sinks, batch_invariant),
    )
    result = None if is_dynamo_compiling() else try__append_and_attend(*arguments)
    if result is None:
        result = torch.ops.torch_ops._append_and_attend.default(*map(plain_number, arguments))
    return result
