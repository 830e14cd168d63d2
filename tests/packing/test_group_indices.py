"""Weights whose groups are scattered over the columns, as GPTQ's desc_act leaves them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

from tests.support.oracle import assert_equal, gated_in_float64, launched_kernels, rounded_once
from tests.support.packed import BY_NAME, exact_x, random_codes, value_of_codes
from torch_ops import PackedWeight, gated_linear, linear, linear_multi, tuning

gather = torch.ops.torch_ops._gather_columns


def scattered(n, k, device="cpu", like=None, variant="int4-64-zeros"):
    """A weight and its value, with the group indices of `like`."""
    variant = BY_NAME[variant]
    size = variant.group_size
    indices = torch.randperm(k, device=device) // size if like is None else like.group_indices
    codes, scales, zeros = random_codes(variant, n, k, device=device)
    value = (codes.double() - (0 if zeros is None else zeros[:, indices])) * scales[:, indices]
    options = {"dtype": torch.bfloat16, "group_size": size, "group_indices": indices}
    return PackedWeight.from_codes(variant.format, codes, scales, zeros, **options), value


@pytest.mark.parametrize("variant", ["int4-64-zeros", "int4-96", "int8-128"])
@pytest.mark.parametrize(("m", "k"), [(1, 256), (5, 4168), (300, 331), (0, 256)])
def test_products_are_exact(device, variant, m, k):
    x, (weight, value) = exact_x(m, k, device=device), scattered(40, k, device, variant=variant)
    assert_equal(weight.unpack(torch.float64), value)
    expected = rounded_once(x, value)
    assert_equal(F.linear(x, weight), expected)
    assert_equal(linear(x, weight, out=torch.empty_like(expected)), expected)
    grad = exact_x(m, 40, device=device)
    assert_equal(grad @ weight, rounded_once(grad, value.t()))
    (x_grad,) = torch.autograd.grad(linear(x.requires_grad_(), weight), x, grad)
    assert_equal(x_grad, rounded_once(grad, value.t()))


@pytest.mark.parametrize("second", ["same order", "another order", "adjacent", "dense"])
def test_fused_layers_give_each_weight_its_own_order(device, second):
    x, (first, value) = exact_x(3, 256, device=device), scattered(48, 256, device)
    other, other_value = scattered(48, 256, device, like=first if second == "same order" else None)
    if second == "adjacent":
        codes = other.to_codes()
        other = PackedWeight.from_codes("int4", *codes, dtype=x.dtype)
        other_value = value_of_codes("int4", *codes, 64)
    elif second == "dense":
        other = other.unpack()
    for step in (1, -1):
        weights, values = [first, other][::step], [value, other_value][::step]
        for result, each in zip(linear_multi(x, weights), values, strict=True):
            assert_equal(result, rounded_once(x, each))
        expected = gated_in_float64(x, *values, "relu").to(x.dtype)
        assert_equal(gated_linear(x, *weights, activation="relu"), expected)


@pytest.mark.hopper
def test_layers_of_one_order_share_one_gather_and_one_launch():
    x, (first, _) = exact_x(3, 256, device="cuda"), scattered(48, 256, "cuda")
    second, _ = scattered(48, 256, "cuda", like=first)
    assert tuning.explain(x, first).plan.startswith("sm90")
    for call in (lambda: linear_multi(x, [first, second]), lambda: gated_linear(x, first, second)):
        gathering, product = launched_kernels(call)
        assert "gather_columns_kernel" in gathering
        assert "linear_kernel" in product


def test_copies_keep_the_order(device):
    weight, value = scattered(32, 200, device)
    target, _ = scattered(32, 200, device)
    with pytest.warns(UserWarning, match="moves to new memory"):
        target.copy_(weight)
    rebuilt = PackedWeight.from_codes(
        "int4", *weight.to_codes(), dtype=weight.dtype, group_indices=weight.group_indices
    )
    rows = torch.cat(weight.chunk(2))
    copies = (
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
        weight.half(),
        weight.cpu(),
    )
    for each in (target, rebuilt, rows, *copies):
        assert_equal(each.unpack(torch.float64).to(device), value)


def test_what_would_lose_the_order_is_refused():
    (weight, _), (other, _) = scattered(32, 256), scattered(32, 256)
    for call in (
        lambda: weight[:, :128],
        lambda: torch.cat([weight, other]),
        lambda: torch.cat([weight, weight], 1),
        lambda: torch.stack([weight, weight]),
        lambda: F.embedding(torch.arange(3), weight),
    ):
        with pytest.raises(NotImplementedError, match="group_indices"):
            call()
    with pytest.raises(RuntimeError, match="x has 264 columns but weight has 256"):
        linear(exact_x(2, 264), weight)


def test_compiled_and_exported_graphs_gather_too(device):
    layer = torch.nn.Linear(256, 32, bias=False)
    x, (weight, value) = exact_x(3, 256, device=device), scattered(32, 256, device)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    exported = torch.export.export(layer, (x,)).module()
    compiled = torch.compile(lambda x: linear(x, layer.weight), fullgraph=True)
    for call in (exported, compiled, torch.compile(layer, fullgraph=True), torch.vmap(layer)):
        assert_equal(call(x), rounded_once(x, value))


@pytest.mark.parametrize("k", [8, 331, 4104, 32768, 32776])
def test_the_gather_is_index_select(device, k):
    x = torch.randn(3, 2, k + 1, device=device).bfloat16()[..., 1:]
    order = torch.randperm(k, device=device, dtype=torch.int32)
    assert_equal(gather(x, order), x[..., order])


@pytest.mark.gpu
def test_an_index_out_of_range_stands_for_the_last_column():
    x = torch.randn(2, 64, device="cuda").half()
    order = torch.tensor([-1, 2**30] * 32, device="cuda", dtype=torch.int32)
    assert_equal(gather(x, order), x[:, -1:].expand(2, 64))
