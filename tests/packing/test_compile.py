"""Packed weights under torch.compile and torch.export."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCachePickler
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.support.oracle import assert_equal, our_calls, ternary
from tests.support.packed import BY_NAME, exact_weight, in_12_bits
from torch_ops import PackedWeight, gated_linear, linear, linear_multi, pack


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Model(nn.Module):
    """Every op, a tied head, and each kind of storage."""

    def __init__(self, device="cpu"):
        super().__init__()
        for name, variant in [("a", "lossless"), ("b", "int4-64-zeros"), ("c", "fp8-row")]:
            weight = exact_weight(BY_NAME[variant], 64, 128, device=device)[0]
            setattr(self, name, nn.Parameter(weight, requires_grad=False))
        self.dense = nn.Parameter(ternary(64, 128, device=device), requires_grad=False)
        self.pruned = nn.Parameter(pack(self.dense, "lossless"), requires_grad=False)
        self.bias = nn.Parameter(ternary(64, device=device))

    def forward(self, x, tokens):
        return (
            F.linear(x, self.a, self.bias),
            x @ self.b.t(),
            linear(x, self.b, self.bias, activation="relu"),
            linear(x, self.c, quantize_x=True),
            gated_linear(x, self.b, self.c, activation="relu"),
            gated_linear(x, self.a, self.dense, activation="relu"),
            *linear_multi(x, [self.a, self.dense, self.b, self.pruned]),
            F.embedding(tokens, self.a),
        )


def inputs(rows, device="cpu"):
    return ternary(rows, 128, device=device), torch.randint(64, (rows,), device=device)


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_graph_serves_every_m(dynamic, device):
    model, counter = Model(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter, dynamic=dynamic)
    with torch.no_grad():
        for rows in (3, 7, 40, 300):
            arguments = inputs(rows, device)
            assert_equal(compiled(*arguments), model(*arguments))
        assert our_calls(lambda: compiled(*arguments)) == our_calls(lambda: model(*arguments))
    assert counter.frame_count == (1 if dynamic else 2)


def test_gradients():
    model = Model()
    x, tokens = inputs(5)

    def gradients(function):
        results = function(x.requires_grad_(), tokens)
        return [torch.autograd.grad(y.sum(), x, retain_graph=True) for y in results[:3]]

    assert_equal(
        gradients(torch.compile(model, fullgraph=True, backend="aot_eager")), gradients(model)
    )


def test_a_compiled_function_follows_its_weight_through_every_change():
    compiled = torch.compile(
        lambda x, w: (linear(x, w), F.linear(x, w)), backend="aot_eager", fullgraph=True
    )
    x = ternary(3, 128, device="cpu")
    weight = exact_weight(BY_NAME["int4-32"], 64, 128)[0]

    def check(weight):
        assert_equal(compiled(x, weight), (linear(x, weight.unpack()),) * 2)

    check(weight)
    check(weight.copy_(exact_weight(BY_NAME["int4-32"], 64, 128)[0]))
    with pytest.warns(UserWarning, match="stale"):
        weight.copy_(exact_weight(BY_NAME["mxfp4"], 64, 128)[0])
    check(weight)
    check(weight[:24])
    check(exact_weight(BY_NAME["int8-row"], 2, 40, 128)[0][1])


@pytest.mark.parametrize(
    "function", [lambda w: w[16:].unpack(), lambda w: pack(w.unpack(), "lossless").unpack()]
)
def test_what_depends_on_the_values_is_never_traced(function):
    weight = exact_weight(BY_NAME["lossless"], 64, 512)[0]
    assert_equal(torch.compile(function, backend="aot_eager")(weight), function(weight))


def test_inductor(device):
    model = Model(device)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for step in range(4):
            if step == 3:  # By now it replays a CUDA graph.
                model.b.copy_(Model(device).b)
            arguments = inputs(5, device)
            assert_equal(compiled(*arguments), model(*arguments))


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(strict, tmp_path):
    model, rows = Model(), {0: torch.export.Dim("rows")}
    program = torch.export.export(model, inputs(5), dynamic_shapes=(rows, rows), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    assert type(loaded.state_dict["b"]) is PackedWeight
    arguments = inputs(9)
    for each in (program, loaded, program.run_decompositions()):
        assert_equal(each.module()(*arguments), model(*arguments))


@pytest.mark.long
def test_aot_inductor(device, tmp_path):
    model, arguments = Model(device), inputs(5, device)
    program = torch.export.export(model, arguments)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    assert_equal(torch._inductor.aoti_load_package(path)(*arguments), model(*arguments))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.filterwarnings("ignore:PackedWeight.copy_")
def test_an_exported_graph_never_misreads_a_loaded_weight(strict, assign):
    model, arguments = Model(), inputs(5)
    exported = torch.export.export(Model(), arguments, strict=strict).module()
    crowded = torch.ones(64, 128).bfloat16()
    crowded[0, :40] = 0
    model.a = nn.Parameter(in_12_bits(crowded), requires_grad=False)
    exported.load_state_dict(model.state_dict(), assign=assign)
    assert_equal(exported(*arguments), model(*arguments))

    of_the_same_size = exact_weight(BY_NAME["int8-row"], 64, 128)[0]
    exported.load_state_dict(model.state_dict() | {"c": of_the_same_size}, assign=assign)
    with pytest.raises(RuntimeError, match="layout that this graph was exported with"):
        exported(*arguments)


def test_the_compilers_cache_key_tells_layouts_apart():
    def key(weight):
        pickler = AOTAutogradCachePickler(torch.fx.symbolic_trace(nn.Identity()))
        return pickler.get_hash(FakeTensorMode().from_tensor(weight))

    dense = torch.randn(128, 256).bfloat16()
    crowded = dense.clone()
    crowded[0, :40] = 0
    weights = [pack(each, "lossless") for each in (dense, crowded, dense.relu())]
    weights += [pack(dense, "int8"), pack(dense, "fp8")]
    assert len({*map(key, weights)}) == len(weights)
    assert key(weights[0]) == key(weights[0].clone())
