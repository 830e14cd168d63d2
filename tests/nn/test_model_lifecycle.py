"""What people do to models gives the same on an accelerated one as on a stock one, with our ops.

A new feature adds its rows to ROWS, and to the table in docs/models.md.
"""

import copy
import functools
import inspect
import io
import pickle
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from tests.integration.test_distributed import run_ranks
from tests.support.models import small_config
from tests.support.oracle import HAS_TORCHSCRIPT, Glu, our_calls
from torch_ops import nn

accelerate = pytest.importorskip("accelerate")
onnxruntime = pytest.importorskip("onnxruntime")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Llama(torch.nn.Module):
    """One layer, from tokens to logits."""

    def __init__(self):
        super().__init__()
        config = small_config(
            vocab_size=96, num_hidden_layers=1, initializer_range=0.1, use_cache=False
        )
        self.inner = transformers.LlamaForCausalLM(config)

    def forward(self, tokens):
        return self.inner(tokens).logits


# Each step takes a model and its input, and returns what to call in its place.


def deep_copy(model, x):
    return copy.deepcopy(model)


def pickle_it(model, x):
    return pickle.loads(pickle.dumps(model))


def pickle_its_class(model, x):
    model.__class__ = pickle.loads(pickle.dumps(type(model)))
    return model


def torch_save(model, x):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def load_state_dict(model, x):
    model.load_state_dict({k: -v for k, v in model.state_dict().items()}, assign=True)
    return model


def save_pretrained(model, x):
    with tempfile.TemporaryDirectory() as folder:
        model.inner.save_pretrained(folder)
        model.inner = transformers.AutoModelForCausalLM.from_pretrained(folder).to(x.device)
    return model


