"""scale, saxpy and dot: their values on every layout, and their errors."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.oracle import assert_equal, launched_kernels, poison, shifted, ternary
from torch_ops import dot, saxpy, saxpy_, scale, scale_

SENTINEL = 77


@pytest.fixture
def draw(device, any_dtype):
    """Small whole numbers: with a = -2.5, every result is exact in all four types."""
    return lambda *shape: torch.randint(-20, 21, shape, device=device).to(any_dtype)


def assert_all_forms_exact(y, x, a=-2.5):
    scaled, summed = ((float(a) * x.double() + each).to(x.dtype) for each in (0, y.double()))
    x_before, y_before = x.clone(), y.clone()
    for function, expected in ((lambda: scale(x, a), scaled), (lambda: saxpy(y, a, x), summed)):
        poison([expected])
        assert torch.equal(function(), expected)
    assert torch.equal(y, y_before)
    assert saxpy_(y, a, x) is y
    assert torch.equal(y, summed)
    assert torch.equal(x, x_before)
    assert scale_(y.copy_(x), a) is y
    assert torch.equal(y, scaled)


def exact_dot(x, y):
    return torch.dot(x.double(), y.double())


def test_the_first_examples(device):
    x, y = torch.tensor([[1.0, 2, 3], [10, 20, 30]], device=device)
    assert scale(x, 2).tolist() == [2, 4, 6]
    assert saxpy(y, 2, x).tolist() == [12, 24, 36]
    result = dot(x, y)
    assert (result.item(), result.shape, result.device) == (140, (), x.device)


def test_every_short_length_and_the_edges_of_tiles(draw):
    for size in [*range(70), *(2**p + d for p in range(9, 16) for d in (-1, 0, 9, 17)), 300001]:
        x, y = draw(size), draw(size)
        signs = x.sign(), y.sign()
        assert_equal(dot(*signs), exact_dot(*signs).to(x.dtype), size)
        assert_all_forms_exact(y, x)


@pytest.mark.parametrize("size", [5, 41, 9001])
def test_every_alignment_leaves_the_neighbours_alone(draw, any_dtype, size):
    width = 16 // any_dtype.itemsize
    for x_offset, y_offset in itertools.product(range(width), [*range(width), 8 * width - 1]):
        frame = draw(size + 200).fill_(SENTINEL)
        inside = slice(64 + y_offset, 64 + y_offset + size)
        x, y = shifted(draw(size), x_offset), frame[inside].copy_(draw(size))
        assert_all_forms_exact(y, x)
        frame[inside] = SENTINEL
        assert frame.eq(SENTINEL).all()


LAYOUTS = {
    "contiguous": lambda draw: draw(6, 40, 24),
    "permuted": lambda draw: draw(24, 6, 40).permute(1, 2, 0),
    "a piece of split": lambda draw: draw(6, 40, 72).split(24, -1)[1],
    "odd row stride": lambda draw: draw(6, 40, 25)[..., :24],
    "misaligned rows": lambda draw: draw(6, 41, 32)[:, 1:, 1:25],
    "every other": lambda draw: draw(6, 40, 48)[..., ::2],
    "negative bit": lambda draw: torch._neg_view(draw(6, 40, 24)),
}
READ_ONLY_LAYOUTS = {
    "expanded rows": lambda draw: draw(24).expand(6, 40, 24),
    "expanded columns": lambda draw: draw(6, 40, 1).expand(6, 40, 24),
    "an expanded strided column": lambda draw: draw(40, 3)[:, :1].expand(6, 40, 24),
    "one number": lambda draw: draw(1).expand(6, 40, 24),
}


def test_every_pair_of_layouts(draw):
    for make_y, make_x in itertools.product(
        LAYOUTS.values(), (LAYOUTS | READ_ONLY_LAYOUTS).values()
    ):
        assert_all_forms_exact(make_y(draw), make_x(draw))


def test_the_result_lies_as_pytorchs_does(draw):
    for make in LAYOUTS.values():
        x = make(draw)
        assert scale(x, 2).stride() == saxpy(x, 2, draw(6, 40, 24)).stride() == (2 * x).stride()


@settings(deadline=None, max_examples=60, database=None)
@given(data=st.data())
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_random_views_write_only_their_own_elements(where, data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 8, 16]), max_size=4))

    def random_view():
        order = data.draw(st.permutations(range(len(shape))))
        cuts = [data.draw(st.sampled_from([(0, 1), (0, 1), (1, 1), (8, 1), (0, 2)])) for _ in shape]
        sizes = [start + step * size for size, (start, step) in zip(shape, cuts, strict=True)]
        storage = torch.randint(-20, 21, [sizes[dim] for dim in order], device=where).half()
        whole = storage.permute([order.index(dim) for dim in range(len(shape))])
        return whole, tuple(slice(start, None, step) for start, step in cuts)

    (xs, x_part), (ys, y_part) = random_view(), random_view()
    expected = ys.clone()
    expected[y_part] += 3 * xs[x_part]
    saxpy_(ys[y_part], 3, xs[x_part])
    assert_equal(ys, expected)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)], ids=str)
def test_scalars_and_empty_tensors(draw, shape):
    assert_all_forms_exact(draw(*shape), draw(*shape))


def test_the_dot_of_nothing_is_zero(draw):
    poison([draw()])
    assert dot(draw(0), draw(0)).item() == 0


def test_every_kind_of_factor(draw, device):
    types = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.uint8]
    tensors = [torch.tensor(3, dtype=each, device=device) for each in types]
    others = [torch.tensor(3.0), tensors[2].view(1, 1), torch._neg_view(tensors[2])]
    for a in [3, True, np.float32(3), np.float64(3), np.int64(3), np.array(3.0), *tensors, *others]:
        assert_all_forms_exact(draw(100), draw(100), a)
        assert_all_forms_exact(draw(200)[::2], draw(100), a)


def test_the_factor_and_the_product_are_not_rounded_to_16_bits(device, dtype):
    eps = torch.finfo(dtype).eps
    ones = torch.ones(100, device=device, dtype=dtype)
    for a in (1 + eps / 4, torch.tensor(1 + eps / 4, device=device)):
        assert_equal(saxpy(-ones, a, ones), ones * (eps / 4))
    assert_equal(saxpy(-60000 * ones, 2, 60000 * ones), 60000 * ones)


def test_a_float32_product_is_not_rounded_either(device):
    ones, eps = torch.ones(100, device=device), 2**-12
    assert_equal(saxpy(-3e38 * ones, 2, 3e38 * ones), 3e38 * ones)
    assert_equal(saxpy(-(1 + 2 * eps) * ones, 1 + eps, (1 + eps) * ones), eps**2 * ones)


def test_float64_keeps_its_factor(device):
    ones = torch.ones(100, device=device, dtype=torch.float64)
    for a in (0.1, ones[0] * 0.1, 2**53 - 1):
        assert scale(ones, a).tolist() == [float(a)] * 100


def test_special_values(device, any_dtype):
    x = torch.tensor([math.inf, -math.inf, math.nan, -0.0, 0.0] * 40, device=device).to(any_dtype)
    tiny = torch.full_like(x, torch.finfo(any_dtype).smallest_normal)
    for a in (2.0, 0.0, -1.0):
        assert_equal(scale(x, a), x * a)
        assert_equal(scale(x, a)[3::5].signbit(), (x * a)[3::5].signbit())
        assert_equal(saxpy(x, a, x), a * x + x)
    assert_equal(scale(tiny, 0.25).double() * 4, tiny.double())
    assert dot(x, x).isnan()


def test_operands_that_share_memory(draw):
    whole = draw(100_001)
    old = whole.clone()
    assert_equal(saxpy_(whole[1:], 2, whole[:-1]), old[1:] + 2 * old[:-1])
    assert_equal(saxpy_(whole.copy_(old), 2, whole), 3 * old)
    many_waves = draw(1).fill_(2).repeat(2**24)
    assert scale_(many_waves, many_waves[7]).eq(4).all()
    square = draw(300, 300)
    expected = square + 2 * square.t()
    assert_equal(saxpy_(square, 2, square.t()), expected)


@pytest.mark.parametrize("size", [1000, 2**16, 2**22 + 3])
def test_dot_against_float64(device, any_dtype, size):
    x, y = torch.rand(2, size, device=device).to(any_dtype)
    wide = torch.promote_types(any_dtype, torch.float32)
    result = dot(x, y, out_dtype=wide)
    assert result.dtype == wide
    exact = math.fsum((x.double() * y.double()).tolist())
    assert result.item() == pytest.approx(exact, rel=16 * torch.finfo(wide).eps)
    assert_equal(dot(x, y), result.to(any_dtype))


def test_dot_keeps_large_partial_sums_that_cancel(device, dtype):
    x = torch.full([2**18 + 1], 256, device=device, dtype=dtype)
    y = torch.ones_like(x)
    y[2**17 : -1] = -1
    assert dot(x, y).item() == 256


@pytest.mark.gpu
@pytest.mark.parametrize("size", [29, 5000, 2**20 + 11, 2**25 + 5])
def test_the_bits_of_dot_depend_on_the_values_alone(any_dtype, size):
    x, y = (torch.randn(size, device="cuda", dtype=any_dtype) for _ in range(2))
    wide = torch.promote_types(any_dtype, torch.float32)
    expected = dot(x, y, out_dtype=wide)
    spread = torch.stack([x, y, x], 1)
    pairs = [(x, y)] * 5 + [(shifted(x, i), shifted(y, 3 * i)) for i in range(8)]
    for pair in [*pairs, (x, shifted(y)), (spread[:, 0], y), (spread[:, 2], spread[:, 1])]:
        assert_equal(dot(*pair, out_dtype=wide), expected)
    x, y = x.sign(), y.sign()
    assert dot(x, y, out_dtype=wide) == exact_dot(x, y)
    assert dot(x[:1].expand(size), y, out_dtype=wide) == x[0].double() * y.double().sum()


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**31 + 8, device="cuda", dtype=torch.float16)
    x[-8:] = 1
    assert dot(x, x).item() == 8
    assert dot(x[1:], x[1:]).item() == 8
    assert dot(x[::2], x[1::2]).item() == 4
    saxpy_(scale_(x, 2), 0.5, x)
    scale_(x[::2], 2)
    scale_(x.view(-1, 8)[::2], -1)
    assert x[-9:].tolist() == [0, *[-6, -3] * 4]
    assert dot(x, x).item() == 180


@pytest.mark.gpu
def test_our_kernels_run_and_nothing_is_copied():
    x, y, a = ternary(1000, 64), ternary(1000, 64), ternary(1)
    odd = shifted(x)
    for function, kernels in [
        (lambda: scale(x.t(), a), ["flat_axpy_kernel<__nv_bfloat16, false, true>"]),
        (lambda: scale_(odd, 2), ["flat_axpy_kernel<__nv_bfloat16, false, true>"]),
        (lambda: saxpy_(y, 2, odd), ["flat_axpy_kernel<__nv_bfloat16, true, false>"]),
        (lambda: saxpy(y[:, :32], a, x[:, 32:]), ["strided_axpy_kernel<__nv_bfloat16, true, 8>"]),
        (lambda: scale_(x[:, ::2], a), ["strided_axpy_kernel<__nv_bfloat16, false, 1>"]),
        (lambda: dot(x[:, 0], y[:, 1]), ["partial_dot_kernel"]),
        (lambda: dot(odd.view(-1), y.view(-1)), ["partial_dot_kernel", "finish_dot_kernel"]),
    ]:
        for name, expected in zip(launched_kernels(function), kernels, strict=True):
            assert expected in name


ERRORS = {
    "scale: expected x to be float16, .* got int64": lambda x: scale(x.long(), 2),
    "scale_: expected a real number as a": lambda x: scale_(x, 1j),
    "scale_: expected a real a, got complex64": lambda x: scale_(x, x[0] * 1j),
    r"scale_: expected one element in a, got shape \[2\]": lambda x: scale_(x, x[:2]),
    "scale_: expected every element of x to have its own": lambda x: scale_(x.expand(2, 4), 2),
    r"saxpy_: expected x of shape \[4\], got \[3\]": lambda x: saxpy_(x, 2, x[:3]),
    "saxpy: expected x to have y's dtype float32, got float16": lambda x: saxpy(x, 2, x.half()),
    "saxpy_: expected x on y's device .*, got meta": lambda x: saxpy_(x, 2, x.to("meta")),
    "saxpy_: expected a on x's device .* on meta": lambda x: saxpy_(x, x[0].to("meta"), x),
    r"dot: .* one length, got shapes \[4\] and \[3\]": lambda x: dot(x, x[:3]),
    r"dot: .* vectors .* \[2, 2\] and \[2, 2\]": lambda x: dot(x.view(2, 2), x.view(2, 2)),
    "dot: expected y to have x's dtype float32, got float64": lambda x: dot(x, x.double()),
    "dot: expected out_dtype to be float32, got float16": lambda x: dot(x, x, out_dtype=torch.half),
    "dot: expected a torch.dtype .* got 'float32'": lambda x: dot(x, x, out_dtype="float32"),
    "torch_ops::scale_.*argument 'a'": lambda x: scale_(x, "2"),
    "scale_: expected a number or a tensor as a, got None": lambda x: scale_(x, None),
    "saxpy_: expected a tensor as x, got None": lambda x: saxpy_(x, 2, None),
    "saxpy_: expected a tensor as y, got None": lambda x: saxpy_(None, 2, x),
    "dot: expected a tensor as y, got None": lambda x: dot(x, None),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_input_raises_before_anything_is_written(device, message):
    x = torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match=message):
        ERRORS[message](x)
    assert x.tolist() == [1] * 4
    assert torch.mm(x[None], x[:, None]).item() == 4


@pytest.mark.gpu
def test_cpu_vectors_do_not_mix_with_cuda_ones():
    x = torch.ones(4)
    for function in (
        lambda: scale_(x, x[0].cuda()),
        lambda: scale(x.cuda(), x[:1]),
        lambda: saxpy_(x, 2, x.cuda()),
        lambda: dot(x.cuda(), x),
    ):
        with pytest.raises(RuntimeError, match="'s device"):
            function()
