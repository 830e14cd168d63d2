"""gemm and the level-1 ops under torch.vmap."""

import functools
import itertools

import pytest
import torch

from tests.support.oracle import assert_equal, our_calls, ternary
from torch_ops import dot, gemm, saxpy, saxpy_, scale, scale_

# PyTorch's own loop warns that there is no rule.
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def batches(shapes, device, size=3):
    """Every way to batch some of the arguments, along their first or their last dimension."""
    for dims in itertools.product([None, 0, -1], repeat=len(shapes)):
        if any(dim is not None for dim in dims):
            sizes = [
                {None: s, 0: (size, *s), -1: (*s, size)}[d]
                for s, d in zip(shapes, dims, strict=True)
            ]
            yield dims, [ternary(*each, dtype=torch.float32, device=device) for each in sizes]


@pytest.mark.parametrize("size", [0, 3])
@pytest.mark.parametrize(
    "shapes",
    [
        [(4, 8), (8, 5), (5,)],
        [(2, 4, 8), (8, 5), (4, 1)],
        [(4, 8), (2, 1, 8, 5), ()],
        [(8,), (2, 8, 5), (2, 5)],
        [(2, 4, 8), (8,), (4,)],
        [(8,), (8,), ()],
    ],
    ids=str,
)
def test_gemm(shapes, size, device):
    for dims, tensors in batches(shapes, device, size):
        result = torch.vmap(functools.partial(gemm, alpha=2, beta=-1), dims)(*tensors)
        members = [
            each.expand(size, *each.shape) if dim is None else each.movedim(dim, 0)
            for each, dim in zip(tensors, dims, strict=True)
        ]
        assert result.shape == (size, *(torch.ones(shapes[0]) @ torch.ones(shapes[1])).shape)
        assert_equal([*result], [2 * a @ b - c for a, b, c in zip(*members, strict=True)], dims)


LEVEL_1 = {
    "scale": (lambda x: scale(x, 3), lambda x: 3 * x, [(4, 5)]),
    "scale by a tensor": (scale, torch.mul, [(4, 5), ()]),
    "saxpy": (lambda y, x: saxpy(y, 3, x), lambda y, x: y + 3 * x, [(4, 5), (4, 5)]),
    "saxpy by a tensor": (saxpy, torch.addcmul, [(4, 5), (1,), (4, 5)]),
    "dot": (dot, torch.dot, [(7,), (7,)]),
    "gemm without c": (gemm, torch.matmul, [(4, 8), (8, 5)]),
}


@pytest.mark.parametrize("name", LEVEL_1)
def test_results_and_gradients(name, device):
    *functions, shapes = LEVEL_1[name]
    for dims, tensors in batches(shapes, device):
        [each.requires_grad_() for each in tensors]
        results = [torch.vmap(function, dims)(*tensors) for function in functions]
        assert_equal(*results, dims)
        assert_equal(*(torch.autograd.grad(each.square().sum(), tensors) for each in results), dims)


@pytest.mark.parametrize(
    ("writing", "functional", "shapes"),
    [(scale_, scale, [(4, 5), ()]), (saxpy_, saxpy, [(4, 5), (), (4, 5)])],
)
def test_in_place(writing, functional, shapes, device):
    for dims, tensors in batches(shapes, device):
        if dims[0] is None:
            with pytest.raises(RuntimeError, match="the tensor that it writes must be batched"):
                torch.vmap(writing, dims)(*tensors)
            continue
        expected = torch.vmap(functional, dims, dims[0])(*tensors)
        torch.vmap(writing, dims)(*tensors)
        assert_equal(tensors[0], expected, dims)


@pytest.mark.parametrize(
    ("writing", "reference"),
    [
        (scale_, torch.mul),
        (lambda y, a: saxpy_(y, a, y), lambda y, a: y + a * y),
        (lambda y, a: saxpy_(y, y[0, 0], y + a), lambda y, a: y + y[0, 0] * (y + a)),
    ],
)
def test_gradients_pass_through_a_write_by_a_batch_of_factors(writing, reference, device):
    tensors = [
        ternary(*shape, dtype=torch.float32, device=device).requires_grad_()
        for shape in [(2, 3, 4, 5), (2, 3)]
    ]
    result = torch.vmap(torch.vmap(lambda y, a: writing(y.clone(), a)))(*tensors)
    results = result, torch.vmap(torch.vmap(reference))(*tensors)
    assert_equal(*results)
    assert_equal(*(torch.autograd.grad(each.square().sum(), tensors) for each in results))


def test_a_batch_is_one_call(device):
    x, weight = ternary(2, 3, 4, 8, device=device), ternary(8, 8, device=device)
    layers = torch.vmap(torch.vmap(lambda x: saxpy(scale(x, 2), 3, gemm(x, weight))))
    assert_equal(layers(x), 2 * x + 3 * (x @ weight))
    assert our_calls(lambda: layers(x)) == {"gemm": 1, "scale": 1, "saxpy": 1}


def test_dot_sums_in_float32(device):
    x = torch.ones(2, 257, dtype=torch.bfloat16, device=device)
    assert torch.vmap(functools.partial(dot, out_dtype=torch.float32))(x, x).tolist() == [257, 257]


@pytest.mark.parametrize("op", [gemm, dot, lambda y, x: saxpy(y, 2, x)])
def test_errors_speak_of_a_members_shapes(op):
    with pytest.raises(RuntimeError, match=r"\[4\].*\[5\]|\[5\].*\[4\]"):
        torch.vmap(op)(torch.ones(3, 4), torch.ones(3, 5))


@pytest.mark.parametrize("op", [gemm, dot, lambda y, x: saxpy(y, 2, x)])
def test_autocast_takes_mixed_dtypes(op, device):
    narrow, wide = ternary(2, 3, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        for pair in [(narrow, wide.float()), (wide.float(), narrow)]:
            assert_equal(torch.vmap(op)(*pair), torch.stack([*map(op, *pair)]))
        for pair in [(narrow, wide.long()), (wide.long(), narrow)]:
            with pytest.raises(RuntimeError, match="int64"):
                torch.vmap(op)(*pair)
