"""Decides which of a model's weights to pack, and says why the others stay as they are."""

import collections
import fnmatch
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_ops.nn._accelerate import replacement_classes, why_not_replaced
from torch_ops.nn._experts import STACKS, is_experts, why_not_served
from torch_ops.nn._linear import is_served, matrix_of
from torch_ops.nn._weight_readers import WeightReaders
from torch_ops.packing import PackedWeight

# For models that have no get_output_embeddings, or whose head is no vocabulary's.
_WRAPPERS = r"((_orig_mod|module|base_model\.model)\.)*"  # torch.compile's, DDP's and peft's.
_HEAD = re.compile(rf"^{_WRAPPERS}output$|(^|\.)(lm_head|head|classifier|score|qa_outputs)$")
_GATE = re.compile(r"(^|_)gat(e|ing)($|_)")

_Holders = list[tuple[str, str]]  # The module names and attributes that hold one tensor.


@dataclass
class Choice:
    """What to pack. It holds layers and no weights, so that each can be freed once packed."""

    groups: list[dict[str, Module]]  # The layers that share one weight, by name.
    left_out: dict[str, str]
    other_dtypes: set[torch.dtype]  # Of the weights that are left out only for their dtype.
    stacks: dict[str, Module]  # Each stack of experts' weights, by name, and its module.


def choose_layers(
    model: Module, format: str, skipped: Collection[Module], is_loading: bool = False
) -> Choice:
    """``is_loading`` accepts weights on the meta device, whose values are yet to be read."""
    choice = Choice([], {}, set(), {})
    all_holders = _holders_by_memory(dict(model.named_modules()))
    _add_linear_layers(choice, model, format, skipped, is_loading, all_holders)
    _add_stacks(choice, model, format, skipped, is_loading, all_holders)
    return choice


def modules_named(model: Module, skip: object) -> set[Module]:
    """The modules whose names end in one of ``skip``'s patterns, and all of their submodules."""
    patterns = [skip] if isinstance(skip, str) else skip
    if not (isinstance(patterns, Collection) and all(isinstance(each, str) for each in patterns)):
        raise TypeError(f"nn.pack: expected modules' names as skip, got {skip!r}")
    modules = [*model.named_modules(remove_duplicate=False)]
    named: set[Module] = set()
    for pattern in patterns:
        matches = [m for name, m in modules if fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")]
        if not matches:
            raise ValueError(f"nn.pack: expected modules' names as skip, but none is {pattern!r}")
        named.update(*(match.modules() for match in matches))
    return named


def _add_linear_layers(
    choice: Choice,
    model: Module,
    format: str,
    skipped: Collection[Module],
    is_loading: bool,
    all_holders: list[_Holders],
) -> None:
    replacements = replacement_classes()
    kinds: tuple[type[Module], ...] = tuple(replacements)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, kinds)}
    roles = dict(_roles(model, is_lossy=format != "lossless"))
    for name, layer in layers.items():
        reason = "skip names it" if layer in skipped else why_not_replaced(layer, replacements)
        reason = reason or _why_not_its_own(layer, is_loading) or roles.get(layer)
        if reason := reason or _note_other_dtype(choice, format, matrix_of(layer).dtype):
            choice.left_out[name] = reason

    # A shared weight is packed only if all of its holders are chosen, and see the same matrix.
    chosen = layers.keys() - choice.left_out.keys()
    for holders in all_holders:
        own = {name: layers[name] for name, key in holders if name in chosen and key == "weight"}
        others = [name for name, key in holders if name not in own or key != "weight"]
        views = {(m.shape, m.stride(), m.dtype) for m in map(matrix_of, own.values())}
        if others:
            reason = f"it shares its weight with {others[0] or 'the model'}, which stays as stored"
            choice.left_out |= dict.fromkeys(own, reason)
        elif len(views) > 1:
            choice.left_out |= dict.fromkeys(own, "another layer has another view of its weight")
        elif own:
            choice.groups.append(own)
    # Back in the model's order, for the report.
    choice.left_out = {name: choice.left_out[name] for name in layers if name in choice.left_out}


