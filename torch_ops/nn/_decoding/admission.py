"""Decides whether the step may stand in for a model, and remembers the verdict."""

import weakref

from torch.nn import Module

from torch_ops.nn._decoding.check import Inconclusive, check
from torch_ops.nn._decoding.fingerprint import Fingerprint, fingerprint_of
from torch_ops.nn._decoding.forward import FORWARD_LOCK, inference
from torch_ops.nn._decoding.network import Network, describe
from torch_ops.nn._decoding.refusals import CannotDecode, refuse_interference

# Beside the model and not on it, so that copies and pickles know nothing of it.
_VERDICTS: weakref.WeakKeyDictionary[Module, tuple[Fingerprint, str | None]] = (
    weakref.WeakKeyDictionary()
)


def admit(model: Module) -> tuple[Network, Fingerprint]:
    """Describes the model, or raises ``CannotDecode``. Only a changed model is checked again."""
    with FORWARD_LOCK:
        network = describe(model)
        refuse_interference(model)
        fingerprint = fingerprint_of(model, network)
        checked, mismatch = _VERDICTS.get(model, (None, None))
        if checked != fingerprint:
            mismatch = _mismatch_of(model, network)
            fingerprint = fingerprint_of(model, network)  # Its first forward may set attributes.
            _VERDICTS[model] = (fingerprint, mismatch)
    if mismatch:
        raise CannotDecode(mismatch)
    return network, fingerprint


def _mismatch_of(model: Module, network: Network) -> str | None:
    try:
        with inference(network.device):
            check(model, network)
    except Inconclusive as reason:
        raise CannotDecode(str(reason)) from None
    except CannotDecode as mismatch:
        return str(mismatch)
    return None
