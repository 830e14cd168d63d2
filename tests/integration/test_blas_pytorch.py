"""gemm and the level-1 ops under autograd, autocast, the compiler, streams and graphs."""

import threading

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.oracle import assert_equal, our_calls, run_python, ternary
from torch_ops import dot, gemm, linear, saxpy, saxpy_, scale, scale_

ops = torch.ops.torch_ops


def after(write):
    """An in-place form as a function: it writes part of a copy, through a view."""

    def function(x, y, a):
        copy = y * 1
        write(copy[1:], x[1:], a)
        return copy

    return function


def pair_in_place(ours, pytorchs):
    return after(ours), after(pytorchs)


# Ours and PyTorch's, of two matrices of one shape and a 0-dim tensor.
FORMS = {
    "scale": (lambda x, y, a: scale(x.t(), -2), lambda x, y, a: x.t() * -2),
    "scale by a tensor": (lambda x, y, a: scale(x, a.view(1)), lambda x, y, a: x * a),
    "saxpy": (lambda x, y, a: saxpy(y, 0.5, x), lambda x, y, a: y + 0.5 * x),
    "saxpy by a tensor": (lambda x, y, a: saxpy(y, a, x), lambda x, y, a: y + a * x),
    "scale_": pair_in_place(lambda y, x, a: scale_(y, 3), lambda y, x, a: y.mul_(3)),
    "scale_ by a tensor": pair_in_place(lambda y, x, a: scale_(y, a), lambda y, x, a: y.mul_(a)),
    "saxpy_": pair_in_place(lambda y, x, a: saxpy_(y, 3, x), lambda y, x, a: y.add_(x, alpha=3)),
    "saxpy_ by a tensor": pair_in_place(
        lambda y, x, a: saxpy_(y, a, x), lambda y, x, a: y.add_(a * x)
    ),
    "saxpy_ of itself": pair_in_place(
        lambda y, x, a: saxpy_(y, a, y), lambda y, x, a: y.mul_(a + 1)
    ),
    "saxpy_ within one tensor": pair_in_place(
        lambda y, x, a: saxpy_(y[1:], y[0, 0], y[:-1]),
        lambda y, x, a: y[1:].add_(y[0, 0].clone() * y[:-1].clone()),
    ),
    "dot": (
        lambda x, y, a: dot(x.flatten(), y.flatten()),
        lambda x, y, a: torch.dot(x.flatten(), y.flatten()),
    ),
    "gemm": (lambda x, y, a: gemm(x.t(), y), lambda x, y, a: x.t() @ y),
    "gemm with c": (
        lambda x, y, a: gemm(x.t(), y, x[0], alpha=2, beta=-3),
        lambda x, y, a: 2 * x.t() @ y - 3 * x[0],
    ),
    "gemm with a shared b": (
        lambda x, y, a: gemm(x[:, None], y[:2].t(), a),
        lambda x, y, a: x[:, None] @ y[:2].t() + a,
    ),
    "gemm with broadcast batches": (
        lambda x, y, a: gemm(x[:2, None, None], y[..., None], alpha=0.5),
        lambda x, y, a: 0.5 * x[:2, None, None] @ y[..., None],
    ),
}
every_form = pytest.mark.parametrize(("ours", "pytorchs"), FORMS.values(), ids=FORMS)


def inputs(device, rows=3, columns=4, dtype=torch.float64, requires_grad=False):
    x, y = (ternary(rows, columns, dtype=dtype, device=device) for _ in range(2))
    return [each.requires_grad_(requires_grad) for each in (x, y, x.new_tensor(2))]


def all_forms(which):
    return lambda *operands: [pair[which](*operands) for pair in FORMS.values()]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@every_form
def test_derivatives_of_every_kind(device, ours, pytorchs):
    operands = inputs(device, requires_grad=True)
    assert_equal(ours(*operands), pytorchs(*operands))
    assert torch.autograd.gradcheck(ours, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, operands, fast_mode=True)
    jacobians = [torch.func.jacrev(f, (0, 1, 2))(*operands) for f in (ours, pytorchs)]
    assert_equal(*jacobians)


