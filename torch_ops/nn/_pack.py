"""Replaces a model's linear weights by packed ones, and back."""

import collections
import dataclasses
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_ops import packing
from torch_ops.nn._accelerate import accelerate_as, check_flags, check_model
from torch_ops.nn._checkpoints.saving import disable_saving, enable_saving
from torch_ops.nn._experts import is_experts
from torch_ops.nn._pack_choice import Choice, choose_layers, modules_named
from torch_ops.nn._report import Report
from torch_ops.packing import PackedWeight
from torch_ops.packing._scheme import Format, GroupSize


def pack(
    model: Module,
    format: Format,
    *,
    group_size: GroupSize | None = None,
    symmetric: bool = True,
    quantize_x: bool = False,
    skip: str | Collection[str] = (),
    batch_invariant: bool = False,
    progress: bool = True,
) -> Report:
    """Packs the model's linear layers and experts, one weight at a time, and accelerates it.

    Each dense weight is freed as soon as it is packed, and packed weights are frozen. Lossy formats
    leave embeddings, routers and the output head as they are. Bad input changes nothing.

    Args:
        model: Any module. It is changed in place, until ``unpack``.
        format: ``"lossless"``, ``"fp8"``, ``"int8"``, ``"int4"`` or ``"mxfp4"``.
        group_size: As in ``torch_ops.pack``.
        symmetric: Likewise.
        quantize_x: Has the fp8 layers round their inputs to FP8 too, as in ``linear``. False
            leaves those of an earlier call as they are.
        skip: Modules to leave as they are, by the ends of their names, with ``*`` for anything:
            ``["down_proj", "layers.0", "layers.*.self_attn"]``.
        batch_invariant: As in ``accelerate``.
        progress: Show a progress bar.

    Returns:
        ``accelerate``'s report, with the bytes saved, the errors, and what was not packed and why.
    """
    check_model("nn.pack", model)
    check_flags(
        "nn.pack", symmetric=symmetric, quantize_x=quantize_x, batch_invariant=batch_invariant
    )
    options: dict[str, Any] = {"format": format, "group_size": group_size, "symmetric": symmetric}
    skipped = modules_named(model, skip)
    choice = choose_layers(model, format, skipped)
    _check_options(choice, options, quantize_x)
    _check_dtypes(model, choice, format)
    if format != "lossless":
        _check_finite(choice, format)

    errors: dict[str, float] = {}
    bytes_saved, not_packed = 0, choice.left_out
    for holders in _with_bar(_weights_of(choice), "Packing", progress):
        saved, error = _pack_shared_weight([*holders.values()], options)
        layers = [*holders]
        if saved:
            bytes_saved += saved
            errors |= dict.fromkeys(layers, error)
        else:
            not_packed |= dict.fromkeys(layers, f"{format} would not make it much smaller")
    if quantize_x:
        for layer in {*model.modules()} - skipped:
            weight = layer._parameters.get("weight")
            if isinstance(weight, PackedWeight) and weight.format == "fp8":
                vars(layer)["quantize_x"] = True

    enable_saving(model)
    report = accelerate_as("nn.pack", model, batch_invariant)
    not_packed = {name: why for name, why in not_packed.items() if name not in report.packed}
    return dataclasses.replace(
        report,
        not_packed=not_packed,
        bytes_saved=bytes_saved,
        relative_errors=errors,
        _of_pack=True,
    )


def unpack(model: Module, *, progress: bool = True) -> None:
    """Makes each packed weight dense again, with the values that it has now.

    The model stays accelerated. ``restore`` undoes that.
    """
    check_model("nn.unpack", model)
    for holders in _with_bar(_holders_of_packed_weights(model), "Unpacking", progress):
        _unpack_shared_weight(holders)
    disable_saving(model)


def choose_before_loading(
    model: Module, *, skip: object, quantize_x: bool, **options: Any
) -> list[str]:
    """The unshared parameters that ``pack`` would pack, for a model that holds no values yet."""
    choice = choose_layers(model, options["format"], modules_named(model, skip), is_loading=True)
    _check_options(choice, options, quantize_x)
    _check_dtypes(model, choice, options["format"])
    layers = [name for layers in choice.groups if len(layers) == 1 for name in layers]
    return [*(f"{name}.weight" for name in layers), *choice.stacks]


def packed_parameter(layer: Module, weight: Tensor, options: dict[str, Any]) -> Tensor:
    """The packed parameter for a weight being loaded, or that weight if packing saves nothing."""
    is_transposed = _is_transposed(layer)
    with torch.inference_mode(False):
        packed = packing.pack(weight.mT if is_transposed else weight, **options)
        if packed.nbytes >= weight.nbytes:
            return weight
        parameter = Parameter(packed.mT if is_transposed else packed, requires_grad=False)
    packed._contents.trains_if_unpacked = True
    return parameter


