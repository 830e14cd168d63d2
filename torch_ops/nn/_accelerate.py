"""Moves a model onto our layers and back, by changing its modules' classes in place."""

import ast
import functools
import sys
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from torch_ops._linear import gains_from_epilogue
from torch_ops.nn._fused_calls import activation_name, is_intercepted
from torch_ops.nn._fused_forward import CannotFuse, fuse, original_class
from torch_ops.nn._fusion_sites import Gating, Sites, layer_name
from torch_ops.nn._linear import Linear, is_ordinary, is_served
from torch_ops.nn._report import Report


def accelerate(model: Module, *, batch_invariant: bool = False) -> Report:
    """Runs the model's linear layers on ``torch_ops``, and fuses those that provably can be.

    The modules and their parameters stay the same objects, and no weight is copied. Calling it
    again only sets the mode anew.

    Args:
        model: Any module. It is changed in place, until ``restore``.
        batch_invariant: Makes each layer's bits independent of the batch, as in ``linear``.

    Returns:
        What was replaced, fused and skipped, and why. Print it.
    """
    _check_model("accelerate", model)
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"accelerate: expected a bool as batch_invariant, got {batch_invariant!r}")
    report = Report()
    replacements = _replacements()
    for name, module in model.named_modules():
        if not isinstance(module, tuple(replacements)):
            continue
        if reason := _why_not_replaced(module, replacements):
            report.skipped[name] = reason
        else:
            module.__class__ = replacements.get(type(module), type(module))
            vars(module)["batch_invariant"] = batch_invariant
            report.replaced[name] = _what_runs(module)
    for name, module in model.named_modules():
        _fuse_children(name, module, report)
        if batch_invariant and name not in report.replaced:
            is_layer = isinstance(module, tuple(replacements))
            if reason := "a skipped linear layer" if is_layer else _why_batch_dependent(module):
                report.batch_dependent[name] = reason
    return report


def restore(model: Module) -> None:
    """Undoes ``accelerate``: every module gets its original class back."""
    _check_model("restore", model)
    originals = {ours: theirs for theirs, ours in _replacements().items()}
    for module in model.modules():
        if type(module) in originals:
            module.__class__ = originals[type(module)]
            vars(module).pop("batch_invariant", None)
        elif is_parametrized(module) and (base := type(module).__bases__[0]) in originals:
            # Since then, it has got a subclass of ours to hold its properties.
            kind = originals[base]
            module.__class__ = type(type(module).__name__, (kind,), dict(vars(type(module))))
            vars(module).pop("batch_invariant", None)
        elif original_class(module) is not type(module):
            module.__class__ = original_class(module)


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{function}: expected a torch.nn.Module, got {type(model).__name__}")


def _replacements() -> dict[type, type]:
    classes: dict[type, type] = {torch.nn.Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from torch_ops.nn._conv1d import Conv1D

        classes[Conv1D.__bases__[0]] = Conv1D
    return classes


def _why_not_replaced(layer: Any, replacements: dict[type, type]) -> str | None:
    if is_parametrized(layer):
        return "it is parametrised"
    if type(layer) not in {*replacements, *replacements.values()}:
        return f"{type(layer).__qualname__} is a subclass, which may compute something else"
    if "forward" in vars(layer):
        return "its forward is wrapped on the instance, and the wrapper would not see a new class"
    weight = getattr(layer, "weight", None)
    if weight is None:
        return "it has no weight"
    if not is_ordinary(weight):
        return f"its weight is a {type(weight).__name__} with layout {weight.layout}"
    return None


def _what_runs(layer: Any) -> str:
    weight = layer.weight
    where = f"{str(weight.dtype).removeprefix('torch.')} on {weight.device.type}"
    if not is_served(weight):
        return f"{where}: left to F.linear"
    if not (weight.is_cuda and gains_from_epilogue(weight)):
        return f"{where}: no faster there"
    if not isinstance(layer, Linear):
        return f"{where}: transposed, so on cuBLASLt unless batch-invariant"
    return where


def _fuse_children(name: str, module: Module, report: Report) -> None:
    children = {key: child for key, child in module._modules.items() if child is not None}
    layers = {key: child for key, child in children.items() if type(child) is Linear}
    base = original_class(module)
    widths = [layer.in_features for layer in layers.values()]
    if len(set(widths)) == len(widths) or base.__module__.startswith("torch."):
        return  # No two could share an input, or this is a mere container.
    try:
        if "forward" in vars(module):
            raise CannotFuse("its forward is wrapped on the instance")
        fusion = fuse(base, frozenset(layers), frozenset(children))
    except CannotFuse as reason:
        report.skipped[name] = f"not fused: {reason}"
        return
    if fusion.derived_class is None:
        report.skipped[name] = "not fused: no two of its layers provably get the same input"
        return
    module.__class__ = fusion.derived_class
    if launches := _shared_launches(module, fusion.sites):
        report.fused[name] = "; ".join(launches)
    else:
        report.skipped[name] = "not fused for now: its layers have hooks, or gating does not apply"


def _shared_launches(module: Module, sites: Sites) -> list[str]:
    """As things stand, for the report. Each call decides again."""

    def is_free(calls: list[ast.Call]) -> bool:
        return not any(is_intercepted(getattr(module, layer_name(call))) for call in calls)

    launches, gated_calls = [], set()
    for site in sites.gatings:
        calls = [site.gate, site.up]
        activation = activation_name(_activation_of(module, sites, site))
        has_bias = any(getattr(module, layer_name(call)).bias is not None for call in calls)
        if activation and is_free(calls) and not has_bias:
            launches.append(f"gated_linear({', '.join(map(layer_name, calls))}, {activation})")
            gated_calls |= {*calls}
    return launches + [
        f"linear_multi({', '.join(map(layer_name, run.calls))})"
        for run in sites.siblings
        if is_free(run.calls) and gated_calls.isdisjoint(run.calls)
    ]


def _activation_of(module: Module, sites: Sites, site: Gating) -> object:
    root, *attributes = ast.unparse(site.activation).split(".")
    scope = original_class(module).forward.__globals__
    start = module if root == sites.self_name else scope.get(root)
    return functools.reduce(lambda owner, name: getattr(owner, name, None), attributes, start)


def _why_batch_dependent(module: Module) -> str | None:
    kind = type(module).__name__
    if "Attention" in kind:
        return "attention, whose kernel is chosen by the batch's size and length"
    if "Norm" in kind:
        return "a norm, whose reduction is split by the batch's size"
    has_matrix = any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
    if has_matrix and not isinstance(module, torch.nn.Embedding):
        return f"{kind} multiplies by weights of its own"
    return None
