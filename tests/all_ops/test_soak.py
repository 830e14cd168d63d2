"""Threads, streams, graphs, partitions and decoders all at once, and recovery from errors."""

import contextlib
import functools
import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support.oracle import assert_exact, ternary
from tests.support.sparse_oracle import load
from torch_ops import (
    cuda,
    decode_attention,
    dot,
    experts,
    gated_linear,
    gemm,
    grouped_linear,
    jit,
    linear,
    linear_multi,
    nn,
    pack,
    rms_norm,
    saxpy,
    sparse,
)

THREADS = 8
CALLS_A_GRAPH = 60
STEPS_A_PROMPT = 15

# It spoils what it has compared, so the next result in that memory has to be written afresh.
COMPARE = """
__global__ void compare(void* result, const void* serial, int halves, int* checked_and_wrong) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i == 0) atomicAdd(checked_and_wrong, 1);
  if (i >= halves) return;
  if (((short*)result)[i] != ((const short*)serial)[i]) atomicAdd(checked_and_wrong + 1, 1);
  ((short*)result)[i] = -1;
}"""


def make_jobs():
    """On random values, whose bits show any change in the order of a sum."""
    draw = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    x, weight, other, bias = draw(200, 2048), draw(512, 2048), draw(512, 2048), draw(512)
    floats, vector = draw(3, 64, 2048).float(), draw(500_000).float()
    a = load("power law", torch.float32, "cuda")[0].prepare(transpose=True)
    split_k = "sm90_64x16x128_cluster1x1_split4_full"
    lossless, fp8, int4 = (pack(weight, format) for format in ("lossless", "fp8", "int4"))
    q, (keys, values) = draw(3, 8, 128), draw(2, 3, 2, 9000, 128)
    lengths = torch.tensor([9000, 37, 1000], device="cuda")
    stacks = draw(6, 256, 2048) / 32, draw(6, 2048, 128)
    narrow = [pack(stacks[0], "int4"), pack(stacks[1], "mxfp4")]
    routing = torch.randint(7, (200, 3), device="cuda"), draw(200, 3)
    offsets = torch.tensor([1, 1, 70, 99, 190, 200], device="cuda")
    return [
        lambda: experts(x, *stacks, *routing),
        lambda: experts(x[:2], *narrow, *(each[:2] for each in routing)),
        lambda: experts(x, *narrow, *routing, batch_invariant=True),
        lambda: grouped_linear(x, narrow[0], offsets),
        lambda: linear(x[:9, :512], weight.T),
        lambda: linear(floats[0, :8], floats[1]),
        lambda: linear(x[:5], lossless, bias),
        lambda: linear(x, fp8, quantize_x=True),
        lambda: gated_linear(x[:24], int4, int4),
        lambda: linear(x[:8], weight),
        lambda: linear(x, weight, bias, activation="gelu"),
        lambda: linear(x[:13], weight, plan=split_k),
        lambda: linear(x[:40, 1:], weight[:, 1:], batch_invariant=True),
        lambda: linear(x[:16], weight[:64], plan="cublaslt"),
        lambda: gated_linear(x[:24], weight, other),
        lambda: linear_multi(x[:3], [weight, other[:128]])[1],
        lambda: gemm(floats, floats[0].T, alpha=0.5),
        lambda: saxpy(vector[:9999], 0.3, vector[1:10_000]),
        lambda: dot(vector, vector),
        lambda: sparse.spmv(a, vector[:5000]),
        lambda: sparse.spmm(a.T, vector[:12_000].view(1500, 8)),
        lambda: rms_norm(x[:9], weight[0], 1e-6, residual=other[:9]),
        lambda: decode_attention(q, keys, values, lengths),
        lambda: decode_attention(q, keys[:, :, :600], values[:, :, :600], lengths, window=500),
        lambda: decode_attention(q, keys, values, lengths, sinks=bias[:8], batch_invariant=True),
    ]


def make_models():
    models = pytest.importorskip("tests.nn.decoding_models")
    formats = {"llama": "int4", "qwen3_moe": "lossless", "gpt_oss": "mxfp4"}
    made = [models.tiny_model(family, "cuda") for family in formats]
    for model, format in zip(made, formats.values(), strict=True):
        nn.pack(model, format, progress=False)
    return made


def decoded(model, seed):
    """The logits of a prompt and of each step after it, over and over."""
    decoder = nn.Decoder(model, 2, 5 + STEPS_A_PROMPT)
    ids = torch.randint(100, (2, 5 + STEPS_A_PROMPT), generator=torch.manual_seed(seed)).cuda()
    while True:
        yield decoder.prefill(ids[:, :5])
        yield from map(decoder.step, ids[:, 5:].T)


