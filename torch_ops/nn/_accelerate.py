"""Moves a model onto our layers and back, by changing its modules' classes in place."""

import sys
import warnings
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from torch_ops.nn import _experts, _routers
from torch_ops.nn._class_change import change_class, original_class, reaches_class_forward
from torch_ops.nn._fused_forward import CannotFuse, fuse
from torch_ops.nn._linear import Linear, is_ordinary
from torch_ops.nn._report import Report
from torch_ops.nn._survey import Survey
from torch_ops.packing import PackedWeight


def accelerate(model: Module, *, batch_invariant: bool = False) -> Report:
    """Runs the model's linear layers and experts on ``torch_ops``, and fuses what provably can be.

    The modules and their parameters stay the same objects, and no weight is copied. Calling it
    again takes in new layers, such as adapters, and sets the mode anew.

    Args:
        model: Any module. It is changed in place, until ``restore``.
        batch_invariant: Makes each layer's bits independent of the batch, as in ``linear``.

    Returns:
        What share of the weights our kernels serve, what holds the rest, and why. Print it.
    """
    check_model("accelerate", model)
    check_flags("accelerate", batch_invariant=batch_invariant)
    return accelerate_as("accelerate", model, batch_invariant)


def accelerate_as(function: str, model: Module, batch_invariant: bool) -> Report:
    """`accelerate` on behalf of the public ``function``, which a warning then names."""
    survey = Survey(model, batch_invariant)
    replacements = replacement_classes()
    kinds: tuple[type[Module], ...] = tuple(replacements)
    for name, module in model.named_modules():
        if not isinstance(module, kinds):
            continue
        if reason := why_not_replaced(module, replacements):
            survey.add_skipped_layer(name, reason)
        else:
            _rebase(module, replacements)
            vars(module)["batch_invariant"] = batch_invariant
            vars(module).setdefault("quantize_x", False)
            survey.add_layer(name, module)
    for name, module in model.named_modules():
        _fuse_children(name, module, survey)
    _take_over_mixtures(model, batch_invariant, survey)
    if warning := survey.warning():
        warnings.warn(f"{function}: {warning}", stacklevel=3)
    return survey.report()


def restore(model: Module) -> None:
    """Undoes ``accelerate``: every module gets its original class back. Weights stay packed,
    and packed experts on our implementation."""
    check_model("restore", model)
    originals = {ours: theirs for theirs, ours in replacement_classes().items()}
    for module in model.modules():
        if _layer_class(module) in originals:
            _rebase(module, originals)
            vars(module).pop("batch_invariant", None)
            vars(module).pop("quantize_x", None)
        elif original_class(module) is not type(module):
            change_class(module, original_class(module))
        for router in _routers.routers_in(module).values():
            vars(router).pop("batch_invariant", None)
    _experts.deselect_ours([*filter(_experts.is_experts, model.modules())])


def check_model(function: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{function}: expected a torch.nn.Module, got {type(model).__name__}")


def check_flags(function: str, **flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{function}: expected a bool as {name}, got {flag!r}")


def replacement_classes() -> dict[type, type]:
    classes: dict[type, type] = {torch.nn.Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from torch_ops.nn._conv1d import Conv1D

        classes[Conv1D.__bases__[0]] = Conv1D
    return classes


def _layer_class(layer: Module) -> type:
    """The layer's class, looking through the subclass that a parametrisation or FSDP adds."""
    kind: type = type(layer)
    if is_parametrized(layer) or kind.__bases__[0].__name__ == "FSDPModule":
        return kind.__bases__[-1]
    return kind


def _rebase(layer: Module, classes: dict[type, type]) -> None:
    """Swaps the layer's class as ``classes`` says, and keeps such a subclass on top of it."""
    kind, old = type(layer), _layer_class(layer)
    if new := classes.get(old):
        if kind is not old:
            new = type(kind.__name__, (*kind.__bases__[:-1], new), dict(vars(kind)))
        change_class(layer, new)


def why_not_replaced(layer: Any, replacements: dict[type, type]) -> str | None:
    if is_parametrized(layer):
        return "it is parametrised"
    if _layer_class(layer) not in {*replacements, *replacements.values()}:
        return f"{type(layer).__qualname__} is a subclass, which may compute something else"
    if not reaches_class_forward(layer):
        return "its forward is wrapped on the instance, by something that would not see a new class"
    weight = getattr(layer, "weight", None)
    if weight is None:
        return "it has no weight"
    if not (is_ordinary(weight) or isinstance(weight, PackedWeight)):
        return f"its weight is a {type(weight).__name__} with layout {weight.layout}"
    return None


def _take_over_mixtures(model: Module, batch_invariant: bool, survey: Survey) -> None:
    _experts.select_ours([*filter(_experts.is_experts, model.modules())], batch_invariant)
    for name, module in model.named_modules():
        if _experts.is_experts(module):
            survey.add_experts(name, module)
        for key, router in _routers.routers_in(module).items():
            _routers.take_over(router, batch_invariant)
            survey.add_router(f"{name}.{key}".lstrip("."), router)


def _fuse_children(name: str, module: Module, survey: Survey) -> None:
    children = {key: child for key, child in module._modules.items() if child is not None}
    layers = {key: child for key, child in children.items() if type(child) is Linear}
    base = original_class(module)
    widths = [layer.in_features for layer in layers.values()]
    if len(set(widths)) == len(widths) or str(base.forward.__module__).startswith("torch."):
        return  # No two could share an input, or this is a mere container.
    try:
        if isinstance(module, torch.fx.GraphModule):
            raise CannotFuse("torch.fx writes its forward anew after each change of the graph")
        if not reaches_class_forward(module):
            raise CannotFuse("its forward is wrapped on the instance")
        fusion = fuse(base, frozenset(layers), frozenset(children))
        if fusion.derived_class is None:
            raise CannotFuse("no two of its layers provably get the same input")
    except CannotFuse as reason:
        survey.add_unfused(name, str(reason))
    else:
        change_class(module, fusion.derived_class)
        survey.add_fused(name, module, fusion.sites)
