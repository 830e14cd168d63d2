"""With batch_invariant=True a row's bits depend on that row and the weight alone."""

import functools

import pytest
import torch

from bench import workloads
from tests.support.oracle import ACTIVATIONS, assert_equal, assert_exact, shifted, ternary
from torch_ops import linear, tuning

invariant = functools.partial(linear, batch_invariant=True)

ON_EACH_DEVICE = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)]
)


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


@pytest.mark.hopper
@pytest.mark.parametrize("shape", dict.fromkeys(each[:2] for each in workloads.LISTED), ids=str)
def test_m_from_1_to_8192_at_any_position(shape, dtype):
    weight = torch.randn(shape, device="cuda", dtype=dtype)
    x = torch.randn(8192, shape[1], device="cuda", dtype=dtype)
    whole = invariant(x, weight)
    for m in [*range(1, 301), *range(301, 8192, 197)]:
        first = m * 37 % (8192 - m)
        assert same_bits(invariant(x[first : first + m], weight), whole[first : first + m]), m


@pytest.mark.hopper
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_plan_gives_the_same_bits(activation, dtype):
    x, weight, bias, residual = (
        torch.randn(shape, device="cuda", dtype=dtype)
        for shape in [(400, 1000), (520, 1000), 520, (400, 520)]
    )
    options = {
        "bias": bias,
        "activation": activation,
        "residual": residual,
        "batch_invariant": True,
    }
    expected = linear(x / 32, weight, **options)
    plans = tuning.plans(x, weight, **options)
    assert len(plans) > 50
    assert [
        p for p in plans if not same_bits(linear(x / 32, weight, plan=p, **options), expected)
    ] == []


@pytest.mark.hopper
def test_the_comparison_can_tell_orders_of_summation_apart():
    x, weight = (torch.randn(rows, 7168, device="cuda").half() for rows in (8, 256))
    split = linear(x, weight, plan="sm90_64x8x64_cluster1x1_split4_full")
    assert not same_bits(split, invariant(x, weight))


@ON_EACH_DEVICE
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_neighbours_layout_and_alignment_do_not_matter(device, activation, dtype):
    x, weight, bias, residual = (
        torch.randn(shape, device=device, dtype=dtype)
        for shape in [(70, 520), (136, 520), 136, (70, 136)]
    )
    x /= 16
    run = functools.partial(invariant, bias=bias, activation=activation)
    expected = run(x, weight, residual=residual)
    assert same_bits(run(shifted(x), shifted(weight), residual=shifted(residual)), expected)
    assert same_bits(
        run(x.t().contiguous().t(), weight.t().contiguous().t(), residual=residual), expected
    )
    assert same_bits(run(x[41], weight, residual=residual[41]), expected[41])
    x[:41], x[42:] = torch.nan, torch.inf
    assert same_bits(run(x, weight, residual=residual)[41], expected[41])


@ON_EACH_DEVICE
def test_the_invariant_result_is_the_right_one(device, dtype):
    draw = functools.partial(ternary, dtype=dtype, device=device)
    assert_exact(draw(3, 7, 203), draw(45, 203), draw(45), batch_invariant=True)


def test_float32_is_invariant_on_the_cpu():
    x, weight = torch.randn(50, 777), torch.randn(33, 777)
    assert_equal(torch.stack([invariant(row, weight) for row in x]), invariant(x, weight))


@pytest.mark.gpu
def test_it_raises_where_it_cannot_be_kept():
    x = torch.ones(8, 8, device="cuda")
    with pytest.raises(RuntimeError, match="batch_invariant=True needs the Hopper kernel, but"):
        invariant(x, x)
