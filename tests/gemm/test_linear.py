"""What linear computes, on every back end and for every kind of tensor."""

import functools
import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.oracle import (
    ACTIVATIONS,
    assert_equal,
    assert_exact,
    in_float64,
    nan_like,
    rounded_once,
    shifted,
    ternary,
)
from torch_ops import FixedGemm, gemm_n6144_k4096, linear, tuning


@pytest.fixture
def plan(backend):
    return backend[1]


@pytest.fixture
def draw(backend, dtype):
    return functools.partial(ternary, dtype=dtype, device=backend[0])


def test_a_product_worked_by_hand(device, dtype):
    tensor = functools.partial(torch.tensor, dtype=dtype, device=device)
    result = linear(
        tensor([[1, 2], [3, 4]]),
        tensor([[1, 0], [1, 1], [0, -2]]),
        tensor([0.5, 0, 5]),
        activation="relu",
        residual=tensor([[0, 0, 0], [-10, -10, -10]]),
    )
    assert result.tolist() == [[1.5, 3, 1], [-6.5, -3, -10]]


@pytest.mark.parametrize("shape", [(5, 136, 200), (70, 131, 77)])
def test_every_combination_of_options_is_exact(draw, plan, dtype, shape):
    m, n, k = shape
    x, weight = draw(m, k), draw(n, k)
    for bias, activation, has_residual, out_dtype in itertools.product(
        [None, draw(n)], [None, "relu"], [False, True], [dtype, torch.float32]
    ):
        residual = draw(m, n, dtype=out_dtype) if has_residual else None
        assert_exact(
            x,
            weight,
            bias,
            activation=activation,
            residual=residual,
            out_dtype=out_dtype,
            plan=plan,
        )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_activations_match_float64(draw, plan, activation, out_dtype):
    x, weight, bias = draw(33, 256) / 8, draw(264, 256), draw(264) / 4
    x[0] *= 256  # Far into both tails.
    for residual in (None, draw(33, 264).to(out_dtype or x.dtype)):
        result = linear(
            x,
            weight,
            bias,
            activation=activation,
            residual=residual,
            out_dtype=out_dtype,
            plan=plan,
        )
        expected = in_float64(x, weight, bias, activation, residual)
        # cuBLASLt's fused GELU approximates tanh.
        coarse = plan in (None, "cublaslt") and activation == "gelu_tanh" and not out_dtype
        torch.testing.assert_close(
            result.double(),
            expected,
            rtol=max(torch.finfo(result.dtype).eps, 1e-6),
            atol=1e-4 if coarse else 2e-6,
        )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_stays_nan_and_stays_where_it_belongs(draw, plan, activation):
    x, weight = draw(9, 72), draw(104, 72)
    x[3, 70] = weight[50, 1] = torch.nan
    expected = torch.zeros(9, 104, dtype=torch.bool, device=x.device)
    expected[3] = expected[:, 50] = True
    assert_equal(linear(x, weight, activation=activation, plan=plan).isnan(), expected)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_infinite_and_huge_sums_give_pytorchs_values(draw, plan, activation):
    x, weight = draw(8, 64).zero_(), draw(64, 64).fill_(1)
    x[:, 0] = x.new_tensor([-torch.inf, torch.inf, -6e4, 6e4, -1000, 1000, -200, 0])
    # In float64, where PyTorch's own CPU kernels agree with those of its GPU.
    expected = rounded_once(x, weight, activation=activation)
    torch.testing.assert_close(
        linear(x, weight, activation=activation, plan=plan), expected, equal_nan=True
    )


