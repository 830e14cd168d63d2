"""A short tour of the kernels' paths: what `make sanitize` runs under compute-sanitizer.

It has every kernel but the multicast one, which one GPU cannot run. The Hopper kernel runs in every
configuration and weight format. Other kernels run in some of their dtypes and vector widths.
The tensors have no padding around them, so that memcheck sees any access beyond their ends.
"""

import pytest
import torch

from tests.experts import test_hopper_rows
from tests.gemm import test_float32, test_ping_pong, test_segments, test_transposed
from tests.gemm.test_linear_plans import DENSE_ROWS, epilogues, name
from tests.integration import test_training_kernels
from tests.support.attention_oracle import HEAD_SIZES, Append, make_case
from tests.support.experts_oracle import Layer, assert_grouped_exact, exact_stack, offsets_of
from tests.support.norm_oracle import assert_rms_norm_right
from tests.support.oracle import (
    assert_equal,
    assert_gated_exact,
    assert_multi_exact,
    rounded_once,
    ternary,
)
from tests.support.packed import BY_NAME, FEW, ROW_CASES, assert_row_exact, exact_weight, exact_x
from tests.support.sparse_oracle import assert_product_exact, dense, load, popular_pattern
from torch_ops import _C, cuda, dot, linear, saxpy, scale_, sparse, tuning
from torch_ops._experts import top_experts

pytestmark = pytest.mark.hopper

SPARSE_DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def stops(rows, tokens):
    """M, N, K and the plan."""
    return {
        "one tile": (tokens - 3, rows - 8, 456, name(rows, tokens)),
        "2 x 2 multicast": (2 * tokens + 5, 2 * rows + 8, 456, name(rows, tokens, 64, "2x2")),
        "split-K": (tokens - 3, rows + 8, 1096, name(rows, tokens - 16, 64, "1x2", 3)),
        "two tiles a block": (2 * tokens - 3, 67 * rows, 72, name(rows, tokens, 64, "1x2")),
        "odd N, odd K": (tokens - 3, rows + 3, 131, name(rows, tokens)),
        "copying warps": (tokens - 3, rows + 8, 452, name(rows, tokens, 64, "2x1")),
        "4-byte copies": (tokens - 3, rows + 8, 454, name(rows, tokens)),
    }


@pytest.mark.parametrize("stop", stops(64, 32))
@pytest.mark.parametrize("index", DENSE_ROWS)
def test_stop(index, stop):
    row = _C.KERNELS[index]
    m, n, k, plan = stops(row.max_features, row.max_tokens)[stop]
    dtype = [torch.float16, torch.bfloat16][(index + len(stop)) % 2]
    x, weight = ternary(m, k, dtype=dtype), ternary(n, k, dtype=dtype)
    if row.is_gated:
        assert_gated_exact(x, weight, ternary(n, k, dtype=dtype), plan=plan)
    elif row.has_siblings:
        others = [ternary(rows, k, dtype=dtype) for rows in (8, row.max_features + 8)]
        assert_multi_exact(x, [*others, weight], [None, others[1][:, 0], None], plan=plan)
    else:
        for options in epilogues(m, n, dtype):
            expected = rounded_once(x, weight, **options)
            assert_equal(linear(x, weight, plan=plan, **options), expected)


@pytest.mark.parametrize("stop", ["one tile", "2 x 2 multicast", "split-K", "two tiles a block"])
@pytest.mark.parametrize("index", test_transposed.ROWS)
def test_transposed_stop(index, stop):
    row = _C.KERNELS[index]
    m, n, k, plan = stops(row.max_features, row.max_tokens)[stop]
    test_transposed.assert_row_exact(row, m, n, k, torch.bfloat16, [plan])


@pytest.mark.parametrize("index", test_ping_pong.ROWS)
def test_ping_pong_stop(index):
    row = _C.KERNELS[index]
    plan = test_ping_pong.ping_pong(row.max_features, 80, cluster="1x2")
    test_ping_pong.assert_row_exact(row, 155, 135 * row.max_features, 72, torch.float16, [plan])


@pytest.mark.parametrize("index", test_segments.ROWS)
def test_segments_stop(index):
    plans = [name(128, 96, 128, "2x1"), name(64, 16, split=4)]
    test_segments.assert_row_exact(_C.KERNELS[index], 99, 136, 4168, torch.bfloat16, plans)


def test_the_training_kernels():
    test_training_kernels.assert_slopes_exact(203, 139, 72, torch.bfloat16)
    test_training_kernels.assert_summed_gradient_exact(203, 136, (72, 24, 200), torch.bfloat16)
    test_transposed.assert_both_transposed_exact(200, 136, 131, torch.float16, [name(128, 128)])


@pytest.mark.parametrize("shape", [(1, 3, 4), (11, 21, 1100)], ids=str)
def test_the_float32_kernel(shape):
    test_float32.assert_every_form_exact(*shape)


