import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.norm_oracle import assert_rms_norm_right, rms_norm_in_float64
from tests.support.oracle import assert_equal, launched_kernels, our_calls, poison, shifted
from torch_ops import rms_norm

WIDTHS = [1, 2, 7, 8, 63, 64, 96, 128, 255, 256, 257, 896, 1024, 1152, 2048, 2880, 4096, 4097]
LONG_WIDTHS = [5120, 8192, 8200, 16_384, 16_392, 32_768, 70_001, 131_080]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def operands(*shape, dtype=torch.bfloat16, device="cuda"):
    """x, a weight and a residual."""
    return [torch.randn(each, dtype=dtype, device=device) for each in (shape, shape[-1:], shape)]


@pytest.mark.parametrize("rows", [1, 5, 300])
def test_widths_and_options(device, any_dtype, rows):
    for width in WIDTHS + LONG_WIDTHS:
        if device == "cpu" and rows * width > 200_000:
            continue
        x, weight, residual = operands(rows, width, dtype=any_dtype, device=device)
        poison([x])
        assert_rms_norm_right(x, weight, 0.1, weight_offset=1.0, residual=residual)
        assert_rms_norm_right(x, weight)
        assert_rms_norm_right(x, None, None, weight_offset=3.0)


@pytest.mark.parametrize("width", [7, 128, 1000, 4096, 4099, 20_000])
def test_every_column_counts_once(device, dtype, width):
    """Each row has one element that is not 0."""
    columns = torch.arange(width, device=device)
    if device == "cpu" or width > 5000:
        columns = torch.cat([columns[:20], columns[::61], columns[-20:]])
    assert_rms_norm_right(F.one_hot(columns, width).to(dtype), None, 1e-9)


def test_it_is_pytorchs_rms_norm(device, any_dtype):
    x, weight, _ = operands(3, 4, 64, dtype=any_dtype, device=device)
    for size, eps in itertools.product([1, 1e-4, 1e-8], [None, 1e-6]):
        expected = F.rms_norm(x * size, [64], weight, eps)
        torch.testing.assert_close(rms_norm(x * size, weight, eps), expected)


def test_the_ends_of_float16(device):
    x, weight, _ = operands(4, 4096, dtype=torch.float16, device=device)
    assert_rms_norm_right(x.sign() * 60_000, weight)
    assert_rms_norm_right(x * 2**-20, weight * 2**-12, 0.0, weight_offset=1.0)


def test_zeros_and_nan_stay_in_their_rows(device):
    x, weight, _ = operands(9, 128, device=device)
    expected = rms_norm(x, weight, 1e-6)
    x[2], x[5, 77] = 0, torch.nan
    expected[2], expected[5] = 0, torch.nan
    assert_equal(rms_norm(x, weight, 1e-6), expected)


def test_a_weight_of_another_dtype(device, any_dtype):
    x, _, residual = operands(5, 1000, dtype=any_dtype, device=device)
    for weight_dtype in FLOATS:
        weight = torch.randn(1000, dtype=weight_dtype, device=device)
        assert_rms_norm_right(x, weight, weight_offset=1.0, residual=residual)


def layouts(tensor):
    yield shifted(tensor)
    yield tensor.repeat_interleave(2, -1)[..., ::2]
    for padding in (1, 8):
        yield F.pad(tensor, (0, padding), value=torch.nan)[..., :-padding]
    if tensor.dim() > 1:
        yield tensor.mT.contiguous().mT
        yield tensor.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.parametrize("width", [35, 128, 4096])
def test_layouts_do_not_change_the_bits(device, any_dtype, width):
    given = operands(3, 5, width, dtype=any_dtype, device=device)
    expected = rms_norm(*given[:2], 1e-6, residual=given[2])
    for index in range(3):
        for number, other in enumerate(layouts(given[index])):
            x, weight, residual = [*given[:index], other, *given[index + 1 :]]
            result = rms_norm(x, weight, 1e-6, residual=residual)
            assert result.is_contiguous()
            assert_equal(result, expected, f"operand {index}, layout {number}")
    x, weight, residual = (each[:1].expand_as(each) for each in given)
    assert_rms_norm_right(x, weight, residual=residual)


@pytest.mark.parametrize("width", [64, 128, 1001, 4096, 40_000])
def test_a_rows_bits_do_not_depend_on_the_batch(device, any_dtype, width):
    rows = min(3000, (4 * 10**7 if device == "cuda" else 10**6) // width)
    x, weight, _ = operands(rows, width, dtype=any_dtype, device=device)
    whole = rms_norm(x, weight, 1e-6)
    for part in (0, rows - 1, slice(3, 5), slice(7, 24), slice(1, 200)):
        assert_equal(rms_norm(x[part], weight, 1e-6), whole[part])


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0,), (2, 0, 8)], ids=str)
def test_empty_sizes(device, shape):
    x, weight, residual = (each.requires_grad_() for each in operands(*shape, device=device))
    result = rms_norm(x, weight, 1e-6, residual=residual)
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    result.sum().backward()
    assert_equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 4096])
