"""experts on every device, with whatever plans it gets."""

import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.experts.test_grouped_linear import LAYOUTS
from tests.support.experts_oracle import Layer, assert_near, experts_in_float64
from tests.support.oracle import assert_equal, our_calls, ternary
from torch_ops import experts, pack
from torch_ops._experts import top_experts

GATES = [None, "relu", "gelu", "gelu_tanh", "silu", "clamped_swiglu"]


def random_layer(tokens, device, dtype=torch.bfloat16, count=6, hidden=128, inner=96, each=3):
    def randn(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    return {
        "x": randn(tokens, hidden),
        "gate_up": randn(count, 2 * inner, hidden) * (4 * hidden**-0.5),
        "down": randn(count, hidden, inner) * inner**-0.5,
        "indices": torch.randint(count + 1, (tokens, each), device=device),
        "routing_weights": randn(tokens, each).abs(),
        "gate_up_bias": randn(count, 2 * inner),
        "down_bias": randn(count, hidden),
        "residual": randn(tokens, hidden),
    }


ROUTINGS = {
    "all to one expert": lambda indices: indices.fill_(3),
    "an expert with none": lambda indices: indices.masked_fill_(indices == 0, 1),
    "one expert twice": lambda indices: indices[:, 1].copy_(indices[:, 0]),
    "all skipped": lambda indices: indices.fill_(12),
    "far out of range": lambda indices: indices[:, 0].add_(2**32),
}


@pytest.mark.parametrize("tokens", [0, 1, 8, 9, 300])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_skewed_routing(routing, tokens, device):
    layer = Layer("dense", 12, 72, 40, device=device)
    indices, weights = layer.routing(tokens, 4)
    ROUTINGS[routing](indices)
    weights[(indices < 0) | (indices >= 12)] = torch.nan
    layer.assert_exact(layer.exact_x(tokens), indices, weights, **layer.biases)


@pytest.mark.parametrize("kind", ["transposed", "lossless", "fp8-block", "int4-64-zeros", "mxfp4"])
@pytest.mark.parametrize(("hidden", "inner"), [(96, 160), (35, 21)])
def test_kinds_of_weight(kind, hidden, inner, device):
    layer = Layer(kind, 4, hidden, inner, device=device)
    indices, weights = layer.routing(40, 11)
    residual = ternary(40, hidden, device=device)
    layer.assert_exact(layer.exact_x(40), indices.int(), weights.float(), residual=residual)


@pytest.mark.parametrize("shape", [(0, 16, 8, 2), (3, 0, 8, 2), (3, 16, 0, 2), (3, 16, 8, 0)])
def test_empty_sizes(shape, device):
    layer = random_layer(5, device, torch.float32, *(size or 1 for size in shape))
    count, hidden, inner, each = shape
    for name, dims in {
        **dict.fromkeys(["x", "residual"], (5, hidden)),
        **dict.fromkeys(["indices", "routing_weights"], (5, each)),
        "gate_up": (count, 2 * inner, hidden),
        "down": (count, hidden, inner),
        "gate_up_bias": (count, 2 * inner),
        "down_bias": (count, hidden),
    }.items():
        part = layer[name][tuple(map(slice, dims))]
        layer[name] = part if name == "indices" else part.bfloat16()
    assert_near(experts(**layer), experts_in_float64(**layer))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("activation", GATES)
def test_gates(activation, interleaved, any_dtype, device):
    layer = random_layer(33, device, any_dtype)
    options = {"activation": activation, "interleaved": interleaved, "limit": 3}
    exact = experts_in_float64(**layer, **options)
    assert_near(experts(**layer, **options), exact, 2 if any_dtype.itemsize == 2 else 16)


def test_the_clamped_gate_keeps_a_nan(device):
    layer = random_layer(3, device) | {"indices": torch.arange(9, device=device).view(3, 3) // 3}
    layer["gate_up_bias"][0, 0] = layer["gate_up_bias"][1, -1] = torch.nan
    result = experts(**layer, activation="clamped_swiglu")
    assert result.isnan().all(1).tolist() == [True, True, False]


def test_routing_weights_in_float32_are_not_rounded(device):
    layer = random_layer(2, device, each=2) | {"residual": None}
    layer["indices"].fill_(1)
    layer["routing_weights"] = torch.tensor([[1 + 2.0**-12, -1]] * 2, device=device)
    one = layer | {"routing_weights": torch.tensor([[2.0**-12, 0]] * 2, device=device)}
    assert_equal(experts(**layer), experts(**one))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, device):
    for name in (layer := random_layer(20, device)):
        changed = layer | {name: LAYOUTS[layout](layer[name])}
        assert_near(experts(**changed), experts_in_float64(**changed))


@pytest.mark.parametrize("format", [None, "int4", "lossless"])
@pytest.mark.parametrize("activation", ["silu", "clamped_swiglu"])
def test_batch_invariance(format, activation, device):
    layer = random_layer(3000 if device == "cuda" else 150, device, hidden=1024, inner=208)
    if format:
        layer |= {name: pack(layer[name], format) for name in ("gate_up", "down")}
    options = {"batch_invariant": True, "activation": activation, "interleaved": format == "int4"}
    whole = experts(**layer, **options)
    for rows in (slice(5, 6), slice(3, 13), slice(20, 140)):
        own = {name: layer[name][rows] for name in ("x", "indices", "routing_weights", "residual")}
        assert_equal(experts(**layer | own, **options), whole[rows])


def gradients(function, layer, grad, **options):
    leaves = {
        k: v.detach().requires_grad_()
        for k, v in layer.items()
        if type(v) is torch.Tensor and k != "indices"
    }
    result = function(**layer | leaves, **options)
    return dict(zip(leaves, torch.autograd.grad(result, [*leaves.values()], grad), strict=True))


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "clamped_swiglu", "interleaved": True, "limit": 99}],
    ids=["silu", "gpt-oss"],
)
def test_gradients_in_16_bits(options, format, dtype, device):
    layer = random_layer(70, device, dtype)
    values = dict(layer)
    if format:
        layer |= {name: pack(layer[name], format) for name in ("gate_up", "down")}
        values |= {name: layer[name].unpack(torch.float64) for name in ("gate_up", "down")}
    grad = torch.randn_like(layer["x"])
    exact = gradients(experts_in_float64, values, grad.double(), **options)
    for name, result in gradients(experts, layer, grad, **options).items():
        assert_near(result[None], exact[name][None].double())
    trained = layer | {"x": layer["x"].clone().requires_grad_()}
    assert_equal(experts(**trained, **options), experts(**layer, **options))


