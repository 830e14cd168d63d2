"""linear under autograd, autocast, the compiler and PyTorch's other machinery."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.oracle import (
    ACTIVATIONS,
    assert_equal,
    in_float64,
    launched_kernels,
    nan_like,
    rounded_once,
    ternary,
)
from torch_ops import FixedGemm, linear, tuning


def leaves(device, dtype, m=(2, 3), n=4, k=5):
    shapes = {"x": (*m, k), "weight": (n, k), "bias": (n,), "residual": (*m, n)}
    return {
        name: torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
        for name, shape in shapes.items()
    }


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("absent", [(), ("bias",), ("residual",), ("bias", "residual")], ids=str)
def test_first_and_second_derivatives(device, activation, absent):
    tensors = {n: t for n, t in leaves(device, torch.float64).items() if n not in absent}

    def function(*values):
        return linear(**dict(zip(tensors, values, strict=True)), activation=activation)

    assert torch.autograd.gradcheck(function, tuple(tensors.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tuple(tensors.values()), fast_mode=True)


@pytest.mark.parametrize("name", ["x", "weight", "bias", "residual"])
@pytest.mark.parametrize(
    "options", [{}, {"activation": "relu"}, {"out_dtype": torch.float32}], ids=str
)
def test_each_gradient_alone_from_an_expanded_sum(device, dtype, name, options):
    draw = functools.partial(ternary, dtype=dtype, device=device)
    residual = draw(3, 4, 40, dtype=options.get("out_dtype", dtype))
    tensors = {"x": draw(3, 4, 64), "weight": draw(40, 64), "bias": draw(40), "residual": residual}
    leaf = tensors[name].requires_grad_()
    linear(**tensors, **options).sum().backward()
    assert_equal(leaf.grad, *torch.autograd.grad(in_float64(**tensors, **options).sum(), leaf))


@pytest.mark.parametrize(("m", "n", "k"), [((), 4, 5), ((0,), 4, 5), ((2,), 0, 5), ((2,), 4, 0)])
def test_gradients_of_vectors_and_of_empty_sizes(device, m, n, k):
    tensors = leaves(device, torch.float64, m, n, k)
    ours, expected = (
        torch.autograd.grad(function(**tensors, activation="silu").sum(), [*tensors.values()])
        for function in (linear, in_float64)
    )
    torch.testing.assert_close(ours, expected)


def test_writing_into_out_is_noticed_by_autograd(device):
    x, out = torch.ones(2, 2, device=device), torch.ones(2, 2, device=device)
    loss = (torch.ones_like(x, requires_grad=True) * out).sum()
    linear(x, x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    weight = torch.nn.Parameter(ternary(8, 16, device=device))
    with torch.inference_mode():
        x = ternary(4, 16, device=device)
        expected = rounded_once(x, weight)
        assert_equal(linear(x, weight), expected)
        assert_equal(linear(x, weight, out=nan_like(expected)), expected)


def test_autocast_gives_f_linears_dtype_and_fp32_gradients(device):
    tensors = leaves(device, torch.float32, n=16, k=32)
    del tensors["residual"]
    for low in (torch.bfloat16, torch.float16):
        with torch.autocast(device, low):
            result = linear(**tensors)
            assert result.dtype == F.linear(tensors["x"], tensors["weight"]).dtype == low
            assert linear(**tensors, out_dtype=torch.float32).dtype == torch.float32
            assert linear(**leaves(device, torch.float64)).dtype == torch.float64
        torch.testing.assert_close(
            result, rounded_once(**{n: t.to(low) for n, t in tensors.items()})
        )
        gradients = torch.autograd.grad(result.sum(), [*tensors.values()])
        assert {gradient.dtype for gradient in gradients} == {torch.float32}


def test_autocast_keeps_an_fp32_residual_stream(device):
    x, residual = torch.zeros(2, 8, device=device), torch.full((2, 2), 1001.5, device=device)
    with torch.autocast(device, torch.bfloat16):
        for stream in (residual, residual.half(), residual.bfloat16()):
            assert_equal(linear(x, x, residual=stream), F.linear(x, x) + stream)


def test_explain_follows_autocast(device):
    x = torch.ones(8, 512, device=device)
    with torch.autocast(device, torch.bfloat16):
        under_autocast = tuning.explain(x.bfloat16(), x), tuning.plans(x, x)
    x = x.bfloat16()
    assert under_autocast == (tuning.explain(x, x), tuning.plans(x, x))


@pytest.mark.parametrize(
    "options", [{}, {"activation": "gelu"}, {"batch_invariant": True}], ids=str
)
def test_opcheck(device, options):
    if (
        options.get("batch_invariant")
        and device == "cuda"
        and torch.cuda.get_device_capability() != (9, 0)
    ):
        pytest.skip("batch invariance needs a Hopper GPU")
    tensors = leaves(device, torch.float16, n=16, k=32)
    tensors["x"] = (
        tensors["x"].detach().transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    )
    ops = torch.ops.torch_ops
    results = [*torch.library.opcheck(ops.linear.default, (), tensors | options).values()]
    tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    out = torch.zeros_like(tensors["residual"])
    results += torch.library.opcheck(ops.linear_out.default, (out,), tensors | options).values()
    assert set(results) == {"SUCCESS"}


def test_one_graph_serves_every_m_and_the_kernel_is_still_chosen_by_m(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    weight, bias = ternary(1024, 256, device=device), ternary(1024, device=device)
    layer = torch.compile(
        lambda x: linear(x, weight, bias, activation="relu"), fullgraph=True, backend=counter
    )
    for m in (512, 2, 17, 4096):
        x = ternary(m, 256, device=device)
        if m == 512:
            torch._dynamo.mark_dynamic(x, 0)
        assert_equal(layer(x), rounded_once(x, weight, bias, activation="relu"))
        if device == "cuda":
            eager = functools.partial(linear, x, weight, bias, activation="relu")
            assert launched_kernels(functools.partial(layer, x)) == launched_kernels(eager)
    assert counter.frame_count == 1


def test_compiled_training_and_compiled_out(device):
    torch.compiler.reset()
    tensors = leaves(device, torch.float32)
    compiled = torch.compile(
        lambda t: linear(**t, activation="silu"), fullgraph=True, backend="aot_eager", dynamic=True
    )
    ours, expected = (
        torch.autograd.grad(result.sum(), [*tensors.values()])
        for result in (compiled(tensors), in_float64(**tensors, activation="silu"))
    )
    torch.testing.assert_close(ours, expected)

    A, B = ternary(64, 6, device=device).t(), ternary(16, 64, device=device)
    C = nan_like(ternary(6, 16, device=device))
    result = torch.compile(lambda: FixedGemm(16, 64, torch.bfloat16)(A, B, C), fullgraph=True)()
    assert result.data_ptr() == C.data_ptr()
    assert_equal(C, rounded_once(A, B))


def test_the_fast_path_leaves_subclasses_and_modes_their_say():
    seen = []

    class Subclass(torch.Tensor):
        pass

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    x = torch.ones(2, 2)
    assert type(linear(x.as_subclass(Subclass), x)) is Subclass
    with Mode():
        linear(x, x)
    assert seen == [torch.ops.torch_ops.linear.default]
