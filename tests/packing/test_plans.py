"""Every decoder of the Hopper kernel is exact in every row of the table and under every plan."""

import functools
import itertools

import pytest
import torch

from tests.gemm.test_linear_plans import epilogues, name
from tests.gemm.test_linear_streams import captured
from tests.support.oracle import assert_equal, launched_kernels, nan_like, rounded_once
from tests.support.packed import (
    BY_NAME,
    DECODERS,
    FEW,
    FLOAT8,
    ROW_CASES,
    assert_row_exact,
    exact_weight,
    exact_x,
    in_12_bits,
    row_call,
    value_of,
)
from torch_ops import _C, PackedWeight, gated_linear, linear, linear_multi, pack, tuning

pytestmark = pytest.mark.hopper

PATHS = [(each, False) for each in DECODERS] + [(each, True) for each in FLOAT8]
each_path = pytest.mark.parametrize(("variant", "quantize_x"), PATHS, ids=str)
each_row = pytest.mark.parametrize(("index", "variant", "dtype"), ROW_CASES, ids=str)
randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


@each_row
def test_every_width(index, variant, dtype):
    row = _C.KERNELS[index]
    plan = name(row.max_features, row.max_tokens, 128)
    sizes = [row.max_tokens + width - 3 for width in range(8, row.max_tokens + 1, 8)]
    assert_row_exact(row, variant, dtype, sizes, row.max_features + 24, 328, [plan])


@each_row
def test_every_cluster_and_stage(index, variant, dtype):
    row = _C.KERNELS[index]
    clusters = [("2x1", 1), ("1x2", 1), ("2x2", 1), ("2x2", 2), ("1x2", 3), ("2x1", 4), ("1x1", 7)]
    if row.quantizes_x and variant.name == "fp8-block":
        clusters = [each for each in clusters if each[0].endswith("1")]
    stages = itertools.cycle([128, 256, 128] if row.quantizes_x else [64, 128, 192])
    if row.max_tokens > 128 or row.is_gated:  # Two longer stages would not fit.
        stages = itertools.repeat(128 if row.quantizes_x else 64)
    shares = ["full", "half"][: row.blocks_per_sm]
    trims = [0, 16, 64][: 3 if row.max_features > 64 else 2]
    plans = [
        name(row.max_features - trim, row.max_tokens - 16, next(stages), cluster, split, share)
        for (cluster, split), trim, share in itertools.product(clusters, trims, shares)
    ]
    # Three tiles each way, and splits that start inside a group and inside a span of escapes.
    m, n = 3 * row.max_tokens - 57, 2 * row.max_features + 8
    assert_row_exact(row, variant, dtype, [m], n, 2248, plans)


@each_row
def test_several_tiles_a_block(index, variant, dtype):
    row = _C.KERNELS[index]
    plans = [name(row.max_features, row.max_tokens, 128, cluster) for cluster in ("1x1", "2x1")]
    plans.append(name(row.max_features - 16, row.max_tokens - 8, 128))
    for k in (72, 1096):
        m, n = 7 * row.max_tokens - 5, 45 * row.max_features - 8
        assert_row_exact(row, variant, dtype, [m], n, k, plans)


@pytest.mark.parametrize("index", sorted({index for index, _, _ in ROW_CASES}))
def test_a_tile_runs_on_its_row_of_the_table(index):
    row = _C.KERNELS[index]
    weight, plan = pack(randn(512, 256), "fp8"), name(row.max_features, row.max_tokens, 128)
    x = randn(512, 256)
    *before, kernel = launched_kernels(lambda: row_call(row, x, [weight] * 2, plan))
    assert ["quantize_x_kernel" in each for each in before] == [True] * row.quantizes_x
    assert f"__nv_bfloat16, {index}," in kernel


@each_path
@pytest.mark.parametrize(
    "shape", [(1, 1000, 4160), (13, 523, 1100), (31, 8, 2048), (150, 264, 8)], ids=str
)
def test_every_listed_plan(variant, quantize_x, shape):
    m, n, k = shape
    x, (weight, value) = exact_x(m, k, device="cuda"), exact_weight(variant, n, k, device="cuda")
    plans = tuning.plans(x, weight, activation="relu", quantize_x=quantize_x)
    assert plans[0] == tuning.explain(x, weight, quantize_x=quantize_x).plan != "unpack"
    cases = [(each, rounded_once(x, value, **each)) for each in epilogues(m, n, x.dtype)]
    for plan, (options, expected) in zip(plans, itertools.cycle(cases)):
        out = nan_like(expected)
        linear(x, weight, plan=plan, quantize_x=quantize_x, out=out, **options)
        if not torch.equal(out, expected):
            assert_equal(out, expected, f"{plan} with {[*options]}")


