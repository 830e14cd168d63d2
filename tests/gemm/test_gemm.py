"""gemm: its values on every layout, what it runs on, and its errors."""

import functools
import itertools

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.oracle import assert_equal, launched_kernels, nan_like, poison, shifted, ternary
from torch_ops import gemm

FACTORS = [(1, 1), (-0.5, 2), (1, 0.25), (3, 0)]


@pytest.fixture
def draw(device, any_dtype):
    return lambda *shape: ternary(*shape, dtype=any_dtype, device=device)


def rounded_once(a, b, c=None, alpha=1, beta=1):
    exact = alpha * (a.double() @ b.double()) + (0 if c is None else beta * c.double())
    return exact.to(a.dtype)


def assert_exact(a, b, c=None, alpha=1, beta=1, out=None):
    expected = rounded_once(a, b, c, alpha, beta)
    poison([expected])
    result = gemm(a, b, c, alpha=alpha, beta=beta)
    assert result.is_contiguous()
    out = nan_like(expected) if out is None else out
    assert gemm(a, b, c, alpha=alpha, beta=beta, out=out) is out
    for each in (result, out):
        if not torch.equal(each, expected):
            strides = [None if t is None else t.stride() for t in (a, b, c, out)]
            assert_equal(each, expected, f"{a.shape} {b.shape} {strides} {alpha} {beta}")


def test_the_first_example(device, any_dtype):
    a = torch.tensor([[0, 1], [2, 3], [4, 5]], device=device, dtype=any_dtype)
    b = torch.tensor([[5, 4, 3], [2, 1, 0]], device=device, dtype=any_dtype)
    assert gemm(a, b).tolist() == [[2, 1, 0], [16, 11, 6], [30, 21, 12]]


LAYOUTS = {
    "row-major": lambda draw, *shape: draw(*shape),
    "transposed": lambda draw, *shape: draw(*shape[:-2], shape[-1], shape[-2]).mT,
    "padded": lambda draw, *shape: draw(*shape[:-1], shape[-1] + 8)[..., 8:],
    "misaligned": lambda draw, *shape: shifted(draw(*shape)),
    "no unit stride": lambda draw, *shape: draw(*shape, 2)[..., 0],
    "batch inside": lambda draw, *shape: draw(shape[-2], *shape[:-2], shape[-1]).movedim(0, -2),
    "batch innermost": lambda draw, *shape: draw(*shape[1:], shape[0]).movedim(-1, 0),
    "odd batch stride": lambda draw, *shape: draw(shape[0], np.prod(shape[1:]) + 1)[:, :-1].view(
        shape
    ),
    "negative bit": lambda draw, *shape: torch._neg_view(draw(*shape)),
}


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("sizes", [(40, 72, 136), (33, 17, 65), (1, 24, 8), (24, 1, 1)], ids=str)
def test_each_operand_in_every_layout(draw, batch, sizes):
    m, n, k = sizes
    shapes = [(m, k), (k, n), (m, n), (m, n)]
    for index, layout in itertools.product(range(4), LAYOUTS.values()):
        a, b, c, out = (
            (layout if i == index else LAYOUTS["row-major"])(draw, *batch, *shape)
            for i, shape in enumerate(shapes)
        )
        for alpha, beta in FACTORS[:2]:
            assert_exact(a, b, c, alpha, beta, out.fill_(torch.nan))


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_every_mix_of_transpositions(draw, batch):
    for layouts in itertools.product(["row-major", "transposed"], repeat=4):
        shapes = [(136, 264), (264, 200), (136, 200), (136, 200)]
        a, b, c, out = (LAYOUTS[x](draw, *batch, *y) for x, y in zip(layouts, shapes, strict=True))
        assert_exact(a, b, out=out)
        for alpha, beta in FACTORS:
            assert_exact(a, b, c, alpha, beta, out)
        assert_exact(a, b, c, 2, -1, out=c)


def test_broadcasting(draw):
    batches = [((), ()), ((5,), ()), ((), (5,)), ((1,), (5,)), ((2, 1), (5,)), ((2, 5), (1, 1))]
    for (of_a, of_b), (alpha, beta) in itertools.product(batches, FACTORS[:2]):
        full = (*torch.broadcast_shapes(of_a, of_b), 16, 16)
        for c_shape in [(), (1,), (16,), (16, 1), (1, 16), (16, 16), full]:
            assert_exact(draw(*of_a, 16, 24), draw(*of_b, 24, 16), draw(*c_shape), alpha, beta)
    assert_exact(draw(1, 24).expand(4, 16, 24), draw(24, 1).expand(24, 16), alpha=2)


