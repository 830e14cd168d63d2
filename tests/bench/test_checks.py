"""No time is reported for a wrong result, and a right one passes."""

import pytest
import torch

from torch_ops.bench import _measure
from torch_ops.bench._experts_layer import ExpertsLayer
from torch_ops.bench._formats import FORMATS
from torch_ops.bench._linear_layers import LinearLayers
from torch_ops.bench._measure import Contender, WrongResultError, check

LAYERS = [
    LinearLayers((136,), 256),
    LinearLayers((72,), 320, has_bias=True, is_transposed=True),
    LinearLayers((128, 32, 32), 256, has_bias=True),
    LinearLayers((128, 128), 256, is_gated=True),
    ExpertsLayer(6, 2, 128, 128),
]


def ours(layer, name, device="cpu", dtype=torch.bfloat16):
    packing = FORMATS[name]
    weights = [*map(packing.pack, layer.random_weights(dtype, device))]
    return Contender(layer.ours(packing, False), [weights], layer.tolerance + packing.tolerance)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_right_results_pass_and_zeros_do_not(layer, device, dtype):
    inputs = layer.random_inputs(70, dtype, device)[0]
    for name in FORMATS.keys() - ({"lossless"} if dtype is torch.float16 else set()):
        contender = ours(layer, name, device, dtype)
        check(layer, name, contender, inputs)
        with pytest.raises(WrongResultError, match="where float64 gives"):
            check(layer, name, changed(contender, torch.Tensor.zero_), inputs)


def changed(contender, change):
    def product(*arguments):
        results = contender.product(*arguments)
        change(results if isinstance(results, torch.Tensor) else results[-1])
        return results

    return contender._replace(product=product)


@pytest.mark.parametrize("fault", [0.2, torch.nan, torch.inf])
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_one_wrong_element_of_the_last_token_is_seen(layer, fault, monkeypatch):
    monkeypatch.setattr(_measure, "CHECKED_AT_ONCE", 4)
    faulty = changed(ours(layer, "dense"), lambda result: result[-1, -1].add_(fault))
    with pytest.raises(WrongResultError, match=r"ours is wrong for .* at M = 9"):
        check(layer, "ours", faulty, layer.random_inputs(9, torch.bfloat16, "cpu")[0])


def test_a_dropped_term_is_seen():
    layer = LinearLayers((64,), 14336)
    right = ours(layer, "dense")
    faulty = right._replace(product=lambda x, w: right.product(x[:, :-1], w[:, :-1]))
    with pytest.raises(WrongResultError):
        check(layer, "ours", faulty, layer.random_inputs(1, torch.bfloat16, "cpu")[0])


def test_a_peer_that_computes_nothing_is_not_timed():
    layer = LAYERS[0]
    baseline = Contender(layer.pytorchs(), [layer.random_weights(torch.bfloat16, "cpu")])
    contenders = {"torch": baseline, "peer": changed(baseline, torch.Tensor.zero_)}
    with pytest.raises(WrongResultError, match="peer is wrong"):
        _measure.measure(layer, contenders, 4, timer=pytest.fail)
