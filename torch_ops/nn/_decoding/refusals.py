"""Refuses models whose hooks, training mode or attention the step would not reproduce."""

import re
from typing import Any

import torch
from torch.nn import Module

from torch_ops.nn._class_change import original_class
from torch_ops.nn._fused_calls import is_intercepted, may_have_global_hooks

_ATTENTION_IMPLEMENTATIONS = re.compile(r"eager|sdpa|flex_attention|flash_attention_\d")


class CannotDecode(RuntimeError):
    """``Decoder`` cannot stand in for this model. The message says why."""


def class_name(value: object) -> str:
    kind = original_class(value) if isinstance(value, Module) else type(value)
    return f"{kind.__module__}.{kind.__qualname__}"


def refuse_interference(model: Module) -> None:
    """The step calls none of the modules, so it would skip hooks, wrappers and dropout."""
    if may_have_global_hooks():
        raise CannotDecode("there are global module hooks, which the step would not call")
    for name, module in model.named_modules():
        name = name or "the model"
        if is_intercepted(module) and not _only_records_outputs(module):
            raise CannotDecode(f"{name} has a hook or a wrapped forward, which the step would skip")
        if module.training and (
            getattr(module, "attention_dropout", 0)
            or getattr(module, "jitter_noise", 0)
            or getattr(module, "gradient_checkpointing", False)
            or (isinstance(module, torch.nn.Dropout) and module.p)
        ):
            raise CannotDecode(f"{name} is in training mode. Call model.eval()")


def _only_records_outputs(module: Module) -> bool:
    """transformers leaves its hooks in place after a call with ``output_hidden_states``."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return "forward" not in vars(module) and all(
        getattr(hook, "__module__", None) == "transformers.utils.output_capturing" for hook in hooks
    )


def registered_attention(config: Any) -> object:
    """None for eager attention, which each family defines itself."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)


def refuse_other_attention(config: Any) -> None:
    """Refuses kinds of attention that the comparison with the model, on a few tokens, may miss."""
    implementation = config._attn_implementation or "eager"
    if not _ATTENTION_IMPLEMENTATIONS.fullmatch(implementation):
        raise CannotDecode(f"the attention implementation {implementation!r} is unknown")
    function = registered_attention(config)
    if function and not getattr(function, "__module__", "").startswith("transformers."):
        raise CannotDecode(f"the attention implementation {implementation!r} was replaced")
    if getattr(config, "use_bidirectional_attention", None) or not getattr(config, "is_causal", 1):
        raise CannotDecode("the model's attention is not causal")
    if getattr(config, "attn_logit_softcapping", None):
        raise CannotDecode("the model caps its attention's logits")