@pytest.mark.parametrize(("m", "k"), [(4, 4096), (200, 4096), (4, 4097)])
def test_the_epilogue_rounds_once(draw, plan, m, k):
    # Each sum is 4096 + 1, which neither 16-bit type holds. The addend takes the 4096 away.
    x, weight = draw(m, k).zero_(), draw(64, k).fill_(1)
    x[:, :2048], x[:, -1] = 2, 1
    for addend in ({"bias": draw(64).fill_(-4096)}, {"residual": draw(m, 64).fill_(-4096)}):
        assert linear(x, weight, plan=plan, **addend).unique().tolist() == [1]
    for bias, expected in [(None, 1), (draw(64).fill_(2), 3)]:
        total = draw(m, 64).fill_(-4096)
        linear(x, weight, bias, residual=total, out=total, plan=plan)
        assert total.unique().tolist() == [expected]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 8, 8), (64, 64, 192), (200, 4096, 1024), (8, 64, 8192)], ids=str
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_plan_accumulates_in_place_with_one_rounding(dtype, shape, is_transposed):
    m, n, k = shape
    x, weight = (torch.zeros(rows, k, device="cuda", dtype=dtype) for rows in (m, n))
    x[:, 0], x[:, -1], weight[:, 0], weight[:, -1] = 64, 1, 64, 1
    weight, total = weight.T.contiguous().T if is_transposed else weight, x.new_empty(m, n)
    plans = tuning.plans(x, weight, residual=total)
    assert any(plan.startswith("cublaslt_") for plan in plans)
    for plan in [None, *plans[:4], *(plan for plan in plans if plan.startswith("cublaslt"))]:
        linear(x, weight, residual=total.fill_(-4096), out=total, plan=plan)
        assert total.unique().tolist() == [1], plan
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        linear(x, weight, residual=total.fill_(-4096), out=total, plan="cublaslt")
    total.zero_()
    graph.replay()
    assert total.unique().tolist() == [1]


def test_large_terms_that_cancel_across_k(draw, plan):
    # Either half of K alone is beyond float16, and far beyond bfloat16's precision.
    half = draw(8, 8192).fill_(32)
    x = torch.cat([half, -half], dim=1)
    x[:, 0] = 33
    assert linear(x, draw(128, 16384).fill_(1), plan=plan).unique().tolist() == [1]


@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_float32_and_float64(device, wide, activation):
    x, weight, bias, residual = (
        torch.randn(shape, dtype=wide, device=device)
        for shape in [(37, 50), (48, 50), 48, (37, 48)]
    )
    tolerance = 200 * torch.finfo(wide).eps
    for options in ({}, {"bias": bias}, {"bias": bias, "residual": residual}):
        result = linear(x, weight, activation=activation, **options)
        expected = rounded_once(x, weight, activation=activation, **options)
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.gpu
def test_float32_follows_the_tf32_setting(monkeypatch):
    x, identity = torch.full((256, 256), 1 + 2**-20, device="cuda"), torch.eye(256, device="cuda")
    assert_equal(linear(x, identity), x)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert linear(x, identity).unique().tolist() == [1]


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (2, 1, 4, 3)])
def test_leading_dimensions(draw, plan, leading):
    assert_exact(draw(*leading, 64), draw(40, 64), draw(40), residual=draw(*leading, 40), plan=plan)


@pytest.mark.parametrize("elements", [1, 2, 4])
@pytest.mark.parametrize("name", ["x", "weight", "bias", "residual", "out"])
def test_each_tensor_off_its_alignment(draw, plan, name, elements):
    tensors = {
        "x": draw(16, 256),
        "weight": draw(128, 256),
        "bias": draw(128),
        "residual": draw(16, 128),
    }
    expected = rounded_once(**tensors)
    assert_equal(linear(**tensors, out=nan_like(expected), plan=plan), expected)
    tensors["out"] = nan_like(expected)
    tensors[name] = shifted(tensors[name], elements)
    assert_equal(linear(**tensors, plan=plan), expected)


