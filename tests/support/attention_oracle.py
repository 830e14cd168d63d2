"""Attention in float64, and inputs on which one wrong token shows."""

from dataclasses import dataclass, field, replace

import torch

from tests.support.norm_oracle import assert_rounded_once, assert_within, rms_norm_in_float64
from tests.support.oracle import poison
from torch_ops import decode_attention
from torch_ops._attention import append_and_attend

HEAD_SIZES = [64, 96, 128, 256]
# tied: all scores are 0 and the values are 1 or -1, so each token counts in every element.
# needle: each query picks one token out, which shows a key or a head with the wrong value.
KINDS = ["tied", "needle", "random"]


def seen_tokens(lengths, capacity, window):
    """[B, 1, S, 1]"""
    ends = lengths.long().clamp(0, capacity).view(-1, 1, 1, 1)
    places = torch.arange(capacity, device=lengths.device).view(-1, 1)
    return (places < ends) & (places >= ends - min(window or capacity, capacity))


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


@dataclass
class Case:
    q: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    lengths: torch.Tensor
    options: dict = field(default_factory=dict)

    @property
    def arguments(self):
        return self.q, self.keys, self.values, self.lengths

    def run(self, **options):
        poison([self.q] if self.q.is_floating_point() else [])
        return decode_attention(*self.arguments, **self.options | options)

    def in_float64(self):
        """The result, and the error that each of its elements may have."""
        (batch, kv_heads, capacity, size), q_heads = self.keys.shape, self.q.shape[1]
        if self.q.numel() == 0 or capacity == 0:
            return torch.zeros_like(self.q, dtype=torch.float64), 0
        scale, sinks = self.options.get("scale"), self.options.get("sinks")
        seen = seen_tokens(self.lengths, capacity, self.options.get("window"))
        q = self.q.double().reshape(batch, kv_heads, q_heads // kv_heads, size)
        q = q * (size**-0.5 if scale is None else scale)
        keys, values = (cache.where(seen, 0).double() for cache in (self.keys, self.values))
        sinks = q.new_full((q_heads,), -torch.inf) if sinks is None else sinks.double()
        logits = [
            (q @ keys.mT).where(seen.mT, -torch.inf),
            sinks.clamp(-1e300, 1e300).reshape(kv_heads, -1, 1).expand(batch, -1, -1, 1),
        ]
        shares = torch.cat(logits, -1).softmax(-1)
        weights = shares[..., :-1]
        exact, magnitude = weights @ values, weights @ values.abs()

        rounding = torch.finfo(self.q.dtype)
        score_size = (q.abs() @ keys.abs().mT).amax(-1, keepdim=True)
        allowed = 0.51 * rounding.eps * (exact.abs() + rounding.tiny)
        allowed += (2**-48 if rounding.bits == 64 else 2**-19) * (1 + score_size / 2) * magnitude
        if rounding.bits == 16:
            # The tensor cores take the weights in 16 bits. Tied ones all round alike.
            may_differ = (score_size > 0) | (self.options.get("sinks") is not None)
            allowed += 0.5 * rounding.eps * (exact.abs() + magnitude * may_differ)
            is_subnormal = weights < rounding.tiny * shares.amax(-1, keepdim=True)
            lost = (weights * is_subnormal).clamp(max=rounding.tiny * rounding.eps)
            allowed += lost @ values.abs()
        return exact.flatten(1, 2), allowed.flatten(1, 2)

    def check(self, result=None, slack=1):
        result = self.run() if result is None else result
        assert (result.dtype, result.is_contiguous()) == (self.q.dtype, True)
        exact, allowed = self.in_float64()
        context = f"q {[*self.q.shape]}, caches {[*self.keys.shape]}, {self.options}"
        assert_within(result, exact, slack * allowed, f"{context}, lengths {self.lengths.tolist()}")


def make_case(
    kind,
    lengths,
    capacity=None,
    *,
    kv_heads=2,
    group=4,
    size=128,
    dtype=torch.bfloat16,
    device="cuda",
    **options,
):
    """The caches hold NaN wherever they must not be read."""
    batch, capacity = len(lengths), max(lengths) if capacity is None else capacity
    lengths = torch.tensor(lengths, device=device)
    q = torch.randn(batch, kv_heads * group, size, device=device, dtype=dtype) * 2
    keys, values = (
        torch.randn(batch, kv_heads, capacity, size, device=device, dtype=dtype) for _ in range(2)
    )
    seen = seen_tokens(lengths, capacity, options.get("window"))
    if kind == "tied":
        q, values = torch.zeros_like(q), values.sign()
    elif kind == "needle":
        # A third of the queries pick the first token, a third the last, and the others any.
        counts, ends = seen.sum(2), lengths.clamp(0, capacity).view(-1, 1, 1)
        fractions = (3 * torch.rand(batch, kv_heads, group, device=device) - 1).clamp(0, 1)
        picks = (ends - 1 - (fractions * (counts - 1)).long()).clamp(0, capacity - 1)
        keys = keys.sign()
        q = 4 * keys.gather(2, picks[..., None].expand(-1, -1, -1, size)).flatten(1, 2)
    return Case(q, keys.where(seen, torch.nan), values.where(seen, torch.nan), lengths, options)


def token_major(cache):
    return cache.transpose(1, 2).contiguous().transpose(1, 2)


def rotated_in_float64(heads, rotation, weight, eps, weight_offset):
    """As transformers rotates, with rotate_half."""
    x = heads.double() if weight is None else rms_norm_in_float64(heads, weight, eps, weight_offset)
    pairs = rotation.shape[1]
    cos, sin = rotation.double().repeat(1, 2, 1)[:, None].unbind(-1)
    first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    turned = torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([turned, rest], -1)


class Append:
    """A case whose last tokens are still to be written. q, key and value are views of one row."""

    def __init__(self, case, pairs=None, norms=(), weight_offset=0.0):
        (batch, kv_heads, capacity, size), q_heads = case.keys.shape, case.q.shape[1]
        like = {"device": case.q.device, "dtype": case.q.dtype}
        qkv = torch.randn(batch, q_heads + 2 * kv_heads, size, **like)
        q, self.key, self.value = qkv.split([q_heads, kv_heads, kv_heads], 1)
        self.case = replace(case, q=q)
        angles = 7 * torch.rand(batch, size // 2 if pairs is None else pairs, device=q.device)
        self.rotation = torch.stack([angles.cos(), angles.sin()], -1)
        self.weights = {name: torch.randn(size, **like) for name in norms}
        self.norm = {"eps": 1e-2, "weight_offset": weight_offset}
        for cache in (case.keys, case.values):
            cache.masked_fill_(seen_tokens(case.lengths, capacity, 1), torch.nan)

    def run(self):
        q, *rest = self.case.arguments
        options = self.weights | self.norm | self.case.options
        return append_and_attend(q, self.key, self.value, *rest, self.rotation, **options)

    def rotated(self, heads, weight):
        return rotated_in_float64(heads, self.rotation, self.weights.get(weight), **self.norm)

    def check(self, run=None):
        case = self.case
        keys, values = case.keys.clone(), case.values.clone()
        is_last = seen_tokens(case.lengths, keys.shape[2], 1)
        result = (run or self.run)()

        assert torch.equal(bits(case.values), bits(self.value[:, :, None].where(is_last, values)))
        assert torch.equal(bits(case.keys), bits(case.keys.where(is_last, keys)))
        exact = self.rotated(self.key, "key_weight") * is_last.any(2)
        written = case.keys.where(is_last, 0).sum(2)
        assert_rounded_once(written, exact, exact.abs().amax(-1, keepdim=True), "the new key")
        # An element of q that lies near a tie may have been rounded the other way.
        replace(case, q=self.rotated(case.q, "q_weight").to(case.q.dtype)).check(result, slack=2)
        return result
