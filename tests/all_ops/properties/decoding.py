"""The ops between a decoder's products."""

import torch
from hypothesis import strategies as st

import torch_ops
from tests.all_ops.properties.draws import (
    FACTORS,
    FLOATS,
    ONE_IN_SIX,
    checked,
    new_bytes,
    shapes,
    sizes,
)
from tests.support.attention_oracle import HEAD_SIZES, Append, Case
from tests.support.norm_oracle import assert_rms_norm_right


@checked(4000, guards_result=False)
def rms_norm(draw, operands):
    shape, dtype = draw(shapes(20_000).filter(len)), draw(FLOATS)
    operands.declare("x", shape, dtype)
    if draw(st.integers(0, 3)) < 3:
        operands.declare("weight", shape[-1:], draw(FLOATS) if draw(ONE_IN_SIX) else dtype)
    if draw(st.booleans()):
        operands.declare("residual", shape, dtype)
    operands.place()
    arguments = operands["x"], operands["weight"], draw(st.sampled_from([1e-6, 0.5, None]))
    options = {"weight_offset": draw(FACTORS), "residual": operands["residual"]}
    result = operands.run(
        lambda: torch_ops.rms_norm(*arguments, **options), new_bytes(shape, dtype)
    )
    operands.check()
    assert_rms_norm_right(*arguments, **options, result=result)


@checked(4000, guards_result=False)
def decode_attention(draw, operands):
    batch, kv_heads, group = draw(st.integers(0, 5)), draw(st.integers(1, 3)), draw(sizes(20))
    size = draw(sizes(80) if draw(ONE_IN_SIX) else st.sampled_from(HEAD_SIZES))
    capacity, dtype = draw(sizes(3000 // max(batch * kv_heads, 1))), draw(FLOATS)
    shape = batch, kv_heads * group, size
    operands.declare("q", shape, dtype)
    for name in ("keys", "values"):
        operands.declare(name, (batch, kv_heads, capacity, size), dtype)
    if draw(st.booleans()):
        operands.declare("sinks", shape[1:2], draw(FLOATS))
    operands.place()
    lengths = torch.tensor(
        [capacity - draw(st.integers(-1, capacity + 1)) for _ in range(batch)],
        dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        device=operands.device,
    )
    arguments = operands["q"], operands["keys"], operands["values"], lengths
    options = {
        "scale": draw(st.one_of(st.none(), FACTORS)),
        "window": draw(st.one_of(st.none(), st.integers(1, capacity + 1))),
        "sinks": operands["sinks"],
    }
    result = operands.run(
        lambda: torch_ops.decode_attention(*arguments, **options), new_bytes(shape, dtype)
    )
    operands.check()
    Case(*arguments, options).check(result)


@checked(2000, guards_result=False)
def append_and_attend(draw, operands):
    batch, kv_heads, group = (draw(st.integers(1, most)) for most in (4, 3, 17))
    size, dtype = draw(st.sampled_from(HEAD_SIZES)), draw(FLOATS)
    capacity = draw(sizes(1500 // (batch * kv_heads)).filter(bool))
    for name in ("keys", "values"):
        operands.declare(name, (batch, kv_heads, capacity, size), dtype, is_written=True)
    operands.place()
    torch.manual_seed(operands.random.initial_seed())
    lengths = torch.randint(capacity + 1, (batch,), device=operands.device)
    q = torch.empty(batch, kv_heads * group, size, dtype=dtype, device=operands.device)
    window = draw(st.one_of(st.none(), st.integers(1, capacity + 1)))
    case = Case(q, operands["keys"], operands["values"], lengths, {"window": window})
    norms = draw(st.lists(st.sampled_from(["q_weight", "key_weight"]), unique=True))
    Append(case, draw(st.sampled_from([None, size // 4])), norms).check()
    operands.check("keys", "values")