class Worker:
    def __init__(self, jobs, model, compare, stream, seed):
        self.jobs, self.compare, self.stream, self.random = (
            jobs,
            compare,
            stream,
            random.Random(seed),
        )
        self.calls = 0
        with torch.cuda.stream(stream):
            # A partition has plans of its own, and so bits of its own.
            self.serial = [job() for job in jobs]
            logits = decoded(model, seed)
            first = [*itertools.islice(logits, 1 + STEPS_A_PROMPT)]
            self.logits_and_serial = zip(logits, itertools.cycle(first))
            self.counters = torch.zeros(2, dtype=torch.int32, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            for _ in range(CALLS_A_GRAPH):
                self.run_one()
        self.graph = graph

    def run_one(self):
        index = self.random.randrange(len(self.jobs))
        self.check(self.jobs[index](), self.serial[index])

    def check(self, result, serial):
        halves = serial.nbytes // 2
        self.compare(result, serial, halves, self.counters, threads=halves, block=256)

    def work(self, calls):
        with torch.cuda.stream(self.stream):
            for _ in range(-(-calls // (CALLS_A_GRAPH + 6))):
                for _ in range(5):
                    self.run_one()
                self.check(*next(self.logits_and_serial))
                self.graph.replay()
                self.calls += CALLS_A_GRAPH + 6


def memory_in_use():
    torch.cuda.synchronize()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return torch.cuda.memory_allocated(), -torch.cuda.mem_get_info()[0], resident


@pytest.mark.hopper
@pytest.mark.alone
def test_soak(pytestconfig):
    total = 1_000_000 if pytestconfig.getoption("--long") else 50_000
    jobs, models, compare = make_jobs(), make_models(), jit.compile(COMPARE).compare
    partitions = cuda.partition_sms([24, None])
    streams = [
        torch.cuda.Stream(),
        torch.cuda.Stream(priority=-1),
        *(each.stream for each in partitions),
    ]
    torch.cuda.synchronize()
    workers = [Worker(jobs, models[i % 3], compare, streams[i % 4], i) for i in range(THREADS)]
    usage = []
    # Each worker keeps its thread. A prefill calls PyTorch's cuBLAS, which keeps 32 MiB for every
    # pair of a thread and a stream that it meets.
    with contextlib.ExitStack() as stack:
        threads = {each: stack.enter_context(ThreadPoolExecutor(1)) for each in workers}
        for _ in range(4):
            calls = total // 4 // THREADS
            for done in [thread.submit(each.work, calls) for each, thread in threads.items()]:
                done.result()
            usage.append(memory_in_use())
    assert [each.counters.tolist() for each in workers] == [[each.calls, 0] for each in workers]
    assert sum(each.calls for each in workers) >= total
    tensors, device, host = (last - first for first, last in zip(usage[0], usage[-1], strict=True))
    print(f"growth after the first quarter: tensors {tensors}, device {device}, host {host} bytes")
    # Two threads of one stream may come to hold their workspaces at the same moment.
    assert (tensors, device <= 4 * 32 << 20, host <= 16 << 20) == (0, True, True)


@pytest.mark.gpu
def test_the_next_call_works_after_running_out_of_memory():
    x, weight, one = ternary(40, 1024), ternary(96, 1024), ternary(1, 1)
    tall, vector, wide = one.expand(2**28, 1024), one[0].expand(2**39), ternary(1024, 1024)
    a = load("power law", torch.bfloat16, "cuda")[0]
    for too_large in [
        lambda: linear(tall, wide),
        lambda: linear(tall, weight[:1]),  # For the copy of x.
        lambda: gated_linear(tall, wide, wide),
        lambda: linear_multi(tall, [weight[:1], wide]),
        lambda: gemm(tall, wide.T, alpha=2),
        lambda: saxpy(vector, 2, vector),
        lambda: sparse.spmm(a, one.expand(5000, 2**27)),
    ]:
        with pytest.raises(torch.OutOfMemoryError):
            too_large()
        assert_exact(x, weight)


def test_sizes_past_a_limit_are_refused_at_once(device):
    x, weight = ternary(4, 64, device=device), ternary(8, 64, device=device)
    long_row, index = x[:1, :1].expand(1, 2**31), torch.zeros(2, dtype=torch.int32, device=device)
    refusals = [(lambda: sparse.CsrMatrix(index, index[:0], x[0, :0], (1, 2**31)), r"2\^31")]
    if device == "cuda":
        refusals += [
            (lambda: linear(long_row, long_row), r"2\^31"),
            (lambda: gated_linear(long_row, long_row, long_row), r"2\^31"),
            (lambda: linear_multi(long_row, [long_row]), r"2\^31"),
            (lambda: gemm(long_row, long_row.T, alpha=2), r"2\^31"),
        ]
    for action, message in refusals:
        allocated = torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0)
        start = time.perf_counter()
        with pytest.raises(RuntimeError, match=message):
            action()
        assert time.perf_counter() - start < 5
        assert torch.cuda.memory_stats().get("allocated_bytes.all.allocated", 0) - allocated < 2**20
        assert_exact(x, weight)