@every_form
def test_each_gradient_alone_in_16_bits(device, ours, pytorchs):
    for index in range(3):
        operands = inputs(device, dtype=torch.bfloat16)
        leaf = operands[index].requires_grad_()
        results = [function(*operands) for function in (ours, pytorchs)]
        assert results[0].requires_grad == results[1].requires_grad
        if results[0].requires_grad:
            assert_equal(*(torch.autograd.grad(each.sum(), leaf) for each in results))


def test_gradients_take_their_inputs_type_and_device(device):
    x = torch.full([1000], 100, device=device, dtype=torch.float16, requires_grad=True)
    a = torch.tensor(2.0, requires_grad=True)
    scale(x, a).sum().backward()
    assert_equal(a.grad, torch.tensor(1e5))
    (grad,) = torch.autograd.grad(dot(x, x.detach(), out_dtype=torch.float32), x)
    assert_equal(grad, x.detach())


WRITERS = {
    "scale_": lambda y, x: scale_(y, 2),
    "saxpy_": lambda y, x: saxpy_(y, x[0, 0], x),
    "gemm": lambda y, x: gemm(x, x, out=y),
    "linear": lambda y, x: linear(x, x, out=y),
}


@pytest.mark.parametrize("name", WRITERS)
def test_writing_follows_pytorchs_rules(device, name):
    write, x = WRITERS[name], torch.ones(2, 2, device=device)
    leaf = x.clone().requires_grad_()
    with pytest.raises(RuntimeError, match=r"leaf Variable|out= does not support"):
        write(leaf, x)
    assert leaf.eq(1).all()

    saved = leaf.exp()
    with torch.no_grad():
        write(saved, x)
        assert write(leaf, x).eq(2).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()

    with torch.inference_mode():
        frozen = write(x.clone(), x)
    with pytest.raises(RuntimeError, match=f"{name}: .* is an inference tensor"):
        write(frozen, x)
    assert frozen.eq(2).all()

    stored = -x
    assert write(torch._neg_view(stored), torch._neg_view(-x)).eq(2).all()
    assert stored.eq(-2).all()


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_autocast(device, low):
    x, y, _ = inputs(device, 4, 4, torch.float32, requires_grad=True)
    with torch.autocast(device, low):
        product = gemm(x, y, x)
        assert_equal(product, torch.addmm(x, x, y))
        assert_equal(scale(product, 2), product * 2)
        assert_equal(saxpy(product, 2, x), product + 2 * x)
        assert_equal(saxpy_(x.clone(), 2, product), x + 2 * product)
        assert_equal(dot(x[0], product[0]), (x[0] * product[0]).sum())
        assert gemm(x.detach(), y.detach(), out=torch.empty_like(x)).dtype == torch.float32
    product.sum().backward()
    assert_equal(x.grad, (1 + y.detach().sum(1)).expand(4, 4))


