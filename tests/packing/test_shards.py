"""Shards and concatenations are packed weights with the very same values."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from tests.integration.test_distributed import run_ranks
from tests.support.oracle import assert_equal, in_float64, ternary
from tests.support.packed import BY_NAME, FEW, VARIANTS, exact_weight, value_of
from torch_ops import PackedWeight, linear


def assert_holds(weight, value):
    assert type(weight) is PackedWeight
    assert_equal(weight.unpack(torch.float64), value)
    if not weight._is_transposed:
        assert_equal(value_of(weight), value)


CUTS = [
    lambda w: [w[5:], w[64:200], w[:128], w[3:200:7], w[9:9], w[-1:]],
    lambda w: [w[:, :100], w[:, 32:], w[:, 192:290], w[:, 64:64], w[130:, 96:]],
    lambda w: [w.narrow(1, 160, 64), w.t()[32:64], w.t()[:, 7:].t()],
    lambda w: [*w.chunk(3), *w.split(96, dim=-1), *w.split([1, 0, 259]), *w.tensor_split(2)],
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_rows_and_columns(variant, device):
    weight, value = exact_weight(variant, 260, 300, device=device)
    for cut in CUTS:
        for shard, expected in zip(cut(weight), cut(value), strict=True):
            assert_holds(shard, expected)
    for size, dim in [(100, 0), (160, 1)]:
        assert_holds(torch.cat(weight.split(size, dim), dim), value)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_weights_with_different_scales_join(variant):
    (a, a_value), (b, b_value) = (exact_weight(variant, 40, 160) for _ in range(2))
    for dim in (0, 1):
        assert_holds(torch.cat([a, b], dim), torch.cat([a_value, b_value], dim))
    assert_holds(torch.stack([a, b]), torch.stack([a_value, b_value]))


def test_weights_with_different_groups_join():
    names = ("int4-128", "int4-64-zeros", "int4-row", "int4-96")
    weights, values = zip(*(exact_weight(BY_NAME[name], 8, 256) for name in names), strict=True)
    for dim in (0, 1):
        assert_holds(torch.cat(weights, dim), torch.cat(values, dim))


def test_groups_shrink_only_as_far_as_they_must():
    groups, rows = (exact_weight(BY_NAME[name], 16, 512)[0] for name in ("int4-128", "int8-row"))
    assert [groups[:, start:].group_size for start in (256, 192, 160)] == [128, 64, 32]
    assert torch.cat([rows[:, :7], rows[:, 7:]], dim=1).group_size == -1
    for refused in (
        lambda: groups[:, 16:],
        lambda: groups[:, ::2],
        lambda: torch.cat([groups[:, :40], groups], dim=1),
    ):
        with pytest.raises(NotImplementedError, match=r"multiple of 32.*\.unpack\(\)"):
            refused()


@pytest.mark.parametrize("variant", FEW, ids=str)
def test_a_stack_of_experts(variant, device):
    stack, values = exact_weight(variant, 3, 20, 200, device=device)
    x = ternary(4, 200, device=device)
    for expert, value in [*zip(stack, values, strict=True), (stack.clone()[-1], values[-1])]:
        assert_equal(linear(x, expert), in_float64(x, value).bfloat16())
    for cut in (lambda w: w[1:], lambda w: w[::2, 4:, 64:], lambda w: w.mT[1]):
        assert_holds(cut(stack), cut(values))
    assert_holds(torch.cat([stack, stack[:1]]), torch.cat([values, values[:1]]))


def test_a_write_through_a_shard_is_never_lost():
    variant = BY_NAME["int4-32"]
    weight, stack = exact_weight(variant, 32, 64)[0], exact_weight(variant, 2, 16, 64)[0]
    new = exact_weight(variant, 16, 64)[0]
    for write in (
        lambda: weight.__setitem__(slice(16), new),
        lambda: weight[:24].detach()[:16].data.copy_(new),
        lambda: weight.chunk(2)[1].copy_(new.unpack()),
        lambda: stack.__setitem__(1, new),
    ):
        with pytest.raises(RuntimeError, match="a shard is a copy"):
            write()
    assert torch.equal(weight[:16].clone().copy_(new), new)
    parameter = torch.nn.Parameter(weight[:16], requires_grad=False)
    del write
    weight = None  # Now nothing could miss the write.
    assert torch.equal(parameter.copy_(new), new)


def test_experts_follow_a_change_of_their_stacks_groups():
    stack = exact_weight(BY_NAME["fp8-tensor"], 2, 32, 64)[0]
    new, values = exact_weight(BY_NAME["fp8-row"], 2, 32, 64)
    first, last = stack[0], stack[1:][0]
    stack.copy_(new)
    assert_holds(first, values[0])
    del stack
    with pytest.warns(UserWarning, match="moves to new memory"):
        first.copy_(exact_weight(BY_NAME["fp8-tensor"], 32, 64)[0])
    assert_holds(last, values[1])


def test_a_shard_does_not_keep_the_whole_weight_in_memory():
    weight = exact_weight(BY_NAME["int4-32"], 32, 64)[0]
    whole = weakref.ref(weight._data)
    shards = [weight[:16], weight.t().narrow(0, 32, 32), *torch.chunk(weight, 2), *weight.split(8)]
    del weight
    assert whole() is None, shards


def distribute_and_multiply(mesh, device):
    rank = mesh.get_rank()
    for variant in FEW:
        torch.manual_seed(rank)
        mine = exact_weight(variant, 64, 192, dtype=torch.float32)[0]
        torch.manual_seed(0)
        first, value = exact_weight(variant, 64, 192, dtype=torch.float32)
        x = ternary(5, 192, dtype=torch.float32, device="cpu")
        for placement in (Shard(0), Shard(1), Replicate()):
            for weight, source in [(first, None), (mine.clone(), 0)]:
                spread = distribute_tensor(weight, mesh, [placement], src_data_rank=source)
                part = value.chunk(2, placement.dim)[rank] if placement.is_shard() else value
                assert_holds(spread.to_local(), part)
            for product in (linear, F.linear):
                whole = distribute_tensor(x, mesh, [Replicate()]).requires_grad_()
                result = product(whole, spread).full_tensor()
                assert_equal(result, in_float64(x, value).float())
                result.sum().backward()
                assert_equal(whole.grad.full_tensor(), value.sum(0).float().expand(5, -1))


def train_in_parallel(mesh, device):
    torch.manual_seed(0)
    weight, value = exact_weight(BY_NAME["fp8-row"], 64, 128, dtype=torch.float32)
    x = ternary(5, 128, dtype=torch.float32, device="cpu")

    def layer():
        made = torch.nn.Linear(128, 64)
        made.weight = torch.nn.Parameter(weight, requires_grad=False)
        torch.nn.init.zeros_(made.bias)
        return torch.nn.Sequential(made)

    with pytest.raises(NotImplementedError, match=r"FSDP.*ignored_params"):
        fully_shard(layer(), mesh=mesh)
    sharded, replicated = layer(), layer()
    fully_shard(sharded, mesh=mesh, ignored_params={sharded[0].weight})
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(replicated, ["0.weight"])
    for model in (sharded, DistributedDataParallel(replicated)):
        result = model(x)
        assert_equal(result, in_float64(x, value).float())
        result.sum().backward()
    assert_equal(sharded[0].bias.grad.full_tensor(), replicated[0].bias.grad)

    with pytest.raises(RuntimeError, match=r"got a sharded \(DTensor\) one"):
        linear(x, distribute_tensor(weight, mesh, [Shard(0)]), quantize_x=True)
    one_row = distribute_tensor(weight[:1], mesh, [Shard(0)], src_data_rank=None)
    assert len(one_row.to_local()) == 1 - mesh.get_rank()


def test_distributed(tmp_path):
    run_ranks((2,), "cpu", tmp_path, [distribute_and_multiply, train_in_parallel])