@pytest.mark.parametrize(("weight", "scale"), [(2.0**-3, 2000), (2.0**-27, 1024)])
def test_a_scaled_loss_neither_overflows_nor_vanishes_in_float16(weight, scale, device):
    ones = functools.partial(torch.ones, dtype=torch.float16, device=device)
    layer = {"x": ones(1, 64), "gate_up": ones(1, 16, 64) / 64, "down": ones(1, 64, 8)}
    layer |= {"down_bias": ones(1, 64), "indices": ones(1, 1, dtype=torch.int64) - 1}
    layer["routing_weights"] = ones(1, 1, dtype=torch.float32) * weight
    exact = gradients(experts_in_float64, layer, ones(1, 64).double() * scale)
    results = gradients(experts, layer, ones(1, 64) * scale)
    torch.testing.assert_close(results, exact, rtol=5e-3, atol=1e-7)


@pytest.mark.parametrize("activation", GATES)
def test_every_mode_of_differentiation(activation, device):
    layer = random_layer(3, device, torch.float64, count=2, hidden=3, inner=2, each=2)
    options = {"indices": layer.pop("indices"), "activation": activation, "limit": 1.5}
    leaves = [each.requires_grad_() for each in layer.values()]

    def function(*leaves):
        return experts(**dict(zip(layer, leaves, strict=True)), **options)

    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


def test_opcheck_autocast_and_flops(device):
    layer = random_layer(5, device, torch.float32)
    low = {k: v if k in ("indices", "routing_weights") else v.bfloat16() for k, v in layer.items()}
    with torch.autocast(device, torch.bfloat16), FlopCounterMode(display=False) as counter:
        result = experts(**layer)
    assert_equal(result, experts(**low))
    assert counter.get_total_flops() == 2 * 15 * 3 * 128 * 96
    tensors = [each.requires_grad_(each.is_floating_point()) for each in layer.values()]
    arguments = (*tensors[:5], "silu", False, *tensors[5:7], False, 7.0, tensors[7])
    torch.library.opcheck(torch.ops.torch_ops.experts.default, arguments)