def test_opcheck(device):
    for requires_grad in (True, False):
        x, y, a = inputs(device, 4, 4, torch.float32, requires_grad)
        calls = [
            (ops.scale.default, x.t(), 2),
            (ops.scale.Tensor, x, a),
            (ops.saxpy.default, y, 0.5, x),
            (ops.saxpy.Tensor, y.t(), a, x),
            (ops.dot.default, x[0], y[1]),
            (ops.gemm.default, x, y[None], y[0], 2, 0.5),
        ]
        writers = [
            (ops.scale_.default, x, 2),
            (ops.scale_.Tensor, x, a),
            (ops.saxpy_.default, y, 0.5, x),
            (ops.saxpy_.Tensor, y, a, x),
            (ops.gemm_out.default, torch.ones_like(x), x, y, None, 2),
        ]
        for op, *arguments in calls if requires_grad else writers:
            leaves = [
                each.detach().requires_grad_(requires_grad) if torch.is_tensor(each) else each
                for each in arguments
            ]
            assert set(torch.library.opcheck(op, tuple(leaves)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("requires_grad", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_size(device, requires_grad):
    compiled = torch.compile(all_forms(0), fullgraph=True, dynamic=True)
    for rows in (5, 17, 64):
        operands = inputs(device, rows, 8, torch.float32, requires_grad)
        results, expected = compiled(*operands), all_forms(1)(*operands)
        assert_equal(results, expected)
        if requires_grad:
            losses = (sum(each.sum() for each in group) for group in (results, expected))
            assert_equal(*(torch.autograd.grad(loss, operands) for loss in losses))
    assert {"gemm", "dot", "scale", "saxpy"} <= our_calls(lambda: compiled(*operands)).keys()


def test_compiled_results_keep_eagers_strides_and_writes(device):
    def function(x, y, c):
        saxpy_(y, x.shape[0], x)
        gemm(x, y.t(), c, alpha=1 / np.sqrt(4), beta=2, out=c)
        return scale(x.t(), 2), scale(x[:, ::2].t(), 0.5)

    eager = [*inputs(device, 5, 8, torch.bfloat16)[:2], ternary(5, 5, device=device)]
    copies = [each.clone() for each in eager]
    results = torch.compile(function, fullgraph=True, dynamic=True)(*copies)
    torch.testing.assert_close(results, function(*eager), rtol=0, atol=0, check_stride=True)
    assert_equal(copies, eager)


def test_the_flop_count_is_matmuls(device):
    a, b = torch.ones(2, 1, 3, 4, device=device), torch.ones(5, 4, 6, device=device)
    counts = []
    for function in (torch.matmul, gemm, lambda a, b: gemm(a, b, out=a.new_empty(2, 5, 3, 6))):
        with FlopCounterMode(display=False) as counter:
            function(a, b)
        counts.append(counter.get_total_flops())
    assert counts == [2 * 10 * 3 * 4 * 6] * 3


@pytest.mark.gpu
def test_a_replay_sees_new_inputs_and_keeps_its_workspace():
    operands = inputs("cuda", 523, 136, torch.float32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = all_forms(0)(*operands)
    for a in (3, -1):
        all_forms(0)(*inputs("cuda", 2000, 520, torch.float32))
        torch.cuda.empty_cache()
        bystanders = [torch.ones(256, device="cuda") for _ in range(200)]
        for each, new in zip(operands, inputs("cuda", 523, 136), strict=True):
            each.copy_(new)
        operands[2].fill_(a)
        for each in results:
            each.fill_(torch.nan)
        graph.replay()
        assert_equal(results, all_forms(1)(*operands))
        assert torch.cat(bystanders).eq(1).all()


@pytest.mark.gpu
def test_the_very_first_calls_may_be_captured():
    script = """
import torch, torch_ops
x = torch.ones(2, 256, 256, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = torch_ops.gemm(x, torch_ops.scale(x, 2), alpha=0.5)
    z = torch_ops.dot(x.view(-1), y.view(-1))
graph.replay()
assert z.item() == 2**25
"""
    run_python("-c", script)


@pytest.mark.gpu
def test_nothing_synchronises(any_dtype):
    operands = inputs("cuda", 523, 135, any_dtype)
    all_forms(0)(*operands)
    torch.cuda._sleep(1_000_000_000)
    all_forms(0)(*operands)
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2**12, 2**16, 2**22])
def test_a_chain_never_reads_early(size):
    """Each kernel starts before the last has ended, and takes all its operands from it."""
    x, y = torch.zeros(2, size, device="cuda", dtype=torch.float64)
    ones = torch.ones_like(x)

    def step():
        saxpy_(x, 1, ones)
        mean = scale(dot(x, ones), 1 / size)
        saxpy_(y, mean, x)
        scale_(y[::2], -1)
        scale_(y[::2], -1)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(100):
            step()
    graph.replay()
    for _ in range(100):
        step()
    assert y.eq(sum(i * i for i in range(201))).all()


@pytest.mark.gpu
def test_threads_on_their_own_streams_share_nothing():
    vectors = torch.randn(4, 2**20, device="cuda")
    expected = [dot(x, x) for x in vectors]
    torch.cuda.synchronize()
    results = {}

    def work(index):
        first = scale(vectors[index], 1)  # The thread's first CUDA call.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            results[index] = torch.stack([dot(first, first) for _ in range(2000)]).cpu()

    threads = [threading.Thread(target=work, args=[index]) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, right in enumerate(expected):
        assert results[index].eq(right.item()).all()
