"""Tensor parallelism, with real processes that talk through gloo."""

import copy
import datetime
import itertools
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.nn.test_nn import Mlp
from tests.support.oracle import (
    assert_equal,
    gated_in_float64,
    launched_kernels,
    our_calls,
    rounded_once,
    ternary,
)
from torch_ops import gated_linear, linear, linear_multi, nn


def spread(tensor, mesh, *placements):
    """Every rank has drawn the same tensor, so nothing has to be sent."""
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def parallelize_before_and_after_accelerate(mesh, device):
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    stock = Mlp(64, bias=True).to(device, torch.bfloat16)
    x = torch.randn(2, 5, 64, device=device, dtype=torch.bfloat16)
    exact_model = copy.deepcopy(stock).double()
    exact = exact_model(x.double())
    exact.sum().backward()

    def parallelize(model):
        parallelize_module(model, mesh, plan, src_data_rank=None)

    for steps in itertools.permutations([nn.accelerate, parallelize]):
        model = copy.deepcopy(stock)
        for step in steps:
            step(model)
        result = model(x)
        assert (result - exact).norm() < 0.01 * exact.norm()
        result.sum().backward()
        for ours, theirs in zip(model.parameters(), exact_model.parameters(), strict=True):
            expected = spread(theirs.grad, mesh, *ours.placements).to_local()
            actual = ours.grad.redistribute(placements=ours.placements).to_local()
            assert (actual - expected).norm() < 0.02 * expected.norm()
        with torch.no_grad():
            assert our_calls(lambda model=model: model(x) + 0) == {"linear": 3}
            if device == "cuda":
                kernels = launched_kernels(lambda model=model: model(x) + 0)
                assert sum("linear_kernel" in kernel for kernel in kernels) == 3
    with torch.inference_mode():
        assert_equal(model(x) + 0, result + 0)
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_equal(compiled(x) + 0, model(x) + 0)


def the_epilogue_comes_after_the_reduction(mesh, device):
    def rows_parallel(x, weight, **options):
        tensors = {
            k: spread(v, mesh, Replicate()) for k, v in options.items() if torch.is_tensor(v)
        }
        operands = (spread(each, mesh, Shard(1)) for each in (x, weight))
        return linear(*operands, **options | tensors).full_tensor()

    zeros, ones = (torch.full((4, 4), v, device=device, dtype=torch.bfloat16) for v in (0, 1))
    assert_equal(rows_parallel(zeros, ones, bias=ones[0]), ones)
    assert_equal(
        rows_parallel(zeros, ones, bias=ones[0], activation="relu", residual=ones), 2 * ones
    )
    # The ranks' sums are 601 and -602, which bfloat16 cannot tell apart.
    x = torch.tensor([[600, 1, -600, -2]], device=device, dtype=torch.bfloat16)
    options = {"bias": 3 * ones[0], "activation": "relu", "residual": -5 * ones[:1]}
    assert_equal(rows_parallel(x, ones, **options), -3 * ones[:1])


def every_placement_of_every_operator(mesh, device):
    x, a, b = (ternary(*shape, device=device) for shape in [(3, 5, 21), (13, 21), (13, 21)])
    bias, residual = ternary(13, device=device), ternary(3, 5, 13, device=device)
    of_x = itertools.product([Replicate(), Shard(0), Shard(2)], repeat=mesh.ndim)
    of_weight = itertools.product([Replicate(), Shard(0), Shard(1)], repeat=mesh.ndim)
    copies = [Replicate()] * mesh.ndim
    for x_at, weight_at in itertools.product(of_x, of_weight):
        dx, da, db = spread(x, mesh, *x_at), spread(a, mesh, *weight_at), spread(b, mesh, *copies)
        dbias, dresidual = (spread(each, mesh, *copies) for each in (bias, residual))
        out = torch.empty_like(dresidual)
        results = [
            linear(dx, da, dbias, activation="relu", residual=dresidual),
            linear(dx, da, dbias, batch_invariant=True),
            linear(dx, da, out=out),
            gated_linear(dx, da, db, activation="relu"),
            *linear_multi(dx, [da, da], [dbias, None]),
            *linear_multi(dx, [da, db]),
        ]
        expected = [
            rounded_once(x, a, bias, activation="relu", residual=residual),
            rounded_once(x, a, bias),
            rounded_once(x, a),
            gated_in_float64(x, a, b, "relu").bfloat16(),
            *(rounded_once(x, *layer) for layer in [(a, bias), (a,), (a,), (b,)]),
        ]
        assert_equal([each.full_tensor() for each in results], expected, (x_at, weight_at))