# The decoders' addresses do not depend on the dtype.
@pytest.mark.parametrize(
    ("index", "variant"), [case[:2] for case in ROW_CASES if case[2] == torch.bfloat16], ids=str
)
def test_packed_stops(index, variant):
    row = _C.KERNELS[index]
    rows, tokens = row.max_features, row.max_tokens
    plans = [name(rows, tokens, 128, "2x1"), name(rows - 16, tokens - 16, 128, split=3)]
    if rows == 128 and tokens == 64:
        plans.append(name(64, 8, 256, split=2))  # Two consumers share K.
    assert_row_exact(row, variant, torch.bfloat16, [3, tokens + 5], rows + 3, 576, plans)
    assert_row_exact(row, variant, torch.bfloat16, [tokens + 5], 67 * rows, 91, plans[:1])


@pytest.mark.parametrize("variant", FEW, ids=str)
def test_unpacking(variant):
    weight, value = exact_weight(variant, 37, 2200, device="cuda")
    x = exact_x(3, 2200, device="cuda")
    assert_equal(linear(x, weight, plan="unpack"), rounded_once(x, value))


@pytest.mark.parametrize(
    "shape",
    [(1, 6144, 1024), (32, 4096, 1024), (100, 4096, 1024), (8, 128, 2048), (60, 256, 7168)],
    ids=str,
)
def test_the_planners_favourites(shape):
    m, n, k = shape
    x, weight = ternary(m, k), ternary(n, k)
    plans = tuning.plans(x, weight)
    # The best of each kind: by the stage's K, the cluster, the split and the share of the SM.
    kinds = {plan.split("x", 2)[2]: plan for plan in reversed(plans[:12])}
    for plan in kinds.values():
        assert_equal(linear(x, weight, plan=plan), rounded_once(x, weight), plan)


@pytest.mark.parametrize("k", [131, 454, 452, 456])
def test_repacking(k):
    x, weight = ternary(k, 37).t(), ternary(k, 70).t()
    for operands in [(x.contiguous(), weight), (x, weight.contiguous())]:
        assert_equal(linear(*operands, batch_invariant=True), rounded_once(x, weight))


def test_the_kernels_around_cublaslt(dtype):
    x, weight = ternary(40, 72, dtype=dtype), ternary(264, 72, dtype=dtype)
    for options in epilogues(40, 264, dtype):
        result = linear(x, weight, plan="cublaslt", **options)
        assert_equal(result, rounded_once(x, weight, **options))
    assert_gated_exact(x, weight, ternary(264, 72, dtype=dtype), plan="cublaslt")
    total = ternary(40, 264, dtype=dtype)
    expected = rounded_once(x, weight, residual=total)
    assert_equal(linear(x, weight, residual=total, out=total, plan="cublaslt"), expected)


@pytest.mark.parametrize("size", [3, 35, 9001])
def test_the_level_1_kernels(any_dtype, size):
    whole, a = ternary(2 * size + 1, dtype=any_dtype), ternary(1, dtype=any_dtype)
    y = ternary(size, dtype=any_dtype)
    for x in (whole[:size], whole[-size:], whole[1::2]):
        assert_equal(saxpy(y, a, x), a * x + y)
        assert_equal(dot(x, y), torch.dot(x.double(), y.double()).to(any_dtype))
        assert_equal(-x, scale_(x, -1))
    rows = ternary(size, 16, dtype=any_dtype)[:, 8:]
    assert_equal(saxpy(rows, 2, rows), 3 * rows)


@pytest.mark.parametrize("width", [3, 128, 1001, 4096, 40_008])
def test_the_rms_norm_kernel(any_dtype, width):
    x, weight = ternary(5, width, dtype=any_dtype), ternary(width, dtype=any_dtype)
    assert_rms_norm_right(x, weight, weight_offset=1.0, residual=x.flip(0))
    assert_rms_norm_right(x[:, 1:], None)


# The lengths, the capacity, the cache's heads and the options.
ATTENTION_STOPS = {
    "one token": ([1], 1, 1, {}),
    "few sequences": ([0, 601, 999], 601, 1, {"group": 7}),
    "one long sequence": ([9001], 9001, 1, {"group": 1}),
    "many sequences": ([*range(70)], 67, 2, {"group": 3, "window": 40}),
    "a large group": ([131, 5], 131, 2, {"group": 20}),
    "batch invariant": ([2501, 37], 2501, 1, {"batch_invariant": True, "window": 2400}),
}


