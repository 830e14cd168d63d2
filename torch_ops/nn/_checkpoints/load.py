"""`nn.from_pretrained`."""

import copy
import os
import warnings
from collections.abc import Collection
from typing import Any

from torch_ops.nn._accelerate import accelerate_as, check_flags
from torch_ops.nn._checkpoints.formats import format_of
from torch_ops.nn._checkpoints.formats.layer_format import CheckpointError
from torch_ops.nn._checkpoints.saving import enable_saving
from torch_ops.nn._pack import pack
from torch_ops.packing import PackedWeight
from torch_ops.packing._scheme import Format, GroupSize, check_format

_HUB_ARGUMENTS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    *("token", "trust_remote_code"),
)
# They would change the weights behind our back, or need a sharded loader.
_UNSERVED_ARGUMENTS = (
    *("quantization_config", "gguf_file", "state_dict", "ignore_mismatched_sizes"),
    *("tp_plan", "tp_size", "distributed_config"),
)


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    format: Format | None = None,
    group_size: GroupSize | None = None,
    symmetric: bool = True,
    skip: str | Collection[str] = (),
    quantize_x: bool = False,
    batch_invariant: bool = False,
    model_class: Any = None,
    **kwargs: Any,
) -> Any:
    """A transformers model, accelerated, with its quantised layers as packed weights.

    It reads compressed-tensors (INT4, INT8, FP8, MXFP4), AWQ, GPTQ, auto-round, FP8 and gpt-oss's
    MXFP4 checkpoints, experts included, and rounds nothing again.
    ``print(accelerate(model))``, with the same ``batch_invariant``, shows each layer's format.

    Args:
        name_or_path: A name on the hub, or a folder.
        format: Packs a checkpoint that is not quantised while it loads, as ``nn.pack`` would.
        group_size: With ``format``, as in ``nn.pack``.
        symmetric: Likewise.
        skip: Likewise.
        quantize_x: Has fp8 layers round their inputs to FP8 too. Without it they never do, even
            if the checkpoint asks for that.
        batch_invariant: As in ``accelerate``.
        model_class: A model's class or an auto class. By default the one that the config names.
        kwargs: transformers' own, such as ``device_map``, ``dtype`` and ``revision``.

    Raises:
        CheckpointError: For any other scheme, a missing or misshapen tensor, or a damaged file.
    """
    flags = {"quantize_x": quantize_x, "batch_invariant": batch_invariant}
    check_flags("nn.from_pretrained", symmetric=symmetric, **flags)
    if unserved := [name for name in _UNSERVED_ARGUMENTS if kwargs.get(name)]:
        raise TypeError(f"nn.from_pretrained: the argument {unserved[0]} is not supported")
    packing = {"format": format, "group_size": group_size, "symmetric": symmetric, "skip": skip}
    if format is not None:
        check_format("nn.from_pretrained", format)
    elif group_size is not None or not symmetric or skip:
        raise ValueError("nn.from_pretrained: expected a format with group_size, symmetric or skip")

    wants_loading_info = kwargs.pop("output_loading_info", False)
    try:
        model, loading_info = _load(
            name_or_path, model_class, packing if format else None, quantize_x, kwargs
        )
    except CheckpointError as error:
        raise CheckpointError(f"nn.from_pretrained: {name_or_path}: {error}") from None
    if format is not None:  # It accelerates, and packs the weights that layers share.
        report = pack(model, **packing, **flags, progress=False)  # type: ignore[arg-type]
        if not report.packed:
            reasons = "".join(f" {name}: {why}." for name, why in [*report.not_packed.items()][:1])
            warnings.warn(f"nn.from_pretrained: no layer was packed.{reasons}", stacklevel=2)
    else:
        if quantize_x:
            _quantize_inputs(model)
        enable_saving(model)
        accelerate_as("nn.from_pretrained", model, batch_invariant)
    return (model, loading_info) if wants_loading_info else model


