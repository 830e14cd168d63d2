"""decode_attention's results."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from tests.support.attention_oracle import HEAD_SIZES, KINDS, Case, make_case, token_major
from tests.support.oracle import assert_equal, launched_kernels, shifted
from torch_ops import decode_attention

RAGGED = [0, 1, 17, 64, 130, 333]


def check_each_kind(*arguments, **options):
    for kind in KINDS:
        make_case(kind, *arguments, **options).check()


def runs_our_kernel(case):
    return any("decode_attention_kernel" in name for name in launched_kernels(case.run))


@pytest.mark.parametrize("kind", ["tied", "needle"])
@pytest.mark.parametrize("lost", ["first", "last"])
def test_the_bounds_catch_one_missing_token(kind, lost):
    case = make_case(kind, [20_000], kv_heads=1, group=16, size=64, device="cpu")
    case.check()
    changes = {"options": {"window": 19_999}} if lost == "first" else {"lengths": case.lengths - 1}
    short = replace(case, **changes).run()
    with pytest.raises(AssertionError, match="are wrong"):
        case.check(short)


def test_it_is_pytorchs_attention(device):
    case = make_case("random", [50, 50], dtype=torch.float64, device=device)
    expected = torch.nn.functional.scaled_dot_product_attention(
        case.q[:, :, None], case.keys, case.values, enable_gqa=True
    )
    torch.testing.assert_close(case.run(), expected[:, :, 0])


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_head_and_group_sizes(device, dtype, size):
    for group in (1, 3, 4, 7, 8, 16, 20):
        check_each_kind(RAGGED, group=group, size=size, dtype=dtype, device=device)


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_lengths_around_every_multiple_of_16(device, size, batch_invariant):
    most = 1040 if device == "cuda" else 48
    lengths = [edge + step for edge in range(16, most + 1, 16) for step in (-1, 0, 1)]
    options = {"size": size, "device": device, "batch_invariant": batch_invariant}
    check_each_kind(lengths, kv_heads=1, **options)
    # Few sequences make the kernel split each one's tokens.
    for first in range(0, len(lengths), 6):
        make_case("tied", lengths[first : first + 6], most + 1, kv_heads=1, **options).check()


@pytest.mark.gpu
@pytest.mark.parametrize("capacity", [1, 15, 64, 129, 500, 1024, 2049, 4100, 9000, 20_011])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_every_way_to_split_the_tokens(capacity, batch_invariant):
    draw = random.Random(capacity + batch_invariant)
    shapes = [(1, 1), (1, 2), (3, 1), (1, 8), (2, 8), (5, 4), (4, 8), (8, 8), (33, 2), (70, 1)]
    for batch, kv_heads in [*shapes, (16, 8), (67, 2), (33, 8), (70, 8)]:
        elements = batch * kv_heads * capacity
        if not (sizes := [size for size in HEAD_SIZES if elements * size < 10**8]):
            continue
        for kind in KINDS:
            others = [capacity, draw.randint(0, capacity), draw.randint(0, min(capacity, 70))]
            lengths = [draw.choice([*others, draw.randint(0, capacity)]) for _ in range(batch)]
            if kind == "tied":
                lengths[-1] = capacity
            make_case(
                kind,
                lengths,
                capacity,
                kv_heads=kv_heads,
                group=draw.choice([1, 4, 4, 7, 20]),
                size=draw.choice(sizes),
                dtype=draw.choice([torch.float16, torch.bfloat16]),
                window=draw.choice([None, None, draw.randint(1, capacity)]),
                batch_invariant=batch_invariant,
            ).check()


@pytest.mark.parametrize("window", [1, 2, 15, 16, 17, 64, 100, 129, 512, 2000, 2**62])
def test_windows(device, window):
    edge = min(window, 2000)
    lengths = [0, 1, edge - 1, edge, edge + 1, edge + 16, edge + 77, 2100]
    for batch_invariant in (False, True):
        options = {"window": window, "batch_invariant": batch_invariant}
        check_each_kind(lengths, kv_heads=1, size=64, device=device, **options)


@pytest.mark.parametrize("lengths", [RAGGED, [5000], [0, 3000], [40] * 70], ids=len)
def test_sinks(device, dtype, lengths):
    logits = [0, 1.5, -3, 8, 45, -torch.inf, 6e4, -6e4]
    for sinks_dtype, window in [(dtype, None), (torch.float32, 20), (torch.float64, None)]:
        sinks = torch.tensor(logits, dtype=sinks_dtype, device=device)
        check_each_kind(lengths, size=64, dtype=dtype, device=device, sinks=sinks, window=window)


def test_sinks_at_the_ends_of_float32(device):
    sinks = torch.tensor([1e30, -1e30, 3e38, -3e38], device=device)
    for lengths in (RAGGED, [3000]):
        make_case("random", lengths, kv_heads=1, device=device, sinks=sinks).check()


@pytest.mark.parametrize("scale", [0, -0.2, 1e-6, 1, 30, -30])
def test_scales(device, dtype, scale):
    for lengths in (RAGGED, [2500]):
        make_case("random", lengths, dtype=dtype, device=device, scale=scale).check()


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_and_sums_beyond_float16(device, dtype, sign):
    """Every product of q and a key is 2^23, or all are its negative."""
    case = make_case("tied", [700, 1, 90], dtype=dtype, device=device)
    expected = case.run()
    large = Case(case.q + 256 * sign, case.keys * 0 + 256, case.values * 2**15, case.lengths)
    torch.testing.assert_close(large.run() / 2**15, expected)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("window", [None, 30])
def test_lengths_are_clamped(device, index_dtype, window):
    limits = torch.iinfo(index_dtype)
    lengths = [-1, limits.min, limits.max, 101, 100, 0, 7]
    lengths += [2**32 + 5, 5 - 2**32] if index_dtype == torch.int64 else []
    case = make_case("tied", lengths, 100, device=device, window=window)
    result = replace(case, lengths=case.lengths.to(index_dtype)).run()
    case.check(result)
    assert not result[case.lengths <= 0].any()


def test_a_nan_that_is_seen_stays_in_its_own_heads(device):
    case = make_case("random", [200, 200, 200], device=device)
    expected = case.run()
    case.keys[0, 1, 150, 3] = case.values[1, 0, 7, 5] = case.q[2, 2, 0] = torch.nan
    expected[0, 4:] = expected[1, :4, 5] = expected[2, 2] = torch.nan
    assert_equal(case.run(), expected)


def every_other(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def padded(tensor, elements):
    whole = torch.nn.functional.pad(tensor, (0, elements), value=torch.nan)
    return whole[..., : tensor.shape[-1]]


def test_layouts_that_the_kernel_reads_in_place(device):
    sinks = torch.randn(8, device=device)
    case = make_case("needle", RAGGED, device=device, sinks=sinks, batch_invariant=True)
    expected = case.run()
    case.check(expected)
    for changes in [
        {"keys": token_major(case.keys), "values": token_major(case.values)},
        {"keys": token_major(case.keys), "values": padded(case.values, 8)},
        {"keys": shifted(case.keys, 8), "q": shifted(case.q)},
        {"q": padded(case.q, 1), "lengths": every_other(case.lengths)},
        {"q": every_other(case.q), "options": case.options | {"sinks": every_other(sinks)}},
        {"q": case.q.transpose(0, 1).contiguous().transpose(0, 1)},
    ]:
        assert_equal(replace(case, **changes).run(), expected, [*changes])
    full = make_case("needle", [40, 40], device=device, batch_invariant=True)
    for dim in range(3):
        shared = [cache.narrow(dim, 0, 1).expand_as(cache) for cache in (full.keys, full.values)]
        replace(full, keys=shared[0], values=shared[1]).check()


def cases_without_a_kernel(device):
    sinks = torch.tensor([0, 1, -torch.inf, 1e30] * 2, device=device)
    for kind, options in zip(KINDS, [{"window": 40}, {}, {"sinks": sinks}], strict=True):
        options |= {"device": device}
        yield make_case(kind, RAGGED, dtype=torch.float32, **options)
        yield make_case(kind, RAGGED, dtype=torch.float64, **options)
        yield make_case(kind, RAGGED, size=80, **options)
        yield make_case(kind, RAGGED, size=1, **options)
        case = make_case(kind, RAGGED, **options)
        yield replace(case, keys=shifted(case.keys))
        yield replace(case, values=padded(case.values, 4))
        yield replace(case, keys=every_other(case.keys))
        yield replace(case, values=case.values.mT.contiguous().mT)


def test_what_the_kernel_does_not_take(device):
    for case in cases_without_a_kernel(device):
        case.check()
        if device == "cuda":
            with pytest.raises(
                RuntimeError, match=r"^decode_attention: batch_invariant=True.*: \w"
            ):
                case.run(batch_invariant=True)


def test_the_slower_path_over_several_chunks(device):
    options = {"kv_heads": 4, "group": 1, "size": 80, "device": device}
    make_case("tied", [9000, 0, 8737, 20], window=5000, **options).check()


@pytest.mark.gpu
def test_the_slower_path_does_not_wait_or_take_memory_or_use_tf32():
    case = make_case("random", [20_000] * 4, kv_heads=4, group=8, dtype=torch.float32)
    case.run()
    torch.cuda.reset_peak_memory_stats()
    before, precision = torch.cuda.memory_allocated(), torch.backends.cuda.matmul.fp32_precision
    torch.cuda.set_sync_debug_mode("error")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        result = case.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.backends.cuda.matmul.fp32_precision = precision
    assert torch.cuda.max_memory_allocated() - before < 100 << 20
    assert_equal(result, case.run())
    case.check(result)


@pytest.mark.hopper
def test_our_kernel_runs(dtype):
    for size in HEAD_SIZES:
        case = make_case("random", RAGGED, size=size, dtype=dtype)
        assert runs_our_kernel(replace(case, keys=token_major(case.keys)))
    assert not runs_our_kernel(make_case("random", RAGGED, size=80, dtype=dtype))


@pytest.mark.parametrize(
    "sizes",
    [(0, 4, 2, 9, 64), (3, 0, 2, 9, 64), (3, 0, 0, 9, 64), (3, 4, 2, 0, 64), (3, 4, 2, 9, 0)],
    ids=str,
)
def test_empty_sizes(device, dtype, sizes):
    batch, q_heads, kv_heads, capacity, size = sizes
    q = torch.ones(batch, q_heads, size, dtype=dtype, device=device)
    cache, lengths = q.new_ones(batch, kv_heads, capacity, size), q.new_ones(batch).int()
    for batch_invariant in (False, True):
        result = decode_attention(q, cache, cache, lengths, batch_invariant=batch_invariant)
        assert_equal(result, torch.zeros_like(q))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_caches_that_span_over_2_to_the_31_elements(dim):
    case = make_case("needle", [35, 35, 35], kv_heads=3)
    strides = [*case.keys.stride()]
    strides[dim] = 2**26 + 2**20 if dim == 2 else 2**30 + 2**20
    memory = case.keys.new_empty(35 * (2**26 + 2**20))
    keys, values = (
        memory.as_strided(cache.shape, strides, offset).copy_(cache)
        for cache, offset in [(case.keys, 0), (case.values, 2**16)]
    )
    case.check(replace(case, keys=keys, values=values).run())


@pytest.mark.parametrize("size", HEAD_SIZES)
@pytest.mark.parametrize("window", [None, 700])
def test_batch_invariance(device, dtype, size, window):
    is_gpu = device == "cuda"
    lengths = [1, 37, 128, 129, 1500, *([1024, 4097, 9000] if is_gpu else [])]
    options = {"window": window, "sinks": torch.randn(8, device=device), "batch_invariant": True}
    case = make_case("random", lengths, size=size, dtype=dtype, device=device, **options)
    whole = case.run()
    case.check(whole)

    def run(rows, capacity):
        grow = (0, 0, 0, capacity - max(lengths))
        keys, values = (
            torch.nn.functional.pad(cache[rows], grow, value=torch.nan)
            for cache in (case.keys, case.values)
        )
        return Case(case.q[rows], keys, values, case.lengths[rows], options).run()

    for (row, length), spare in itertools.product(enumerate(lengths), [0, 201, 11_000 * is_gpu]):
        assert_equal(run([row], length + spare), whole[[row]], f"{length} + {spare}")
    for batch in (3, 19, 70) if is_gpu else (3,):
        rows = torch.randint(5 if batch == 70 else len(lengths), (batch,)).tolist()
        assert_equal(run(rows, max(lengths[row] for row in rows)), whole[rows], f"{batch} rows")


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[9000], [1000, 3], [300] * 40], ids=len)
def test_every_run_gives_the_same_bits(lengths):
    case = make_case("random", lengths)
    results = torch.stack([case.run() for _ in range(30)])
    assert_equal(results, results[:1].expand_as(results))
