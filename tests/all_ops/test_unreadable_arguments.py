"""Every operator refuses, in each argument, a tensor whose memory is gone or is not strided."""

import contextlib
import copy
import pickle
import re

import pytest
import torch
from torch.autograd import forward_ad

import torch_ops
from torch_ops import (
    decode_attention,
    dot,
    experts,
    gated_linear,
    gemm,
    grouped_linear,
    linear,
    linear_multi,
    rms_norm,
    saxpy,
    saxpy_,
    scale,
    scale_,
)
from torch_ops.sparse import CsrMatrix, spmm, spmv

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*jit.script")

SIDE = 8
ONE, VECTOR, MATRIX, BATCH = (1,), (SIDE,), (SIDE, SIDE), (2, SIDE, SIDE)
# A packed MATRIX: its format, and its bytes, which are 16 x 64 codes and 16 float32 factors.
INT8, BYTES = [1, SIDE, SIDE, 3, 0, 0, 0, 0], (1088,)
CACHE = (2, 1, 3, SIDE)


def identity(x):
    indices = torch.arange(SIDE + 1, device=x.device)
    return CsrMatrix(indices, indices[:-1], torch.ones(SIDE, device=x.device), MATRIX)


def sampled_product(left, right):
    pattern = identity(left)._storage.pattern
    return torch.ops.torch_ops.sampled_product(left, right, pattern, SIDE)


def two_layers(x, weights, biases):
    return sum(linear_multi(x, [weights, weights], [biases, None]))


def unpacked(weight):
    return torch.ops.torch_ops.unpack(weight, INT8, torch.float32)


def packed_layer(x, weight, bias, residual, out=None):
    arguments = (x, weight, INT8, bias, None, residual)
    if out is None:
        return torch.ops.torch_ops.packed_linear(*arguments)
    return torch.ops.torch_ops.packed_linear_out(out, *arguments)


def packed_gated_layer(x, gate_weight, up_weight):
    return torch.ops.torch_ops.packed_gated_linear(x, gate_weight, up_weight, INT8 * 2)


def two_packed_layers(x, weights, biases):
    return sum(
        torch.ops.torch_ops.packed_linear_multi(x, [weights, weights], INT8 * 2, [biases, None])
    )


def norm(x, weight, residual):
    return rms_norm(x, weight, 1e-6, residual=residual)