@pytest.mark.parametrize("k", [0, 1, 24, 65])
def test_vectors_follow_matmul(draw, k):
    row, column = (k,), (k,)
    shapes = [(row, column), (row, (k, 16)), (row, (2, 3, k, 17)), (row, (0, k, 4))]
    shapes += [((16, k), column), ((1, k), column), ((2, 3, 17, k), column)]
    for (of_a, of_b), layout in itertools.product(shapes, ["row-major", "no unit stride"]):
        a, b = LAYOUTS[layout](draw, *of_a), LAYOUTS[layout](draw, *of_b)
        shape = rounded_once(a, b).shape
        assert_exact(a, b, out=LAYOUTS[layout](draw, *shape))
        for c_shape, (alpha, beta) in itertools.product({(), shape[-1:], shape}, FACTORS[:2]):
            assert_exact(a, b, draw(*c_shape, 1)[..., 0], alpha, beta)
        c = draw(*shape, 1)[..., 0]
        assert_equal(gemm(a, b, c, alpha=0, beta=2), 2 * c)
        assert_exact(a, b, c, 2, -1, out=c)
    square, vector = draw(k, k), draw(k)
    assert_exact(square.t(), vector, out=vector)


@pytest.mark.parametrize("sizes", [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5), (2, 8, 8, 0)], ids=str)
def test_empty_sizes(draw, sizes):
    batch, m, n, k = sizes
    for of_b, (alpha, beta) in itertools.product([(), (batch,)], FACTORS):
        assert_exact(draw(batch, m, k), draw(*of_b, k, n), draw(m, n), alpha, beta)
        assert_exact(draw(batch, m, k), draw(*of_b, k, n), None, alpha, beta)


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize("size", [16, 17])
def test_a_factor_of_zero_ignores_nan(draw, batch, size):
    a, b = draw(*batch, size, size), draw(*batch, size, size)
    for alpha in (1, 2):
        c = nan_like(a)
        assert_equal(gemm(a, b, c, alpha=alpha, beta=0), rounded_once(a, b, alpha=alpha))
        assert_equal(gemm(a, b, c, alpha=alpha, beta=0, out=c), rounded_once(a, b, alpha=alpha))
    assert_equal(gemm(nan_like(a), b, a, alpha=0, beta=2), 2 * a)


def test_beta_scales_c(device):
    eye, ones = torch.eye(2, device=device), torch.ones(2, 1, device=device)
    assert gemm(eye, ones, 4 * ones, beta=np.float32(0.5)).tolist() == [[3], [3]]


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize(("m", "n"), [(16, 16), (15, 17), (1, 16), (16, 1)])
def test_the_result_is_rounded_once(device, dtype, batch, m, n):
    # The sum is 2^17 + 1, which overflows float16 and loses its 1 in bfloat16.
    a = torch.ones(*batch, m, 2**13 + 8, device=device, dtype=dtype)
    b = torch.full((*batch, 2**13 + 8, n), 16, device=device, dtype=dtype)
    b[..., -8:, :] = 0.125
    c = torch.full((*batch, m, n), -(2**15), device=device, dtype=dtype)
    for each in (b, b.mT.contiguous().mT):
        assert gemm(a, each, c, beta=4).eq(1).all()
        assert gemm(a, each, c, alpha=0.25).eq(0.25).all()
        assert gemm(a, each, alpha=2**-10).eq(128).all()


@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
@pytest.mark.parametrize("alpha", [1, 0.5])
def test_accumulating_in_place_rounds_once(device, dtype, batch, alpha):
    # The sum is 4096 + 1, which neither 16-bit type holds. c takes the 4096 away.
    a = torch.zeros(*batch, 64, 192, device=device, dtype=dtype)
    a[..., 0], a[..., -1] = 64, 1
    for b in (a.mT, a.mT.contiguous()):
        c = a.new_full((*batch, 64, 64), -4096 * alpha)
        assert (
            gemm(a, b, c[..., :1], alpha=alpha).eq(alpha).all()
        )  # It is broadcast into the result.
        assert gemm(a, b, c, alpha=alpha, out=c).eq(alpha).all()


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_out_may_share_memory_with_any_input(draw, batch):
    for alpha in (1, 2):
        for index in range(3):
            operands = [draw(*batch, 200, 200) for _ in range(3)]
            assert_exact(*operands, alpha, out=operands[index])
        a, b, rows = draw(*batch, 200, 200), draw(*batch, 200, 200), draw(*batch, 201, 200)
        assert_exact(a, b, rows[..., :-1, :], alpha, out=rows[..., 1:, :])
        square = draw(*batch, 200, 200)
        assert_exact(a, b, square.mT, alpha, out=square)
        square = draw(*batch, 200, 200)
        assert_exact(a, b, square.view(-1)[:200], alpha, out=square)


