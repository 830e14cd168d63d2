"""Works out what will really run in an accelerated model, for its report."""

import ast
import dataclasses
import functools
import inspect
from typing import Any

import torch
from torch.nn import Module

from torch_ops._experts import experts_arguments
from torch_ops._ops import Backend, LinearRoute, explain_experts, explain_packed
from torch_ops._route import fuses_epilogues, has_unaligned_transpose, route_for, route_of
from torch_ops.nn._experts import (
    STACKS,
    has_packed_stack,
    operands_of,
    runs_portably,
    why_not_served,
)
from torch_ops.nn._fused_calls import activation_name, is_intercepted
from torch_ops.nn._fusion_sites import Gating, Sites, layer_name
from torch_ops.nn._linear import Linear, matrix_of
from torch_ops.nn._matrix_weights import matrix_weights
from torch_ops.nn._report import Report, label_of
from torch_ops.nn._weight_readers import WeightReaders
from torch_ops.packing import PackedWeight
from torch_ops.packing._column_order import operator_bytes


class Survey:
    """Collects the report. That is a snapshot: each call of the model decides anew what runs."""

    def __init__(self, model: Module, batch_invariant: bool) -> None:
        self._modules = dict(model.named_modules())
        self._batch_invariant = batch_invariant
        self._readers = WeightReaders(model)
        self._found = Report(matrix_weights=matrix_weights(model, self._readers.multiplied))
        self._layers: set[str] = set()
        self._refusing: dict[str, str] = {}

    def add_skipped_layer(self, name: str, reason: str) -> None:
        self._layers.add(name)
        self._found.skipped[name] = self._found.unserved[name] = reason

    def add_layer(self, name: str, layer: Any) -> None:
        if isinstance(layer.weight, PackedWeight):
            self._found.packed[name] = _packing_of(layer)
        bypass = self._bypass_of(name)
        if bypass and layer not in self._readers.called:
            self._found.replaced[name] = self._found.unserved[name] = bypass
            return
        self._add_called_layer(name, layer)
        if bypass:
            self._found.replaced[name] += f"; {bypass}"

    def _bypass_of(self, name: str) -> str | None:
        """Says so if another module multiplies by this layer's weight without calling the layer."""
        layer = self._modules[name]
        if (reader := self._readers.reader_of.get(layer)) is None:
            return None
        if layer in self._readers.called:
            return f"{reader} also reads its weight, and any product with that is not ours"
        return f"{reader} takes its weight, and may multiply without calling it"

    def _add_called_layer(self, name: str, layer: Any) -> None:
        device, route = _device_of(layer), _route_of(layer, self._batch_invariant)
        where = _where(layer.weight.dtype, device, with_note=False)
        if route.backend == Backend.NONE and self._batch_invariant:
            self._refusing[name] = route.reason
            outcome = f"it raises, since it cannot be batch-invariant: {route.reason}"
        elif route.backend == Backend.NONE:
            outcome = f"left to F.linear, since {route.reason}"
        elif why_unpacked := _why_unpacked(layer):
            outcome = why_unpacked
        elif route.backend == Backend.CUBLASLT:
            outcome = f"on cuBLASLt and no faster, since {route.reason}"
            if isinstance(layer, Linear) and self._gains_from_autocast(layer):
                outcome += "; a few rows may run on our float32 kernel"
        else:
            self._found.replaced[name] = _where(layer.weight.dtype, device)
            return
        if self._gains_from_autocast(layer):
            outcome += "; under autocast our kernel runs"
        self._found.replaced[name] = self._found.unserved[name] = f"{where}: {outcome}"

    def add_experts(self, name: str, module: Any) -> None:
        if reason := why_not_served(module):
            self._found.skipped[name] = self._found.unserved[name] = reason
            return
        stacks = [getattr(module, each) for each in STACKS]
        if packings := [
            _packing_of_weight(each) for each in stacks if isinstance(each, PackedWeight)
        ]:
            self._found.packed[name] = ", ".join(packings[0])
        device = _device_of(module, stacks[0])
        self._found.replaced[name] = where = _where(stacks[0].dtype, device)
        if runs_portably(device, stacks[0].dtype) and not (
            self._batch_invariant or has_packed_stack(module)
        ):
            route = route_for(device, stacks[0].dtype, False, False)
            outcome = f"left to transformers, since {route.reason}"
        elif stacks[0].is_cuda and (why := _why_portable(module)):
            outcome = f"on the CUDA cores and slow, since {why}"
        else:
            return
        self._found.replaced[name] = self._found.unserved[name] = f"{where}: {outcome}"

    def add_router(self, name: str, router: Any) -> None:
        device, dtype = _device_of(router), router.weight.dtype
        self._found.replaced[name] = where = _where(dtype, device)
        if runs_portably(device, dtype):
            reason = route_for(device, dtype, False, False).reason
            self._found.replaced[name] = self._found.unserved[name] = (
                f"{where}: no faster, since {reason}"
            )

    def add_unfused(self, name: str, reason: str) -> None:
        self._found.skipped[name] = f"not fused: {reason}"

    def add_fused(self, name: str, module: Module, sites: Sites) -> None:
        if launches := _shared_launches(module, sites):
            self._found.fused[name] = "; ".join(launches)
        else:
            reason = "its layers have hooks or wrappers, or gating does not apply"
            self._found.skipped[name] = f"not fused for now: {reason}"

    def warning(self) -> str | None:
        if not self._refusing:
            return None
        return (
            f"these layers will raise with batch_invariant=True: {label_of(self._refusing)}. "
            "Cast them to bfloat16 or float16 on a Hopper GPU (for peft's adapters, pass "
            "autocast_adapter_dtype=False), run them under torch.autocast, or call accelerate "
            "without batch_invariant."
        )

    def report(self) -> Report:
        found = self._found
        unserved = {
            name: found.unserved.get(name) or f"{self._kind(name)} is no nn.Linear"
            for name in found.matrix_weights
            if name in found.unserved or name not in found.replaced
        }
        reasons = {name: self._why_batch_dependent(name) for name in self._modules}
        dependent = {name: why for name, why in reasons.items() if why and self._batch_invariant}
        return dataclasses.replace(found, unserved=unserved, batch_dependent=dependent)

    def _kind(self, name: str) -> str:
        """The module's class name, with its package if that is just ``Linear``, as PyG's is."""
        kind = type(self._modules[name])
        package = kind.__module__.partition(".")[0]
        return f"{package}'s Linear" if kind.__name__ == "Linear" else kind.__name__

    def _gains_from_autocast(self, layer: Any) -> bool:
        device = _device_of(layer)
        if device.type != "cuda" or layer.weight.dtype is not torch.float32:
            return False
        is_matrix = layer.weight.dim() == 2
        is_unaligned = is_matrix and has_unaligned_transpose(matrix_of(layer).detach())
        route = route_for(device, torch.bfloat16, is_unaligned, self._batch_invariant)
        return route.backend == Backend.HOPPER

    def _why_batch_dependent(self, name: str) -> str | None:
        kind = self._kind(name)
        if name in self._refusing:
            return f"it raises instead, since {self._refusing[name]}"
        if name in self._layers:
            return "a skipped linear layer"
        if name in self._found.replaced:
            return self._bypass_of(name)
        if "Attention" in kind:
            return "attention, whose kernel is chosen by the batch's size and length"
        if "Norm" in kind:
            return "a norm, whose reduction is split by the batch's size"
        if name in self._found.matrix_weights:
            return f"{kind} multiplies by weights of its own"
        return None


