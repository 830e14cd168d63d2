"""What the torch.compile pass fuses, what it leaves, and how it lives with Inductor."""

import collections
import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

from tests.support.oracle import ACTIVATIONS, assert_equal, our_calls, run_python, ternary
from torch_ops import gated_linear, linear, linear_multi

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def gpt2_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def operands(device, dtype=torch.bfloat16, **options):
    shapes = [(2, 5, 64), (64, 64), (64, 64)]
    return [
        (torch.randn(s, device=device, dtype=dtype) / 3).requires_grad_(**options) for s in shapes
    ]


def graph_after_the_pass(function, *tensors):
    """Inductor's graph as the user's own last pass sees it. No code is generated."""

    class Seen(Exception):
        pass

    def stop(graph):
        graphs.append(graph.owning_module)
        raise Seen

    graphs = []
    with pytest.raises(Exception, match="Seen"):
        torch.compile(function, fullgraph=True, options={"post_grad_custom_post_pass": stop})(
            *tensors
        )
    graphs[0].graph.lint()
    return graphs[0].graph


def ops_of(graph):
    calls = [node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    return [op._opname for op in calls]


def evaluate(graph, **tensors):
    """Dynamo's versions order the inputs differently. Those of one shape go by first use."""
    by_shape = collections.defaultdict(list)
    for tensor in tensors.values():
        by_shape[tensor.shape].append(tensor)
    shapes = [node.meta["val"].shape for node in graph.find_nodes(op="placeholder")]
    inputs = [by_shape[shape].pop(0) for shape in shapes]
    return torch.fx.Interpreter(graph.owning_module, graph=graph).run(*inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("name", "function"),
    [
        *(item for item in ACTIVATIONS.items() if item[0]),
        ("gelu_tanh", gpt2_gelu),
        ("silu", lambda z: z.sigmoid() * z),
    ],
)
def test_everything_folds_into_the_products(dtype, name, function):
    x, a, b = operands("cpu", dtype, requires_grad=False)

    def layers(x, a, b):
        hidden = function(linear(x, a)) * linear(x, b)
        return x + function(linear(hidden, a))

    graph = graph_after_the_pass(layers, x, a, b)
    assert ops_of(graph) == ["gated_linear", "linear"]
    expected = linear(gated_linear(x, a, b, activation=name), a, activation=name, residual=x)
    assert_equal(evaluate(graph, x=x, a=a, b=b)[0], expected)


def test_siblings_merge_with_their_biases_and_under_autocast():
    x, a, b = operands("cpu", torch.float32, requires_grad=False)

    def layers(x, a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return linear(x, a).cos(), linear(x, b.t()).cos()

    graph = graph_after_the_pass(layers, x, a, b)
    assert [op for op in ops_of(graph) if "linear" in op] == ["linear_multi"]
    assert_equal(evaluate(graph, x=x, a=a, b=b), layers(x, a, b))

    def biased(x, a, b, bias):
        return linear(x, a), linear(x, b, bias)

    graph = graph_after_the_pass(biased, x, a, b, bias := a[0].clone())
    assert ops_of(graph) == ["linear_multi"]
    assert_equal(evaluate(graph, x=x, a=a, b=b, bias=bias), biased(x, a, b, bias))


def test_a_weight_is_hoisted_above_both_groups_that_need_it():
    def layers(x, y, a, b):
        first, second = linear(x, a), linear(y, a)
        return first, second, linear(y, transposed := b.t()), linear(x, transposed)

    x, a, b = operands("cpu", requires_grad=False)
    with torch._inductor.config.patch(reorder_for_locality=False):
        assert ops_of(graph_after_the_pass(layers, x, x + 1, a, b)).count("linear_multi") == 2


def used_twice(x, a, b):
    y = linear(x, a)
    return F.silu(y), y + x, linear(x.cos(), b)


def inner_value_escapes(x, a, b):
    y = linear(x, a)
    gate = y.sigmoid()
    return y * gate, gate, linear(x.cos(), b)


def input_is_written_in_between(x, a, b):
    y = linear(x, a)
    x.mul_(2)
    return y, linear(x, b)


def other_operand_is_not_gated(x, a, b):
    y, z = linear(x, a), linear(x.cos(), b)
    return y * z.sigmoid()


LEFT_ALONE = {
    "used twice": used_twice,
    "an inner value escapes": inner_value_escapes,
    "x is written in between": input_is_written_in_between,
    "another's sigmoid": other_operand_is_not_gated,
    "other constants": lambda x, a, b: linear((y := linear(x, a)) * (1.702 * y).sigmoid(), b),
    "a broadcast addend": lambda x, a, b: linear(x, a) + linear(x[0], b).sum(0),
    "a scaled addend": lambda x, a, b: linear(torch.add(linear(x, a), x, alpha=2), b),
    "a wider addend": lambda x, a, b: linear((linear(x, a) + x.float()).cos().bfloat16(), b),
    "added to itself": lambda x, a, b: linear((y := linear(x, a)) + y, b),
    "a wider activation": lambda x, a, b: F.silu(linear(linear(x, a), b).float()),
    "an activation after a residual": lambda x, a, b: linear(linear(x, a), b, residual=x).relu(),
    "a weight from its sibling": lambda x, a, b: linear(x, linear(x, a)[0] * b[0]),
    "only one is invariant": lambda x, a, b: linear(x, a) * linear(x, b, batch_invariant=True),
    "batch invariance": lambda x, a, b: (
        linear(linear(x, a, batch_invariant=True).relu(), b, batch_invariant=True) + x
    ),
    "a forced plan": lambda x, a, b: linear(x, a, plan="cpu").relu() * linear(x, b, plan="cpu"),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_what_must_be_left_alone(case):
    x, a, b = operands("cpu", requires_grad=False)
    graph = graph_after_the_pass(LEFT_ALONE[case], x, a, b)
    assert [op for op in ops_of(graph) if "linear" in op] == ["linear"] * 2
    assert not counters["torch_ops"]


def test_gating_needs_unbiased_layers_of_one_shape():
    x, a, b = operands("cpu", requires_grad=False)

    def biased(x, a, b):
        return F.silu(linear(x, a)) * linear(x, b, a[0])

    def broadcast(x, a, b):
        return F.silu(linear(x, a)) * linear(x, b[:1])

    for layers in (biased, broadcast):
        assert "gated_linear" not in ops_of(graph_after_the_pass(layers, x, a, b))


def block(x, a, b):
    q, k, v = (linear(x, weight) for weight in (a, b, a))
    x = x + linear(q.cos() * k.cos() * v.cos(), b)
    return x + linear(F.silu(linear(x, a)) * linear(x, b), a)


FUSED_BLOCK = {"linear_multi": 1, "gated_linear": 1, "linear": 2}


def assert_near_float64(actual, x, a, b):
    exact = block(x.double(), a.double(), b.double())
    assert (actual - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_one_fused_graph_serves_every_m(device):
    _, a, b = operands(device, requires_grad=False)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(block, fullgraph=True, backend=counter)
    for m in (512, 2, 17, 3000):
        x = torch.randn(m, 64, device=device, dtype=torch.bfloat16) / 3
        if m == 512:
            torch._dynamo.mark_dynamic(x, 0)
        assert_near_float64(compiled(x, a, b), x, a, b)
    assert our_calls(lambda: compiled(x, a, b)) == FUSED_BLOCK
    assert counter.frame_count == 1


@pytest.mark.parametrize("device", DEVICES)
def test_training_keeps_what_the_backward_pass_needs(device):
    tensors = operands(device, torch.float32)
    ours, expected = (
        torch.autograd.grad(function(*tensors).square().mean(), tensors)
        for function in (torch.compile(block, fullgraph=True), block)
    )
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.hopper
def test_reduce_overhead_replays_with_new_inputs_and_weights():
    x, a, b = operands("cuda", requires_grad=False)
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        for tensor in (x, a):
            tensor.normal_(std=0.3)
        assert_near_float64(compiled(x, a, b), x, a, b)
    assert not counters["inductor"]["cudagraph_skips"]
    assert our_calls(lambda: compiled(x, a, b)) == {}  # A replay dispatches nothing.


class CountingPass(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        CountingPass.calls += 1

    def uuid(self):
        return "counting"


def test_it_is_cached_beside_the_users_passes_and_is_part_of_the_key(tmp_path):
    script = """
import sys, torch
from torch._dynamo.utils import counters
from tests.integration.test_compile_pass import *
from torch_ops._integration.inductor import FuseLinears
if sys.argv[1] == "changed":
    FuseLinears.uuid = lambda self: b"another release"
torch._inductor.config.cpp_cache_precompile_headers = False  # It would not pay for one graph.
torch._inductor.config.post_grad_custom_pre_pass = CountingPass()
torch._inductor.config.post_grad_custom_post_pass = CountingPass()
layers = torch.compile(lambda x, a, b: linear(x, a).relu() * linear(x, b))
tensors = operands("cpu", requires_grad=False)
calls = our_calls(lambda: layers(*tensors))
print(calls, CountingPass.calls, counters["inductor"]["fxgraph_cache_hit"])
"""
    outputs = [
        run_python("-c", script, run, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)).stdout.strip()
        for run in ("first", "second", "changed")
    ]
    assert outputs == [f"{{'gated_linear': 1}} {counts}" for counts in ("2 0", "0 1", "2 0")]


class AllOperators(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = torch.nn.Parameter(ternary(16, 16, device=device))

    def forward(self, x):
        w = self.weight
        return (
            linear(x, w, w[0], activation="relu", residual=x),
            gated_linear(x, w, w.t()),
            *linear_multi(x, [w, w[:8]], [None, w[0, :8]]),
            *linear_multi(x, [w, w], [None, None]),
        )


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_loads_and_runs(device, strict, tmp_path):
    model = AllOperators(device)
    rows = {"x": {0: torch.export.Dim("m")}}
    program = torch.export.export(
        model, (ternary(4, 16, device=device),), dynamic_shapes=rows, strict=strict
    )
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    x = ternary(37, 16, device=device)
    assert_equal(loaded(x), model(x))
    assert our_calls(lambda: loaded(x)) == {"linear": 1, "gated_linear": 1, "linear_multi": 2}