@pytest.mark.parametrize("kind", ["dense", "int4-32"])
def test_one_compiled_graph_serves_every_size(kind, device):
    layer = Layer(kind, 4, 64, 32, device=device)
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 40):
        x = layer.exact_x(tokens).requires_grad_()
        arguments = (x, *layer.stacks, *layer.routing(tokens, 2))
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 5 else "default"):
            results = compiled(*arguments), experts(*arguments)
        assert_equal(*results)
        assert_equal(*(torch.autograd.grad(each.sum(), x)[0] for each in results))
    assert our_calls(lambda: compiled(*arguments)) == {"experts": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("plan", [None, "portable"])
@pytest.mark.parametrize("tokens", [2, 77])
def test_a_graph_follows_new_routing_and_weights(tokens, plan):
    layer = Layer("int4-32", 6, 96, 64)
    x, routing = layer.exact_x(tokens), layer.routing(tokens, 4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = experts(x, *layer.stacks, *routing, activation="relu", plan=plan)
    for _ in range(3):
        new = Layer("int4-32", 6, 96, 64)
        sources = (*new.stacks, *new.routing(tokens, 4))
        for target, source in zip((*layer.stacks, *routing), sources, strict=True):
            target.copy_(source)
        graph.replay()
        exact = experts_in_float64(x, *new.values, *routing, activation="relu", rounding=x.dtype)
        assert_near(result, exact, 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_chain_of_layers_reads_nothing_early(tokens):
    """Each layer's routing comes from the one before it, and all share the same workspace."""
    layer = random_layer(tokens, "cuda", count=128, hidden=128, inner=256) | {"residual": None}

    def chain(between):
        x = layer["x"]
        for _ in range(50):
            weights, indices = top_experts(x, 4, normalize=True, in_float32=False)
            between()
            routing = {"x": x, "indices": indices, "routing_weights": weights}
            x = experts(**layer | routing, activation="clamped_swiglu", limit=1)
            between()
        return x

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)


@pytest.mark.hopper
def test_rows_beyond_2_to_the_31_elements():
    layer, tokens = Layer("dense", 3, 4096, 16), 2**31 // (4096 * 8) + 77
    x, (indices, weights) = layer.exact_x(tokens), layer.routing(tokens, 8)
    indices.clamp_(0, 2)
    result = experts(x, *layer.stacks, indices, weights, activation="relu")[-99:]
    last = (x[-99:], *layer.values, indices[-99:], weights[-99:])
    assert_equal(result, experts_in_float64(*last, activation="relu", rounding=x.dtype).bfloat16())


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("count", [1, 8, 33, 128, 1024, 1025])
def test_top_experts(count, normalize, any_dtype, device):
    logits = (torch.randn(9, count, device=device) * 8).round().div(4).to(any_dtype)
    logits[0], logits[1, 1:] = 0, -torch.inf
    each = min(count, 8)
    weights, indices = top_experts(logits, each, normalize=normalize, in_float32=True)
    assert_equal(indices, logits.argsort(dim=1, descending=True, stable=True)[:, :each])
    exact = logits.double().softmax(1).gather(1, indices)
    torch.testing.assert_close(
        weights, (exact / exact.sum(1, True) if normalize else exact).float()
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down": torch.zeros(6, 96, 128)}, r"expected gate_up of shape \[E, 2I, H\] and down of"),
        ({"indices": torch.zeros(5, 3)}, "expected indices to be int32 or int64"),
        (
            {"indices": torch.zeros(4, 3).long()},
            r"expected indices of shape \[5, k\], got \[4, 3\]",
        ),
        ({"routing_weights": torch.zeros(5, 6)}, r"expected routing_weights of shape \[5, 3\]"),
        ({"routing_weights": torch.zeros(5, 3).int()}, "expected routing_weights to be float16"),
        ({"down_bias": torch.zeros(128)}, r"expected down_bias of shape \[6, 128\]"),
        ({"residual": torch.zeros(5, 128).half()}, "expected residual to have the result's dtype"),
        ({"activation": "tanh"}, "expected activation to be .* or 'clamped_swiglu', got 'tanh'"),
        ({"activation": torch.relu}, "expected a name"),
        ({"limit": 0}, "expected a positive limit"),
        ({"limit": 1e300}, "expected a positive limit that float32 can hold"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(RuntimeError, match=f"experts: {message}"):
        experts(**random_layer(5, "cpu", torch.float32) | change)
