"""nn.pack and nn.unpack: which weights they take, what they report, and what they free."""

import copy
import io
import itertools
import weakref

import pytest
import torch
from torch.nn import Embedding, Linear, ModuleDict, Parameter, Sequential
from torch.nn.utils import parametrizations, prune

from tests.support.oracle import Glu, assert_equal, our_calls, ternary
from tests.support.packed import FEW, value_of
from torch_ops import PackedWeight, gated_linear, linear, linear_multi, nn, pack

pytestmark = pytest.mark.filterwarnings("error:.*PackedWeight")


def layers(*widths, dtype=torch.bfloat16):
    return Sequential(*(Linear(k, n) for k, n in itertools.pairwise(widths))).to(dtype)


def quietly_packed(model, format="int4", **options):
    return nn.pack(model, format, progress=False, **options)


def packed_names(model):
    weights = model.named_parameters(remove_duplicate=False)
    return [name.removesuffix(".weight") for name, each in weights if type(each) is PackedWeight]


def snapshot(model):
    return [*map(id, model.parameters())], [*map(type, model.modules())]


@pytest.mark.parametrize("variant", FEW, ids=str)
def test_each_weight_is_what_pack_makes_of_it_and_the_report_adds_up(variant, device):
    model = layers(256, 384, 144).to(device)
    stock = copy.deepcopy(model)
    options = {"group_size": variant.group_size, "symmetric": variant.symmetric}
    report = quietly_packed(model, variant.format, **options)

    saved, errors = 0, {}
    for name, layer in model.named_children():
        dense = stock.get_submodule(name).weight.detach()
        assert type(layer) is nn.Linear
        assert not layer.weight.requires_grad
        assert_equal(value_of(layer.weight), value_of(variant.pack(dense)))
        saved += dense.nbytes - layer.weight.nbytes
        change = layer.weight.unpack().double() - dense.double()
        errors[name] = (change.norm() / dense.double().norm()).item()
    assert report.bytes_saved == saved > 0
    assert report.relative_errors == pytest.approx(errors, rel=1e-3)
    assert report.largest_relative_error == pytest.approx(max(errors.values()), rel=1e-3)
    assert [*report.packed] == ["0", "1"]
    assert f"saved {saved:,} bytes" in repr(report)
    assert ("No weight has changed" in repr(report)) == (variant.format == "lossless")
    assert "no faster on the CPU, or on GPUs other than Hopper" in repr(report)