@pytest.mark.parametrize(
    "shape", [(1, 16, 8), (13, 528, 1100), (300, 1040, 4160), (77, 2320, 30016)], ids=str
)
def test_cublaslt_multiplies_by_quantized_x(dtype, shape):
    m, n, k = shape
    x = exact_x(m, k, device="cuda").to(dtype)
    weight, value = exact_weight(BY_NAME["fp8-row"], n, k, device="cuda", dtype=dtype)
    assert "cublaslt" in tuning.plans(x, weight, quantize_x=True)
    product = functools.partial(linear, x, weight, plan="cublaslt", quantize_x=True)
    assert any("untile_kernel" in each for each in launched_kernels(product))
    for bias in (None, torch.randint(-9, 9, (n,), device="cuda").to(dtype)):
        out = torch.full((m, n + 8), torch.nan, device="cuda", dtype=dtype)
        product(bias=bias, out=out[:, :n])
        assert_equal(out[:, :n], rounded_once(x, value, bias=bias))
        assert out[:, n:].isnan().all()


@pytest.mark.parametrize(("m", "backend"), [(8191, "sm90"), (8192, "cublaslt")])
def test_only_many_tokens_go_to_cublaslt(m, backend):
    x = exact_x(m, 520, device="cuda")
    weight, value = exact_weight(BY_NAME["fp8-row"], 1040, 520, device="cuda")
    assert tuning.explain(x, weight, quantize_x=True).plan.startswith(backend)
    assert_equal(linear(x, weight, quantize_x=True), rounded_once(x, value))


@pytest.mark.parametrize(
    ("group_size", "n", "options", "reason"),
    [
        (None, 64, {"quantize_x": False}, "only as fp8 with one scale for a row"),
        (128, 64, {}, "only as fp8 with one scale for a row"),
        (None, 64, {"activation": "relu"}, "no epilogue but a bias"),
        (None, 72, {}, "N in sixteens"),
        (None, 64, {"batch_invariant": True}, "not batch-invariant"),
    ],
)
def test_cublaslt_refuses_other_packed_layers(group_size, n, options, reason):
    weight = pack(randn(n, 256), "fp8", group_size=group_size)
    with pytest.raises(RuntimeError, match=reason):
        linear(randn(8, 256), weight, plan="cublaslt", **{"quantize_x": True, **options})


@pytest.mark.parametrize("variant", DECODERS[1:], ids=str)
@pytest.mark.parametrize("tokens", [8, 64])
def test_every_code_reaches_the_tensor_cores_with_its_value(variant, dtype, tokens):
    spread = 2.0 ** torch.randint(-6, 1, (272, 20), device="cuda").repeat_interleave(32, dim=1)
    dense = randn(272, 640, dtype=torch.float32) ** 3 * spread / 8
    weight = variant.pack(dense if variant.has_wide_scales else dense.to(dtype)).to(dtype)
    identity = torch.eye(640, device="cuda", dtype=dtype)
    result = linear(identity, weight, out_dtype=torch.float32, plan=name(128, tokens))
    # Rounded once, give or take a tie. Below its normal range, a value has fewer bits.
    value, rounding = value_of(weight), torch.finfo(dtype)
    torch.testing.assert_close(result.t().double(), value, rtol=0.505 * rounding.eps, atol=2**-25)


@each_path
def test_a_tokens_bits_depend_on_no_plan_or_batch(variant, quantize_x, dtype):
    if not variant.takes(dtype):
        pytest.skip("lossless is for bfloat16")
    x, bias = randn(300, 2240, dtype=dtype), randn(400, dtype=dtype)
    weight, up = (variant.pack(randn(400, 2240, dtype=dtype) / 64) for _ in range(2))
    mode = {"batch_invariant": True, "quantize_x": quantize_x}
    wide = {"out_dtype": torch.float32, **mode}
    whole = linear(x, weight, bias, **wide)
    gated = gated_linear(x, weight, up, **mode)
    for m in (1, 8, 9, 40, 100, 200):
        for plan in tuning.plans(x[:m], weight, **mode)[:40:4]:
            assert_equal(linear(x[:m], weight, bias, plan=plan, **wide), whole[:m], plan)
        assert_equal(gated_linear(x[:m], weight, up, **mode), gated[:m])
        assert_equal(
            linear_multi(x[:m], [up, weight], [None, bias], **mode)[1], whole[:m].to(dtype)
        )


