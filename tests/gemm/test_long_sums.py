"""Few rows and a long K, where cuBLASLt splits the sum. Some of its splits drop terms.

With --long, the random test makes 50,000 calls.
"""

import collections
import random

import pytest
import torch

from tests.support.oracle import assert_equal, assert_exact, gated_in_float64, rounded_once
from torch_ops import gated_linear, gemm, linear, linear_multi, tuning

pytestmark = pytest.mark.gpu

SHARDS = 8
MAX_K = 32768
FAULTY_ID, SPLIT_FIELD, REDUCTION_FIELD, FP32_REDUCTION = "66", 4, 5, "2"


def integers(*shape, dtype):
    """Without 0, so that every term counts."""
    choices = torch.tensor([-2, -1, 1, 2], device="cuda", dtype=dtype)
    return choices[torch.randint(4, shape, device="cuda")]


def with_split(plan, split):
    fields = plan.split("_")
    fields[SPLIT_FIELD], fields[REDUCTION_FIELD] = str(split), FP32_REDUCTION
    return "_".join(fields)


def split_plans(x, weight):
    """cuBLASLt's suggestions that split K, which can be made to split it otherwise."""
    named = [plan.split("_") for plan in tuning.plans(x, weight) if plan.startswith("cublaslt_")]
    return ["_".join(fields) for fields in named if int(fields[SPLIT_FIELD]) > 1]


def test_the_last_terms_of_a_transposed_layer(dtype):
    x, weight = integers(4, 14088, dtype=dtype), integers(14088, 80, dtype=dtype).t()
    plans = tuning.plans(x, weight)
    assert "cublaslt" in plans
    for plan in [None, *plans]:
        assert_exact(x, weight, plan=plan)
    assert_equal(gemm(x, weight.t()), rounded_once(x, weight))


@pytest.mark.hopper
@pytest.mark.parametrize("split", [9, 11, 20, 33])
def test_a_named_split_that_would_drop_terms_is_lowered(dtype, split):
    k = 64 * 10 * split + 8
    x, weight = integers(4, k, dtype=dtype), integers(k, 80, dtype=dtype).t()
    plans = [plan for plan in split_plans(x, weight) if plan.split("_")[1] == FAULTY_ID]
    assert plans
    for plan in plans:
        assert_exact(x, weight, plan=with_split(plan, split))


def by_autograd(function, inputs, upstream):
    leaves = [each.clone().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, upstream)


def by_torch_func(function, inputs, upstream):
    return torch.func.vjp(function, *inputs)[1](upstream)


@pytest.mark.parametrize("differentiate", [by_autograd, by_torch_func])
@pytest.mark.parametrize(("m", "n", "k"), [(4, 14088, 80), (14088, 8, 80)])
def test_gradients_sum_over_all_of_n_and_m(dtype, differentiate, m, n, k):
    x, weight, upstream = (integers(*shape, dtype=dtype) for shape in [(m, k), (n, k), (m, n)])
    expected = rounded_once(upstream, weight.t()), rounded_once(upstream.t(), x.t())
    for function in (linear, lambda x, w: linear_multi(x, [w])[0], lambda x, w: gemm(x, w.t())):
        assert_equal(differentiate(function, (x, weight), upstream), expected)