def _where(dtype: torch.dtype, device: torch.device, with_note: bool = True) -> str:
    notes = {"cpu": ": no faster there", "meta": ": no device yet"} if with_note else {}
    return f"{str(dtype).removeprefix('torch.')} on {device.type}{notes.get(device.type, '')}"


def _device_of(layer: Any, weight: torch.Tensor | None = None) -> torch.device:
    """An offloaded weight waits on the meta device, until Accelerate's hook fetches it."""
    hook = getattr(layer, "_hf_hook", None)
    devices = (getattr(each, "execution_device", None) for each in getattr(hook, "hooks", [hook]))
    fetched_to = next((device for device in devices if device is not None), None)
    own: torch.device = (layer.weight if weight is None else weight).device
    return own if fetched_to is None else torch.device(fetched_to)


def _route_of(layer: Any, batch_invariant: bool) -> LinearRoute:
    weight = layer.weight
    if weight.dim() != 2:  # FSDP's first version keeps it flat between calls.
        return route_for(_device_of(layer), weight.dtype, False, batch_invariant)
    return route_of(matrix_of(layer).detach(), batch_invariant, _device_of(layer))


def _packing_of_weight(weight: PackedWeight) -> list[str]:
    groups = [] if weight.group_size in (None, -1) else [f"groups of {weight.group_size}"]
    bits = f"{8 * weight.nbytes / max(weight.numel(), 1):.1f} bits a weight"
    return [weight.format, *groups, bits]