VECTOR_SHAPES = [
    ((4,), (4,)),
    ((4,), (4, 3)),
    ((4,), (2, 1, 4, 3)),
    ((3, 4), (4,)),
    ((2, 1, 3, 4), (4,)),
    ((2, 1, 1), (1,)),
]


@pytest.mark.parametrize("shapes", VECTOR_SHAPES, ids=str)
def test_vectors_have_every_derivative(device, shapes):
    a, b = (torch.randn(each, device=device, dtype=torch.float64) for each in shapes)
    operands = [each.requires_grad_() for each in (a, b, torch.randn_like(a @ b))]
    product = functools.partial(gemm, alpha=2, beta=-3)
    modes = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(product, operands, fast_mode=True, **modes)
    assert torch.autograd.gradgradcheck(product, operands, fast_mode=True)


@pytest.mark.parametrize("shapes", VECTOR_SHAPES, ids=str)
def test_vectors_compile_and_count_their_flops(shapes):
    torch.compiler.reset()
    a, b = (ternary(*each, dtype=torch.float32, device="cpu").requires_grad_() for each in shapes)
    compiled = torch.compile(gemm, fullgraph=True, dynamic=True, backend="aot_eager")
    results = compiled(a, b), a @ b
    assert_equal(*results)
    assert_equal(*(torch.autograd.grad(each.sum(), (a, b)) for each in results))
    with FlopCounterMode(display=False) as counter:
        gemm(a, b)
    assert counter.get_total_flops() == 2 * results[1].numel() * a.shape[-1]


def test_a_broadcast_gradient_is_summed_before_it_is_rounded(device):
    terms = torch.tensor([[256, 1], [-256, 0]], device=device, dtype=torch.bfloat16)
    for shape in [(1, 1), (1, 1, 1)]:
        shared = terms.new_ones(shape).requires_grad_()
        for product in (gemm(shared, terms.view(2, 1, 2)), gemm(terms.view(2, 2, 1), shared)):
            assert_equal(torch.autograd.grad(product.sum(), shared)[0], terms.new_ones(shape))


def test_random_values_against_float64(device, any_dtype):
    shapes = [(4, 70, 3000), (4, 3000, 90), (70, 90)]
    a, b, c = (torch.randn(each, device=device, dtype=any_dtype) for each in shapes)
    exact = 0.1 * (a.double() @ b.double()) - 0.7 * c.double()
    wide = torch.promote_types(any_dtype, torch.float32)
    torch.testing.assert_close(
        gemm(a, b, c, alpha=0.1, beta=-0.7).double(),
        exact,
        rtol=torch.finfo(any_dtype).eps / 2,
        atol=2000 * torch.finfo(wide).eps,
    )


@pytest.mark.gpu
def test_more_products_than_a_grid_holds(any_dtype):
    a, b, c = (ternary(140_000, 8, 8, dtype=any_dtype) for _ in range(3))
    assert_exact(a, b, c, 2, -1)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(900, 197, 197), (2, 8193, 3001), (2, 300, 100_001)], ids=str)
def test_odd_sizes_take_little_memory(sizes):
    batch, m, n = sizes
    a, b, c = ternary(batch, 9, m).mT, ternary(batch, 9, n), ternary(batch, m, n)
    assert_exact(a, b, c, 2, -1)
    torch.cuda.reset_peak_memory_stats()
    gemm(a, b, c, alpha=2, out=c)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 64e6


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_a_short_b_with_odd_columns_is_widened(transposed, dtype):
    a, c = ternary(5, 197, 64, dtype=dtype), ternary(5, 197, 197, dtype=dtype)
    b = a.flip(0).mT if transposed else ternary(5, 64, 197, dtype=dtype)
    for shared in (b, b[0]):
        poison([a.new_empty(5, 64, 200)])
        assert_exact(a, shared, None, 0.375)
        assert_exact(a, shared, c, 2, -1)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    a, b = ternary(3, 2**15, 8), ternary(3, 8, 2**15)
    result = gemm(a, b, alpha=2)
    for rows in (slice(8), slice(-8, None)):
        assert_equal(result[:, rows], rounded_once(a[:, rows], b, alpha=2))
    del result
    a = ternary(2**31 + 8, 1)
    result = gemm(a, a.new_full([1, 1], 2), alpha=-1)
    assert torch.equal(result, a.mul_(-2))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_float32_follows_the_tf32_setting(batch, monkeypatch):
    a = torch.full((*batch, 512, 512), 1 + 2**-15, device="cuda")
    b = torch.eye(512, device="cuda").expand_as(a)
    for precision, expected in [("ieee", 1 + 2**-15), ("tf32", 1), ("ieee", 1 + 2**-15)]:
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        assert gemm(a, b).eq(expected).all()