def test_the_progress_bar_counts_weights(capsys):
    model = layers(128, 128, 128)
    nn.pack(model, "int8")
    nn.unpack(model)
    bars = capsys.readouterr().err
    assert "Packing: 100%" in bars
    assert "Unpacking: 100%" in bars
    assert "2/2" in bars


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "int3"}, ValueError, "as format, got 'int3'"),
        ({"group_size": 48}, ValueError, "as group_size, got 48"),
        ({"group_size": 200}, ValueError, "got 200"),  # A whole row of the first layer only.
        ({"format": "fp8", "symmetric": False}, ValueError, "symmetric=True for fp8"),
        ({"symmetric": "no"}, TypeError, "a bool as symmetric, got 'no'"),
        ({"quantize_x": True}, ValueError, "'fp8' for quantize_x=True, got 'int4'"),
        ({"batch_invariant": 1}, TypeError, "a bool as batch_invariant"),
        ({"skip": ["0", "lm_haed"]}, ValueError, "none is 'lm_haed'"),
        ({"skip": [0]}, TypeError, r"names as skip, got \[0\]"),
        ({"format": "lossless"}, ValueError, "in bfloat16 for lossless, got torch.float16"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    model = layers(200, 128, 64, dtype=torch.float16)
    before = snapshot(model)
    with pytest.raises(error, match=message):
        quietly_packed(model, **options)
    assert snapshot(model) == before


@pytest.mark.parametrize("function", [quietly_packed, nn.unpack])
def test_a_tensor_is_no_model(function):
    with pytest.raises(TypeError, match=r"pack: expected a torch\.nn\.Module, got Tensor"):
        function(torch.ones(2, 2))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_bad_last_weight_changes_nothing(value, device):
    model = layers(256, 256, 256).to(device)
    model[1].weight.data[-1, -1] = value
    before = snapshot(model)
    with pytest.raises(ValueError, match="finite weights for int4, got inf or NaN in 1"):
        quietly_packed(model)
    assert snapshot(model) == before
    assert [*quietly_packed(model, "lossless").packed] == ["0", "1"]


@pytest.mark.parametrize(
    ("skip", "packed"),
    [
        ("up", ["0.gate", "0.down", "10.gate", "10.down"]),
        (["0"], ["10.gate", "10.up", "10.down"]),
        (("*.gate", "10.d*"), ["0.up", "0.down", "10.up"]),
    ],
)
def test_skip_takes_the_ends_of_names(skip, packed):
    model = ModuleDict({"0": Glu(), "10": Glu()})
    report = quietly_packed(model, skip=skip)
    assert packed_names(model) == packed
    assert {*report.not_packed.values()} == {"skip names it"}


@pytest.mark.parametrize("format", ["int4", "lossless"])
def test_lossy_formats_spare_routers_and_heads(format):
    def layer():
        return Linear(256, 64)

    mixture = ModuleDict({"gate": layer(), "experts": Sequential(layer())})
    parts = {"embed": Embedding(64, 256), "glu": ModuleDict({"gate": layer()}), "moe": mixture}
    model = ModuleDict(parts | {"router": Sequential(layer()), "lm_head": layer()}).bfloat16()
    report = quietly_packed(model, format)
    spared = ["moe.gate", "router.0", "lm_head"] if format == "int4" else []
    assert [*report.not_packed] == spared
    assert len(packed_names(model)) == 5 - len(spared)


def test_a_gates_own_layer_and_a_compiled_models_head_are_spared():
    parts = {name: layers(256, 64) for name in ("gate", "experts", "shared_mlp")}
    model = torch.compile(ModuleDict({"moe": ModuleDict(parts), "output": Linear(256, 64)}))
    assert [*quietly_packed(model).not_packed] == ["_orig_mod.moe.gate.0", "_orig_mod.output"]


def test_a_call_that_packs_nothing_says_so_first():
    for model in (layers(4, 4), torch.nn.ReLU()):
        assert repr(quietly_packed(model)).startswith("This call packed nothing.")
        assert "packed nothing" not in repr(nn.accelerate(model))


@pytest.mark.parametrize("tie", [lambda weight: weight, lambda weight: Parameter(weight.data)])
def test_shared_weights_stay_shared(tie):
    model = layers(256, 256, 256, 256, 256, 256).append(Embedding(256, 256).bfloat16())
    for holder, source in ((1, 0), (2, 5), (3, 4)):
        model[holder].weight = tie(model[source].weight)
    report = quietly_packed(model, "lossless", skip="4")
    assert packed_names(model) == ["0", "1"]
    assert model[0].weight is model[1].weight
    assert report.bytes_saved == 2 * 256 * 256 - model[0].weight.nbytes
    assert "shares its weight with 5" in report.not_packed["2"]
    assert "shares its weight with 4" in report.not_packed["3"]
    nn.unpack(model, progress=False)
    assert model[0].weight is model[1].weight


class Reader(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) + self.layer.weight[:, 0]


def with_transposed_twin(layer):
    twin = Linear(128, 128)
    twin.weight = Parameter(layer.weight.data.t())
    return Sequential(layer, twin)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (Reader, "Reader reads its weight"),
        (parametrizations.weight_norm, "it is parametrised"),
        (lambda layer: prune.identity(layer, "weight"), "computed by a hook"),
        (lambda layer: layer.to("meta"), "on the meta device"),
        (lambda layer: layer.double(), "int4 does not take torch.float64"),
        (lambda _: torch.nn.MultiheadAttention(128, 2), "is a subclass"),
        (lambda _: torch.nn.LazyLinear(128), "is a subclass"),
        (lambda _: Linear(4, 4), "would not make it much smaller"),
        (with_transposed_twin, "another view of its weight"),
    ],
)
def test_what_cannot_be_packed_is_left_and_reported(change, reason):
    model = Sequential(Linear(128, 128), change(Linear(128, 128)))
    before = snapshot(model[1])[0]
    report = quietly_packed(model)
    assert packed_names(model) == ["0"]
    assert snapshot(model[1])[0] == before
    assert report.not_packed
    assert all(reason in text for text in report.not_packed.values())


