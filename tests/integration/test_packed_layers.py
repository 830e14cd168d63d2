"""Packed layers under the torch.compile pass, checkpointing, vmap and the FLOP counter."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.integration.test_checkpointing import KINDS, backward_pass
from tests.integration.test_compile_pass import DEVICES, graph_after_the_pass, ops_of
from tests.support.oracle import Glu, assert_equal, our_calls, ternary
from tests.support.packed import BY_NAME, exact_weight
from torch_ops import gated_linear, linear, linear_multi, nn
from torch_ops._integration.aot_arguments import make_arguments_safe


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def weights(*variants, n=64, device="cpu"):
    return [exact_weight(BY_NAME[each], n, 64, device=device)[0] for each in variants]


def packed_glu(device="cpu", format="int4", **options):
    model = Glu().to(device, torch.bfloat16)
    nn.pack(model, format, progress=False, **options)
    return model


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_compiled_model_is_fused_for_every_batch_and_stays_packed(device):
    model = packed_glu(device, "fp8", quantize_x=True)
    sizes = [each.nbytes for each in model.parameters()]
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for m, stance in ((3, "default"), (20, "fail_on_recompile")):
        x = torch.randn(m, 64, device=device).bfloat16()
        hidden = gated_linear(x, model.gate.weight, model.up.weight, quantize_x=True)
        with torch.compiler.set_stance(stance):
            result = compiled(x)
        assert_equal(result, linear(hidden, model.down.weight, residual=x, quantize_x=True))
    assert our_calls(lambda: compiled(x)) == {"packed_gated_linear": 1, "packed_linear": 1}
    assert [each.nbytes for each in model.parameters()] == sizes


def test_the_pass_keeps_each_weights_format():
    def layers(x, a, b, c, d):
        hidden = F.relu(linear(x, a)) * linear(x, b)
        return linear(hidden, c, x[0]), linear(hidden, d)

    x = ternary(5, 64, device="cpu")
    a, b, c, d = *weights("int4-32", "mxfp4", "int8-row"), *weights("fp8-row", n=32)
    compiled = torch.compile(layers, fullgraph=True)
    hidden = gated_linear(x, a, b, activation="relu")
    assert_equal([*compiled(x, a, b, c, d)], linear_multi(hidden, [c, d], [x[0], None]))
    calls = our_calls(lambda: compiled(x, a, b, c, d))
    assert calls == {"packed_gated_linear": 1, "packed_linear_multi": 1}


def test_only_layers_of_one_kind_and_one_quantize_x_share_a_launch():
    def layers(x, a, b, dense):
        return linear(x, a, quantize_x=True) * linear(x, b), linear(x, dense)

    x, dense = ternary(5, 64, device="cpu"), ternary(64, 64, device="cpu")
    graph = graph_after_the_pass(layers, x, *weights("fp8-row", "fp8-row"), dense)
    assert ops_of(graph) == ["packed_linear", "packed_linear", "mul", "linear"]


def test_no_dtype_or_empty_list_is_left_for_aotinductor_to_garble():
    [weight], ours = weights("int4-32"), torch.ops.torch_ops

    def layers(x, data):
        return [
            ours.packed_linear(x, data, weight._layout, out_dtype=torch.float32),
            *ours.packed_linear_multi(x, [data], weight._layout, []),
            ours.unpack(data, weight._layout, torch.float16),
        ]

    operands = ternary(5, 64, device="cpu"), weight._data
    traced = torch.fx.experimental.proxy_tensor.make_fx(layers)(*operands)
    make_arguments_safe(traced.graph)
    traced.recompile()
    arguments = [each for node in traced.graph.nodes for each in node.args]
    assert not any(isinstance(each, torch.dtype) or each == [] for each in arguments)
    assert_equal(traced(*operands), layers(*operands))


@pytest.mark.parametrize(
    "kind", ["selective", "selective, keeping none", "by shape", "every other"]
)
def test_a_checkpoint_policy_sees_packed_products_as_dense_ones(kind, device):
    model, options = packed_glu(device), KINDS[kind][0]
    x = torch.randn(5, 64, device=device).bfloat16().requires_grad_()
    plain_products, plain_gradients = backward_pass(model, x, [x])
    products, gradients = backward_pass(
        lambda x: checkpoint(model, x, use_reentrant=False, **options), x, [x]
    )
    assert products - plain_products == KINDS[kind][1] - 6
    torch.testing.assert_close(gradients, plain_gradients, rtol=0, atol=0 if x.is_cpu else 0.1)


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_makes_one_call_of_a_batch(device):
    a, b = weights("int4-32", "int4-32", device=device)

    def layers(x):
        gated = gated_linear(x, a, b, activation="relu")
        return [linear(x, a, residual=x), gated, *linear_multi(x, [a, b])]

    x = ternary(2, 3, 64, device=device)
    batched = torch.vmap(layers, in_dims=1, out_dims=1)
    assert_equal(batched(x), layers(x))


def test_the_flop_counter_counts_what_it_does_for_dense_weights():
    def flops(a, b):
        x = ternary(2, 3, 64, device="cpu").requires_grad_()
        with FlopCounterMode(display=False) as counter:
            linear(x.detach(), a, out=x.new_empty(2, 3, 48))
            gated_linear(x.detach(), a, b)
            sum(linear_multi(x, [a, b]), linear(x, a)).sum().backward()
        return counter.get_total_flops()

    packed = weights("int4-32", "mxfp4", n=48)
    assert flops(*packed) == flops(*(each.unpack() for each in packed)) == 9 * 2 * 6 * 48 * 64