@pytest.mark.gpu
def test_transposed_and_shared_operands_are_not_copied(any_dtype):
    a, b, c = (ternary(4, 256, 256, dtype=any_dtype) for _ in range(3))

    def every_form():
        for left, right in itertools.product([a, a.mT, a[0], a[0].mT], [b, b.mT, b[0].mT]):
            gemm(left, right, alpha=2)
        gemm(a, b, c, beta=2)
        gemm(a, b, c.mT, beta=2, out=c.mT)

    names = launched_kernels(every_form)
    assert not [name for name in names if "at::native" in name or "Memcpy" in name]


@pytest.mark.gpu
@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
def test_a_long_k_is_split_as_under_matmul(wide):
    a, b = ternary(64, 65536, dtype=wide), ternary(65536, 64, dtype=wide)
    ours, pytorchs = (launched_kernels(lambda f=f: f(a, b)) for f in (gemm, torch.matmul))
    assert ours == pytorchs
    assert_exact(a, b, ternary(64, 64, dtype=wide), 2, -1)


@pytest.mark.hopper
def test_a_linear_layer_takes_our_kernel():
    x, weight = ternary(2, 8, 1024), ternary(2048, 1024)
    for c in (None, ternary(2048), ternary(2, 8, 2048)):
        (name,) = launched_kernels(lambda: gemm(x, weight.t(), c))  # noqa: B023
        assert "linear_kernel" in name
        assert_exact(x, weight.t(), c)


ERRORS = {
    r"a of shape \[..., M, K\] .* got \[2, 3\] and \[2, 3\]": lambda a, b, out: gemm(a, a, out=out),
    r"got \[2\] and \[3, 2\]": lambda a, b, out: gemm(b[0], b),
    r"got \[2, 3\] and \[2\]": lambda a, b, out: gemm(a, b[0]),
    r"got \[\] and \[3, 2\]": lambda a, b, out: gemm(a[0, 0], b),
    r"result's shape \[2\], got \[2, 2\]": lambda a, b, out: gemm(a[0], b, out),
    r"batch .* \[4, 2, 3\] and \[5, 3, 2\]": lambda a, b, out: gemm(
        a.expand(4, 2, 3), b.expand(5, 3, 2)
    ),
    "a to be float16, .* got int32": lambda a, b, out: gemm(a.int(), b.int()),
    "b to have a's dtype float32, got float64": lambda a, b, out: gemm(a, b.double(), out=out),
    "c on a's device": lambda a, b, out: gemm(a, b, out.to("meta"), out=out),
    r"c to broadcast to the result's shape \[2, 2\], got \[2, 3\]": lambda a, b, out: gemm(a, b, a),
    "a real number as beta": lambda a, b, out: gemm(a, b, out, beta=1j, out=out),
    r"out of shape \[2, 2\], got \[4\]": lambda a, b, out: gemm(a, b, out=out.view(4)),
    "element of out to have its own": lambda a, b, out: gemm(a, b, out=out[0].expand(2, 2)),
    "a tensor as a, got None": lambda a, b, out: gemm(None, b),
    "a tensor as b, got None": lambda a, b, out: gemm(a, None, out=out),
    "out= does not support automatic": lambda a, b, out: gemm(a.requires_grad_(), b, out=out),
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_input_raises_and_leaves_out_and_pytorch_alone(device, message):
    a, b, out = (torch.ones(shape, device=device) for shape in [(2, 3), (3, 2), (2, 2)])
    gemm(a, b, alpha=2)
    with pytest.raises(RuntimeError, match=f"gemm: .*{message}"):
        ERRORS[message](a, b, out)
    assert out.eq(1).all()
    assert torch.mm(a, b).eq(3).all()
