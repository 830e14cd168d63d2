"""Every grouped row of the Hopper kernel's table, with each way of sharing out its tiles."""

import random

import pytest
import torch

from tests.support.experts_oracle import (
    RAGGED,
    Layer,
    assert_grouped_exact,
    exact_stack,
    offsets_of,
)
from tests.support.oracle import launched_kernels, ternary
from tests.support.packed import BY_NAME, DECODERS
from torch_ops import experts, grouped_linear, tuning

pytestmark = pytest.mark.hopper

KINDS = ["dense", "transposed", *map(str, DECODERS)]
CASES = [
    (kind, dtype)
    for kind in KINDS
    for dtype in (torch.bfloat16, torch.float16)
    if kind not in BY_NAME or BY_NAME[kind].takes(dtype)
]


def plans_for(kind, narrow, wide):
    """`narrow` and `wide` are the most features of the two kinds of row."""
    tokens = 192 if kind in ("dense", "transposed") else 144
    ragged = 64 if kind == "transposed" else 48
    return [
        f"sm90_{ragged}x8x512_cluster1x1_split1_full",
        f"sm90_{narrow}x40x192_cluster1x1_split1_full",
        f"sm90_{narrow}x8x128_cluster1x1_split1_half",
        f"sm90_{ragged}x16x128_cluster1x2_split1_half",
        f"sm90_{narrow}x64x64_cluster1x1_split1_full",
        f"sm90_{ragged}x32x64_cluster1x1_split2_half",
        f"sm90_{wide}x{tokens}x64_cluster1x1_split1_full",
        f"sm90_{wide}x96x128_cluster1x2_split1_full",
        f"sm90_{wide - 64}x80x64_cluster1x1_split3_full",
    ]


@pytest.mark.parametrize(("kind", "dtype"), CASES, ids=str)
def test_grouped_linear(kind, dtype):
    plans = plans_for(kind, 128, 256)
    if kind == "dense":
        plans += [f"sm90_128x192x64_cluster1x{blocks}_split1_pingpong" for blocks in (1, 2)]
    for sizes, n, k in [(RAGGED, 328, 456), ([400, 3] * 20, 1096, 200)]:
        stack = exact_stack(kind, len(sizes), n, k, dtype=dtype)
        x, bias = ternary(sum(sizes) + 5, k, dtype=dtype), ternary(len(sizes), n, dtype=dtype)
        x[sum(sizes) :] = torch.nan
        for plan in plans:
            assert_grouped_exact(x, stack, offsets_of(sizes), bias, plan=plan)


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(("kind", "dtype"), CASES, ids=str)
def test_experts(kind, dtype, interleaved):
    layer = Layer(kind, 5, 264, 208, dtype)
    plans = map(",".join, zip(plans_for(kind, 64, 128), plans_for(kind, 128, 256), strict=True))
    for plan in plans:
        for tokens in (1, 10, 11, 2500):
            x, routing = layer.exact_x(tokens), layer.routing(tokens, 3)
            layer.assert_exact(x, *routing, interleaved=interleaved, plan=plan, **layer.biases)


@pytest.mark.parametrize("kind", ["dense", "transposed", "int4-128", "lossless"])
def test_listed_plans_at_random_sizes(kind):
    draw = random.Random(0)
    for _ in range(25):
        groups, n, k = (
            draw.choice([1, 3, 33, 130]),
            8 * draw.randint(1, 90),
            8 * draw.randint(1, 99),
        )
        most = draw.choice([1, 5, 40, 300])
        sizes = [draw.randint(0, most) for _ in range(groups)]
        x, stack = ternary(sum(sizes) + 1, k), exact_stack(kind, groups, n, k)
        offsets = offsets_of(sizes, dtype=draw.choice([torch.int32, torch.int64]))
        plans = tuning.grouped_plans(x, stack[0], offsets)
        assert plans[0].startswith("sm90")
        for plan in [None, *draw.choices(plans, k=5)]:
            assert_grouped_exact(x, stack, offsets, plan=plan)


@pytest.mark.parametrize("groups", [32, 257, 1024, 1025])
def test_many_groups(groups):
    sizes = torch.randint(4, (groups,)).tolist()
    x, stack, offsets = (
        ternary(sum(sizes), 64),
        exact_stack("dense", groups, 72, 64),
        offsets_of(sizes),
    )
    assert_grouped_exact(x, stack, offsets)
    assert (tuning.explain_grouped(x, stack[0], offsets).plan == "portable") == (groups > 1024)


@pytest.mark.parametrize("kind", ["dense", "transposed", "mxfp4"])
def test_the_kernels_that_run(kind):
    layer = Layer(kind, 8, 128, 64)

    def kernels(tokens):
        arguments = (layer.exact_x(tokens), *layer.stacks, *layer.routing(tokens, 4))
        names = launched_kernels(lambda: experts(*arguments, **layer.biases))
        return [name.partition("_kernel")[0].rpartition("::")[2] for name in names]

    assert kernels(8) == ["grouped", "grouped", "weighted_sum"]
    assert kernels(9) == ["pair_sort", "grouped", "grouped", "weighted_sum"]
    arguments = (ternary(16, 128), layer.stacks[0], offsets_of([2] * 8))
    (name,) = launched_kernels(lambda: grouped_linear(*arguments))
    assert "sm90::grouped_kernel" in name


@pytest.mark.parametrize(
    ("plan", "why"),
    [
        ("sm90_64x8x64_cluster2x1_split1_full", "cannot share x"),
        ("sm90_64x8x64_cluster1x1_split2_full", "rules out split-K"),
        ("sm90_64x256x64_cluster1x1_split1_full", "do not fit in the registers"),
        ("cublaslt", "only the 16-bit Hopper kernel"),
    ],
)
def test_a_plan_that_cannot_run_raises(plan, why):
    arguments = (ternary(300, 128), ternary(2, 64, 128), offsets_of([100, 200]))
    with pytest.raises(RuntimeError, match=f"grouped_linear: plan '{plan}' cannot run.*{why}"):
        grouped_linear(*arguments, plan=plan, batch_invariant=True)


def test_explain_refuses_the_plans_that_the_op_does():
    x, stack = ternary(300, 128).float(), ternary(2, 64, 128).float()
    for function in (grouped_linear, tuning.explain_grouped):
        with pytest.raises(RuntimeError, match="cannot run"):
            function(x, stack, offsets_of([100, 200]), plan="sm90_64x8x64_cluster1x1_split1_full")


def test_a_layer_that_goes_by_parts_is_explained_by_its_two_products():
    layer = Layer("int4-32", 4, 128, 40)  # A packed gate needs I in sixteens.
    arguments = (layer.exact_x(9), *layer.stacks, *layer.routing(9, 2))
    plan = tuning.explain_experts(*arguments).plan
    assert plan == ",".join(each[0] for each in tuning.experts_plans(*arguments))
    assert experts(*arguments, plan=plan).equal(experts(*arguments))
    kernels = launched_kernels(lambda: experts(*arguments, plan=plan))
    assert sum("sm90::grouped_kernel" in name for name in kernels) == plan.count("sm90") == 2
