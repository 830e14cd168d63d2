"""A checkpoint computes no more of our products again than it would of PyTorch's."""

import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from tests.support.oracle import Glu
from torch_ops import gated_linear, gemm, linear, nn

aten, ours = torch.ops.aten, torch.ops.torch_ops
PRODUCTS = dict.fromkeys([aten.mm, aten.addmm, aten.bmm, ours.linear, ours.gemm], 1)
PRODUCTS |= {ours.gated_linear: 2, ours.packed_linear: 1}


def every_other_product():
    """As torchtitan's policy does, it counts them."""
    seen = {False: 0, True: 0}

    def policy(context, op, *args, **kwargs):
        seen[context.is_recompute] += op is aten.mm.default
        keeps = op is aten.mm.default and seen[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def keeping(*ops):
    return functools.partial(create_selective_checkpoint_contexts, [*ops])


def by_width(context, op, *args, **kwargs):
    return op is aten.mm.default and args[1].shape[1] != 128


def by_output(context, op, *args, **kwargs):
    """Newer PyTorch shows a policy the result."""
    if op is not aten.mm.default:
        return False
    return getattr(context, "op_output", args[1]).shape[1] != 128


# The options of `checkpoint`, and the products in a backward pass: 6 are the gradients.
KINDS = {
    "full": ({}, 8),
    "selective": ({"context_fn": keeping(aten.mm.default, aten.addmm.default)}, 6),
    "selective, keeping none": ({"context_fn": keeping(aten.relu.default)}, 8),
    "by shape": (
        {"context_fn": functools.partial(create_selective_checkpoint_contexts, by_width)},
        8,
    ),
    "by output": (
        {"context_fn": functools.partial(create_selective_checkpoint_contexts, by_output)},
        8,
    ),
    "every other": ({"context_fn": every_other_product}, 7),
    "reentrant": ({"use_reentrant": True}, 9),
}


class ProductCounter(TorchDispatchMode):
    """Entered first, it lies beneath a checkpoint's own mode, and so sees only what is computed."""

    products = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (ours.linear_multi, ours.packed_linear_multi):
            self.products += len(args[1])
        self.products += PRODUCTS.get(op.overloadpacket, 0)
        return op(*args, **kwargs or {})


def backward_pass(function, x, leaves):
    """Its number of products, and the gradients."""
    for leaf in leaves:
        leaf.grad = None
    loss = function(x).square().sum()
    with ProductCounter() as counter:
        loss.backward()
    return counter.products, [leaf.grad for leaf in leaves]


@pytest.mark.parametrize(
    ("kind", "is_compiled"),
    [*((kind, False) for kind in KINDS), ("full", True), ("selective", True)],
)
def test_products_in_the_backward_pass(device, kind, is_compiled):
    torch.compiler.reset()
    options, products = KINDS[kind]
    stock, x = Glu().to(device), torch.randn(8, 64, device=device, requires_grad=True)
    model = copy.deepcopy(stock)
    nn.accelerate(model)

    def run(model):
        def step(x):
            return checkpoint(model, x, **{"use_reentrant": False} | options)

        step = torch.compile(step, fullgraph=True) if is_compiled else step
        return backward_pass(step, x, [x, *model.parameters()])

    (count, gradients), (stock_count, expected) = run(model), run(stock)
    assert count == stock_count == products
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "kept", "products"),
    [
        (lambda x, w: linear(x, w, w[0]), aten.addmm.default, 1),
        (lambda x, w: linear(x, w), ours.linear.default, 1),
        (lambda x, w: gemm(x, w), aten.mm.default, 1),
        (lambda x, w: gemm(x[None], w[None]), aten.bmm.default, 1),
        (lambda x, w: gated_linear(x, w, w), aten.mm.default, 2),
    ],
    ids=["biased", "named itself", "gemm", "batched gemm", "gated"],
)
def test_each_operator_is_skipped_when_last_and_kept_on_request(layer, kept, products):
    x, weight = (torch.randn(8, 8, requires_grad=True) for _ in range(2))

    def count(function, **options):
        step = functools.partial(checkpoint, function, use_reentrant=False, **options)
        return backward_pass(step, x, [x, weight])[0]

    plain = backward_pass(lambda x: layer(x, weight), x, [x, weight])[0]
    assert count(lambda x: layer(x.sin(), weight)) == plain
    assert count(lambda x: layer(x, weight).sin()) == plain + products
    assert count(lambda x: layer(x, weight).sin(), context_fn=keeping(kept)) == plain
