"""nn.Linear, and what accelerate and restore keep."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrizations

from tests.support.oracle import HAS_TORCHSCRIPT, assert_equal, our_calls, ternary
from torch_ops import linear, nn


class Mlp(torch.nn.Module):
    def __init__(self, width=16, activation=None, bias=False):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(width, width, bias) for _ in range(3))
        self.activation = activation or torch.nn.SiLU()

    def forward(self, x):
        return self.down(self.activation(self.gate(x)) * self.up(x))


def small_model():
    model = torch.nn.Sequential(Mlp(), torch.nn.LayerNorm(16), Mlp(), torch.nn.Linear(16, 16))
    model[3].weight = model[0].up.weight
    return model.requires_grad_(False)


FUSED = {"gated_linear": 2, "linear": 3}
X = torch.linspace(-2, 2, 48).view(3, 16)


def test_linear_is_a_torch_linear_on_our_op(device):
    layer = nn.Linear(16, 8, device=device, dtype=torch.bfloat16)
    x = ternary(2, 3, 16, device=device)
    assert isinstance(layer, torch.nn.Linear)
    assert_equal(layer(x), linear(x, layer.weight, layer.bias))
    assert our_calls(lambda: layer(x)) == {"linear": 1}
    assert "batch_invariant=True" in repr(nn.Linear(2, 2, batch_invariant=True))


class Scaled(torch.Tensor):
    """Like a quantised weight: only F.linear knows what it stands for."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 3 * result.as_subclass(torch.Tensor) if function is F.linear else result


def test_linear_takes_what_only_f_linear_takes():
    layer = nn.Linear(16, 16, bias=False)
    nested = torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged)
    assert_equal(layer(nested).values(), F.linear(nested, layer.weight).values())
    assert_equal(layer(X.to_sparse()), F.linear(X.to_sparse(), layer.weight))
    layer.bias = torch.nn.Parameter(torch.ones(1))
    assert_equal(layer(X), F.linear(X, layer.weight, layer.bias))
    complex_layer = nn.Linear(16, 4, dtype=torch.complex64)
    assert_equal(complex_layer(X + 1j), F.linear(X + 1j, *complex_layer.parameters()))
    complex_layer.batch_invariant = True
    with pytest.raises(RuntimeError, match=r"batch_invariant=True needs .* \(torch.complex64"):
        complex_layer(X + 1j)
    torch.testing.assert_close(torch.fx.symbolic_trace(layer)(X), layer(X))


def test_accelerate_keeps_modules_parameters_keys_ties_and_hooks():
    model = small_model()
    seen = []
    model[3].register_forward_hook(lambda *_: seen.append("hook"))
    modules, parameters, keys = [*model.modules()], [*model.parameters()], [*model.state_dict()]
    expected = model(X)
    report = nn.accelerate(model)
    assert [*map(id, model.modules())] == [*map(id, modules)]
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert [*model.state_dict()] == keys
    assert model[3].weight is model[0].up.weight
    assert isinstance(model[0], Mlp)
    assert isinstance(model[3], torch.nn.Linear)
    torch.testing.assert_close(model(X), expected)
    assert seen == ["hook"] * 2
    assert our_calls(lambda: model(X)) == FUSED
    assert (len(report.replaced), [*report.fused], report.skipped) == (7, ["0", "2"], {})
    assert "* (2): gated_linear(gate, up, silu)" in str(report)


def test_accelerate_is_idempotent_and_restore_undoes_it():
    model = small_model()
    before = [(type(module), [*vars(module)]) for module in model.modules()]
    expected = model(X)
    report = nn.accelerate(model)
    classes = [*map(type, model.modules())]
    assert nn.accelerate(model) == report
    assert [*map(type, model.modules())] == classes
    nn.restore(model)
    assert [(type(module), [*vars(module)]) for module in model.modules()] == before
    assert_equal(model(X), expected)
    assert b"torch_ops" not in pickle.dumps(model)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_accelerated_and_uses_its_own_weights(duplicate):
    model = small_model()
    nn.accelerate(model)
    model[3].batch_invariant = True
    expected = model(X)
    twin = duplicate(model)
    model[0].gate.weight.zero_()
    assert_equal(twin(X), expected)
    assert our_calls(lambda: twin(X)) == FUSED
    assert twin[3].batch_invariant