def _add_stacks(
    choice: Choice,
    model: Module,
    format: str,
    skipped: Collection[Module],
    is_loading: bool,
    all_holders: list[_Holders],
) -> None:
    shared = {holder for holders in all_holders if len(holders) > 1 for holder in holders}
    adapted = {each.base_layer for each in model.modules() if _is_lora(each)}
    for name, module in model.named_modules():
        for key in STACKS if is_experts(module) else ():
            reason = "skip names it" if module in skipped else why_not_served(module)
            reason = reason or _why_not_its_own(module, is_loading, key)
            if not reason and module in adapted:
                reason = "peft adds an adapter to its weights, which needs them dense"
            if not reason and (name, key) in shared:
                reason = "it shares a weight with another module"
            if reason := reason or _note_other_dtype(choice, format, getattr(module, key).dtype):
                choice.left_out[name] = reason
            else:
                choice.stacks[f"{name}.{key}".lstrip(".")] = module


def _note_other_dtype(choice: Choice, format: str, dtype: torch.dtype) -> str | None:
    """If the format cannot pack this dtype, records it in the choice and returns that reason."""
    others = () if format == "lossless" else (torch.float16, torch.float32)
    if dtype in (torch.bfloat16, *others):
        return None
    choice.other_dtypes.add(dtype)
    return f"{format} does not take {dtype}"


def _why_not_its_own(layer: Any, is_loading: bool, key: str = "weight") -> str | None:
    """None if the layer holds a plain matrix or stack as a parameter, with its values present."""
    weight = layer._parameters.get(key)
    if weight is None:
        return "its weight is no parameter, but computed by a hook or held elsewhere"
    if isinstance(weight, PackedWeight):
        return f"it is packed as {weight.format} already"
    if type(weight) is not Parameter:
        return f"its weight is a {type(weight).__name__}"
    if weight.is_meta and not is_loading:
        return "its weight is on the meta device, as an offloaded one is"
    if weight.dim() != (3 if key in STACKS else 2) or weight.numel() == 0:
        return f"its weight has the shape {[*weight.shape]}"
    if not is_served(weight):
        return f"our operators do not take {weight.dtype} on {weight.device.type}"
    return None


def _roles(model: Module, is_lossy: bool) -> Iterator[tuple[Module, str]]:
    """Modules whose place in the model speaks against packing. The last reason counts."""
    under_lora = {each.base_layer for each in model.modules() if _is_plain_lora(each)}
    for layer, reader in WeightReaders(model).reader_of.items():
        if layer not in under_lora:
            yield layer, f"{reader} reads its weight, and may need it dense"
    for name, module in model.named_modules():
        for key in getattr(module, "adapter_layer_names", ()):  # peft's.
            if isinstance(adapters := getattr(module, key, None), Module):
                yield from ((each, "it is an adapter") for each in adapters.modules())
        if is_lossy:
            for head in _heads(name, module):
                yield from ((each, "the output head is not rounded") for each in head.modules())
            for router in _routers(name, module):
                yield from ((each, "a router is not rounded") for each in router.modules())


def _is_lora(module: Module) -> bool:
    return {"base_layer", "lora_A"} <= module._modules.keys()


def _is_plain_lora(module: Module) -> bool:
    """Plain LoRA reads the base layer's weight only to merge. Variants such as DoRA always do."""
    return _is_lora(module) and not getattr(module, "lora_variant", None)


def _heads(name: str, module: Any) -> Iterator[Module]:
    if _HEAD.search(name):
        yield module
    if hasattr(type(module), "get_output_embeddings"):
        head = module.get_output_embeddings()
        if isinstance(head, Module):
            yield head


def _routers(name: str, module: Module) -> Iterator[Module]:
    if "router" in name.rpartition(".")[2] or type(module).__name__.endswith("Router"):
        yield module
    elif "experts" in module._modules:
        # A layer or a gate beside the experts chooses among them, or weighs a shared one.
        for key, child in module.named_children():
            if hasattr(child, "in_features") or _GATE.search(key):
                yield child


def _holders_by_memory(modules: dict[str, Module]) -> list[_Holders]:
    """By address, since two distinct parameters may share their memory."""
    holders = collections.defaultdict(list)
    for name, module in modules.items():
        for key, tensor in (module._parameters | module._buffers).items():
            is_plain = type(tensor) in (Parameter, Tensor)
            if tensor is not None and is_plain and tensor.layout is torch.strided:
                holders[tensor.device, tensor.data_ptr() or id(tensor)].append((name, key))
    return [*holders.values()]