# Each operator's call, and the shapes of its tensors.
LAYER = {"x": BATCH, "weight": MATRIX, "bias": VECTOR, "residual": BATCH}
PRODUCT = {"a": BATCH, "b": MATRIX, "c": BATCH}
CALLS = {
    "linear": (linear, LAYER),
    "linear_out": (linear, LAYER | {"out": BATCH}),
    "gated_linear": (gated_linear, {"x": BATCH, "gate_weight": MATRIX, "up_weight": MATRIX}),
    "linear_multi": (two_layers, {"x": BATCH, "weights": MATRIX, "biases": VECTOR}),
    "packed_linear": (packed_layer, LAYER | {"weight": BYTES}),
    "packed_linear_out": (packed_layer, LAYER | {"weight": BYTES, "out": BATCH}),
    "packed_gated_linear": (
        packed_gated_layer,
        {"x": BATCH, "gate_weight": BYTES, "up_weight": BYTES},
    ),
    "packed_linear_multi": (two_packed_layers, {"x": BATCH, "weights": BYTES, "biases": VECTOR}),
    "unpack": (unpacked, {"weight": BYTES}),
    "grouped_linear": (
        grouped_linear,
        {"x": MATRIX, "weights": BATCH, "offsets": (2,), "bias": (2, SIDE)},
    ),
    "experts": (
        experts,
        {"x": MATRIX, "gate_up": BATCH, "down": (2, SIDE, SIDE // 2), "residual": MATRIX}
        | dict.fromkeys(["indices", "routing_weights"], (SIDE, 2))
        | dict.fromkeys(["gate_up_bias", "down_bias"], (2, SIDE)),
    ),
    "gemm": (gemm, PRODUCT),
    "gemm_out": (gemm, PRODUCT | {"out": BATCH}),
    "scale": (lambda x: scale(x, 2), {"x": BATCH}),
    "scale.Tensor": (scale, {"x": BATCH, "a": ONE}),
    "scale_": (lambda x: scale_(x, 2), {"x": BATCH}),
    "scale_.Tensor": (scale_, {"x": BATCH, "a": ONE}),
    "saxpy": (lambda y, x: saxpy(y, 2, x), {"y": BATCH, "x": BATCH}),
    "saxpy.Tensor": (saxpy, {"y": BATCH, "a": ONE, "x": BATCH}),
    "saxpy_": (lambda y, x: saxpy_(y, 2, x), {"y": BATCH, "x": BATCH}),
    "saxpy_.Tensor": (saxpy_, {"y": BATCH, "a": ONE, "x": BATCH}),
    "dot": (dot, {"x": VECTOR, "y": VECTOR}),
    "spmv": (lambda x, y: spmv(identity(x), x, y), {"x": VECTOR, "y": VECTOR}),
    "spmm": (lambda x, y: spmm(identity(x), x, y), {"x": MATRIX, "y": MATRIX}),
    "spmv_out": (lambda x, out: spmv(identity(x), x, out=out), {"x": VECTOR, "out": VECTOR}),
    "spmm_out": (lambda x, out: spmm(identity(x), x, out=out), {"x": MATRIX, "out": MATRIX}),
    "sampled_product": (sampled_product, {"left": MATRIX, "right": MATRIX}),
    "rms_norm": (norm, {"x": BATCH, "weight": VECTOR, "residual": BATCH}),
    "decode_attention": (
        torch.no_grad()(decode_attention),
        {"q": BATCH, "key_cache": CACHE, "value_cache": CACHE, "lengths": (2,), "sinks": VECTOR},
    ),
}
FREED = "the storage of {}(\\[0\\])? is too small for its shape .* freed or shrunk"


def operands(op, device, dtype=torch.float32):
    def dtype_of(name, shape):
        is_integer = name in ("lengths", "offsets", "indices")
        return torch.uint8 if shape is BYTES else torch.int32 if is_integer else dtype

    return {
        name: torch.ones(shape, device=device, dtype=dtype_of(name, shape))
        for name, shape in CALLS[op][1].items()
    }


def learnable(tensor):
    return tensor.requires_grad_(tensor.is_floating_point())


def gradients_of(result, arguments):
    return torch.autograd.grad(result.sum(), [x for x in arguments.values() if x.requires_grad])


def freed(tensor, kept_bytes=0):
    tensor.untyped_storage().resize_(kept_bytes)
    return tensor


def permuted(tensor):
    """With strides that no view can flatten."""
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def modes(device):
    return [
        contextlib.nullcontext(),
        torch.no_grad(),
        torch.inference_mode(),
        torch.autocast(device, torch.bfloat16),
    ]


def assert_refused(op, arguments, name, message):
    with pytest.raises(RuntimeError, match=f"^{re.sub('_out|.Tensor', '', op)}: {message}"):
        CALLS[op][0](**arguments)
    assert all(tensor.eq(1).all() for other, tensor in arguments.items() if other != name)


def test_the_table_has_every_operator():
    names = torch._C._dispatch_get_all_op_names()
    public = {name for name in names if re.match("torch_ops::[^_]", name)}
    assert {f"torch_ops::{op}" for op in CALLS} == public


LOSSES = {
    "freed": freed,
    "one byte short": lambda tensor: freed(tensor, tensor.nbytes - 1),
    "short by its offset": lambda tensor: freed(torch.stack([tensor] * 2)[1], tensor.nbytes),
    "permuted": lambda tensor: freed(permuted(tensor)),
    "lazily negated": lambda tensor: freed(torch._neg_view(tensor)),
    "narrower": lambda tensor: freed(tensor.half()),
}


@pytest.mark.parametrize("op", CALLS)
@pytest.mark.parametrize("loss", LOSSES)
def test_freed_storage_is_refused(device, op, loss):
    for name in CALLS[op][1]:
        for mode in modes(device):
            arguments = operands(op, device)
            arguments[name] = LOSSES[loss](arguments[name])
            if not op.endswith("_out"):
                learnable(arguments[name])
            with mode:
                assert_refused(op, arguments, name, FREED.format(name))


DIFFERENTIABLE = [
    op for op in CALLS if not re.search(r"_(out|product)|_($|\.)|unpack|attention", op)
]


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_storage_freed_before_backward_is_refused_or_not_read(device, op):
    def gradients(lost):
        arguments = {
            name: learnable(permuted(tensor)) for name, tensor in operands(op, device).items()
        }
        result = CALLS[op][0](**arguments)
        if lost:
            freed(arguments[lost])
        return gradients_of(result, arguments)

    expected = gradients(None)
    for name in CALLS[op][1]:
        if name in READ_BY_BACKWARD.get(op, ()):
            with pytest.raises(RuntimeError, match=r"freed or shrunk|out of bounds for storage"):
                gradients(name)
        else:
            assert all(map(torch.equal, gradients(name), expected))


READ_BY_BACKWARD = {
    "grouped_linear": ("x", "weights", "offsets", "bias"),
    "experts": [name for name in CALLS["experts"][1] if name != "residual"],
    "linear": ("x", "weight"),
    "gated_linear": ("x", "gate_weight", "up_weight"),
    "linear_multi": ("x", "weights"),
    "packed_linear": ("weight",),
    "packed_gated_linear": ("x", "gate_weight", "up_weight"),
    "packed_linear_multi": ("weights",),
    "gemm": ("a", "b"),
    "scale.Tensor": ("x", "a"),
    "saxpy.Tensor": ("x", "a"),
    "dot": ("x", "y"),
    "rms_norm": ("x", "weight"),
}


class WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, convert):
        context.convert = convert
        return tensor.clone()

    @staticmethod
    def backward(context, upstream):
        return context.convert(upstream.clone()), None


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_a_sparse_gradient_is_taken_and_a_freed_one_refused(device, op):
    def gradients(convert):
        torch.manual_seed(0)
        arguments = {name: learnable(each) for name, each in operands(op, device).items()}
        result = WithGradient.apply(CALLS[op][0](**arguments), convert)
        return gradients_of(result, arguments)

    dense = [each.to_dense() for each in gradients(torch.Tensor.to_sparse)]
    assert all(map(torch.equal, dense, gradients(lambda upstream: upstream)))
    with pytest.raises(RuntimeError, match=r"freed or shrunk|out of bounds for storage"):
        gradients(freed)


@pytest.mark.parametrize(("multiply", "shape"), [(spmv, VECTOR), (spmm, MATRIX)])
def test_the_values_gradient_refuses_a_freed_x(device, multiply, shape):
    x, values = torch.ones(shape, device=device), torch.ones(SIDE, device=device)
    result = multiply(identity(x).update_values_(values.requires_grad_()), x)
    freed(x)
    with pytest.raises(RuntimeError, match=f"backward: {FREED.format('x')}"):
        result.sum().backward()


@pytest.mark.parametrize("op", [op for op in DIFFERENTIABLE if not op.startswith("spm")])
def test_freed_storage_is_refused_by_the_other_derivatives(device, op):
    call, shapes = CALLS[op]
    for name in shapes:
        arguments = operands(op, device)
        lost = freed(arguments.pop(name))

        def of_all(tensor, others, name=name):
            return call(**{name: tensor}, **others).sum()

        if lost.is_floating_point():
            with pytest.raises(RuntimeError, match=FREED.format(name)):
                torch.func.grad(of_all)(lost, arguments)
        with forward_ad.dual_level():
            duals = {
                key: forward_ad.make_dual(x, x.clone()) if x.is_floating_point() else x
                for key, x in arguments.items()
            }
            with pytest.raises(RuntimeError, match=FREED.format(name)):
                of_all(lost, duals)


def test_a_matrix_refuses_freed_storage(device):
    def arrays():
        indices = torch.arange(SIDE + 1, device=device)
        values = torch.ones(SIDE, device=device)
        return {"crow_indices": indices, "col_indices": indices[:-1].clone(), "values": values}

    for name in arrays():
        given = arrays()
        tensor = torch.sparse_csr_tensor(*given.values(), MATRIX)
        freed(given[name])
        with pytest.raises(RuntimeError, match=FREED.format(name)):
            CsrMatrix(**given, shape=MATRIX)
        with pytest.raises(RuntimeError, match=FREED.format(name)):
            CsrMatrix.from_torch(tensor)
    a = CsrMatrix(**arrays(), shape=MATRIX)
    with pytest.raises(RuntimeError, match=FREED.format("values")):
        a.update_values_(freed(arrays()["values"]))
    with pytest.raises(RuntimeError, match=FREED.format("x")):
        freed(permuted(torch.ones(BATCH, device=device))) @ a


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_matrix_whose_parameter_was_freed_is_not_copied(device, duplicate):
    values = torch.nn.Parameter(torch.ones(SIDE, device=device))
    a = identity(values).update_values_(values)
    freed(values)
    for matrix in (a, a.T):
        with pytest.raises(RuntimeError, match=FREED.format("values")):
            duplicate(matrix)


@pytest.mark.parametrize("name", ["alpha", "beta"])
def test_a_freed_factor_is_refused(device, name):
    x, factor = torch.ones(MATRIX, device=device), freed(torch.ones((), device=device))
    for multiply, a, b in [(gemm, x, x), (spmv, identity(x), x[0]), (spmm, identity(x), x)]:
        for out in (None, torch.empty_like(b)):
            with pytest.raises(RuntimeError, match=f"^{multiply.__name__}: {FREED.format(name)}"):
                multiply(a, b, b, out=out, **{name: factor})


@pytest.mark.cuda_build
def test_the_copies_refuse_freed_storage(device):
    whole, lost = torch.ones(MATRIX), freed(torch.ones(MATRIX, device=device))
    for name, call in [
        ("dst", lambda: torch_ops.cuda.copy_(lost, whole)),
        ("src", lambda: torch_ops.cuda.copy_(whole, lost)),
        ("dst", lambda: torch_ops.cuda.fill_(lost, 0)),
    ]:
        with pytest.raises(RuntimeError, match=FREED.format(name)):
            call()


def test_storage_that_is_back_or_never_needed_is_taken(device):
    v = freed(torch.ones(SIDE, device=device))
    v.untyped_storage().resize_(v.nbytes)
    assert dot(v.fill_(2), v) == 4 * SIDE
    empty = freed(v[SIDE:])
    assert dot(empty, empty) == 0


def nested(layout):
    return lambda tensor: torch.nested.nested_tensor([tensor, tensor[:1]], layout=layout)


LAYOUTS = {
    "a jagged one": nested(torch.jagged),
    "a nested one": nested(torch.strided),
    "one with layout Sparse": lambda tensor: tensor.to_sparse(),
    "one with layout SparseCsr": lambda tensor: torch.atleast_2d(tensor).to_sparse_csr(),
    "one with layout SparseBsc": lambda tensor: torch.atleast_2d(tensor).to_sparse_bsc((1, 1)),
    "one with layout Mkldnn": lambda tensor: tensor.cpu().to_mkldnn(),
    "a quantized one": lambda tensor: torch.quantize_per_tensor(tensor, 1, 0, torch.qint8),
}


@pytest.mark.parametrize("op", CALLS)
@pytest.mark.parametrize("kind", LAYOUTS)
def test_other_layouts_are_refused(device, op, kind):
    if "Mkldnn" in kind and (device != "cpu" or not torch.backends.mkldnn.is_available()):
        pytest.skip("MKL-DNN tensors need its build, and lie on the CPU")
    for name in CALLS[op][1]:
        arguments = operands(op, device)
        other = arguments[name] = LAYOUTS[kind](arguments[name].float())
        message = f"expected a dense tensor as {name}(\\[0\\])?, got {kind}\\. Convert it with"
        for requires_grad in {False, other.is_floating_point() and not op.endswith("_out")}:
            other.requires_grad_(requires_grad)
            for mode in modes(device):
                with mode:
                    assert_refused(op, arguments, name, message)


def test_an_error_keeps_a_name_that_only_contains_out():
    matrix, offsets = torch.ones(MATRIX), torch.tensor([SIDE])
    with pytest.raises(RuntimeError, match=r"^_grouped_outer_product: expected a dense tensor"):
        torch.ops.torch_ops._grouped_outer_product(matrix.to_sparse(), matrix, offsets)


@pytest.mark.parametrize("kind", ["a jagged one", "a nested one", "one with layout Sparse"])
def test_a_matrix_refuses_other_layouts(kind):
    other = LAYOUTS[kind](torch.ones(SIDE))
    a = identity(other)
    for call in (
        lambda: CsrMatrix(other, other, other, MATRIX),
        lambda: a.update_values_(other),
        lambda: other @ a if kind == "a nested one" else a.__rmatmul__(other),
    ):
        with pytest.raises(TypeError, match=r"expected a dense tensor as \w+, got a (nested )?ten"):
            call()
