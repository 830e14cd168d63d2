"""linear among streams, graphs, threads and the kernels before and after it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.oracle import (
    assert_equal,
    assert_exact,
    nan_like,
    rounded_once,
    run_python,
    shifted,
    ternary,
)
from torch_ops import _C, linear, tuning

pytestmark = pytest.mark.gpu

SPLIT_K = "sm90_64x16x128_cluster1x1_split4_full"


@pytest.fixture(params=[None, "cublaslt", pytest.param(SPLIT_K, marks=pytest.mark.hopper)])
def plan(request):
    return request.param


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("k", [1024, 1023])
def test_a_replay_sees_new_inputs(plan, activation, k):
    x, weight, residual = ternary(11, k), ternary(1000, k), ternary(11, 1000)
    options = {"activation": activation, "residual": residual}
    graph, result = captured(lambda: linear(x, weight, plan=plan, **options))
    for _ in range(2):
        x.copy_(ternary(11, k))
        result.fill_(torch.nan)
        graph.replay()
        assert_equal(result, rounded_once(x, weight, **options))


def test_it_waits_its_turn_on_the_current_stream_and_does_not_block_the_host(plan):
    x, weight, fresh = ternary(8, 1024), ternary(512, 1024), ternary(8, 1024)
    with torch.cuda.stream(torch.cuda.Stream()):
        linear(x, weight, plan=plan)
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        x.copy_(fresh)
        start = time.perf_counter()
        result = linear(x, weight, plan=plan)
        assert time.perf_counter() - start < 0.25
        assert_equal(result, rounded_once(fresh, weight))


def test_a_graph_keeps_its_workspace(plan):
    # A misaligned x and a residual after the activation give every plan a workspace.
    x, weight, residual = shifted(ternary(8, 8192)), ternary(128, 8192), ternary(8, 128)
    options = {"activation": "relu", "residual": residual, "plan": plan}
    assert tuning.explain(x, weight, **options).workspace_bytes > 0
    graph, result = captured(lambda: linear(x, weight, **options))
    linear(shifted(ternary(300, 8192)), ternary(512, 8192), activation="silu", plan=plan)
    torch.cuda.empty_cache()
    bystanders = [torch.full((1 << size,), 7, device="cuda") for size in range(10, 23)]
    graph.replay()
    assert_equal(result, rounded_once(x, weight, **options))
    assert all(tensor.eq(7).all() for tensor in bystanders)


def test_first_use_inside_a_capture_and_in_a_new_thread():
    script = """
from concurrent.futures import ThreadPoolExecutor
from tests.support.oracle import *
x, weight = ternary(5, 512), ternary(264, 512)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    results = [linear(x, weight), linear(x, weight, plan="cublaslt")]
graph.replay()
for plan in (None, "cublaslt"):
    out = nan_like(results[0])
    with ThreadPoolExecutor(1) as thread:
        results.append(thread.submit(linear, x, weight, plan=plan, out=out).result())
print([torch.equal(result, rounded_once(x, weight)) for result in results])
"""
    assert "[True, True, True, True]" in run_python("-c", script).stdout


def test_one_layer_on_two_streams(plan):
    weight, inputs = (
        torch.randn(256, 7168, device="cuda").half(),
        torch.randn(2, 16, 7168, device="cuda").half(),
    )
    serial = torch.stack([linear(x, weight, plan=plan) for x in inputs])
    results = nan_like(serial.expand(2000, -1, -1, -1).contiguous())
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for turn in results:
        for stream, x, out in zip(streams, inputs, turn, strict=True):
            with torch.cuda.stream(stream):
                linear(x, weight, plan=plan, out=out)
    torch.cuda.synchronize()
    assert results.eq(serial).all()


def test_threads_share_the_caches_but_not_their_biases(plan):
    x, weight = ternary(64, 512), ternary(256, 512)
    biases = [ternary(256) for _ in range(8)]
    torch.cuda.synchronize()

    def work(bias):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [linear(x[:m], weight, bias, plan=plan) for m in range(1, 65)]
            expected = rounded_once(x, weight, bias)
            return all(torch.equal(result, expected[: len(result)]) for result in results)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, biases))


def test_a_changed_weight_is_seen_by_calls_and_replays(plan):
    x, weight = ternary(8, 1024), ternary(512, 1024)
    first = linear(x, weight, plan=plan)
    graph, replayed = captured(lambda: linear(x, weight, plan=plan))
    for factor in (2, 4):
        weight.data.mul_(2)
        graph.replay()
        assert_equal(replayed, factor * first)
        assert_equal(linear(x, weight, plan=plan), factor * first)


def test_nothing_is_read_before_the_previous_kernel_has_written_it(plan):
    x, base = ternary(8, 1024), ternary(4096, 1024, dtype=torch.float32)
    bias = ternary(4096, dtype=torch.float32)
    signs = [1, -1, 2, -2] * 25

    def rounds():
        return [linear(x, (s * base).bfloat16(), (s * bias).bfloat16(), plan=plan) for s in signs]

    graph, replayed = captured(rounds)
    graph.replay()
    expected = torch.stack([rounded_once(x, s * base, s * bias) for s in signs])
    assert_equal(torch.stack(replayed), expected)
    assert_equal(torch.stack(rounds()), expected)


@pytest.mark.parametrize("role", ["x", "weight", "bias", "residual"])
def test_each_input_may_come_from_our_own_previous_launch(plan, role):
    # Our kernels let their successor start early, so this is the real test of its waiting.
    size = 512
    identity = torch.eye(size, device="cuda", dtype=torch.bfloat16)
    step, start, zeros = identity.roll(1, 0), ternary(size, size), 0 * identity
    advance = {
        "x": lambda y: (y, step, None, None),
        "weight": lambda y: (step, y, None, None),
        "bias": lambda y: (identity, identity, y[-1], None),
        "residual": lambda y: (zeros, zeros, identity[0], y),
    }[role]

    def chain(product):
        y = start
        for _ in range(41):
            x, weight, bias, residual = advance(y)
            y = product(x, weight, bias, residual=residual, plan=plan)
        return y

    graph, result = captured(lambda: chain(linear))
    graph.replay()
    assert_equal(result, chain(rounded_once))


@pytest.mark.hopper
def test_plans_fit_the_sms_of_a_green_context():
    x, weight = ternary(300, 1024), ternary(4096, 1024)
    noise = torch.randn(300, 1024, device="cuda").bfloat16()
    whole_plan = tuning.explain(x[:8], weight).plan
    invariant = linear(noise, weight, batch_invariant=True)
    torch.cuda.synchronize()
    partition = torch.cuda.green_contexts.GreenContext.create(16, 0)
    PARTITIONS.append(partition)
    with torch.cuda.stream(partition.Stream()):
        assert _C.describe_device(torch.cuda.current_stream().cuda_stream).sm_count == 16
        assert tuning.explain(x[:8], weight).plan != whole_plan
        for rows, columns in [(8, 4096), (300, 4096), (8, 8)]:
            assert_exact(x[:rows], weight[:columns])
            assert_exact(x[:rows], weight[:columns], plan="cublaslt")
        assert_equal(linear(noise, weight, batch_invariant=True), invariant)


# PyTorch's allocator remembers streams, so their contexts have to stay.
PARTITIONS = []
