"""SM partitions, and our kernels within them."""

import itertools

import pytest
import torch

from tests.support.oracle import (
    assert_equal,
    assert_exact,
    nan_like,
    rounded_once,
    run_python,
    ternary,
)
from tests.support.sparse_oracle import assert_product_exact, dense, load, popular_pattern
from torch_ops import _C, cuda, dot, gemm, jit, linear, sparse, tuning
from torch_ops.cuda._partitions import share_out

MARK_SMS = """
__global__ void mark(int* seen) {
  unsigned sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  seen[sm] = 1;
  __nanosleep(20000);
}"""


@pytest.mark.parametrize(
    ("counts", "granted"),
    [
        ([16, None], [16, 116]),
        ([20, None], [24, 108]),
        ([None, 1, 9], [108, 8, 16]),
        ([None], [132]),
        ([120, None], [120, 12]),
        ([108], [112]),
        ([108, 24], [108, 24]),
        ([24, 108], [24, 108]),
        ([132], [132]),
    ],
)
def test_sharing_out(counts, granted):
    shares = share_out(counts, groups=15, group_sms=8, spare_sms=12)
    assert [8 * share.groups + 12 * share.has_spare for share in shares] == granted
    taken = [share.first_group + i for share in shares for i in range(share.groups)]
    assert taken == [*range(len(taken))]
    assert sum(share.has_spare for share in shares) <= 1


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        *(([], "positive counts"), ([0], "positive counts"), ([None, None], "at most one None")),
        *(([129], "do not fit the 128 SMs"), ([128, None], "do not fit"), ([1] * 17, "do not fit")),
    ],
)
def test_what_cannot_be_shared_out(counts, message):
    with pytest.raises(ValueError, match=message):
        share_out(counts, groups=16, group_sms=8, spare_sms=0)


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [[16, None], [8, 20, 40]], ids=str)
def test_partitions_have_no_sm_in_common(counts):
    mark, partitions = jit.compile(MARK_SMS).mark, cuda.partition_sms(counts)
    seen = torch.zeros(len(counts), 512, dtype=torch.int32, device="cuda")

    def mark_all():
        for partition, row in zip(partitions, seen, strict=True):
            with partition:
                assert mark.occupancy(1024).resident_blocks <= 2 * partition.sm_count
                mark(row, grid=2000, block=1024)
        for partition in partitions:
            partition.join()

    mark_all()
    eager = seen.clone()
    assert eager.sum(1).tolist() == [partition.sm_count for partition in partitions]
    assert eager.sum(0).max() == 1
    assert all(each.sm_count >= (n or 1) for each, n in zip(partitions, counts, strict=True))
    if None in counts:
        assert eager.sum() == torch.cuda.get_device_properties().multi_processor_count
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mark_all()
    seen.zero_()
    graph.replay()
    assert torch.equal(seen, eager)


@pytest.mark.gpu
def test_a_graph_captured_on_a_partitions_stream_stays_in_it():
    mark, (few, _) = jit.compile(MARK_SMS).mark, cuda.partition_sms([16, None])
    seen = torch.zeros(512, dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=few.stream):
        mark(seen, grid=2000, block=1024)
    graph.replay()
    assert seen.sum() == few.sm_count


@pytest.mark.gpu
def test_entering_and_joining_order_the_work():
    small, rest = cuda.partition_sms([8, None])
    x, before = torch.zeros(1, device="cuda"), torch.cuda.current_stream()
    torch.cuda._sleep(20_000_000)
    x += 1
    with pytest.raises(ZeroDivisionError), small, rest, rest:  # noqa: PT012
        assert torch.cuda.current_stream() == rest.stream
        torch.cuda._sleep(20_000_000)
        x *= 5
        _ = 1 / 0
    assert torch.cuda.current_stream() == before
    rest.join()
    assert x.item() == 5


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("counts", "index"), [([8], 0), ([24, None], 0), ([24, None], 1), ([120, None], 1)], ids=str
)
def test_our_kernels_plan_for_their_partition(counts, index):
    partition = cuda.partition_sms(counts)[index]
    weight, vector = ternary(1536, 2048), torch.randn(3_000_000, device="cuda")
    whole = dot(vector, vector)
    with partition:
        assert _C.describe_device(partition.stream.cuda_stream).sm_count == partition.sm_count
        for m in (1, 33, 128, 130, 1500):
            x = ternary(m, 2048)
            assert tuning.explain(x, weight).plan.startswith(("sm90", "cublaslt")[: 1 + (m > 128)])
            for plan in [None, "cublaslt", *tuning.plans(x, weight)[:25]]:
                assert_exact(x, weight, plan=plan)
        popular = sparse.CsrMatrix.from_scipy(popular_pattern(), dtype=torch.float32, device="cuda")
        for a, reference in [
            (popular, popular_pattern()),
            *(load(name, torch.float64, "cuda") for name in ("power law", "wide columns")),
        ]:
            assert_product_exact(a, reference, dense((a.shape[1],), a))
        assert dot(vector, vector) == whole
    partition.join()


@pytest.mark.hopper
def test_cublaslt_in_the_spare_sms_which_take_no_large_cluster(any_dtype):
    _, spare = cuda.partition_sms([120, None])
    layers = [(1536, 2048), (128, 7168), (4096, 512), (256, 256), (1000, 1001)]
    for m, (n, k) in itertools.product([1, 33, 256, 1500], layers):
        x, weight, bias = (ternary(*shape, dtype=any_dtype) for shape in [(m, k), (n, k), (n,)])
        expected, fused = rounded_once(x, weight), rounded_once(x, weight, bias, activation="relu")
        of_the_whole_gpu = tuning.plans(x, weight)
        with spare:
            listed = [plan for plan in tuning.plans(x, weight) if plan.startswith("cublaslt")]
            for plan in [None, *listed, *of_the_whole_gpu[-2:]]:
                try:
                    result = linear(x, weight, plan=plan, out=nan_like(expected))
                except RuntimeError as error:
                    assert plan not in [None, *listed]
                    assert "cannot run" in str(error)  # noqa: PT017
                else:
                    assert_equal(result, expected, plan)
            assert_equal(linear(x, weight, bias, activation="relu", plan="cublaslt"), fused)
            assert_equal(
                gemm(x.expand(2, m, k).clone(), weight.T.expand(2, k, n).clone())[1], expected
            )
        spare.join()


@pytest.mark.hopper
def test_cublaslt_in_the_spare_sms_with_our_kernel_off():
    script = """
import torch
from torch_ops import _C, cuda
from tests.cuda import test_partitions as here
device = _C.describe_device(cuda.partition_sms([120, None])[1].stream.cuda_stream)
assert device.sm90_obstacle and device.resident_clusters[2] > 0
here.test_cublaslt_in_the_spare_sms_which_take_no_large_cluster(torch.bfloat16)
"""
    run_python("-c", script, TORCH_OPS_DISABLE_SM90="1")