class RandomCall:
    """Each method is a route to cuBLASLt, and returns its results beside the right ones."""

    ROUTES = ("layer", "named", "forced", "gated", "siblings", "scaled", "batched", "backward")

    def __init__(self, rng, pools):
        self.rng, self.dtype = rng, rng.choice([torch.float16, torch.bfloat16] * 3 + [*pools])
        self.pool = pools[self.dtype]
        self.m = rng.choice([1, 2, 4, 8, 16, rng.randint(1, 64)])
        self.n = rng.choice(
            [8 * rng.randint(1, 16)] * 2 + [8 * rng.randint(1, 64), rng.randint(1, 99)]
        )
        # A split of K into whole blocks of 64 with a few terms left over is the faulty kind.
        self.split = rng.randint(9, 66)
        blocks = rng.randint(1, MAX_K // (64 * self.split) - 1)
        risky = 64 * self.split * blocks + 8 * rng.randint(1, (self.split - 1) // 8)
        self.k = rng.choice([risky, risky, 8 * rng.randint(1, MAX_K // 8), rng.randint(1, MAX_K)])
        self.x, self.weight = self.matrix(self.m, self.k, 0.2), self.matrix(self.n, self.k)

    def __repr__(self):
        return (
            f"{self.dtype} {self.m} x {self.n} x {self.k}, {self.x.stride()} {self.weight.stride()}"
        )

    def draw(self, *shape):
        size = torch.Size(shape).numel()
        start = 128 * self.rng.randrange((len(self.pool) - size) // 128)
        return self.pool[start : start + size].view(shape)

    def matrix(self, rows, columns, transposed_share=0.5):
        if self.rng.random() < transposed_share:
            return self.draw(columns, rows).t()
        return self.draw(rows, columns)

    def layer(self):
        widens = self.dtype.itemsize == 2 and self.rng.random() < 0.2
        out_dtype = torch.float32 if widens else self.dtype
        options = {
            "bias": self.rng.choice([None, self.draw(self.n)]),
            "activation": self.rng.choice([None, None, "relu"]),
            "residual": self.rng.choice([None, None, self.draw(self.m, self.n).to(out_dtype)]),
            "out_dtype": out_dtype,
        }
        result = linear(self.x, self.weight, plan="cublaslt", **options)
        return [result], [rounded_once(self.x, self.weight, **options)]

    def named(self):
        plans = [plan for plan in tuning.plans(self.x, self.weight) if plan.startswith("cublaslt")]
        return self.with_plan(self.rng.choice(plans))

    def forced(self):
        for plan in split_plans(self.x, self.weight):
            try:
                return self.with_plan(with_split(plan, self.split))
            except RuntimeError as error:
                if "cannot run" not in str(error):
                    raise
        return self.with_plan("cublaslt")

    def with_plan(self, plan):
        return [linear(self.x, self.weight, plan=plan)], [rounded_once(self.x, self.weight)]

    def gated(self):
        up = self.matrix(self.n, self.k)
        exact = gated_in_float64(self.x, self.weight, up, "relu")
        result = gated_linear(self.x, self.weight, up, activation="relu", plan="cublaslt")
        return [result], [exact.to(self.dtype)]

    def siblings(self):
        weights = [self.weight, self.matrix(8 * self.rng.randint(1, 16), self.k)]
        results = linear_multi(self.x, weights, plan="cublaslt")
        return results, [rounded_once(self.x, weight) for weight in weights]

    def scaled(self):
        c = self.draw(self.m, self.n)
        exact = 2 * self.x.double() @ self.weight.double().t() - c
        return [gemm(self.x, self.weight.t(), c, alpha=2, beta=-1)], [exact.to(self.dtype)]

    def batched(self):
        a = self.draw(2, self.m, self.k)
        b = self.rng.choice([self.draw(2, self.k, self.n), self.draw(2, self.n, self.k).mT])
        return [gemm(a, b)], [(a.double() @ b.double()).to(self.dtype)]

    def backward(self):
        """The long side is N here, which x's gradient sums over."""
        x, weight, upstream = self.draw(self.m, self.n), self.weight.t(), self.x
        [gradient] = by_autograd(lambda x: linear(x, weight), [x], upstream)
        return [gradient], [rounded_once(upstream, self.weight)]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_calls_are_exact(shard, pytestconfig, record_property):
    rng = random.Random(SHARDS * pytestconfig.getoption("--seed") + shard)
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    pools = {dtype: integers(1100 * MAX_K, dtype=dtype) for dtype in dtypes}
    calls = (50_000 if pytestconfig.getoption("--long") else 2000) // SHARDS
    wrong = collections.defaultdict(list)
    for _ in range(calls):
        call, route = RandomCall(rng, pools), rng.choice(RandomCall.ROUTES)
        if not all(map(torch.equal, *getattr(call, route)())):
            wrong[route].append(repr(call))
    record_property("calls", calls)
    assert not wrong, {route: (len(each), each[0]) for route, each in wrong.items()}
