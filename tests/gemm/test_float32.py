"""The float32 kernel for few rows."""

import pytest
import torch

from tests.gemm.test_linear_plans import assert_plans_exact, epilogues, name
from tests.support.oracle import (
    ACTIVATIONS,
    assert_equal,
    assert_exact,
    assert_gated_exact,
    assert_multi_exact,
    in_float64,
    launched_kernels,
    rounded_once,
    shifted,
    ternary,
)
from torch_ops import linear, tuning

pytestmark = pytest.mark.hopper

PLANS = [name(8, 8, 128 * warps, share="half") for warps in (1, 2, 3, 4, 8)]


def draw(*shape):
    return ternary(*shape, dtype=torch.float32)


def assert_every_form_exact(m, n, k):
    x, a, b = draw(m, k), draw(n, k), draw(n, k)
    for plan in PLANS:
        for options in epilogues(m, n, torch.float32):
            assert_exact(x, a, plan=plan, **options)
        assert_gated_exact(x, a, b, plan=plan)
        assert_multi_exact(x, [a[:1], a, b[1:]], [None, b[:, 0], a[1:, 1]], plan=plan)


@pytest.mark.parametrize(
    "shape", [(1, 2, 4), (8, 6144, 4096), (7, 1003, 132), (9, 13, 1028), (45, 260, 5000)], ids=str
)
def test_every_plan_is_exact_and_keeps_within_its_matrices(shape):
    assert_every_form_exact(*shape)
    assert_plans_exact(*shape, torch.float32, PLANS)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_it_has_float32s_precision(activation):
    x, weight, bias = (torch.randn(size, device="cuda") for size in [(5, 4096), (300, 4096), 300])
    result = linear(x / 64, weight, bias, activation=activation, plan=PLANS[-1])
    exact = in_float64(x / 64, weight, bias, activation)
    torch.testing.assert_close(result.double(), exact, rtol=1e-6, atol=1e-6)


def test_it_accumulates_in_place():
    x, weight, total = draw(11, 512), draw(77, 512), draw(11, 77)
    expected = rounded_once(x, weight, residual=total)
    assert_equal(linear(x, weight, residual=total, out=total, plan=PLANS[0]), expected)


def test_few_rows_take_it_with_everything_fused():
    x, weight, bias = draw(8, 4096), draw(6144, 4096), draw(6144)
    [kernel] = launched_kernels(lambda: linear(x, weight, bias, activation="gelu"))
    assert "few_rows_kernel" in kernel
    assert tuning.explain(draw(512, 4096), weight).plan == "cublaslt"


def test_what_it_cannot_take_goes_to_cublaslt_unless_it_was_asked_for():
    for x, weight in [
        (draw(8, 130), draw(64, 130)),
        (shifted(draw(8, 128)), draw(64, 128)),
        (draw(8, 128), draw(128, 64).t()),
    ]:
        assert tuning.explain(x, weight).plan == "cublaslt"
        assert_exact(x, weight)
        with pytest.raises(RuntimeError, match="K in fours, and rows on 16-byte boundaries"):
            linear(x, weight, plan=PLANS[0])
