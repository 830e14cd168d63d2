"""accelerate's report says what will run, and what it leaves."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.models import small_config
from tests.support.oracle import (
    HAS_TORCHSCRIPT,
    Glu,
    assert_equal,
    launched_kernels,
    our_calls,
    run_python,
)
from torch_ops import nn
from torch_ops._route import has_unaligned_transpose

transformers = pytest.importorskip("transformers")


def tiny(family, **sizes):
    config = small_config(family, num_key_value_heads=4, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def test_a_dense_model_is_served_whole():
    report = nn.accelerate(tiny("llama"))
    total = 2 * (4 * 64 * 64 + 3 * 64 * 128) + 32 * 64
    assert str(report).splitlines()[0] == f"Our kernels serve 100% of {total:,} matrix weights."
    assert not report.unserved


def test_what_is_not_served_is_named_with_its_share():
    report = nn.accelerate(tiny("mixtral", num_local_experts=8, hidden_act="tanh"))
    served, experts, routers = 2 * 4 * 64 * 64 + 32 * 64, 2 * 8 * 3 * 64 * 128, 2 * 8 * 64
    assert report.served_share == pytest.approx((served + routers) / (served + experts + routers))
    assert str(report).splitlines()[:3] == [
        "Our kernels serve 8.4% of 429,056 matrix weights.",
        "The rest is held by: 2",
        "  model.layers.*.mlp.experts (2): 91.6%, MixtralExperts has a gate or an activation that "
        "we do not know",
    ]


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="PyG cannot be imported without TorchScript")
def test_a_graph_networks_own_layers_are_named():
    geometric = pytest.importorskip("torch_geometric.nn")
    report = nn.accelerate(geometric.GCN(16, 32, 2))
    assert report.served_share == 0
    assert "convs.*.lin (2): 100%, torch_geometric's Linear is no nn.Linear" in str(report)


def test_convolutions_and_recurrent_layers_count_and_tables_do_not():
    layers = torch.nn.Conv2d(2, 4, 3), torch.nn.GRU(4, 4), torch.nn.Embedding(99, 4)
    report = nn.accelerate(torch.nn.ModuleList([*layers, torch.nn.Linear(4, 42)]))
    assert report.matrix_weights == {"0": 72, "1": 96, "3": 168}
    assert (report.served_share, [*report.unserved]) == (0.5, ["0", "1"])


@pytest.mark.parametrize("batch_invariant", [False, True])
@torch.no_grad()
def test_layers_that_pytorchs_fast_path_bypasses_are_not_claimed(batch_invariant):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    report = nn.accelerate(layer, batch_invariant=batch_invariant)
    assert our_calls(lambda: layer(torch.ones(2, 3, 64))) == {}
    assert (report.served_share, [*report.replaced]) == (0, ["linear1", "linear2"])
    assert "TransformerEncoderLayer takes its weight" in report.unserved["linear1"]
    assert ({"linear1", "linear2"} <= report.batch_dependent.keys()) == batch_invariant


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("why", ["training", "switch", "sequence first"])
@torch.no_grad()
def test_layers_off_pytorchs_fast_path_are_claimed(why, stacked):
    model = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=why != "sequence first")
    if stacked:
        model = torch.nn.TransformerEncoder(model, 1, enable_nested_tensor=False)
    torch.backends.mha.set_fastpath_enabled(why != "switch")
    try:
        report = nn.accelerate(model.train(why == "training"))
        assert our_calls(lambda: model(torch.ones(2, 3, 64))) == {"linear": 2}
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert (report.served_share, len(report.replaced)) == (0.5, 2)
    assert ("also reads its weight" in str(report)) == (why == "training")


def multiply_by(layer, x):
    return x @ layer.weight.T


class Parent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.table = torch.nn.Linear(8, 8), torch.nn.Embedding(24, 8)
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))

    @property
    def matrix(self):
        return self.fc.weight

    def in_a_loop(self, x):
        for layer in self.layers:
            x = F.linear(x, layer.weight)
        return self.fc(x)

    def in_a_comprehension(self, x):
        return [
            x @ b.weight + a(x)
            for _, (a, b) in enumerate(zip([self.fc], self.layers[1:], strict=True))
        ]

    def by_index(self, x):
        return self.layers[-1](F.linear(x, self.layers[0].weight))

    def by_alias(self, x):
        fc, layers = self.fc, self.layers
        return layers(x @ fc.weight.T)

    def by_property(self, x):
        return x @ self.matrix

    def by_another_name(this, x):
        return x @ this.fc.weight

    def by_helper(self, x):
        return multiply_by(self.fc, x)

    def as_tied_head(self, x):
        return F.linear(self.fc(x), self.table.weight)

    def as_transposed_head(self, x):
        head = self.table.weight.t()
        return x @ head

    def as_positions(self, x):
        return self.fc(x + self.table.weight[:3])

    def beside_calls(self, x):
        x = self.layers(checkpoint(self.fc, x, use_reentrant=False))
        return x, self.fc.weight.norm(), self.layers[0].weight.norm()


@pytest.mark.parametrize(
    ("forward", "unserved"),
    [
        ("in_a_loop", ["layers.0", "layers.1"]),
        ("in_a_comprehension", ["layers.1"]),
        ("by_index", ["layers.0"]),
        ("by_alias", ["fc"]),
        ("by_property", ["fc"]),
        ("by_another_name", ["fc"]),
        ("by_helper", ["fc"]),
        ("as_tied_head", ["table"]),
        ("as_transposed_head", ["table"]),
        ("as_positions", []),
        ("beside_calls", []),
    ],
)
def test_a_weight_that_its_parent_multiplies_by_is_not_claimed(forward, unserved):
    model = type("Model", (Parent,), {"forward": getattr(Parent, forward)})()
    model(torch.ones(3, 8))
    report = nn.accelerate(model, batch_invariant=True)
    assert [*report.unserved] == unserved
    assert {*unserved} <= report.batch_dependent.keys()
    assert len(report.replaced) == 3


@pytest.mark.parametrize(
    ("family", "also_read", "never_called"),
    [("bloom", {"dense", "dense_4h_to_h"}, set()), ("mamba", {"x_proj", "out_proj"}, {"dt_proj"})],
)
def test_a_layer_that_is_both_called_and_read_is_claimed_with_a_note(
    family, also_read, never_called
):
    report = nn.accelerate(tiny(family).eval(), batch_invariant=True)

    def layers(entries, text):
        return {name.rpartition(".")[2] for name in entries if text in entries[name]}

    assert layers(report.replaced, "also reads") == also_read
    assert layers(report.batch_dependent, "also reads") == also_read
    assert layers(report.unserved, "its weight") == never_called


def test_a_parent_that_only_asks_for_a_weights_dtype_still_calls_its_layer():
    class Casting(Glu):
        def forward(self, x):
            return self.down(self.up(x.to(self.up.weight.dtype))) @ self.gate.weight.T

    assert [*nn.accelerate(Casting()).unserved] == ["gate"]


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dtype", "autocast", "is_ours"),
    [(torch.bfloat16, False, True), (torch.float32, False, False), (torch.float32, True, True)],
)
@torch.no_grad()
def test_it_names_the_kernels_that_then_run(dtype, autocast, is_ours):
    model, x = Glu().to("cuda", dtype), torch.ones(8, 64, device="cuda", dtype=dtype)
    with torch.autocast("cuda", enabled=autocast):
        report = nn.accelerate(model)
        calls, kernels = our_calls(lambda: model(x)), launched_kernels(lambda: model(x))
    assert report.served_share == is_ours == any("linear_kernel" in each for each in kernels)
    assert ("gated_linear" in str(report.fused)) == ("gated_linear" in calls) == is_ours
    assert ("under autocast our kernel runs" in str(report)) == (not is_ours)


@pytest.mark.hopper
def test_it_follows_the_switch_that_turns_our_kernel_off():
    script = """
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from tests.support.oracle import Glu, our_calls
from torch_ops import nn
model, x = Glu().cuda().bfloat16(), torch.ones(8, 64).cuda().bfloat16()
print(nn.accelerate(model.requires_grad_(False)))
compiled = torch.compile(model)
assert our_calls(lambda: model(x)) == {"linear": 3}
assert our_calls(lambda: compiled(x)) == {"linear_multi": 1, "linear": 1}
"""
    report = run_python("-c", script, TORCH_OPS_DISABLE_SM90="1").stdout
    assert report.startswith("Our kernels serve 0% of")
    assert "TORCH_OPS_DISABLE_SM90" in report
    assert "gated_linear" not in report


@pytest.mark.hopper
@torch.no_grad()
def test_fp32_adapters_that_cannot_be_batch_invariant_are_named_with_the_remedy():
    peft = pytest.importorskip("peft")

    def adapted(**options):
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(tiny("llama").to("cuda", torch.bfloat16), config, **options)

    with pytest.warns(UserWarning, match=r"q_proj\.lora_A.*autocast_adapter_dtype=False"):
        report = nn.accelerate(adapted(), batch_invariant=True)
    assert sum("lora_" in name for name in report.batch_dependent) == 4

    model = adapted(autocast_adapter_dtype=False)
    assert nn.accelerate(model, batch_invariant=True).served_share == 1
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    x = torch.randn(300, 64, device="cuda", dtype=torch.bfloat16)
    assert_equal(layer(x[7:8]), layer(x)[7:8])


def test_a_report_pickled_without_the_shares_still_prints():
    report = nn.accelerate(Glu())
    del report.matrix_weights, report.unserved
    assert "Replaced: 3" in str(pickle.loads(pickle.dumps(report)))


@pytest.mark.parametrize(
    ("n", "k", "expected"), [(200, 256, False), (203, 256, True), (200, 259, True)]
)
def test_a_transposed_weight_needs_both_sides_in_eights(n, k, expected):
    assert has_unaligned_transpose(torch.empty(k, n).t()) == expected
    assert not has_unaligned_transpose(torch.empty(n, k))