def test_over_2_to_the_31_elements(width):
    tail, weight, _ = operands(70, width)
    x = tail.new_zeros(2**31 // width + 35, width)
    x[-70:] = tail
    assert_rms_norm_right(tail, weight, result=rms_norm(x, weight, 1e-5)[-70:])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel_dtype", FLOATS[:3], ids=str)
def test_it_is_one_kernel_of_ours(kernel_dtype):
    x, weight, residual = operands(5, 4096, dtype=kernel_dtype)
    call = functools.partial(rms_norm, x[:, 1:], weight[1:], 1e-6, residual=residual[:, 1:])
    assert ["rms_norm_kernel" in name for name in launched_kernels(call)] == [True]


@pytest.mark.gpu
def test_a_graph_reads_operands_that_were_just_written():
    x, _, _ = operands(4, 4096)

    def chain(settle):
        hidden = x
        for _ in range(20):
            unit = settle(rms_norm(hidden, None, 1e-6))
            hidden = settle(rms_norm(x, unit[0], 1e-6, residual=unit))
        return hidden

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(lambda tensor: tensor)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_equal(result, chain(torch.clone))


@pytest.mark.filterwarnings("ignore:.*jit.script")
@pytest.mark.parametrize("shape", [(5,), (2, 3, 5)], ids=str)
def test_derivatives(shape):
    given = [x.requires_grad_() for x in operands(*shape, dtype=torch.float64, device="cpu")]

    def norm(x, weight, residual):
        return rms_norm(x, weight, 0.1, weight_offset=1.0, residual=residual)

    assert torch.autograd.gradcheck(norm, given, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(norm, given)
    assert torch.autograd.gradcheck(lambda x, residual: norm(x, None, residual), given[::2])
    for index in range(3):
        some = [each if i == index else each.detach() for i, each in enumerate(given)]
        assert torch.autograd.gradcheck(norm, some)
    by_func = torch.func.grad(lambda *each: norm(*each).square().sum(), (0, 1, 2))(*given)
    torch.testing.assert_close(by_func, torch.autograd.grad(norm(*given).square().sum(), given))


def test_gradients_are_rounded_once(device, dtype):
    x, weight, residual = operands(300, 256, dtype=dtype, device=device)
    upstream = torch.randn_like(x)
    given = [each.requires_grad_() for each in (x, weight.float(), residual)]
    result = rms_norm(*given[:2], 1e-6, weight_offset=1.0, residual=residual)
    exact = rms_norm_in_float64(*given[:2], 1e-6, 1.0, residual)
    torch.testing.assert_close(
        torch.autograd.grad(result, given, upstream),
        torch.autograd.grad(exact, given, upstream.double()),
        rtol=torch.finfo(dtype).eps,
        atol=1e-4,
    )


def test_autocast_changes_nothing(device, any_dtype):
    x, _, _ = operands(3, 64, dtype=any_dtype, device=device)
    weight = torch.randn(64, device=device)
    with torch.autocast(device, torch.bfloat16):
        result = rms_norm(x, weight, 1e-6)
    assert_equal(result, rms_norm(x, weight, 1e-6))


def test_opcheck(device):
    x, weight, residual = operands(5, 64, dtype=torch.float32, device=device)
    x, weight, residual = (
        each.requires_grad_() for each in (x.mT.contiguous().mT, weight, residual)
    )
    torch.library.opcheck(torch.ops.torch_ops.rms_norm.default, (x, weight, None, 1.0, residual))


def test_one_compiled_graph_serves_every_batch(device):
    def norm(x, weight, residual):
        return rms_norm(x, weight, 1e-6, weight_offset=1, residual=residual)

    torch.compiler.reset()
    compiled = torch.compile(norm, fullgraph=True, dynamic=True)
    with torch.compiler.config.patch(recompile_limit=1):
        for rows in (3, 50):
            given = operands(rows, 64, device=device)
            assert_equal(compiled(*given), norm(*given))
    assert our_calls(lambda: compiled(*given)) == {"rms_norm": 1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "dims", [(0, None, None), (1, None, 0), (None, 0, None), (0, 0, 1)], ids=str
)
def test_vmap(dims):
    members = [operands(4, 8, device="cpu") for _ in range(3)]
    members = [
        [members[0][i] if dim is None else each[i] for i, dim in enumerate(dims)]
        for each in members
    ]
    batched = [
        column[0] if dim is None else torch.stack(column, dim)
        for column, dim in zip(zip(*members, strict=True), dims, strict=True)
    ]

    def norm(x, weight, residual):
        return rms_norm(x, weight, 1e-6, residual=residual)

    assert_equal(torch.vmap(norm, dims)(*batched), torch.stack([norm(*each) for each in members]))


def test_numpys_numbers():
    x, weight, _ = operands(4, 8, device="cpu")
    result = rms_norm(x, weight, np.float32(0.5), weight_offset=np.int64(1))
    assert_equal(result, rms_norm(x, weight, 0.5, weight_offset=1))


@pytest.mark.parametrize("place", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_errors(place):
    x, weight, residual = operands(4, 8, device=place)
    assert rms_norm(x, weight, None, residual=residual).shape == x.shape
    errors = [
        (x.int(), weight, None, "x to be float16, bfloat16, float32 or float64, got int32"),
        (x[0, 0], None, None, r"x of shape \[..., features\], got a scalar"),
        (x, weight[:1], None, r"weight of shape \[8\], got \[1\]"),
        (x, weight.long(), None, "weight to be float16, .* got int64"),
        (x, weight, residual[0], r"residual of shape \[4, 8\], got \[8\]"),
        (x, weight, residual.float(), "residual to have x's dtype bfloat16, got float32"),
    ]
    if place != "cpu":
        errors.append((x, torch.ones(8), None, f"weight on x's device {place}"))
    for x, weight, residual, message in errors:
        with pytest.raises(RuntimeError, match=f"^rms_norm: expected {message}"):
            rms_norm(x, weight, 1e-6, residual=residual)
