"""The sparse products under autograd, autocast, the compiler, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.oracle import assert_equal, our_calls, run_python
from tests.support.sparse_oracle import BACKENDS, DTYPES, dense, load, to_numpy
from torch_ops.sparse import CsrMatrix, spmm, spmv

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

VIEWS = {"plain": lambda a: a, "T": lambda a: a.T, "H": lambda a: a.H, "conj": lambda a: a.H.T}
on_both_back_ends = pytest.mark.parametrize("backend", ["auto", "cusparse"])


def small(values):
    crow, col = (
        torch.tensor(each, device=values.device) for each in ([0, 3, 3, 5], [2, 0, 3, 1, 3])
    )
    return CsrMatrix(crow, col, values, (3, 4))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("where", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("width", [(), (3,)], ids=str)
def test_gradcheck(where, dtype, view, width):
    device, backend = where
    alpha, beta = (1 - 2j, 0.5 + 1j) if dtype.is_complex else (-2, 0.5)

    def product(values, x, y):
        a = VIEWS[view](small(values))
        return (spmm if width else spmv)(a, x, y, alpha=alpha, beta=beta, backend=backend)

    rows, columns = (4, 3) if view in "TH" else (3, 4)
    shapes = [(5,), (columns, *width), (rows, *width)]
    values, x, y = (torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s in shapes)
    assert torch.autograd.gradcheck(product, (values, x, y), fast_mode=True)
    assert torch.autograd.gradgradcheck(
        lambda *dense: product(values.detach(), *dense), (x, y), fast_mode=True
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 5, 200])
def test_gradients_over_many_tiles(device, dtype, width):
    a, reference = load("power law", getattr(torch, dtype), device, repeats=True)
    values = torch.from_numpy(reference.data).to(a.device, a.dtype).requires_grad_()
    x, grad = dense((a.shape[1], width), a).requires_grad_(), dense((a.shape[0], width), a)
    (a.update_values_(values) @ x).backward(grad)
    rows = np.repeat(np.arange(a.shape[0]), np.diff(reference.indptr))
    of_values = (to_numpy(grad)[rows] * to_numpy(x).conj()[reference.indices]).sum(1)
    for leaf, exact in ((values, of_values), (x, reference.T.conj() @ to_numpy(grad))):
        assert_equal(leaf.grad, torch.from_numpy(exact).to(leaf))


@pytest.mark.parametrize("shape", [(), (2,), (3, 1), (1, 2)], ids=str)
def test_a_broadcast_y_gets_the_summed_gradient(device, shape):
    a, x = small(torch.ones(5, device=device)), torch.ones(4, 2, device=device)
    y = torch.ones(shape, device=device, requires_grad=True)
    compiled = torch.compile(spmm, fullgraph=True, dynamic=True, backend="aot_eager")
    for multiply in (spmm, compiled):
        (grad,) = torch.autograd.grad(multiply(a, x, y, beta=2).sum(), y)
        assert_equal(grad, torch.full_like(y, 12 / y.numel()))


def test_gradients_go_to_the_values_last_given(device):
    first, second = (torch.ones(5, device=device, requires_grad=True) for _ in range(2))
    x = torch.arange(4.0, device=device)
    with torch.inference_mode():
        a = small(first).prepare(transpose=True)
    for _ in range(2):
        (a @ x).sum().backward()
    stale = a @ x.clone().requires_grad_()
    with torch.no_grad():
        a.update_values_(second)
    (a.T @ x[:3]).sum().backward()
    assert first.grad.tolist() == [4, 0, 6, 2, 6]
    assert second.grad.tolist() == [0, 0, 0, 2, 2]
    assert not (a.update_values_(first.detach()) @ x).requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.sum().backward()


def test_a_torch_csr_tensor_gets_a_sparse_gradient(device):
    a = torch.tensor([[0.0, 2], [3, 4]], device=device).to_sparse_csr().requires_grad_()
    spmv(a, torch.tensor([5.0, 7], device=device)).sum().backward()
    assert a.grad.values().tolist() == [7, 5, 7]


def test_missing_derivatives_raise(device):
    values, x = (torch.ones(size, device=device, requires_grad=True) for size in (5, 4))
    (grad,) = torch.autograd.grad((small(values) @ x).sum(), values, create_graph=True)
    with pytest.raises(RuntimeError, match="sampled_product is not implemented"):
        grad.sum().backward()
    a = small(values.detach()).prepare(transpose=True)
    with pytest.raises(RuntimeError, match="spmv: there are no forward-mode"):
        torch.func.jvp(lambda x: a @ x, (x,), (x,))


@pytest.mark.gpu
def test_the_values_gradient_is_not_dense():
    n, entries = 200_000, 10**6
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    values, x = (torch.randn(size, device="cuda", requires_grad=True) for size in (entries, n))
    columns = torch.randint(n, [entries], device="cuda")
    (
        CsrMatrix(torch.arange(n + 1, device="cuda") * 5, columns, values, (n, n)) @ x
    ).sum().backward()
    assert_equal(values.grad, x.detach()[columns])
    assert torch.cuda.max_memory_allocated() - before < 200e6


def test_autocast_gives_the_dense_side_the_matrixs_dtype(device):
    a = small(torch.arange(5.0, device=device))
    weight = torch.eye(4, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        result = a @ (weight @ weight)
    assert_equal(result, a @ weight)
    result.sum().backward()
    assert weight.grad.dtype == torch.float32


def test_opcheck(device):
    ops = torch.ops.torch_ops
    storage = small(torch.randn(5, device=device)).prepare(transpose=True)._storage
    for name, width in (("spmv", ()), ("spmm", (2,))):
        x, y = (torch.randn(side, *width, device=device) for side in (4, 3))
        rest = (storage.pattern, 3, 4, storage.traits, *storage.transpose, False, False, "auto")
        leaves = [each.clone().requires_grad_() for each in (x, y, storage.values)]
        for op, arguments in [
            (getattr(ops, name), (*leaves[:2], 2, 0.5, leaves[2], *rest)),
            (getattr(ops, f"{name}_out"), (y, x, None, 2, 1, storage.values, *rest)),
        ]:
            assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
    report = torch.library.opcheck(ops.sampled_product.default, (y, x, storage.pattern, 5))
    assert set(report.values()) == {"SUCCESS"}


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_width_and_update(device):
    a = load("power law", torch.float32, device)[0].prepare(transpose=True)

    def function(x):
        hidden = spmm(a, x).relu()
        return spmm(a.T, hidden, x, alpha=2, beta=-1), spmv(a.H, hidden[:, 0])

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for width in (4, 9):
        values, x = (dense(s, a).requires_grad_() for s in [(a.nnz,), (a.shape[1], width)])
        a.update_values_(values)
        results = [each(x) for each in (compiled, function)]
        assert_equal(*results)
        assert_equal(*(torch.autograd.grad(y.sum() + z.sum(), (values, x)) for y, z in results))
    assert our_calls(lambda: compiled(x)) == {"spmm": 2, "spmv": 1}


def test_the_compiled_operator_keeps_its_sides_apart(device):
    a = load("even rows", torch.float32, device)[0].prepare(transpose=True)
    x = dense((700,), a)
    compiled = torch.compile(lambda: (a @ x, x @ a), backend="eager")
    assert_equal(compiled(), (spmv(a, x), spmv(a.T, x)))


def test_compiled_code_may_prepare_update_and_write(device):
    a = small(torch.ones(5, device=device))

    def function(values, x, y):
        return spmv(a.update_values_(values).T, x, y, out=y) + 1

    values, x, y = (torch.arange(float(size), device=device) for size in (5, 3, 4))
    assert torch.compile(function, backend="aot_eager")(values, x, y).tolist() == [1, 8, 3, 12]
    assert y.tolist() == [0, 7, 2, 11]


@pytest.mark.gpu
@on_both_back_ends
@pytest.mark.parametrize("warm", ["not at all", "on another stream", "on its stream"])
def test_a_replay_sees_new_values_and_inputs(backend, warm):
    a, reference = load("power law", torch.float32, "cuda")
    a.prepare(transpose=True)
    values, x = dense((a.nnz,), a), dense((a.shape[1], 8), a)

    def step():
        a.update_values_(values)
        return spmm(a, x, backend=backend), spmv(a.T, x[: a.shape[0], 0], backend=backend)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    if warm != "not at all":
        with torch.cuda.stream(stream if warm == "on its stream" else None):
            step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    for _ in range(2):
        spmm(a, dense((a.shape[1], 64), a), backend=backend)
        torch.cuda.empty_cache()
        bystanders = [torch.ones(4096, device="cuda") for _ in range(100)]
        reference.data = to_numpy(values.copy_(dense(values.shape, a)))
        dense_x = to_numpy(x.copy_(dense(x.shape, a)))
        for each in results:
            each.fill_(torch.nan)
        graph.replay()
        np.testing.assert_array_equal(to_numpy(results[0]), reference @ dense_x)
        np.testing.assert_array_equal(to_numpy(results[1]), reference.T @ dense_x[: a.shape[0], 0])
        assert torch.cat(bystanders).eq(1).all()


def with_columns(columns):
    """All are alike to the compiler, so one graph serves them."""
    crow, col = (torch.tensor(each, device="cuda") for each in ([0, 3, 3, 5], columns))
    values = torch.arange(1.0, 6, device="cuda")
    return CsrMatrix(crow, col, values, (3, 4)).prepare(transpose=True)


@pytest.mark.gpu
@on_both_back_ends
@pytest.mark.parametrize("is_static", [False, True], ids=["copied in", "static"])
def test_reduce_overhead_serves_one_matrix_after_another(backend, is_static):
    def function(a, x):
        hidden = spmm(a, x, backend=backend)
        return spmv(a.T, hidden[:, 0], backend=backend)

    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for columns in ([2, 0, 3, 1, 3], [1, 0, 2, 3, 0], [3, 1, 2, 0, 2]):
        a = with_columns(columns)
        if is_static:
            for pattern in (a._storage.pattern, a._storage.transpose.pattern):
                torch._dynamo.mark_static_address(pattern, guard=False)
        for _ in range(4):  # It warms up, records, and then replays.
            torch.compiler.cudagraph_mark_step_begin()
            x = dense((4, 2), a).requires_grad_()
            result, expected = compiled(a, x), spmv(a.T, spmm(a, x)[:, 0])
            assert_equal(result, expected)
            assert_equal(*(torch.autograd.grad(each.sum(), x) for each in (result, expected)))
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


@pytest.mark.gpu
def test_a_graph_keeps_cusparses_memory_after_the_matrix_is_gone():
    a, x = with_columns([2, 0, 3, 1, 3]), torch.arange(4.0, device="cuda")
    values = a._storage.values
    expected = spmv(a, x, backend="cusparse")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = spmv(a, x, backend="cusparse")
    del a
    bystanders = [torch.zeros_like(values) for _ in range(100)]
    graph.replay()
    assert_equal(result, expected)
    assert not torch.cat(bystanders).any()


@pytest.mark.gpu
def test_what_would_synchronise_is_refused_inside_a_capture():
    x = torch.ones(5, device="cuda")
    a, indices = small(x), x.long()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match=r"Call prepare\(transpose=True\) before"):
            a.T @ x[:3]
        with pytest.raises(RuntimeError, match="before the capture"):
            CsrMatrix(indices, indices, x, (4, 4))
        result = a @ x[:4]
    graph.replay()
    assert result.tolist() == [3, 0, 2]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        a.update_values_(x)
    with pytest.raises(RuntimeError, match="before capturing update_values_"):
        a.T @ x[:3]


def test_export_needs_a_prepared_matrix(device):
    a, x = small(torch.arange(5.0, device=device)), torch.ones(3, device=device)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return spmv(a.T, x)

    with pytest.raises(RuntimeError, match=r"before torch\.export"):
        torch.export.export(Layer(), (x,))
    with pytest.raises(RuntimeError, match=r"before torch\.func"):
        torch.func.grad(lambda x: spmv(a.T, x).sum())(x)
    expected = a.T @ x
    assert_equal(torch.export.export(Layer(), (x,)).module()(x), expected)


@pytest.mark.gpu
@on_both_back_ends
def test_threads_on_their_own_streams_share_one_matrix(backend):
    a, reference = load("power law", torch.float32, "cuda")
    inputs = [dense((a.shape[0],), a) for _ in range(4)]
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return to_numpy(torch.stack([spmv(a.T, x, backend=backend) for _ in range(500)]))

    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert (results == reference.T @ to_numpy(x)).all()


@pytest.mark.gpu
def test_the_process_has_one_cusparse():
    script = """
import re, torch, torch_ops
a = torch.eye(3, device="cuda").to_sparse_csr()
x = torch.ones(3, device="cuda")
assert torch.equal(torch_ops.sparse.spmv(a, x, backend="cusparse"), a @ x)
assert len(set(re.findall(r"\\S*libcusparse\\.so\\S*", open("/proc/self/maps").read()))) == 1
"""
    run_python("-c", script)
