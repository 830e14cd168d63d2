"""What `nn.from_pretrained` plugs into transformers' loader, under a name of its own."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.core_model_loading import ConversionOps, build_glob_alternation
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_ops.nn._checkpoints.formats.layer_format import WIDE_FLOATS, CheckpointError
from torch_ops.nn._checkpoints.stored_experts import StoredStack, find_stored_stacks
from torch_ops.nn._checkpoints.stored_layers import StoredLayer, find_stored_layers, name_finder
from torch_ops.nn._pack import choose_before_loading, packed_parameter

METHOD = "torch_ops"
# With the scales of the smallest groups. It only steers `device_map="auto"`.
_BYTES_A_WEIGHT = {"lossless": 1.52, "fp8": 1.04, "int8": 1.04, "int4": 0.57, "mxfp4": 0.54}


class Abort(BaseException):
    """Carries an error out of a conversion. transformers would only log an Exception."""


@register_quantization_config(METHOD)
@dataclasses.dataclass
class Request(QuantizationConfigMixin):
    quant_method: Any = METHOD
    stored: dict[str, Any] | None = None  # The checkpoint's own quantization_config.
    packing: dict[str, Any] | None = None  # nn.pack's arguments, for a checkpoint that has none.
    quantize_x: bool = False


@register_quantizer(METHOD)
class Loader(HfQuantizer):
    """Its methods are in the order in which transformers calls them."""

    quantization_config: Request
    is_trainable = True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "nn.from_pretrained: a packed model cannot be offloaded to disk, but the "
                f"device_map is {device_map}"
            )

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        self._model = model
        _widen_what_stays_float32(model, dtype)
        self._headers, self._files = _headers_of(kwargs["checkpoint_files"] or [])
        self._stored_layers: list[StoredLayer] = []
        self._stored_stacks: list[StoredStack] = []
        self._to_pack: set[str] = set()

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """Prepares the model for the stored tensors. Only this hook learns how names are mapped."""
        model, request = self._model, self.quantization_config
        if request.stored:
            in_model = name_finder(model, weight_conversions)
            stacks = find_stored_stacks(model, self._headers, in_model, request.stored)
            of_experts = {key for stack in stacks for key in stack.keys}
            others = {key: each for key, each in self._headers.items() if key not in of_experts}
            layers = find_stored_layers(model, others, in_model, request.stored)
            if request.quantize_x and all(each.format.scheme.format != "fp8" for each in layers):
                raise ValueError(
                    "nn.from_pretrained: expected fp8 weights for quantize_x=True, but the "
                    "checkpoint has none"
                )
            for layer in layers:
                _untie(model, f"{layer.name}.weight")
                layer.make_room()
            for stack in stacks:
                stack.make_room(model)
            self._stored_layers, self._stored_stacks = layers, stacks
        else:
            _check_are_not_codes(self._headers)
        if request.packing:
            tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
            chosen = choose_before_loading(model, quantize_x=request.quantize_x, **request.packing)
            self._to_pack = {*chosen} - tied
        self._skeleton = model.state_dict()
        return weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        packing = self.quantization_config.packing
        if packing and param_name in self._to_pack:
            return _BYTES_A_WEIGHT[packing["format"]]
        return param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._to_pack

    def get_quantize_ops(self) -> ConversionOps:
        assert self.quantization_config.packing
        return _Pack(self._to_pack, self.quantization_config.packing)

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        """With a quantizer, transformers keeps some stored dtypes, and 5.17 takes any shape."""
        for key, tensor in model.state_dict(keep_vars=True).items():
            expected = self._skeleton[key]
            if tensor.shape != expected.shape:
                raise CheckpointError(
                    f"expected {key} of shape {[*expected.shape]}, got {[*tensor.shape]}"
                )
            if tensor.dtype != expected.dtype and expected.dtype in WIDE_FLOATS:
                tensor.data = tensor.data.to(expected.dtype)
        return model

    def pack_stored_layers(self) -> None:
        """Called by `load.py`, not by transformers, once it knows that no tensor is missing."""
        for layer in self._stored_layers:
            layer.pack()
        for stack in self._stored_stacks:
            stack.pack(self._files)
        if self._stored_stacks:
            torch.cuda.empty_cache()  # Their codes passed through it, a byte each.

    def is_serializable(self) -> bool:
        return False


class _Pack(ConversionOps):
    def __init__(self, keys: set[str], packing: dict[str, Any]) -> None:
        self.keys = keys
        self.options = {name: value for name, value in packing.items() if name != "skip"}

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        results = dict(input_dict)
        for key in self.keys & results.keys():
            dense = results[key][0] if isinstance(results[key], list) else results[key]
            layer = kwargs["model"].get_submodule(key.rpartition(".")[0])
            expected = kwargs["model"].get_parameter(key)
            if dense.shape == expected.shape and dense.dtype == expected.dtype:
                with _aborting(key):
                    results[key] = packed_parameter(layer, dense, self.options)
                layer._is_hf_initialized = True
        return results


@contextlib.contextmanager
def _aborting(key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Abort(CheckpointError(f"{key}: {error}")) from None
    except Exception as error:
        raise Abort(error) from None


def _headers_of(files: list[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Every stored tensor, on the meta device, and its file."""
    headers: dict[str, Tensor] = {}
    files_by_key: dict[str, str] = {}
    for file in files:
        try:
            own = load_state_dict(file, map_location="meta")
        except FileNotFoundError:
            raise CheckpointError(f"the checkpoint lacks the file {file}") from None
        except (SafetensorError, RuntimeError, EOFError, OSError) as error:
            raise CheckpointError(f"{file} is truncated or damaged: {error}") from None
        headers |= own
        files_by_key |= dict.fromkeys(own, file)
    return headers, files_by_key


def _widen_what_stays_float32(model: Any, dtype: torch.dtype) -> None:
    """Applies the model's keep-in-float32 plan. transformers skips renamed or converted tensors."""
    if plan := model._get_dtype_plan(dtype):
        pattern, _, _ = build_glob_alternation([*plan])
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and pattern.search(key):
                tensor.data = tensor.data.float()


def _check_are_not_codes(headers: dict[str, Tensor]) -> None:
    """Refuses codes without a config, since transformers would cast them and drop their scales."""
    for key, tensor in headers.items():
        if (
            key.endswith(("weight", "_packed", "_proj", "_proj_blocks"))
            and tensor.dtype not in WIDE_FLOATS
        ):
            raise CheckpointError(
                f"{key} is in {tensor.dtype}, but the config has no quantization_config"
            )


def _untie(model: Any, key: str) -> None:
    """Unties a head that the checkpoint stores apart from its embedding."""
    if model.all_tied_weights_keys.pop(key, None) is not None:
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