def test_hooks_stay():
    model, seen = layers(128, 64), []
    model[0].register_forward_hook(lambda layer, *_: seen.append(layer.weight.format))
    quietly_packed(model)
    model(ternary(1, 128, device="cpu"))
    assert seen == ["int4"]


def test_a_second_call_packs_only_what_is_left():
    model = layers(256, 256, 256)
    quietly_packed(model, skip="1")
    first = model[0].weight
    report = quietly_packed(model, "lossless")
    assert model[0].weight is first
    assert [text.partition(",")[0] for text in report.packed.values()] == ["int4", "lossless"]
    assert (report.not_packed, report.relative_errors) == ({}, {"1": 0})


def test_each_weight_is_freed_before_the_next_is_made(monkeypatch):
    model = layers(128, 128, 128, 128)
    alive = []

    def counting(function):
        def counted(weight, *args, **kwargs):
            if weight.numel():
                alive.append(sum(each() is not None for each in old))
            return function(weight, *args, **kwargs)

        return counted

    with monkeypatch.context() as patch:
        old = [weakref.ref(layer.weight.untyped_storage()) for layer in model]
        patch.setattr("torch_ops.packing.pack", counting(pack))
        quietly_packed(model)
    old = [weakref.ref(layer.weight._data.untyped_storage()) for layer in model]
    monkeypatch.setattr(PackedWeight, "unpack", counting(PackedWeight.unpack))
    nn.unpack(model, progress=False)
    assert alive == [3, 2, 1] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["lossless", "int4"])
def test_packing_llamas_largest_layers_takes_little_memory(format):
    widths = [(4096, 14336), (14336, 4096)] + [(4096, 128256)] * (format == "lossless")
    with torch.device("cuda"):
        model = Sequential(*(Linear(k, n, False, dtype=torch.bfloat16) for k, n in widths))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    report = quietly_packed(model, format)
    assert len(report.packed) == len(widths)
    assert torch.cuda.max_memory_allocated() - before < 2e9
    assert before - torch.cuda.memory_allocated() == pytest.approx(report.bytes_saved, rel=0.1)


