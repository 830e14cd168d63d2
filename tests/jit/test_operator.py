"""A run-time kernel as a PyTorch operator."""

import uuid

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.jit_kernels import ADD_PTX, AXPY
from tests.support.oracle import run_python
from torch_ops import jit
from torch_ops.jit._operator import define_operator

pytestmark = pytest.mark.cuda_build


def by_count(*arguments):
    return {"threads": arguments[-1]}


@pytest.fixture
def axpy(device):
    """On the CPU it has the kernel's schema, and PyTorch's arithmetic."""
    kernel = jit.compile(AXPY).axpy
    if device == "cuda":
        return kernel.as_op("jit_test::axpy", launch=by_count)

    def on_cpu(x, a, y, out, n, threads):
        assert threads == n
        out.copy_(a * x + (0 if y is None else y))

    return define_operator("jit_test::axpy", kernel.parameters, on_cpu, by_count)


def test_the_schema_follows_the_constness(axpy):
    assert str(axpy.default._schema) == (
        "jit_test::axpy(Tensor? in_, float a, Tensor? y, Tensor(a3!)? out, SymInt n) -> ()"
    )
    assert axpy is torch.ops.jit_test.axpy


def test_opcheck(axpy, device):
    x, y, out = (torch.randn(50, device=device) for _ in range(3))
    for arguments in [(x, 2.0, y, out, 50), (x, 0.5, None, out, 50)]:
        torch.library.opcheck(axpy, arguments)


def test_it_compiles_into_one_graph_for_all_sizes(axpy, device):
    def twice(x):
        out = torch.empty_like(x)
        axpy(x + 1, 2.0, None, out, x.numel())
        axpy(x, 4.0, out, out, x.numel())
        return out - 2

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(twice, backend=counter, fullgraph=True, dynamic=True)
    for size in (5, 1000, 77):
        x = torch.randint(9, (size,), device=device).float()
        assert torch.equal(compiled(x), 6 * x)
    assert counter.frame_count == 1


def define_increment(parameters, device):
    """Under one name, the operator that sets its written argument to the other plus one."""
    target, source = ("b", "a") if parameters.startswith("const") else ("a", "b")
    kernel = jit.compile(f"__global__ void k({parameters}) {{ *{target} = *{source} + 1; }}").k
    if device == "cuda":
        return kernel.as_op("jit_test::increment", launch={"threads": 1, "block": 1})

    def on_cpu(a, b):
        tensors = {"a": a, "b": b}
        tensors[target].copy_(tensors[source] + 1)

    return define_operator("jit_test::increment", kernel.parameters, on_cpu, {})


def caller_of(increment):
    def call(x):
        a, b = 2 * x, 10 * x
        increment(a, b)
        return torch.cat([a, b, x])

    return call


INCREMENTS = {"const float* a, float* b": [2, 3, 1], "float* a, const float* b": [11, 10, 1]}


def test_a_replaced_operator_is_compiled_anew(device):
    x, callers = torch.ones(1, device=device), []
    for parameters, expected in INCREMENTS.items():
        callers.append(torch.compile(caller_of(define_increment(parameters, device))))
        assert [call(x).tolist() for call in callers] == [expected] * len(callers)


def test_a_handle_of_a_replaced_operator_calls_the_new_one(device):
    first, second = INCREMENTS
    old = define_increment(first, device)
    handles = old, old.default
    new = define_increment(second, device)
    for handle in handles:
        result = caller_of(handle)(torch.ones(1, device=device))
        assert result.tolist() == INCREMENTS[second]
    assert handles[1]._schema == new.default._schema


def test_a_later_process_reuses_only_the_graphs_of_its_own_signature():
    script = """
import sys, torch
from torch._dynamo.utils import counters
from tests.jit.test_operator import caller_of, define_increment
import torch._inductor.config as config
config.cpp_cache_precompile_headers = False  # It would not pay for one kernel.
call = torch.compile(caller_of(define_increment(sys.argv[1], "cpu")))
print(call(torch.ones(1)).int().tolist(), counters["aot_autograd"]["autograd_cache_hit"])
"""
    (first, second), unseen = INCREMENTS, uuid.uuid4().hex
    for parameters, hits in [(first, 0), (second, 0), (first, 1)]:
        result = run_python("-c", script, parameters, TORCH_COMPILE_CACHE_KEY_TAG=unseen)
        assert result.stdout.strip() == f"{INCREMENTS[parameters]} {hits}"


@pytest.mark.gpu
def test_a_replaced_kernel_leaves_no_cuda_graph_behind():
    def define(value):
        kernel = jit.compile(f"__global__ void k(float* x) {{ *x += {value}; }}").k
        return kernel.as_op("jit_test::shift", launch={"grid": 1, "block": 1})

    shift = define(0)

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def call(x):
        shift(out := 2 * x)
        return out

    for value in (1, 5):
        define(value)
        assert [call(torch.ones(1, device="cuda")).item() for _ in range(4)] == [2 + value] * 4


@pytest.mark.gpu
def test_cuda_graphs():
    axpy = jit.compile(AXPY).axpy.as_op("jit_test::fixed", launch={"grid": 4, "block": 32})

    def triple(x):
        axpy(x, 3.0, None, out := torch.empty_like(x), 100)
        return out

    x = torch.randn(100, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = triple(x)
    compiled = torch.compile(triple, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x.normal_()
        graph.replay()
        assert torch.equal(out, 3 * x)
        assert torch.equal(compiled(x), 3 * x)


def test_the_operator_keeps_the_kernels_checks():
    axpy = jit.compile(AXPY).axpy.as_op("jit_test::checked", launch=by_count)
    with pytest.raises(TypeError, match=r"\(const float\* in\) expects a tensor of float32"):
        axpy(torch.zeros(3).half(), 1.0, None, None, 3)


def test_tracing_refuses_to_lose_a_gradient(axpy, device):
    def overwrite(x):
        axpy(x.detach(), 2.0, None, y := x + 1, 4)
        return y

    compiled = torch.compile(overwrite, backend="aot_eager", fullgraph=True)
    x = torch.ones(4, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="is written, but its tensor requires grad"):
        compiled(x)
    with torch.no_grad():
        assert compiled(x).tolist() == [2] * 4


def test_what_cannot_be_an_operator():
    module = jit.compile(
        f"{AXPY} __global__ void reads(const int*) {{}} __global__ void v(int2 v) {{}}"
    )
    for kernel, name, error, message in [
        (module.axpy, "axpy", ValueError, "a name like 'mylib::add'"),
        (module.axpy, "aten::add", ValueError, "another operator aten::add"),
        (module.reads, "jit_test::bad", TypeError, "a pointer that is not const"),
        (module.v, "jit_test::bad", TypeError, "only pointers and numbers, got `int2 v`"),
        (jit.load_ptx(ADD_PTX).add, "jit_test::bad", TypeError, "Give load_ptx a signature"),
    ]:
        with pytest.raises(error, match=message):
            kernel.as_op(name, launch=by_count)