def _load(
    name_or_path: str | os.PathLike[str],
    model_class: Any,
    packing: dict[str, Any] | None,
    quantize_x: bool,
    kwargs: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    from torch_ops.nn._checkpoints.quantizer import Abort, Request

    _check_has_no_adapter(name_or_path, kwargs)
    config = _config_of(name_or_path, kwargs)
    stored = _take_quantization_config(config)
    if stored and packing:
        raise ValueError(
            f"nn.from_pretrained: expected no format for {name_or_path}, which is quantised "
            f"already ({stored.get('quant_method')})"
        )
    if quantize_x and not (stored or packing):
        raise ValueError(
            "nn.from_pretrained: expected an fp8 checkpoint or format='fp8' for quantize_x=True"
        )
    request = Request(stored=stored, packing=packing, quantize_x=quantize_x)
    if stored:
        format_of(stored)  # Before any weight is downloaded.
    if packing:
        kwargs["quantization_config"] = request
    else:
        config.quantization_config = vars(request)
    kwargs["ignore_mismatched_sizes"] = True  # Its own error would not name the tensor.
    try:
        model, loading_info = (model_class or _class_of(config, kwargs)).from_pretrained(
            name_or_path, config=config, output_loading_info=True, **kwargs
        )
    except Abort as abort:
        raise abort.args[0] from None
    if mismatched := loading_info["mismatched_keys"]:
        key, got, expected = min(mismatched)
        raise CheckpointError(f"expected {key} of shape {[*expected]}, got {[*got]}")
    if missing := sorted(loading_info["missing_keys"]):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise CheckpointError(f"the checkpoint lacks {missing[0]}{more}")
    vars(model).pop("hf_quantizer").pack_stored_layers()
    vars(model.config).pop("quantization_config")
    return model, loading_info


def _check_has_no_adapter(name_or_path: str | os.PathLike[str], kwargs: dict[str, Any]) -> None:
    """transformers would load it too, and then no longer tell us what the model itself lacks."""
    from transformers.utils.import_utils import is_peft_available
    from transformers.utils.peft_utils import find_adapter_config_file

    where = {k: v for k, v in kwargs.items() if k in _HUB_ARGUMENTS and k != "trust_remote_code"}
    if is_peft_available() and find_adapter_config_file(os.fspath(name_or_path), **where):
        raise CheckpointError(
            "it has an adapter_config.json. Load the base model from a place without one, and "
            "then call its load_adapter"
        )


def _config_of(name_or_path: str | os.PathLike[str], kwargs: dict[str, Any]) -> Any:
    """Takes out of `kwargs` what the config has a field for, as transformers does."""
    from transformers import AutoConfig, PreTrainedConfig

    given = kwargs.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given)
    for_both = {name: kwargs.pop(name) for name in _HUB_ARGUMENTS if name in kwargs}
    for_model = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype") if name in kwargs}
    config, unused = AutoConfig.from_pretrained(
        given or name_or_path, return_unused_kwargs=True, **for_both, **kwargs
    )
    kwargs.clear()
    kwargs.update(unused | for_both | for_model)
    return config


def _take_quantization_config(config: Any) -> dict[str, Any] | None:
    holders = (config, config.get_text_config(decoder=True))
    keys = ("quantization_config", "compression_config")  # The second is llm-compressor's old one.
    found = [vars(each).pop(key, None) for key in keys for each in holders]
    stored = next(filter(None, found), None)
    return stored if stored is None or isinstance(stored, dict) else stored.to_dict()


def _class_of(config: Any, kwargs: dict[str, Any]) -> Any:
    import transformers

    name = next(iter(config.architectures or ()), "")
    is_remote = kwargs.get("trust_remote_code") and hasattr(config, "auto_map")
    own = None if is_remote else getattr(transformers, name, None)
    is_seq2seq = config.is_encoder_decoder and not is_remote
    return own or getattr(transformers, f"AutoModelFor{'Seq2Seq' if is_seq2seq else 'Causal'}LM")


def _quantize_inputs(model: Any) -> None:
    """Sets `quantize_x` on the fp8 layers for which the checkpoint asks, or on all if on none."""
    weights = ((each, each._parameters.get("weight")) for each in model.modules())
    layers = [each for each, w in weights if isinstance(w, PackedWeight) and w.format == "fp8"]
    for layer in [each for each in layers if hasattr(each, "checkpoint_activations")] or layers:
        vars(layer)["quantize_x"] = True
