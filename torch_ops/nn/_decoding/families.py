"""How each family of transformers' models differs from Llama."""

import dataclasses
from typing import Literal

from torch.nn import Module

from torch_ops.nn._class_change import original_class
from torch_ops.nn._decoding.refusals import CannotDecode, class_name


@dataclasses.dataclass(frozen=True)
class Family:
    """The names are those of submodules. The defaults are Llama's."""

    trunk: str = "model"  # It holds the embedding, the layers and the last norm.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # Or one layer that gives all three.
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # Likewise.
    activation: str = "act_fn"
    has_qk_norms: bool = False
    mlp_norm: str = "post_attention_layernorm"
    # On the results of attention and of the MLP, before the residual is added.
    result_norms: tuple[str, str] | None = None
    norm_eps: str = "variance_epsilon"
    norm_weight_offset: float = 0.0
    # The layers that have the config's ``sliding_window``.
    windows: Literal["none", "all", "by layer type"] = "none"
    has_rope_by_layer_type: bool = False
    has_logit_cap: bool = False
    has_sinks: bool = False
    # Of the layers whose MLP has experts.
    router: str = "gate"
    routes_in_float32: bool = False


_GEMMA_3 = Family(
    has_qk_norms=True,
    mlp_norm="pre_feedforward_layernorm",
    result_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    norm_eps="eps",
    norm_weight_offset=1.0,
    windows="by layer type",
    has_rope_by_layer_type=True,
)

FAMILIES = {
    "LlamaForCausalLM": Family(),
    "MistralForCausalLM": Family(windows="all"),
    "Qwen2ForCausalLM": Family(windows="by layer type"),
    "Qwen3ForCausalLM": Family(windows="by layer type", has_qk_norms=True),
    "Phi3ForCausalLM": Family(
        qkv=("qkv_proj",), gate_up=("gate_up_proj",), activation="activation_fn", windows="all"
    ),
    "Qwen3MoeForCausalLM": Family(windows="all", has_qk_norms=True),
    "MixtralForCausalLM": Family(windows="all", routes_in_float32=True),
    "GptOssForCausalLM": Family(windows="by layer type", has_sinks=True, router="router"),
    "Gemma3ForCausalLM": dataclasses.replace(_GEMMA_3, has_logit_cap=True),
    "Gemma3ForConditionalGeneration": dataclasses.replace(_GEMMA_3, trunk="model.language_model"),
}


def family_of(model: Module) -> Family:
    kind = original_class(model)
    if kind.__module__.startswith("transformers.models.") and kind.__name__ in FAMILIES:
        return FAMILIES[kind.__name__]
    if kind.__module__.startswith("peft."):
        raise CannotDecode("the model has adapters. Its merge_and_unload() gives one without")
    raise CannotDecode(
        f"{class_name(model)} is not a known family. Those are transformers' {', '.join(FAMILIES)}"
    )