def partial_inputs_are_reduced_first(mesh, device):
    x, weight = ternary(2, 4, 8, device=device), ternary(4, 8, device=device)
    partial = DTensor.from_local(x[mesh.get_local_rank()], mesh, [Partial()])
    for placement in (Replicate(), Shard(0), Shard(1)):
        result = linear(partial, spread(weight, mesh, placement), activation="relu")
        assert_equal(result.full_tensor(), rounded_once(x.sum(0), weight, activation="relu"))


def fused_gradients(mesh, device):
    tensors = [torch.randn(n, 8, device=device, dtype=torch.float64) for n in (3, 6, 6)]
    for x_at, weight_at in ((Replicate(), Shard(0)), (Shard(1), Shard(1))):
        leaves = [
            spread(each, mesh, at).requires_grad_()
            for each, at in zip(tensors, (x_at, weight_at, weight_at), strict=True)
        ]
        plain = [each.clone().requires_grad_() for each in tensors]
        gated_linear(*leaves).full_tensor().square().sum().backward()
        gated_in_float64(*plain).square().sum().backward()
        torch.testing.assert_close(
            [each.grad.full_tensor() for each in leaves], [each.grad for each in plain]
        )


def errors(mesh, device):
    x = torch.ones(4, 4, device=device)
    with pytest.raises(RuntimeError, match="linear: expected DTensors of one mesh, got a plain"):
        linear(x, spread(x, mesh, Shard(0)))
    with implicit_replication():
        assert_equal(linear(x, spread(x, mesh, Shard(1)), x[0]).full_tensor(), 5 * x)
    with pytest.raises(RuntimeError, match="x has 4 columns but weight has 3"):
        linear(spread(x, mesh, Shard(1)), spread(x[:, :3], mesh, Shard(1)))


def run_rank(rank, shape, device, rendezvous, scenarios):
    ranks, timeout = torch.Size(shape).numel(), datetime.timedelta(seconds=120)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, ranks, rank)
    mesh = init_device_mesh(device, shape)
    for scenario in scenarios:
        torch.manual_seed(0)
        scenario(mesh, device)
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(shape, device, folder, scenarios):
    arguments = (shape, device, folder / "rendezvous", scenarios)
    # On the CPU the ranks fork from a server that has done the slow imports. CUDA cannot be forked.
    slow = ["torch.distributed.tensor", "torch_ops", "transformers.models.llama.modeling_llama"]
    multiprocessing.set_forkserver_preload(slow)
    ranks, method = torch.Size(shape).numel(), "forkserver" if device == "cpu" else "spawn"
    torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method=method)


ALL_REDUCE_ONLY = [parallelize_before_and_after_accelerate, the_epilogue_comes_after_the_reduction]


def test_two_ranks_on_the_cpu(tmp_path):
    others = [every_placement_of_every_operator, partial_inputs_are_reduced_first, fused_gradients]
    run_ranks((2,), "cpu", tmp_path, [*ALL_REDUCE_ONLY, *others, errors])


def test_a_mesh_of_two_by_two(tmp_path):
    run_ranks((2, 2), "cpu", tmp_path, [every_placement_of_every_operator])


@pytest.mark.hopper
def test_two_ranks_sharing_a_gpu(tmp_path):
    run_ranks((2,), "cuda", tmp_path, [*ALL_REDUCE_ONLY, errors])
