"""Bad input raises before anything is written, and says what was expected and what came."""

import re

import pytest
import torch

from torch_ops import FixedGemm, gemm_n6144_k4096, linear, tuning


@pytest.fixture(params=["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def good(request):
    shapes = {"x": (8, 32), "weight": (16, 32), "bias": (16,), "residual": (8, 16), "out": (8, 16)}
    return {
        name: torch.ones(shape, dtype=torch.float16, device=request.param)
        for name, shape in shapes.items()
    }


MISTAKES = [
    ("weight", lambda w: w.t(), "x has 32 columns but weight has 16 (shapes [8, 32] and [32, 16])"),
    ("weight", lambda w: w[0], "weight of shape [out, in], got [32]"),
    ("weight", lambda w: w.bfloat16(), "weight to have x's dtype float16, got bfloat16"),
    ("x", lambda x: x[0, 0], "x of shape [..., in], got a scalar"),
    ("weight", lambda _: None, "expected a tensor as weight, got None"),
    ("x", lambda x: x.int(), "x to be float16, bfloat16, float32 or float64, got int32"),
    ("bias", lambda b: b[1:], "bias of shape [16], got [15]"),
    ("bias", lambda b: b.float(), "bias to have x's dtype float16, got float32"),
    ("residual", lambda r: r[0], "residual of shape [8, 16], got [16]"),
    ("residual", lambda r: r.float(), "residual to have the result's dtype float16, got float32"),
    ("out", lambda o: o.t(), "out of shape [8, 16], got [16, 8]"),
    ("out", lambda o: o.float(), "out to have the result's dtype float16, got float32"),
    ("out", lambda o: o[:1].expand(8, 16), "out to have its own memory, got strides [0, 1]"),
    ("out_dtype", lambda _: torch.bfloat16, "out_dtype to be float16 or float32, got bfloat16"),
    ("activation", lambda _: "tanh", "'gelu_tanh' or 'silu', got 'tanh'"),
    ("plan", lambda _: "fastest", "got 'fastest'"),
    ("x", lambda x: x.requires_grad_(), "out= does not support automatic differentiation"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named(good, name, spoil, message):
    arguments = good | {name: spoil(good.get(name))}
    version = arguments["out"]._version
    with pytest.raises(RuntimeError, match=f"^linear: .*{re.escape(message)}"):
        linear(**arguments)
    assert arguments["out"]._version == version
    assert good["out"].is_meta or arguments["out"].eq(1).all()


@pytest.mark.parametrize("name", ["weight", "bias", "residual", "out"])
def test_a_tensor_on_another_device(good, name):
    other = "meta" if good["x"].is_cpu else "cpu"
    with pytest.raises(RuntimeError, match=f"expected {name} on x's device .*, got {other}"):
        linear(**good | {name: torch.ones_like(good[name], device=other)})


@pytest.mark.parametrize(
    ("name", "value"), [("x", [1.0]), ("bias", 1.0), ("activation", 3), ("out", "C")]
)
def test_an_argument_of_the_wrong_type(good, name, value):
    with pytest.raises(RuntimeError, match=f"argument '{name}'"):
        linear(**good | {name: value})


def test_an_inference_tensor_is_not_written_outside_inference_mode(good):
    with torch.inference_mode():
        out = good["out"].clone()
    with pytest.raises(RuntimeError, match="out is an inference tensor"):
        linear(**good | {"out": out})
    assert out.is_meta or out.eq(1).all()


def test_a_gpu_plan_on_the_cpu():
    with pytest.raises(RuntimeError, match="plan 'cublaslt' needs CUDA tensors"):
        linear(torch.ones(2, 4), torch.ones(3, 4), plan="cublaslt")
    with pytest.raises(RuntimeError, match="plan 'cublaslt' needs CUDA tensors"):
        tuning.explain(torch.ones(2, 4), torch.ones(3, 4), plan="cublaslt")


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("plan", "options", "reason"),
    [
        ("sm90_256x256x64_cluster1x1_split1_full", {}, "do not fit in the registers"),
        ("sm90_128x256x512_cluster1x1_split1_full", {}, "does not fit in shared memory"),
        ("sm90_50x8x64_cluster1x1_split1_full", {}, "multiples of 8"),
        ("sm90_64x8x64_cluster1x1_split2_full", {"batch_invariant": True}, "rules out split-K"),
        ("cublaslt", {"batch_invariant": True}, "not batch-invariant"),
        ("cublaslt_999_0_0_0_0_0_0_0_0", {}, "does not accept that algorithm"),
    ],
)
def test_a_forced_plan_that_cannot_run(plan, options, reason):
    x, out = (torch.ones(512, 512, dtype=torch.float16, device="cuda") for _ in range(2))
    with pytest.raises(RuntimeError, match=f"linear: plan '{plan}' cannot run M=512.*{reason}"):
        linear(x, x, plan=plan, out=out, **options)
    assert out.eq(1).all()
    assert torch.mm(x, x).eq(512).all()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 4095), (6144, 4096)], "expected A of shape [M, 4096], got [2, 4095]"),
        ([(1, 2, 4096), (6144, 4096)], "expected A of shape [M, 4096], got [1, 2, 4096]"),
        ([(2, 4096), (4096, 6144)], "expected B of shape [6144, 4096], got [4096, 6144]"),
        ([(2, 4096), (6144, 4096), (3, 6144)], "expected C of shape [2, 6144], got [3, 6144]"),
    ],
)
def test_the_flagship_refuses_other_shapes(shapes, message):
    with pytest.raises(RuntimeError, match=re.escape(f"gemm_n6144_k4096: {message}")):
        gemm_n6144_k4096(*(torch.empty(shape, dtype=torch.float16) for shape in shapes))


def test_fixed_gemm_refuses_another_dtype():
    with pytest.raises(RuntimeError, match=r"expected A in torch\.float16, got torch\.float32"):
        FixedGemm(4, 8)(torch.ones(2, 8), torch.ones(4, 8))


def test_fixed_gemm_checks_itself_when_it_is_made():
    with pytest.raises(ValueError, match="n=-1"):
        FixedGemm(-1, 8)
    with pytest.raises(RuntimeError, match="got int8"):
        FixedGemm(4, 8, torch.int8)
    with pytest.raises(RuntimeError, match="got 'quick'"):
        FixedGemm(4, 8, plan="quick")


@pytest.mark.parametrize("out_dtype", ["float32", float])
def test_an_out_dtype_that_is_no_dtype(device, out_dtype):
    x = torch.ones(4, 4, device=device)
    for out in (None, torch.empty_like(x)):
        with pytest.raises(RuntimeError, match=r"^linear: expected a torch\.dtype .* 'out_dtype'"):
            linear(x, x, out_dtype=out_dtype, out=out)
