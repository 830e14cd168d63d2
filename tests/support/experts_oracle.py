"""Grouped products and expert layers as loops in float64, and inputs that make them exact."""

import itertools

import torch

from tests.support.oracle import ACTIVATIONS, assert_equal, poison, ternary
from tests.support.packed import BY_NAME, exact_weight
from torch_ops import experts, grouped_linear

RAGGED = [1, 0, 63, 65, 129, 0, 8]


def exact_stack(kind, *shape, dtype=torch.bfloat16, device="cuda"):
    """A stack that is "dense", "transposed" or of a packed variant, and its value."""
    if kind in BY_NAME:
        return exact_weight(BY_NAME[kind], *shape, dtype=dtype, device=device)
    stack = ternary(*shape, dtype=dtype, device=device)
    return stack.mT.contiguous().mT if kind == "transposed" else stack, stack.double()


def offsets_of(sizes, device="cuda", dtype=torch.int32):
    return torch.tensor([*itertools.accumulate(sizes)], device=device, dtype=dtype)


def grouped_in_float64(x, values, offsets, bias=None):
    parts, begin = [], 0
    for group, offset in enumerate(offsets.tolist()):
        end = max(begin, min(offset, len(x)))
        sums = x[begin:end].double() @ values[group].double().T
        parts.append(sums if bias is None else sums + bias[group].double())
        begin = end
    return torch.cat([*parts, x.new_zeros(len(x) - begin, values.shape[1], dtype=torch.float64)])


def assert_grouped_exact(x, stack, offsets, bias=None, **options):
    expected = grouped_in_float64(x, stack[1], offsets, bias).to(x.dtype)
    poison([expected])
    result = grouped_linear(x, stack[0], offsets, bias, **options)
    assert result.is_contiguous()
    if not torch.equal(result, expected):
        assert_equal(result, expected, f"{options} on {x.shape}, {stack[1].shape} and {offsets}")


def experts_in_float64(
    x,
    gate_up,
    down,
    indices,
    routing_weights,
    *,
    activation="silu",
    gate_up_bias=None,
    down_bias=None,
    interleaved=False,
    limit=7.0,
    residual=None,
    rounding=None,
    rounds_factors=False,
    **_,
):
    """With `rounding`, the gate's result and each expert's are rounded to that dtype, and with
    `rounds_factors` the gate's inputs too."""

    def rounded(values):
        return values.to(rounding).double() if rounding else values

    def product(inputs, stack, bias, expert):
        return inputs @ stack[expert].double().T + (0 if bias is None else bias[expert].double())

    total = x.double() * 0 if residual is None else residual.double()
    for expert in range(len(gate_up)):
        tokens, slots = torch.where(indices == expert)
        sums = product(x[tokens].double(), gate_up, gate_up_bias, expert)
        sums, half = rounded(sums) if rounds_factors else sums, sums.shape[1] // 2
        gate, up = (
            (sums[:, ::2], sums[:, 1::2]) if interleaved else (sums[:, :half], sums[:, half:])
        )
        if activation == "clamped_swiglu":
            gate = gate.clamp(max=limit)
            hidden = (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(1.702 * gate)
        else:
            hidden = ACTIVATIONS[activation](gate) * up
        results = rounded(product(rounded(hidden), down, down_bias, expert))
        total = total.index_add(0, tokens, results * routing_weights[tokens, slots, None].double())
    return total


class Layer:
    """With relu and `exact_x`, every sum is exact in fp32 and finite in float16."""

    def __init__(self, kind, count, hidden, inner, dtype=torch.bfloat16, device="cuda"):
        self.count, self.hidden, self.where = count, hidden, {"dtype": dtype, "device": device}
        first = exact_stack(kind, count, 2 * inner, hidden, **self.where)
        second = exact_stack(kind, count, hidden, inner, **self.where)
        self.stacks, self.values = zip(first, second, strict=True)
        self.biases = {
            "gate_up_bias": ternary(count, 2 * inner, **self.where) / 16,
            "down_bias": ternary(count, hidden, **self.where),
        }

    def exact_x(self, tokens):
        """Two elements of each token are 1/16 or -1/16."""
        columns = torch.randint(self.hidden, (tokens, 2), device=self.where["device"])
        signs = torch.randn(tokens, 2, **self.where).sign() / 16
        return torch.zeros(tokens, self.hidden, **self.where).scatter_(1, columns, signs)

    def routing(self, tokens, each):
        """It repeats and skips experts. The weights are 1/2, 1 or 2."""
        indices = torch.randint(-1, self.count + 1, (tokens, each), device=self.where["device"])
        return indices, 2.0 ** ternary(tokens, each, **self.where)

    def assert_exact(self, x, indices, weights, **options):
        options = {"activation": "relu"} | options
        expected = experts_in_float64(
            x, *self.values, indices, weights, rounding=x.dtype, **options
        )
        expected = expected.to(x.dtype)
        poison([expected])
        result = experts(x, *self.stacks, indices, weights, **options)
        if not torch.equal(result, expected):
            assert_equal(result, expected, f"{options.get('plan')} on {x.shape}")


def assert_near(result, exact, units=4):
    """Each row is off by at most so many of its dtype's eps."""
    errors = (result.double() - exact).flatten(1).norm(dim=1)
    allowed = units * torch.finfo(result.dtype).eps * exact.flatten(1).norm(dim=1)
    assert (errors <= allowed).all(), (errors / allowed).max()
