"""Draws the sizes of a linear layer, and a plan for it."""

import contextlib
import math
import os

import torch
from hypothesis import strategies as st

import torch_ops
from tests.all_ops.properties.draws import (
    LONG_K,
    ONE_IN_SIX,
    sizes,
)
from torch_ops import tuning


def draw_layer(draw):
    """x's shape, and N."""
    if draw(ONE_IN_SIX):
        return (draw(st.integers(1, 16)), draw(LONG_K)), draw(sizes(96))
    batch = draw(st.sampled_from([(), (), (), (2,), (1, 3), None]))
    m, n = draw(sizes(300)) // math.prod(batch or ()), draw(sizes(600))
    k = draw(
        sizes(max(64, min(4200, 12_000_000 // (max(m * math.prod(batch or ()), 32) * max(n, 1)))))
    )
    return ((k,) if batch is None else (*batch, m, k)), n


ANY_PLAN = st.builds(
    "sm90_{}x{}x{}_cluster{}x{}_split{}_{}".format,
    st.integers(1, 16).map((8).__mul__),
    st.sampled_from([8, 16, 24, 32, 40, 64, 104, 128, 256]),
    st.sampled_from([64, 128, 256, 512]),
    *[st.integers(1, 2)] * 2,
    st.sampled_from([1, 1, 2, 3, 4, 8]),
    st.sampled_from(["half", "full"]),
)


def draw_invariance(draw, x):
    is_hopper = x.is_cuda and torch.cuda.get_device_capability() == (9, 0)
    is_own = is_hopper and x.dtype.itemsize == 2 and not os.environ.get("TORCH_OPS_DISABLE_SM90")
    return draw(st.sampled_from([False, False, True])) and (is_own or x.is_cpu)


def draw_mode(operands, x, weight, *arguments, **options):
    """The planner's choice, one of the listed plans, or any well-formed one that is accepted."""
    draw = operands.data.draw
    choice, index, unlisted = draw(st.integers(0, 3)), draw(st.integers(0, 999)), draw(ANY_PLAN)
    mode = {"batch_invariant": draw_invariance(draw, x)}
    is_dense = not isinstance(weight, torch_ops.PackedWeight)
    is_long = x.is_cuda and x.shape[-1] >= 4200
    if is_dense and is_long and choice != 3 and not mode["batch_invariant"]:
        listed = tuning.plans(x, weight, *arguments, **options)
        plans = [plan for plan in listed if plan.startswith("cublaslt")] or ["cublaslt"]
        return mode | {"plan": plans[index % len(plans)]}
    if choice == 2 and (plans := tuning.plans(x, weight, *arguments, **options, **mode)):
        mode["plan"] = plans[index % len(plans)]
    if choice == 3 and x.is_cuda:
        try:
            tuning.explain(x, weight, *arguments, **options, **mode, plan=unlisted)
        except RuntimeError as error:
            if "cannot run" not in str(error):
                raise
        else:
            mode["plan"] = unlisted
            operands.notes.add("unlisted plan")
    return mode


@contextlib.contextmanager
def may_be_refused(operands, mode, if_given):
    """An algorithm of cuBLASLt's may not suit an argument that `tuning.plans` cannot be told of."""
    try:
        yield
    except RuntimeError as error:
        is_named = mode.get("plan", "").startswith("cublaslt_")
        if not (if_given and is_named and "cannot run" in str(error)):
            raise
        operands.check()
        operands.notes.add("refused")