def _is_transposed(layer: Any) -> bool:
    return (
        bool(layer.is_transposed) if is_experts(layer) else not isinstance(layer, torch.nn.Linear)
    )


class _Holder(NamedTuple):
    module: Module
    key: str

    @property
    def weight(self) -> Tensor:
        """As [..., out, in]."""
        weight: Tensor = getattr(self.module, self.key)
        return weight.mT if _is_transposed(self.module) else weight


def _weights_of(choice: Choice) -> list[dict[str, _Holder]]:
    """For each chosen weight, the places that hold it, by their names in the report."""
    groups = [
        {name: _Holder(each, "weight") for name, each in layers.items()} for layers in choice.groups
    ]
    return groups + [
        {name: _Holder(each, name.rpartition(".")[2])} for name, each in choice.stacks.items()
    ]


def _check_options(choice: Choice, options: dict[str, Any], quantize_x: bool) -> None:
    # Packing no rows checks the arguments. A group may be as long as a row, whatever K is.
    widths = {each.weight.shape[-1] for holders in _weights_of(choice) for each in holders.values()}
    for k in widths or {0}:
        packing.pack(torch.empty(0, k, dtype=torch.bfloat16, device="cpu"), **options)
    if quantize_x and options["format"] != "fp8":
        raise ValueError(
            f"nn.pack: expected the format 'fp8' for quantize_x=True, got {options['format']!r}"
        )


def _check_dtypes(model: Module, choice: Choice, format: Format) -> None:
    has_packed = any(isinstance(each, PackedWeight) for each in model.parameters())
    if choice.other_dtypes and not (choice.groups or choice.stacks or has_packed):
        expected = "bfloat16" if format == "lossless" else "float16, bfloat16 or float32"
        got = " and ".join(sorted(map(str, choice.other_dtypes)))
        raise ValueError(f"nn.pack: expected a model in {expected} for {format}, got {got}")


def _check_finite(choice: Choice, format: Format) -> None:
    for name, holder in (item for holders in _weights_of(choice) for item in holders.items()):
        if not torch.stack(holder.weight.detach().aminmax()).isfinite().all():
            raise ValueError(
                f"nn.pack: expected finite weights for {format}, got inf or NaN in "
                f"{name or 'the model'}"
            )


def _pack_shared_weight(holders: list[_Holder], options: dict[str, Any]) -> tuple[int, float]:
    """The bytes saved and the relative error. If it would save none, the weight stays."""
    dense = holders[0].weight.detach()
    # Not an inference tensor, so that adapters can be trained on top whatever mode this runs in.
    with torch.inference_mode(False):
        packed = packing.pack(dense, **options)
        if packed.nbytes >= dense.nbytes:
            return 0, 0.0
        error = 0.0 if packed.format == "lossless" else _relative_error(packed, dense)
        as_it_is = Parameter(packed, requires_grad=False)
        transposed = Parameter(packed.mT, requires_grad=False)
    packed._contents.trains_if_unpacked = any(getattr(*each).requires_grad for each in holders)
    for module, key in holders:
        setattr(module, key, transposed if _is_transposed(module) else as_it_is)
    return dense.nbytes - packed.nbytes, error


def _relative_error(packed: PackedWeight, dense: Tensor) -> float:
    def norm(matrix: Tensor) -> Tensor:
        """Row by row, which keeps the float32 sums short."""
        rows: Tensor = torch.linalg.vector_norm(matrix, dim=-1, dtype=torch.float32)
        return rows.double().square().sum().sqrt()

    return float((norm(packed.unpack().sub_(dense)) / norm(dense)).nan_to_num(0))


def _holders_of_packed_weights(model: Module) -> list[list[tuple[Module, str]]]:
    """For each packed weight, the modules and attributes that hold it."""
    holders: dict[int, list[tuple[Module, str]]] = collections.defaultdict(list)
    for module in model.modules():
        for key, parameter in module._parameters.items():
            if isinstance(parameter, PackedWeight):
                holders[id(parameter)].append((module, key))
    return [*holders.values()]


def _unpack_shared_weight(holders: list[tuple[Module, str]]) -> None:
    packed = getattr(*holders[0])
    with torch.inference_mode(False):
        dense = Parameter(packed.unpack().contiguous(), packed._contents.trains_if_unpacked)
    for module, key in holders:
        if "quantize_x" in vars(module):
            vars(module)["quantize_x"] = False
        vars(module).pop("checkpoint_activations", None)
        setattr(module, key, dense)


def _with_bar(weights: list[Any], description: str, progress: bool) -> Iterable[Any]:
    from tqdm import tqdm  # Here, to keep it out of everyone else's import time.

    return tqdm(weights, description, unit="weight", disable=not progress)
