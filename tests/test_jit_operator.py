"""A run-time kernel as a PyTorch operator."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.jit_kernels import ADD_PTX, AXPY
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
