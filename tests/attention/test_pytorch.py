"""decode_attention among PyTorch's other machinery, and its errors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.attention_oracle import Append, Case, make_case, seen_tokens
from tests.support.oracle import assert_equal, our_calls, ternary
from torch_ops import decode_attention, linear, rms_norm
from torch_ops._attention import append_and_attend


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "capacity"), [(1, 700), (2, 12_000), (40, 300)])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_graph_reads_the_lengths_of_each_replay(batch, capacity, batch_invariant):
    full = make_case("tied", [capacity] * batch, batch_invariant=batch_invariant)
    case = Case(*(each.clone() for each in full.arguments), full.options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = case.run()
    for most in (capacity, 20, 0, capacity // 2, capacity):
        case.lengths.random_(most // 2, most + 1)
        seen = seen_tokens(case.lengths, capacity, None)
        case.keys.copy_(full.keys.where(seen, torch.nan))
        case.values.copy_(full.values.where(seen, torch.nan))
        graph.replay()
        case.check(result)


@pytest.mark.hopper
@pytest.mark.parametrize(("batch", "length"), [(1, 100), (1, 9000), (4, 1000), (64, 130)])
@pytest.mark.parametrize("appends", [False, True])
def test_a_graph_of_layers_gives_what_they_give_one_kernel_at_a_time(batch, length, appends):
    """Each of these kernels starts before the one ahead of it ends, and has to wait by itself."""
    append = Append(make_case("random", [length] * batch, length + 8, kv_heads=4))
    _, keys, values, lengths = append.case.arguments
    keys, values = keys.normal_(), values.normal_()
    x, weight = ternary(batch, 2048), ternary(2048) + 2
    qkv_weight, out_weight = ternary(3072, 2048) / 64, ternary(2048, 2048)

    def layers(settle):
        hidden = x
        for _ in range(4):
            normalised = settle(rms_norm(hidden, weight, 1e-6))
            qkv = settle(linear(normalised, qkv_weight)).view(batch, 24, 128)
            q, key, value = qkv.split([16, 4, 4], 1)
            if appends:
                heads = append_and_attend(q, key, value, keys, values, lengths, append.rotation)
            else:
                heads = decode_attention(q, keys, values, lengths)
            hidden = settle(linear(settle(heads).flatten(1), out_weight, residual=hidden))
        return hidden

    def finished(tensor):
        torch.cuda.synchronize()
        return tensor

    layers(finished)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        lengths += 1
        result = layers(lambda tensor: tensor)
    for _ in range(8):
        x.normal_()
        graph.replay()
        assert result.isfinite().all()
        assert_equal(result, layers(finished))


@pytest.mark.gpu
def test_it_runs_on_the_current_stream():
    case = make_case("random", [3000, 5])
    late = replace(case, q=torch.zeros_like(case.q))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10_000_000)
        late.q.copy_(case.q)
        case.check(late.run())
    torch.cuda.synchronize()


@pytest.mark.parametrize("name", ["q", "keys", "values", "sinks"])
def test_gradients_are_refused(device, name):
    case = make_case("random", [5], device=device, sinks=torch.zeros(8, device=device))
    (vars(case) | case.options)[name].requires_grad_()
    with pytest.raises(RuntimeError, match=r"^decode_attention: it is for inference.*no_grad"):
        case.run()
    for mode in (torch.no_grad(), torch.inference_mode()):
        with mode:
            case.check()


def test_autocast_casts_q_and_the_result_but_not_the_caches(device, dtype):
    for cache_dtype in (torch.bfloat16, torch.float32):
        case = make_case("random", [5, 70], dtype=cache_dtype, device=device)
        with torch.autocast(device, dtype):
            result = replace(case, q=case.q.float()).run()
        assert_equal(result, case.run().to(dtype))


def test_autocast_casts_caches_that_differ_and_leaves_float64(device, dtype):
    case = make_case("random", [5, 70], dtype=dtype, device=device)
    wide = make_case("random", [5, 70], dtype=torch.float64, device=device)
    with torch.autocast(device, dtype):
        results = replace(case, keys=case.keys.float()).run(), wide.run()
    assert_equal(results, (case.run(), wide.run()))


def test_opcheck(device):
    case = make_case("random", [9, 9], size=64, device=device)
    sinks = torch.randn(8, device=device)
    op = torch.ops.torch_ops.decode_attention.default
    torch.library.opcheck(op, (*case.arguments, 0.3, 4, sinks, True))


def test_one_compiled_graph_serves_every_batch_and_capacity(device):
    def attend(*arguments):
        return decode_attention(*arguments, scale=0.1, window=20)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    with torch.compiler.config.patch(recompile_limit=1):
        for lengths in ([3, 50, 9], [70] * 5):
            case = make_case("random", lengths, device=device)
            assert_equal(compiled(*case.arguments), attend(*case.arguments))
    assert our_calls(lambda: compiled(*case.arguments)) == {"decode_attention": 1}


def test_numpys_numbers_and_tensor_subclasses():
    class Subclass(torch.Tensor):
        pass

    case = make_case("random", [9, 30], device="cpu", scale=0.5, window=4)
    assert_equal(case.run(scale=np.float32(0.5), window=np.int64(4)), case.run())
    assert type(replace(case, q=case.q.as_subclass(Subclass)).run()) is Subclass


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap():
    case = make_case("random", [9, 30], device="cpu")
    queries = torch.stack([case.q, -case.q])
    result = torch.vmap(lambda q: decode_attention(q, *case.arguments[1:]))(queries)
    assert_equal(result, torch.stack([replace(case, q=q).run() for q in queries]))


@pytest.mark.parametrize(("window", "tokens"), [(None, 30), (7, 7), (99, 30)])
def test_flops_are_those_of_full_caches(window, tokens):
    append = Append(make_case("random", [9, 30], device="cpu", window=window))
    for run in (append.run, append.case.run):
        with FlopCounterMode(display=False) as counter:
            run()
        assert counter.get_total_flops() == 4 * append.case.q.numel() * tokens


ERRORS = [
    ("q", torch.Tensor.int, "q to be float16, bfloat16, float32 or float64, got int32"),
    ("q", lambda x: x[:, :, None], r"q of shape \[batch, heads, head size\], got \[2, 8, 1, 64\]"),
    ("q", lambda x: x[:, :7], "q's heads to be a multiple of key_cache's 2, got 7"),
    ("keys", lambda x: x[0], r"key_cache of shape \[batch, heads, tokens, head size\]"),
    ("keys", lambda x: x[:1], r"key_cache of shape \[2, 2, 9, 64\], got \[1, 2, 9, 64\]"),
    ("keys", lambda x: x[..., :8], r"key_cache of shape \[2, 2, 9, 64\], got \[2, 2, 9, 8\]"),
    ("keys", torch.Tensor.half, "key_cache to have q's dtype bfloat16, got float16"),
    ("values", lambda x: x[:, :, 1:], r"value_cache of shape \[2, 2, 9, 64\], got \[2, 2, 8, 64\]"),
    ("lengths", torch.Tensor.float, "lengths to be int32 or int64, got float32"),
    ("lengths", lambda x: x[0], r"lengths of shape \[2\], got \[\]"),
    ("options", lambda _: {"window": 0}, "a window of at least 1, got 0"),
    ("options", lambda x: {"sinks": x["sinks"][:2]}, r"sinks of shape \[8\], got \[2\]"),
    ("options", lambda x: {"sinks": x["sinks"].long()}, "sinks to be float16, .* got int64"),
]


@pytest.mark.parametrize("place", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_errors(place):
    arguments = make_case("random", [9, 3], size=64, device="cpu").arguments
    case = Case(*(each.to(place) for each in arguments), {"sinks": torch.ones(8, device=place)})
    assert case.run().shape == case.q.shape
    for name, change, message in ERRORS:
        with pytest.raises(RuntimeError, match=f"^decode_attention: expected {message}"):
            replace(case, **{name: change(getattr(case, name))}).run()
    with pytest.raises(RuntimeError, match="a multiple of key_cache's 0, got 8"):
        replace(case, keys=case.keys[:, :0], values=case.values[:, :0]).run()
    if place != "cpu":
        with pytest.raises(RuntimeError, match=f"expected lengths on q's device {place}"):
            replace(case, lengths=arguments[-1]).run()
