"""The decoder's operator, which writes the new token before it attends."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.support.attention_oracle import HEAD_SIZES, Append, bits, make_case, token_major
from tests.support.oracle import assert_equal, launched_kernels, shifted
from torch_ops._attention import append_and_attend

LENGTHS = [0, 1, 2, 16, 17, 64, 65, 129, 300]
NORMS = ("q_weight", "key_weight")


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_rotations_and_norms(device, dtype, size):
    for group, pairs, norms, weight_offset in [
        (4, size // 2, (), 0),
        (1, size // 2, NORMS, 0),
        (7, size // 4, NORMS, 1),
        (20, 3 * size // 8, NORMS[:1], 1),
        (16, 5, NORMS[1:], 0),
        (3, 0, NORMS, 0),
    ]:
        case = make_case("random", LENGTHS, group=group, size=size, dtype=dtype, device=device)
        Append(case, pairs, norms, weight_offset).check()


@pytest.mark.parametrize("window", [1, 2, 16, 100])
def test_windows_and_sinks(device, window):
    options = {"window": window, "sinks": torch.randn(8, device=device), "scale": 0.2}
    Append(make_case("random", LENGTHS, device=device, **options), norms=NORMS).check()


def test_bad_lengths_write_within_the_caches(device):
    Append(make_case("random", [-1, 0, 41, 2**40, -(2**40), 40], 40, device=device)).check()


def test_layouts(device):
    case = make_case("random", LENGTHS, device=device)
    append = Append(replace(case, keys=token_major(case.keys)), norms=NORMS)
    append.case.q, append.key = shifted(append.case.q), shifted(append.key, 3)
    append.value, append.rotation = shifted(append.value), shifted(append.rotation)
    append.weights = {name: shifted(weight) for name, weight in append.weights.items()}
    append.check()
    append = Append(replace(case, values=token_major(case.values)))
    append.key, append.rotation = (x.mT.contiguous().mT for x in (append.key, append.rotation))
    append.check()


def test_what_the_kernel_does_not_take(device):
    case = make_case("random", LENGTHS, device=device)
    for other in [
        make_case("random", LENGTHS, size=80, device=device, window=20),
        make_case("random", LENGTHS, dtype=torch.float32, device=device),
        make_case("random", LENGTHS, dtype=torch.float64, device=device),
        replace(case, keys=shifted(case.keys)),
    ]:
        Append(other, 24, NORMS, 1).check()
        if device == "cuda":
            append = Append(replace(other, options={"batch_invariant": True}))
            before = bits(other.keys).clone()
            with pytest.raises(RuntimeError, match="batch_invariant=True needs"):
                append.run()
            assert torch.equal(bits(other.keys), before)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_it_equals_decode_attention_on_the_caches_that_it_wrote(device, dtype, batch_invariant):
    many = [[1], [1025], [4096, 700], [20_000], [*range(1, 141, 2)]] if device == "cuda" else []
    for lengths, group in itertools.product([LENGTHS, *many], [4, 20]):
        options = {"dtype": dtype, "device": device, "batch_invariant": batch_invariant}
        append = Append(make_case("random", lengths, group=group, **options))
        # Quarter turns are exact, so the rotated q is known bit for bit.
        turns = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]], device=device)
        append.rotation = turns[torch.randint(4, append.rotation.shape[:2], device=device)]
        result = append.check()
        q = append.rotated(append.case.q, None).to(dtype)
        assert_equal(result, replace(append.case, q=q).run(), f"{lengths}, groups of {group}")


def test_batch_invariance(device, dtype):
    lengths = [37, 1500, 128, 129, 1]
    case = make_case("random", lengths, 2100, dtype=dtype, device=device, batch_invariant=True)
    append = Append(case, norms=NORMS)
    keys, values = case.keys.clone(), case.values.clone()
    whole = append.run()
    for row, length in enumerate(lengths):
        caches = [cache[[row], :, :length] for cache in (keys, values)]
        new = [each[[row]] for each in (append.case.q, append.key, append.value)]
        options = append.weights | append.norm | case.options
        alone = append_and_attend(
            *new, *caches, case.lengths[[row]], append.rotation[[row]], **options
        )
        assert_equal(alone, whole[[row]])
        assert_equal(caches[0], case.keys[[row], :, :length])


@pytest.mark.gpu
def test_a_graph_decodes_token_after_token():
    append = Append(make_case("random", [1, 14, 62, 1022], 1100), norms=NORMS)
    append.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = append.run()

    def replay():
        graph.replay()
        return result

    for _ in range(5):
        append.case.lengths += 1
        for each in (append.case.q, append.key, append.value):
            each.normal_()
        append.check(replay)


@pytest.mark.hopper
def test_only_our_kernels_run():
    names = launched_kernels(Append(make_case("random", LENGTHS), norms=NORMS).run)
    assert any("decode_attention_kernel" in name for name in names)
    assert all("torch_ops" in name for name in names), names


def test_the_writes_are_counted_and_reach_a_lazily_negated_cache():
    case = make_case("random", LENGTHS, device="cpu")
    append = Append(case)
    versions = case.keys._version, case.values._version
    append.run()
    assert case.keys._version > versions[0]
    assert case.values._version > versions[1]
    append.case.values = torch._neg_view(-case.values)
    append.value = append.value + 1
    append.run()
    assert_equal(append.case.values[1, :, 0], append.value[1])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("key", lambda x: x[:, :1], r"expected key of shape \[9, 2, 128\], got \[9, 1, 128\]"),
        ("value", torch.Tensor.half, "expected value to have q's dtype bfloat16, got float16"),
        ("rotation", torch.Tensor.double, "expected rotation to be float32, got float64"),
        ("rotation", lambda x: x.repeat(1, 2, 1), "expected rotation .* at most 64 pairs"),
        ("rotation", lambda x: x[:1], r"expected rotation of shape \[9, 64, 2\]"),
        ("weights", lambda x: {"q_weight": x["q_weight"][1:]}, "expected q_weight of shape"),
        ("key", lambda x: x.clone().requires_grad_(), "it is for inference"),
    ],
)
def test_bad_arguments_leave_the_caches_alone(device, name, change, message):
    append = Append(make_case("random", LENGTHS, device=device), norms=NORMS)
    before = append.case.keys.clone()
    setattr(append, name, change(getattr(append, name)))
    with pytest.raises(RuntimeError, match=f"^_append_and_attend: {message}"):
        append.run()
    assert_equal(append.case.keys, before)


def test_opcheck(device):
    append = Append(make_case("random", [5, 9], size=64, device=device), norms=NORMS)
    q, keys, values, lengths = append.case.arguments
    tensors = q, append.key, append.value, keys.nan_to_num(), values.nan_to_num(), lengths
    options = *append.weights.values(), 1e-6, 0.0, None, 4, None, False
    torch.library.opcheck(
        torch.ops.torch_ops._append_and_attend.default, (*tensors, append.rotation, *options)
    )