def export(model, x, strict=False):
    torch.export.save(torch.export.export(model, (x,), strict=strict), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def aot_inductor(model, x):
    with tempfile.TemporaryDirectory() as folder:
        program, path = torch.export.export(model, (x,)), f"{folder}/model.pt2"
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        return torch._inductor.aoti_load_package(path)


def to_onnx(model, x, dynamo=True):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def script(model, x):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def trace(model, x):
    return torch.jit.trace(model, x)


def symbolic_trace(model, x):
    return torch.fx.symbolic_trace(model)


def cpu_offload(model, x):
    accelerate.cpu_offload(model.inner, execution_device=x.device)
    return model


def device_map(model, x):
    """With the hooks that device_map="auto" installs, and the MLP waiting on the disk."""
    parts = ["embed_tokens", "norm", "rotary_emb", "layers.0.self_attn"]
    parts += ["layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    here = x.device.index if x.is_cuda else "cpu"
    places = {f"model.{part}": here for part in parts}
    places |= {"lm_head": here, "model.layers.0.mlp": "disk"}
    model.folder = tempfile.TemporaryDirectory()
    accelerate.dispatch_model(model.inner, places, offload_dir=model.folder.name, force_hooks=True)
    return model


def hooks_come_and_go(model, x):
    accelerate.dispatch_model(model.inner, {"": x.device}, force_hooks=True)
    accelerate.hooks.remove_hook_from_module(model.inner, recurse=True)
    return model


def whole_mesh(x):
    return init_device_mesh(x.device.type, (torch.distributed.get_world_size(),))


def tensor_parallel(model, x):
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    mesh, plan = whole_mesh(x), []
    if "tp_plan" in inspect.signature(apply_tensor_parallelism).parameters:  # A newer transformers.
        config = transformers.distributed.DistributedConfig(tp_size=mesh.size())
        model.inner._mesh_manager = None
        plan = model.inner._resolve_parallel_plans(config)[:1]
    apply_tensor_parallelism(model.inner, mesh, *plan)
    return model


def fsdp2(model, x):
    mesh = whole_mesh(x)
    layer = model.inner.model.layers[0]
    for module in (layer.mlp, layer, model.inner.lm_head, model):
        fully_shard(module, mesh=mesh)
    return model


def lora(model, x):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["k_proj", "up_proj"], init_lora_weights=False)
    model.inner = peft.get_peft_model(model.inner, config)
    return model


def merged_lora(model, x):
    model.inner = lora(model, x).inner.merge_and_unload()
    return model


def checkpoint(model, x, **options):
    model.inner.train().gradient_checkpointing_enable({"use_reentrant": False} | options)
    return model


def keeping_products():
    aten = torch.ops.aten
    return create_selective_checkpoint_contexts([aten.mm.default, aten.addmm.default])


def wrap_in_checkpoint(model, x):
    layers = model.inner.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    return model


def save_on_cpu(model, x):
    forward = model.forward

    def offloading(x):
        with torch.autograd.graph.save_on_cpu():
            return forward(x)

    model.forward = offloading
    return model


MODEL_WEIGHTS = 64 * (64 + 32 + 32 + 64 + 3 * 128 + 96)
ADAPTER_WEIGHTS = 8 * (64 + 32 + 64 + 128)
FUSED = {"linear_multi": 1, "gated_linear": 1, "linear": 3}
IN_TRAINING = {"linear_multi": 2, "linear": 3}
ONE_BY_ONE = {"linear": 8}
BOTH_ORDERS = ("accelerate first", "accelerate last")


class Row(NamedTuple):
    step: Callable
    calls: dict  # Of our operators in one forward pass.
    orders: tuple = BOTH_ORDERS[:1]
    model: type = Llama
    trains: bool = False
    needs_ranks: bool = False
    on_gpu: bool = True
    calls_if_last: dict | None = None  # Where that order gives others.


def training(step, calls=IN_TRAINING, **options):
    return Row(functools.partial(step, **options), calls, BOTH_ORDERS, trains=True)


ROWS = {
    "deepcopy": Row(deep_copy, FUSED, BOTH_ORDERS),
    "pickle": Row(pickle_it, FUSED, BOTH_ORDERS),
    "pickle its class": Row(pickle_its_class, {"gated_linear": 1, "linear": 1}, model=Glu),
    "torch.save": Row(torch_save, FUSED),
    "load_state_dict": Row(load_state_dict, FUSED, BOTH_ORDERS),
    "save_pretrained": Row(save_pretrained, {}, BOTH_ORDERS, calls_if_last=FUSED),
    "export": Row(export, ONE_BY_ONE),
    "export, strict": Row(functools.partial(export, strict=True), ONE_BY_ONE),
    "AOTInductor": Row(aot_inductor, FUSED),
    "ONNX": Row(to_onnx, {}, on_gpu=False),
    "ONNX by tracing": Row(functools.partial(to_onnx, dynamo=False), {}, model=Glu, on_gpu=False),
    "jit.script": Row(script, {"linear": 3}, model=Glu),
    "jit.trace": Row(trace, {"linear": 3}, model=Glu),
    "fx": Row(symbolic_trace, {"linear": 3}, BOTH_ORDERS, model=Glu),
    "cpu_offload": Row(cpu_offload, ONE_BY_ONE, BOTH_ORDERS),
    "device_map": Row(device_map, ONE_BY_ONE, BOTH_ORDERS),
    "hooks removed": Row(hooks_come_and_go, FUSED, BOTH_ORDERS),
    "tensor parallel": Row(tensor_parallel, ONE_BY_ONE, BOTH_ORDERS, trains=True, needs_ranks=True),
    "FSDP2": Row(fsdp2, IN_TRAINING, BOTH_ORDERS, trains=True, needs_ranks=True),
    "LoRA": Row(lora, ONE_BY_ONE, BOTH_ORDERS, trains=True, calls_if_last={"linear": 12}),
    "LoRA, merged": Row(merged_lora, FUSED, BOTH_ORDERS),
    "checkpoint": training(checkpoint),
    "checkpoint, reentrant": training(checkpoint, FUSED, use_reentrant=True),
    "checkpoint, selective": training(checkpoint, context_fn=keeping_products),
    "checkpoint_wrapper": training(wrap_in_checkpoint),
    "save_on_cpu": training(save_on_cpu),
}


def outcome(model, x, trains):
    """The result, and in training every gradient."""
    result = model(x)
    if not trains:
        return [result]
    result.float().square().mean().backward()
    gradients = [each.grad for each in model.parameters() if each.requires_grad]
    model.zero_grad()
    return [result, *(each.to_local() if isinstance(each, DTensor) else each for each in gradients)]


def assert_alike(actual, expected):
    for ours, stock in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
        tolerance = 1e-5 if ours.device.type == "cpu" else 0.04
        assert (ours - stock).norm() < tolerance * stock.norm()


def check_row(name, order, mesh, device):
    row, is_last = ROWS[name], order == "accelerate last"
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    stock = row.model().to(device, dtype).eval()
    model = copy.deepcopy(stock)
    x = (torch.randint(96, (2, 12)) if row.model is Llama else torch.randn(8, 64).to(dtype)).to(
        device
    )
    with torch.set_grad_enabled(row.trains):
        # Converting the stock model too would only test PyTorch.
        expected = outcome(row.step(stock, x) if len(row.orders) > 1 else stock, x, row.trains)
        if not is_last:
            nn.accelerate(model)
        model = row.step(model, x)
        if is_last:
            # peft keeps its adapters in float32, which a GPU leaves to cuBLASLt.
            in_float32 = ADAPTER_WEIGHTS if (name, device) == ("LoRA", "cuda") else 0
            served = MODEL_WEIGHTS / (MODEL_WEIGHTS + in_float32)
            assert nn.accelerate(model).served_share == pytest.approx(served)
        assert_alike(outcome(model, x, row.trains), expected)
        assert our_calls(lambda: model(x)) == ((is_last and row.calls_if_last) or row.calls)
        if len(row.orders) > 1 and not (name == "fx" and not is_last):
            nn.restore(model)
            assert_alike(outcome(model, x, row.trains), expected)
            assert our_calls(lambda: model(x)) == {}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
@pytest.mark.parametrize(
    ("name", "order"), [(name, order) for name, row in ROWS.items() for order in row.orders]
)
def test_lifecycle(name, order, device, tmp_path):
    if device == "cuda" and not ROWS[name].on_gpu:
        pytest.skip("its result runs on the CPU")
    if name.startswith("jit.") and not HAS_TORCHSCRIPT:
        pytest.skip("this PyTorch has no TorchScript")
    check = functools.partial(check_row, name, order)
    if ROWS[name].needs_ranks:
        # Two processes on one GPU can only all-reduce.
        run_ranks((2 if device == "cpu" else 1,), device, tmp_path, [check])
    else:
        check(None, device)