def test_unpacking_a_lossless_model_gives_it_back(device):
    model = layers(256, 256, 256).to(device)
    model[1].weight.requires_grad_(False)
    stock = copy.deepcopy(model)
    with torch.inference_mode():
        quietly_packed(model, "lossless")
        assert packed_names(model) == ["0", "1"]
        nn.unpack(model, progress=False)
    nn.restore(model)
    assert_equal(model.state_dict(), stock.state_dict())
    for ours, theirs in zip(model, stock, strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
        assert type(ours.weight) is Parameter
        assert ours.weight.requires_grad == theirs.weight.requires_grad
        assert not ours.weight.is_inference()


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.v = Linear(64, 128), Linear(64, 32)

    def forward(self, x):
        return self.k(x), self.v(x)


def packed_glu(device, **options):
    model = Glu().to(device, torch.bfloat16)
    quietly_packed(model, "fp8", **options)
    return model, torch.randn(3, 64, device=device).bfloat16()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("quantize_x", [False, True])
def test_fusion_passes_quantize_x_on(device, quantize_x):
    model, x = packed_glu(device, quantize_x=quantize_x)
    hidden = gated_linear(x, model.gate.weight, model.up.weight, quantize_x=quantize_x)
    assert_equal(model(x), x + linear(hidden, model.down.weight, quantize_x=quantize_x))
    assert our_calls(lambda: model(x)) == {"packed_gated_linear": 1, "packed_linear": 1}

    pair = Pair().to(device, torch.bfloat16)
    quietly_packed(pair, "fp8", quantize_x=quantize_x)
    weights, biases = [pair.k.weight, pair.v.weight], [pair.k.bias, pair.v.bias]
    assert_equal([*pair(x)], linear_multi(x, weights, biases, quantize_x=quantize_x))
    assert our_calls(lambda: pair(x)) == {"packed_linear_multi": 1}


def test_layers_that_differ_in_quantize_x_run_apart():
    model, x = packed_glu("cpu", quantize_x=True, skip="up")
    assert our_calls(lambda: model(x)) == {"packed_linear": 2, "linear": 1}
    assert nn.accelerate(model).fused == {}


def test_a_second_call_leaves_quantize_x_on():
    model, _ = packed_glu("cpu", quantize_x=True, skip="down")
    quietly_packed(model, "fp8")
    assert (model.up.quantize_x, model.down.quantize_x) == (True, False)


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_what_was_frozen_while_packed_stays_frozen():
    model = layers(128, 128, 128, 128)
    quietly_packed(model)
    model[0].requires_grad_(False)
    model[1].weight.requires_grad = False
    model = saved_and_loaded(copy.deepcopy(model.cpu().half()), weights_only=False)
    nn.unpack(model, progress=False)
    assert [layer.weight.requires_grad for layer in model] == [False, False, True]


def by_state_dict(model):
    other, _ = packed_glu(model.up.weight.device, quantize_x=True)
    other.load_state_dict(saved_and_loaded(model.state_dict()))
    return other


def by_assigning_to_a_skeleton(model):
    with torch.device("meta"):
        other = Glu().requires_grad_(False)
    other.load_state_dict(saved_and_loaded(model.state_dict()), assign=True)
    quietly_packed(other, "fp8", quantize_x=True)
    return other


@pytest.mark.parametrize(
    "step",
    [
        copy.deepcopy,
        lambda model: saved_and_loaded(model, weights_only=False),
        by_state_dict,
        by_assigning_to_a_skeleton,
        lambda model: model.float().cpu().bfloat16(),
    ],
    ids=["deepcopy", "pickle", "state_dict", "assign", "to"],
)
@torch.no_grad()
def test_no_step_expands_the_model_or_changes_its_results(step, device):
    model, x = packed_glu(device, quantize_x=True)
    expected, sizes = model(x), [each.nbytes for each in model.parameters()]
    model = step(model).to(device)
    assert_equal(model(x), expected)
    assert [each.nbytes for each in model.parameters()] == sizes
    assert packed_names(model) == ["gate", "up", "down"]


def test_restore_leaves_the_weights_packed(device):
    model, x = packed_glu(device, quantize_x=True)
    nn.restore(model)
    assert type(model.up) is Linear
    assert our_calls(lambda: model(x)) == {"packed_linear": 3}
    assert [*nn.accelerate(model).packed] == ["gate", "up", "down"]
    assert_equal(model.up(x), linear(x, model.up.weight))


def test_fx_keeps_quantize_x():
    model = layers(128, 64)
    quietly_packed(model, "fp8", quantize_x=True)
    x = torch.randn(3, 128).bfloat16()
    assert_equal(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.hopper
def test_the_report_says_which_packed_layers_our_kernel_takes():
    model = Sequential(layers(256, 256), layers(256, 256, dtype=torch.float32)).cuda()
    report = quietly_packed(model)
    assert report.replaced["0.0"] == "bfloat16 on cuda"
    assert "unpacked a slice at a time" in report.unserved["1.0"]
    assert nn.accelerate(model.half()).unserved == {}