@pytest.mark.parametrize("stop", ATTENTION_STOPS)
@pytest.mark.parametrize("size", HEAD_SIZES)
def test_the_attention_kernels(size, stop):
    lengths, capacity, kv_heads, options = ATTENTION_STOPS[stop]
    dtype = [torch.float16, torch.bfloat16][(size // 32 + len(stop)) % 2]
    case = make_case(
        "tied", lengths, capacity, kv_heads=kv_heads, size=size, dtype=dtype, **options
    )
    case.check()
    case.options["sinks"] = ternary(case.q.shape[1], dtype=dtype)
    Append(case, norms=["q_weight", "key_weight"]).check()


@pytest.mark.parametrize(
    "pattern", ["every lane count", "power law", "fullest tile", "scattered, of every length"]
)
@pytest.mark.parametrize("dtype", SPARSE_DTYPES, ids=str)
def test_the_sparse_kernels(pattern, dtype):
    a, reference = load(pattern, dtype, "cuda")
    for width in [(), (3,), (35,), (8,)]:
        x, y = (dense((side, *width), a) for side in reversed(a.shape))
        assert_product_exact(a, reference, x, y)
    assert_product_exact(a.T, reference.T, y, x)
    values = dense((a.nnz,), a).requires_grad_()
    (a.update_values_(values) @ x).backward(torch.ones_like(y))
    assert_equal(values.grad, x.conj().sum(1)[reference.indices])


def test_the_sparse_table_of_popular_columns():
    a = sparse.CsrMatrix.from_scipy(popular_pattern(), dtype=torch.float32, device="cuda")
    x = dense((a.shape[1],), a)
    assert_equal((a @ x).cpu(), torch.from_numpy(popular_pattern() @ x.cpu().numpy()).float())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 9, 35), (6, 7, 2), (1, 3, 9, 2), (3, 2, 5, 33)], ids=str)
def test_the_texture_kernels(shape, dtype):
    texture = cuda.Texture(
        torch.ones(shape, dtype=dtype, device="cuda"), padding="border", mipmaps=True
    )
    grid = torch.randn(3, 5, 37, len(shape) - 1, device="cuda")
    for level in (None, 1):
        sampled = texture.sample(grid, level=level) * (255 if dtype == torch.uint8 else 1)
        torch.testing.assert_close(sampled, torch.ones_like(sampled), atol=0.01, rtol=0)
    assert texture.level(-1).flatten().tolist() == pytest.approx([1] * shape[0])


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_the_copying_kernel(width):
    host = torch.randint(100, (1500, 3 * width), dtype=torch.uint8).pin_memory()
    whole = torch.zeros(1500, 2 * width, dtype=torch.uint8, device="cuda")
    cuda.copy_(whole[:, width:], host[:, -width:])
    cuda.fill_(whole[:, :width], 7)
    assert_equal(whole.cpu(), torch.cat([torch.full((1500, width), 7), host[:, -width:]], 1).byte())


@pytest.mark.hopper
def test_untiling_for_cublaslt():
    x = exact_x(5, 328, device="cuda")
    weight, value = exact_weight(BY_NAME["fp8-row"], 48, 328, device="cuda")
    assert_equal(linear(x, weight, plan="cublaslt", quantize_x=True), rounded_once(x, value))


@pytest.mark.parametrize("k", [8, 4104])
def test_gathering_columns(k):
    x, order = ternary(3, k), torch.randperm(k, device="cuda", dtype=torch.int32)
    assert_equal(torch.ops.torch_ops._gather_columns(x, order), x[:, order])


@pytest.mark.parametrize("kind", test_hopper_rows.KINDS)
def test_the_grouped_kernels(kind):
    """The last stop has more tiles than blocks."""
    plans = [*test_hopper_rows.plans_for(kind, 128, 256), "portable"]
    stops = [([1, 0, 65, 9], 136, plan) for plan in plans] + [([3] * 140, 24, plans[0])]
    if kind == "dense":
        stops.append(([70] * 140, 24, "sm90_128x96x64_cluster1x2_split1_pingpong"))
    for sizes, n, plan in stops:
        stack, bias = exact_stack(kind, len(sizes), n, 200), ternary(len(sizes), n)
        assert_grouped_exact(
            ternary(sum(sizes) + 2, 200), stack, offsets_of(sizes), bias, plan=plan
        )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("kind", test_hopper_rows.KINDS)
def test_the_experts_kernels(kind, interleaved):
    layer = Layer(kind, 3, 200, 80)
    plans = test_hopper_rows.plans_for(kind, 64, 128)
    for tokens, plan in [(2, plans[2]), (11, plans[5]), (40, plans[3]), (350, plans[-2])]:
        x, routing = layer.exact_x(tokens), layer.routing(tokens, 3)
        layer.assert_exact(x, *routing, interleaved=interleaved, plan=plan, **layer.biases)


def test_the_routing_and_outer_product_kernels_of_experts():
    logits = torch.randn(3, 37, device="cuda")
    _, indices = top_experts(logits, 5, normalize=False, in_float32=True)
    assert_equal(indices, logits.topk(5).indices)
    left, right = ternary(45, 33, dtype=torch.float32), ternary(45, 70, dtype=torch.float32)
    products = torch.ops.torch_ops._grouped_outer_product(left, right, offsets_of([0, 45]))
    assert_equal(products, torch.stack([0 * left.T @ right, left.T @ right]))
