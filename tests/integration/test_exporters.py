"""Every option of the linear operators, through ONNX, AOTInductor and fx."""

import functools

import pytest
import torch

from tests.support.oracle import (
    ACTIVATIONS,
    HAS_TORCHSCRIPT,
    assert_equal,
    our_calls,
    run_python,
    ternary,
)
from torch_ops import (
    decode_attention,
    dot,
    gated_linear,
    gemm,
    linear,
    linear_multi,
    nn,
    rms_norm,
    saxpy,
    scale,
    sparse,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
by_both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "tracing"])


class EveryOption(torch.nn.Module):
    def __init__(self, dtype, device="cpu"):
        super().__init__()
        draw = functools.partial(ternary, dtype=dtype, device=device)
        self.a, self.b, self.bias = map(torch.nn.Parameter, (draw(16, 16), draw(16, 16), draw(16)))

    def forward(self, x):
        a, b, bias = self.a, self.b, self.bias
        return (
            *(linear(x, a, bias, activation=name, residual=x) for name in ACTIVATIONS),
            *(gated_linear(x, a, b, activation=name) for name in ACTIVATIONS),
            linear(x, a.t(), bias, out_dtype=torch.promote_types(x.dtype, torch.float32)),
            *linear_multi(x, [a, b[:8]], [bias, None]),
            *linear_multi(x, [b, a]),
        )


def through_onnx(model, x, path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [*map(torch.from_numpy, session.run(None, {"x": x.numpy()}))]


@by_both_exporters
def test_one_layer_in_onnx(tmp_path, dynamo):
    layer = torch.nn.Linear(2, 1)
    layer.load_state_dict({"weight": torch.tensor([[1.0, 10]]), "bias": torch.tensor([100.0])})
    nn.accelerate(layer)
    [result] = through_onnx(layer, torch.tensor([3.0, 4]), tmp_path / "layer.onnx", dynamo)
    assert result.tolist() == [143]


@by_both_exporters
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@torch.no_grad()
def test_every_option_in_onnx(tmp_path, dynamo, dtype):
    model, x = EveryOption(dtype), ternary(2, 3, 16, dtype=dtype, device="cpu")
    results = through_onnx(model, x, tmp_path / "model.onnx", dynamo)
    tolerance = 32 * torch.finfo(dtype).eps
    torch.testing.assert_close(results, [*model(x)], rtol=tolerance, atol=tolerance)


class EveryOperator(EveryOption):
    def __init__(self, dtype, device):
        super().__init__(dtype, device)
        self.matrix = sparse.CsrMatrix.from_torch(self.a.detach().to_sparse_csr())

    def forward(self, x):
        wide = torch.empty_like(x, dtype=torch.float32)
        q, cache = x[:, None], self.a.expand(x.shape[0], 1, -1, -1)
        lengths = (4 + 3 * x[:, 0]).int()
        return (
            *super().forward(x),
            *torch.ops.torch_ops.linear_multi(x, [self.a, self.a.t()], []),
            linear(x, self.b, out_dtype=x.dtype),
            linear(x, self.b, out_dtype=torch.float32, out=wide),
            gemm(x, self.a, x, alpha=2),
            scale(x, 3),
            saxpy(x, 2, x),
            *(dot(x[0], x[1], out_dtype=dtype) for dtype in (None, x.dtype, torch.float32)),
            sparse.spmv(self.matrix, x[0], alpha=0.5),
            rms_norm(x, None, None),
            rms_norm(x, x[0], 1e-6, weight_offset=1, residual=x),
            decode_attention(q, cache, cache, lengths),
            decode_attention(q, cache, cache, lengths, scale=2, window=3, sinks=x[0, :1]),
        )


@torch.no_grad()
def test_every_operator_in_aot_inductor(device, tmp_path):
    model = EveryOperator(torch.bfloat16, device)
    rows = {"x": {0: torch.export.Dim("m", min=2)}}
    program = torch.export.export(model, (ternary(4, 16, device=device),), dynamic_shapes=rows)
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/model.pt2")
    x = ternary(37, 16, device=device)
    assert_equal(torch._inductor.aoti_load_package(path)(x), model(x))


def test_an_fx_graph_keeps_the_layers_mode():
    model = torch.nn.Sequential(nn.Linear(100, 8, batch_invariant=True), nn.Linear(8, 8))
    traced, x = torch.fx.symbolic_trace(model), torch.randn(5, 100)
    nodes = traced.graph.find_nodes(op="call_function", target=torch.ops.torch_ops.linear)
    assert [node.args[-1] for node in nodes] == [True, False]
    assert_equal(traced(x), model(x))
    assert our_calls(lambda: traced(x)) == {"linear": 2}
    if HAS_TORCHSCRIPT:
        assert_equal(torch.jit.script(traced)(x), model(x))


def test_a_graph_that_is_traced_first_keeps_its_layers():
    traced, x = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(8, 8))), torch.ones(8)
    nn.accelerate(traced)
    traced.get_submodule("0").register_forward_hook(lambda _, inputs, result: result * 0)
    assert our_calls(lambda: traced(x)) == {"linear": 1}
    assert not traced(x).any()
    nn.restore(traced)
    assert our_calls(lambda: traced(x)) == {}


@pytest.mark.parametrize(
    ("module", "name", "feature"),
    [
        ("torch.nn.modules.module", "_has_any_global_hook", "eager fusion stays off"),
        ("torch.utils.checkpoint", "_CachedTorchDispatchMode", "checkpointing does not fit"),
        ("torch.utils._pytree", "tree_leaves", "vmap does not fit"),
        ("torch._functorch.autograd_function", "VmapInfo", None),
        ("torch.distributed._functional_collectives", "all_gather_tensor", None),
    ],
)
def test_a_private_name_that_pytorch_drops_costs_one_feature_at_most(module, name, feature):
    script = f"""
import torch, torch.distributed.tensor, {module} as module
hidden = vars(module).pop("{name}")
import torch_ops
module.{name} = hidden
from tests.support.oracle import Glu
model, x = Glu(), torch.ones(8, 64)
expected = model(x)
torch_ops.nn.accelerate(model)
torch.testing.assert_close(model(x), expected)
"""
    warnings = run_python("-c", script).stderr
    assert feature in warnings if feature else "stays off" not in warnings