VIEWS = {
    "piece of a split": lambda draw, rows, columns: draw(rows, 3 * columns).split(columns, -1)[1],
    "odd row stride": lambda draw, rows, columns: draw(rows, columns + 3)[:, :columns],
    "transposed": lambda draw, rows, columns: draw(columns, rows).t(),
    "transposed and padded": lambda draw, rows, columns: draw(columns, rows + 1).t()[1:],
    "every other column": lambda draw, rows, columns: draw(rows, 2 * columns)[:, ::2],
    "expanded rows": lambda draw, rows, columns: draw(1, columns).expand(rows, columns),
    "expanded columns": lambda draw, rows, columns: draw(rows, 1).expand(rows, columns),
    "sliding window": lambda draw, rows, columns: draw(8 * rows + columns).unfold(0, columns, 8)[
        :rows
    ],
    "negative bit": lambda draw, rows, columns: torch._neg_view(draw(rows, columns)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_inputs(draw, plan, view):
    strided = functools.partial(VIEWS[view], draw)
    for m in (1, 24):
        assert_exact(strided(m, 72), draw(40, 72), plan=plan)
        assert_exact(draw(m, 72), strided(40, 72), plan=plan)
        assert_exact(
            draw(m, 72), draw(40, 72), strided(2, 40)[1], residual=strided(m, 40), plan=plan
        )


def test_a_transposed_three_dimensional_x(draw, plan):
    assert_exact(draw(3, 5, 64).transpose(0, 1), draw(40, 64), plan=plan)
    assert_exact(draw(3, 64, 5).transpose(1, 2), draw(40, 64), plan=plan)
    assert_exact(draw(64, 3, 5).permute(1, 2, 0), draw(40, 64), plan=plan)


@pytest.mark.parametrize(
    "index",
    [(slice(2, 26), slice(8, 48)), (slice(24), slice(3, 43)), (slice(0, 48, 2), slice(0, 80, 2))],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_strided_out_is_filled_and_nothing_around_it(draw, plan, index, transposed):
    x, weight = draw(24, 72), draw(40, 72)
    frame = nan_like(draw(96, 96))
    frame = frame.t() if transposed else frame
    expected = frame.clone()
    expected[index] = rounded_once(x, weight)
    linear(x, weight, out=frame[index], plan=plan)
    assert_equal(frame, expected)


@pytest.mark.parametrize("name", ["x", "weight", "bias", "residual", "shifted residual"])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_out_may_share_memory_with_an_input(draw, plan, name, activation):
    memory = draw(513, 512)
    tensors = {
        "x": draw(512, 512),
        "weight": draw(512, 512),
        "bias": draw(512),
        "residual": draw(512, 512),
    }
    tensors[name.split()[-1]] = {"bias": memory[7], "shifted residual": memory[1:]}.get(
        name, memory[:512]
    )
    expected = rounded_once(**tensors, activation=activation)
    assert_equal(linear(**tensors, activation=activation, out=memory[:512], plan=plan), expected)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_empty_sizes(device, dtype, batch_invariant):
    draw = functools.partial(ternary, dtype=dtype, device=device)
    run = functools.partial(linear, batch_invariant=batch_invariant)
    assert run(draw(0, 16), draw(8, 16), draw(8)).shape == (0, 8)
    assert run(draw(2, 0, 16), draw(8, 16)).shape == (2, 0, 8)
    assert run(draw(4, 16), draw(0, 16), draw(0)).shape == (4, 0)
    assert run(draw(4, 0), draw(8, 0), out=nan_like(draw(4, 8))).unique().tolist() == [0]
    assert_exact(
        draw(4, 0),
        draw(8, 0),
        draw(8),
        activation="relu",
        residual=draw(4, 8),
        batch_invariant=batch_invariant,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("plan", [None, "cublaslt"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(2**19 + 3, 8, 4096), (3, 2**19 + 8, 4096), (2**16 + 3, 2**15, 8)]
)
def test_tensors_of_more_than_2_to_the_31_elements(plan, m, n, k):
    x, weight = ternary(m, k), ternary(n, k)
    for activation, residual in [(None, None), ("relu", ternary(m, n))]:
        result = linear(x, weight, activation=activation, residual=residual, plan=plan)
        for edge in (slice(64), slice(-64, None)):
            part = None if residual is None else residual[edge, edge]
            expected = rounded_once(x[edge], weight[edge], activation=activation, residual=part)
            assert_equal(result[edge, edge], expected)


@settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    sizes=st.tuples(st.integers(1, 300), st.integers(1, 700), st.integers(1, 700)),
    offsets=st.tuples(*[st.sampled_from([0, 1, 8])] * 2),
    activation=st.sampled_from([None, "relu"]),
)
def test_arbitrary_sizes(device, dtype, sizes, offsets, activation):
    m, n, k = sizes
    draw = functools.partial(ternary, dtype=dtype, device=device)
    x, weight = shifted(draw(m, k), offsets[0]), shifted(draw(n, k), offsets[1])
    assert_exact(x, weight, draw(n), activation=activation, residual=draw(m, n))


def test_the_flagship_returns_c_or_fills_it(device):
    A, B = (ternary(rows, 4096, dtype=torch.float16, device=device) for rows in (3, 6144))
    expected = rounded_once(A, B)
    assert_equal(gemm_n6144_k4096(A, B), expected)
    C = nan_like(expected)
    assert gemm_n6144_k4096(A, B, C) is C
    assert_equal(C, expected)


def test_fixed_gemm_keeps_one_plan_for_any_m(draw, plan, dtype):
    gemm, B = FixedGemm(96, 128, dtype, plan), draw(96, 128)
    for m in (0, 1, 100):
        A = draw(m, 128)
        assert_equal(gemm(A, B), rounded_once(A, B))