def test_it_moves_and_loads_new_weights(device):
    model, other = small_model(), small_model().to(device, torch.float64)
    nn.accelerate(model)
    model.to(device, torch.float64).load_state_dict(other.state_dict(), assign=True)
    torch.testing.assert_close(model(X.to(device).double()), other(X.to(device).double()))


def test_a_dropped_model_is_freed_without_the_garbage_collector():
    nn.accelerate(small_model())
    gc.disable()
    try:
        model = small_model()
        nn.accelerate(model)
        model(X)
        weight = weakref.ref(model[0].gate.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_accelerate_allocates_nothing():
    model = Mlp(1024).cuda().bfloat16()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    nn.accelerate(model)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_what_it_does_not_understand_is_left_alone_and_named():
    model = torch.nn.Sequential(*(kind(16, 16) for kind in (Doubling, *[torch.nn.Linear] * 3)))
    parametrizations.weight_norm(model[1])
    model[2].weight = torch.nn.Parameter(model[2].weight.data.as_subclass(Scaled))
    model[3].forward = lambda x: F.linear(x, model[3].weight) + 1
    classes, expected = [*map(type, model)], model(X)
    report = nn.accelerate(model, batch_invariant=True)
    assert [*map(type, model)] == classes
    assert_equal(model(X), expected)
    for reason, word in zip(
        report.skipped.values(), ("Doubling", "parametrised", "Scaled", "wrapped"), strict=True
    ):
        assert word in reason
    assert report.batch_dependent.keys() >= report.skipped.keys()


def test_batch_invariant_mode_names_what_is_left_and_can_be_switched():
    model = torch.nn.Sequential(Mlp(200), torch.nn.LayerNorm(200), torch.nn.Conv1d(4, 4, 1))
    model.append(torch.nn.MultiheadAttention(8, 2)).append(torch.nn.Embedding(4, 4))
    report = nn.accelerate(model.requires_grad_(False), batch_invariant=True)
    assert [*report.batch_dependent] == ["1", "2", "3", "3.out_proj"]
    assert "Still batch-dependent: 4" in str(report)
    x = torch.randn(50, 200)
    assert_equal(model[0](x[7:8]), model[0](x)[7:8])
    assert not nn.accelerate(model).batch_dependent
    assert not model[0].down.batch_invariant


def test_batch_invariant_bits_do_not_depend_on_the_grad_mode():
    model, x = Mlp(64).bfloat16(), torch.randn(9, 64, dtype=torch.bfloat16)
    assert nn.accelerate(model, batch_invariant=True).fused == {"": "gated_linear(gate, up, silu)"}
    trained = model(x)
    with torch.no_grad():
        assert_equal(model(x), trained)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has no TorchScript")
def test_torchscript():
    model = Mlp()
    nn.accelerate(model)
    for converted in (torch.jit.trace(model, X), torch.jit.script(model)):
        torch.testing.assert_close(converted(X), model(X))
        assert our_calls(lambda converted=converted: converted(X)) == {"linear": 3}


def test_restore_reaches_a_layer_that_was_parametrised_since():
    layer = torch.nn.Linear(16, 16)
    nn.accelerate(layer)
    nn.restore(parametrizations.weight_norm(layer))
    assert our_calls(lambda: layer(X)) == {}
    assert (
        type(torch.nn.utils.parametrize.remove_parametrizations(layer, "weight")) is torch.nn.Linear
    )


def test_a_class_that_registers_its_subclasses_gets_none():
    class Registered(Mlp):
        def __init_subclass__(cls):
            pytest.fail("a subclass was made")

    assert "would notice the subclass" in nn.accelerate(Registered()).skipped[""]


def test_fused_classes_do_not_share_dynamos_limit():
    torch.compiler.reset()
    models = [type(f"Mlp{index}", (Mlp,), {})() for index in range(3)]
    with torch._dynamo.config.patch(recompile_limit=1):
        for model in models:
            nn.accelerate(model)
            torch.testing.assert_close(
                torch.compile(model, fullgraph=True, backend="eager")(X), model(X)
            )


def test_bad_arguments():
    for function in (nn.accelerate, nn.restore):
        with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got dict"):
            function({})
    with pytest.raises(TypeError, match="expected a bool as batch_invariant, got 'yes'"):
        nn.accelerate(small_model(), batch_invariant="yes")
