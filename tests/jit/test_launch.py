"""Run-time kernels on the GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.jit_kernels import ADD_PTX, ADD_SIGNATURE, AXPY
from torch_ops import _C, jit

pytestmark = pytest.mark.gpu


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize("signatures", [None, {"add": ADD_SIGNATURE}])
def test_a_vector_add_from_ptx(signatures):
    a, out = torch.arange(1024, dtype=torch.int32, device="cuda"), zeros(1025)
    jit.load_ptx(ADD_PTX, signatures=signatures).add(a, 1024 - a, out, 1024, grid=5, block=256)
    assert out.tolist() == [1024] * 1024 + [0]


def test_a_cubin():
    arch = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
    axpy = jit.load_ptx(_C.compile(AXPY, "axpy.cu", {}, [arch], []).cubin).axpy
    assert [each.size for each in axpy.parameters] == [8, 4, 8, 8, 8]
    x, out = torch.randn(2, 100, device="cuda")
    axpy(x, 2.5, None, out, 100, threads=100)
    assert torch.equal(out, 2.5 * x)
    with pytest.raises(TypeError, match="argument 2"):
        axpy(x, x, None, out, 100, threads=100)


def test_bad_ptx_is_refused_with_its_line():
    with pytest.raises(jit.CompileError, match=r"line 25 does not assemble: oops\.u32") as caught:
        jit.load_ptx(ADD_PTX.replace("add.u32", "oops.u32"))
    assert "oops" in caught.value.log


def test_code_for_another_gpu_is_refused():
    arch = "sm_120" if torch.cuda.get_device_capability()[0] != 12 else "sm_80"
    with pytest.raises(RuntimeError, match=r"k: .*no kernel image"):
        jit.compile("__global__ void k() {}", arch=arch).k(grid=1, block=1)
    assert zeros(1).item() == 0


def test_scalars():
    source = """
        struct alignas(16) Pair { char a; double b; };
        __global__ void k(float a, long long b, __half c, __nv_bfloat16 d, Pair e, bool f,
                          double* out) {
          out[0] = a; out[1] = b; out[2] = (float)c; out[3] = (float)d; out[4] = e.b; out[5] = f;
        }"""
    out, pair = zeros(6, dtype=torch.float64), torch.tensor([0, 0.1], dtype=torch.float64)
    jit.compile(source).k(2.5, 2**33, 1.5, -3, pair.numpy(), True, out, grid=1, block=1)
    assert out.tolist() == [2.5, 2**33, 1.5, -3, 0.1, 1]


SHIFT = """
#include <cooperative_groups.h>
__global__ void ATTRIBUTE shift(int* out) {
  __shared__ int mine;
  auto cluster = cooperative_groups::this_cluster();
  mine = blockIdx.x;
  cluster.sync();
  const int next = (cluster.block_rank() + 1) % cluster.num_blocks();
  out[blockIdx.x] = *cluster.map_shared_rank(&mine, next);
  cluster.sync();
}"""


@pytest.mark.hopper
@pytest.mark.parametrize(("size", "is_fixed"), [(2, False), (8, False), (16, False), (4, True)])
def test_a_cluster_reads_its_neighbours_shared_memory(size, is_fixed):
    attribute = f"__cluster_dims__({size})" if is_fixed else ""
    shift = jit.compile(SHIFT.replace("ATTRIBUTE", attribute)).shift
    cluster = None if is_fixed else size
    for options in ({"grid": 48}, {"threads": 47}):
        out = zeros(49)
        shift(out, block=1, cluster=cluster, **options)
        assert out.tolist() == [i - i % size + (i + 1) % size for i in range(48)] + [0]
    with pytest.raises(RuntimeError, match=rf"a grid of whole clusters of \({size}, 1, 1\)"):
        shift(out, grid=47, block=1, cluster=cluster)
    if is_fixed:
        with pytest.raises(RuntimeError, match="its __cluster_dims__"):
            shift(out, grid=48, block=1, cluster=2)


def test_a_cooperative_reduction():
    source = """
        #include <cooperative_groups.h>
        __global__ void total(const int* x, int n, int* partials, int* totals) {
          auto grid = cooperative_groups::this_grid();
          for (int i = grid.thread_rank(); i < n; i += grid.size())
            atomicAdd(partials + blockIdx.x, x[i]);
          grid.sync();
          for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x)
            atomicAdd(totals + blockIdx.x, partials[i]);
        }"""
    total = jit.compile(source).total
    blocks = total.occupancy(256).resident_blocks
    x = torch.randint(100, (1_000_003,), dtype=torch.int32, device="cuda")
    partials, totals = zeros(2, blocks)
    total(x, len(x), partials, totals, grid=blocks, block=256, cooperative=True)
    assert totals.tolist() == [x.sum().item()] * blocks
    with pytest.raises(RuntimeError, match=f"a cooperative grid of at most {blocks} blocks"):
        total(x, len(x), partials, totals, grid=blocks + 1, block=256, cooperative=True)


@pytest.mark.hopper
@pytest.mark.parametrize("pdl", [False, True])
def test_pdl_starts_a_kernel_before_the_last_one_ends(pdl):
    source = """
        __global__ void first(volatile int* flags) {
          cudaTriggerProgrammaticLaunchCompletion();
          for (int i = 0; i < 200000 && !flags[0]; ++i) __nanosleep(1000);
          flags[1] = flags[0];
        }
        __global__ void second(volatile int* flags) {
          flags[0] = 1;
          cudaGridDependencySynchronize();
          flags[2] = flags[1] + 1;
        }"""
    module, flags = jit.compile(source), zeros(3)
    module.second(zeros(3), grid=1, block=1)
    module.first(flags, grid=1, block=1)
    module.second(flags, grid=1, block=1, pdl=pdl)
    assert flags.tolist() == ([1, 1, 2] if pdl else [1, 0, 1])


def test_eight_threads_with_different_shared_memory():
    source = """
        __global__ void last(int* out, int value) {
          extern __shared__ volatile int words[];
          __shared__ volatile int fixed[64];
          unsigned bytes;
          asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
          fixed[1] = value;
          words[bytes / 4 - 1] = bytes;
          *out = words[bytes / 4 - 1] + fixed[1];
        }"""
    last = jit.compile(source).last
    most = torch.cuda.get_device_properties().shared_memory_per_block_optin - 256
    sizes = [4, 1024, (48 << 10) - 256, 48 << 10, 50 << 10, 64 << 10, most - 1024, most]
    out = zeros(8, 500)
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(500):
                last(out[index, turn], turn, grid=1, block=1, shared_bytes=sizes[index])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    torch.cuda.synchronize()
    assert out.tolist() == [[size + turn for turn in range(500)] for size in sizes]
    with pytest.raises(RuntimeError, match=f"last: expected shared_bytes from 0 to {most}"):
        last(out, 0, grid=1, block=1, shared_bytes=most + 1)


def test_occupancy_and_threads():
    source = """
        __global__ __launch_bounds__(192) void shape(int* out) {
          atomicAdd(out, 1);
          out[1] = blockDim.x + 1000 * blockDim.y + 1000000 * gridDim.z;
        }"""
    shape, device = jit.compile(source).shape, torch.cuda.get_device_properties()
    best = shape.occupancy()
    assert best.block == best.best_block <= 192
    assert best.blocks_per_sm * best.block == device.max_threads_per_multi_processor
    assert best.resident_blocks == best.blocks_per_sm * device.multi_processor_count
    assert 0 < best.registers <= 32
    assert shape.occupancy(64, device.shared_memory_per_block_optin).blocks_per_sm == 1
    for options, expected in [
        ({"threads": 10 * best.block + 1}, [11 * best.block, 1_001_000 + best.block]),
        ({"threads": 65, "block": 32}, [96, 1_001_032]),
        ({"grid": (1, 2, 3), "block": [4, 5]}, [120, 3_005_004]),
        ({"threads": 0}, [0, 0]),
        ({"grid": (3, 0), "block": 1}, [0, 0]),
    ]:
        shape(out := zeros(2), **options)
        assert out.tolist() == expected
    for options, message in [
        ({"grid": 1, "block": 193}, "a block of 1 to 192 threads"),
        ({"grid": 1, "block": 0}, "a block of 1 to 192 threads"),
        ({"grid": (1, 65536), "block": 1}, "a grid of at most"),
        ({"threads": 2**50}, "`threads` from 0 to"),
        ({"threads": 8, "block": (2, 2)}, "a block and a cluster of one dimension"),
    ]:
        with pytest.raises(RuntimeError, match=f"shape: expected {message}"):
            shape(out, **options)


def test_a_first_launch_inside_a_capture():
    axpy = jit.compile(AXPY.replace("axpy", "unseen")).unseen
    x, out = torch.randn(2, 1000, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        axpy(x, 2, None, out, 1000, threads=1000, shared_bytes=60_000)
    del axpy
    x.normal_()
    out.fill_(torch.nan)
    graph.replay()
    assert torch.equal(out, 2 * x)


def take_all_memory():
    tensors, size = [], torch.cuda.mem_get_info()[1]
    while size >= 1 << 20:
        try:
            tensors.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size //= 2
    return tensors


@pytest.mark.alone
@pytest.mark.parametrize(
    ("need", "is_refused_first"),
    [("variable", False), ("variable", True), ("ptx", False), ("ptx", True), ("stack", True)],
)
def test_a_first_launch_on_a_full_gpu(need, is_refused_first):
    name = f"{need}_{is_refused_first}"  # Code that is loaded already would need no memory.
    table, array = "__device__ volatile int words[16 << 20];", "volatile int words[2048];"
    source = f"""
        {"" if need == "stack" else table}
        extern "C" __global__ void {name}(int* out, int i) {{
          {array if need == "stack" else ""}
          words[i] = 7;
          *out = words[i];
        }}"""

    def launch():
        if need == "ptx":
            module = jit.load_ptx(_C.compile(source, "k.cu", {}, ["-arch=compute_75"], []).ptx)
        else:
            module = jit.compile(source)
        module[name](out, 5, grid=1, block=1)

    out = zeros(1)
    held = take_all_memory()
    try:
        if is_refused_first:
            with pytest.raises(torch.OutOfMemoryError, match=f"({name}|load_ptx): .*out of memory"):
                launch()
    finally:
        held.clear()  # Into PyTorch's cache.
    launch()
    assert out.item() == 7


def test_strided_tensors_and_autograd():
    axpy = jit.compile(AXPY).axpy
    x, out = torch.randn(4, 8, device="cuda", requires_grad=True), zeros(4, 8, dtype=torch.float32)
    loss = (x * out).sum()
    axpy(jit.strided(x.t()), 1, None, out, 32, threads=32)
    assert torch.equal(out, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        axpy(x, 3, None, fresh := torch.empty_like(x), 32, threads=32)
    assert torch.equal(fresh, 3 * x)