@pytest.mark.parametrize("share", [0, 0.0002, 0.00095, 0.006, 1])
def test_any_number_of_escapes_gives_the_dense_kernels_bits(share):
    # A window holds 31 of a span's 32768 values, so the third share is now more and now fewer.
    dense = randn(200, 6400).abs() + 1
    dense = torch.where(torch.rand(dense.shape, device="cuda") < share / 2, dense * 2**-30, dense)
    dense[torch.rand(dense.shape, device="cuda") < share / 2] *= -(2**20)
    weight = in_12_bits(dense)
    for m, split in itertools.product((3, 40), (1, 2, 3, 7)):
        x = randn(m, 6400)
        options = {"out_dtype": torch.float32, "plan": name(128, 64, 128, split=split)}
        assert_equal(linear(x, weight, **options), linear(x, dense, **options), options["plan"])
    # Two consumers sum in another order, which one term cannot show.
    identity = torch.eye(6400, device="cuda", dtype=torch.bfloat16)
    for plan in (name(64, 8, 192, split=3), name(64, 64, 256, split=2)):
        assert_equal(linear(identity, weight, plan=plan).t(), dense, plan)


@pytest.mark.parametrize("variant", [*FEW, BY_NAME["int4-128"]], ids=str)
def test_nothing_is_read_before_the_previous_kernel_has_written_it(variant):
    x = exact_x(8, 1024, device="cuda")
    sources = [exact_weight(variant, 4096, 1024, device="cuda") for _ in range(2)]
    size = max(source._data.numel() for source, _ in sources)
    target = next(source for source, _ in sources if source._data.numel() == size).clone()

    def rounds():
        return [linear(x, target.copy_(source)) for source, _ in sources * 20]

    expected = torch.stack([rounded_once(x, value) for _, value in sources * 20])
    assert_equal(torch.stack(rounds()), expected)


@each_path
def test_x_may_come_from_our_own_previous_launch(variant, quantize_x):
    step = variant.pack(7 * torch.eye(512, device="cuda", dtype=torch.bfloat16).roll(1, 0))
    start = randn(16, 512)

    def chain(between):
        y = start
        for _ in range(21):
            y = linear(y, step, quantize_x=quantize_x)
            between()
        return y

    graph, result = captured(lambda: chain(lambda: None))
    graph.replay()
    assert_equal(result, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("group_size", [-1, 128])
@pytest.mark.parametrize("k", [8, 200, 1101, 4096, 33000])
def test_our_kernel_quantizes_as_the_cpu_does(group_size, k, dtype):
    x = randn(k, 9, dtype=torch.float32) * 2.0 ** torch.randint(-8, 8, (k, 1), device="cuda")
    x = x.to(dtype).t()
    x[1], x[2], x[3, -1], x[4, 0] = 0, x[2] * torch.finfo(dtype).tiny / 64, torch.nan, torch.inf
    # Each row of the weight picks one column, so that the result is a code times its scale.
    columns = torch.cat([torch.randperm(k)[:255], torch.tensor([k - 1])])
    codes = torch.nn.functional.one_hot(columns, k).to(torch.float8_e4m3fn)
    scales = torch.ones(len(columns), 1 if group_size < 0 else -(-k // group_size))
    weight = PackedWeight.from_codes("fp8", codes, scales, dtype=dtype, group_size=(1, group_size))
    options = {"out_dtype": torch.float32, "quantize_x": True}
    expected = linear(x.cpu(), weight, **options)
    assert expected[3:5].isnan().all()
    weight = weight.cuda()
    assert tuning.explain(x, weight, **options).plan.startswith("sm90")
    for layout in (x, x.contiguous()):
        assert_equal(linear(layout, weight, **options).cpu(), expected)


def test_the_fp8_tensor_cores_do_not_lose_a_long_sums_small_terms():
    codes = torch.ones(16, 32768, device="cuda")
    codes[:, 0] = 448
    weight = PackedWeight.from_codes(
        "fp8", codes.to(torch.float8_e4m3fn), torch.ones(16, device="cuda"), dtype=torch.bfloat16
    )
    x = torch.ones(8, 32768, device="cuda", dtype=torch.bfloat16)
    x[:, 0], x[:, 1:128] = 448, 0
    result = linear(x, weight, out_dtype=torch.float32, quantize_x=True, batch_invariant=True)
    assert_equal(result, torch.full_like(result, 448 * 448 + 32768 - 128))


@pytest.mark.long
@pytest.mark.parametrize("quantize_x", [False, True])
def test_a_weight_of_over_2_31_bytes(quantize_x):
    part, value = exact_weight(BY_NAME["fp8-block"], 4096, 16384, device="cuda")
    x = exact_x(5, 16384, device="cuda")
    result = linear(x, torch.cat([part] * 33), quantize_x=quantize_x)
    assert_equal(result, rounded_once(x, value).repeat(1, 33))