def _packing_of(layer: Any) -> str:
    weight: PackedWeight = layer.weight
    parts = _packing_of_weight(weight)
    if weight._column_order:
        parts.append("x's columns gathered first")
    if layer.quantize_x:
        parts.append("quantize_x")
    elif asked := getattr(layer, "checkpoint_activations", None):
        parts.append(
            f"activations in {str(weight.dtype).removeprefix('torch.')}, though the checkpoint "
            f"asks for {asked}" + (" (see quantize_x)" if weight.format == "fp8" else "")
        )
    return ", ".join(parts)


def _why_unpacked(layer: Any) -> str | None:
    """Why a packed layer on a GPU does not run on the Hopper kernel, and what runs instead."""
    weight = layer.weight
    if not isinstance(weight, PackedWeight) or weight._layout is None or not weight.is_cuda:
        return None
    x = torch.empty(1, matrix_of(layer).shape[1], dtype=weight.dtype, device=weight.device)
    options = (None, None, None, None, False, None, layer.quantize_x)
    explanation = explain_packed(x, operator_bytes(weight), weight._layout, *options)
    return explanation.reason if explanation.plan == "unpack" else None


def _why_portable(module: Module) -> str | None:
    gate_up, down, activation, *_ = operands_of(module)
    x = torch.empty(1, gate_up.shape[2], dtype=gate_up.dtype, device=gate_up.device)
    routing = (x.new_empty(1, 1, dtype=torch.int64), x.new_empty(1, 1))
    options = (activation, False, None, None, False, 1.0, None, None)
    explanation = explain_experts(*experts_arguments(x, gate_up, down, *routing, *options))
    return explanation.reason if "portable" in explanation.plan else None


def _shared_launches(module: Module, sites: Sites) -> list[str]:
    def layers(calls: list[ast.Call]) -> list[Linear]:
        return [getattr(module, layer_name(call)) for call in calls]

    def is_free(calls: list[ast.Call]) -> bool:
        return len({layer.quantize_x for layer in layers(calls)}) == 1 and not any(
            is_intercepted(layer) or _route_of(layer, layer.batch_invariant).backend == Backend.NONE
            for layer in layers(calls)
        )

    launches: list[str] = []
    gated_calls: set[ast.Call] = set()
    for site in sites.gatings:
        calls = [site.gate, site.up]
        gate, up = layers(calls)
        activation = activation_name(_activation_of(module, sites, site))
        if (
            activation
            and is_free(calls)
            and gate.bias is up.bias is None
            and gate.weight.shape == up.weight.shape
            and fuses_epilogues(_route_of(gate, gate.batch_invariant))
        ):
            launches.append(f"gated_linear({', '.join(map(layer_name, calls))}, {activation})")
            gated_calls |= {*calls}
    return launches + [
        f"linear_multi({', '.join(map(layer_name, run.calls))})"
        for run in sites.siblings
        if is_free(run.calls) and gated_calls.isdisjoint(run.calls)
    ]


def _activation_of(module: Module, sites: Sites, site: Gating) -> object:
    root, *attributes = ast.unparse(site.activation).split(".")
    scope = inspect.unwrap(type(module).forward).__globals__
    start = module if root == sites.self_name else scope.get(root)
    return functools.reduce(lambda owner, name: getattr(owner, name, None), attributes, start)
