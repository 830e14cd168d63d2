"""A model of any family, in the terms of the one generic step. It copies no weight."""

import dataclasses
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._linear import Activation
from torch_ops.nn._decoding.families import Family, family_of
from torch_ops.nn._decoding.refusals import CannotDecode, class_name, refuse_other_attention
from torch_ops.nn._decoding.rotation import Rope, rope_of
from torch_ops.nn._experts import STACKS, Operands, operands_of, why_not_served
from torch_ops.nn._fused_calls import activation_name
from torch_ops.nn._linear import Linear
from torch_ops.packing import PackedWeight


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    quantize_x: bool


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    weight_offset: float
    module: Module


class Attention(NamedTuple):
    norm: Norm
    qkv: list[Projection]  # Three, or one whose result holds them side by side.
    q_norm: Norm | None
    key_norm: Norm | None
    rope: int  # An index into ``Network.ropes``.
    q_heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    sinks: Tensor | None
    out: Projection
    result_norm: Norm | None


class Mlp(NamedTuple):
    norm: Norm
    gate_up: list[Projection]  # Two, or one whose result holds them side by side.
    activation: Activation
    out: Projection
    result_norm: Norm | None


class Mixture(NamedTuple):
    norm: Norm
    router: Projection
    experts_per_token: int
    normalizes: bool  # The softmax is over the chosen experts.
    routes_in_float32: bool
    experts: Operands
    module: Module  # Of the experts.


class Layer(NamedTuple):
    attention: Attention
    mlp: Mlp | Mixture


@dataclasses.dataclass(frozen=True)
class Network:
    trunk: Module
    embedding: torch.nn.Embedding
    ropes: list[Rope]
    layers: list[Layer]
    norm: Norm
    head: Projection
    logit_cap: float | None
    dtype: torch.dtype
    device: torch.device
    is_accelerated_invariant: bool

    @property
    def vocabulary(self) -> int:
        return self.head.weight.shape[0]

    @property
    def embedded_tokens(self) -> int:
        """The ids below this are valid inputs. A head may be wider or narrower."""
        return self.embedding.weight.shape[0]

    @property
    def most_tokens(self) -> int:
        """Beyond this length the model changes its RoPE's frequencies."""
        return min(rope.most_tokens or sys.maxsize for rope in self.ropes)


def describe(model: Module) -> Network:
    family = family_of(model)
    try:
        return _Reader(model, family).network()
    except AttributeError as error:
        raise CannotDecode(f"the model is not built like others of its family: {error}") from error


class _Reader:
    def __init__(self, model: Any, family: Family) -> None:
        self.model, self.family = model, family
        self.trunk = model.get_submodule(family.trunk)
        self.config = self.trunk.config
        table = self.trunk.embed_tokens.weight
        self.dtype, self.device = table.dtype, table.device
        self.rope_indices: dict[str | None, int] = {}
        self.is_accelerated_invariant = False

    def network(self) -> Network:
        refuse_other_attention(self.config)
        if self.device.type not in ("cpu", "cuda"):
            raise CannotDecode(f"the model is on {self.device}, and not on the CPU or a CUDA GPU")
        trunk = self.stock(self.trunk)
        if type(trunk.embed_tokens) is not torch.nn.Embedding:
            self.stock(trunk.embed_tokens)
        self.tensor(trunk.embed_tokens, "weight")
        modules = trunk.layers[: self.config.num_hidden_layers]
        layers = [self.layer(self.stock(module), index) for index, module in enumerate(modules)]
        if not layers:
            raise CannotDecode("the model has no layers")
        return Network(
            trunk=trunk,
            embedding=trunk.embed_tokens,
            ropes=[rope_of(self.stock(trunk.rotary_emb), kind) for kind in self.rope_indices],
            layers=layers,
            norm=self.norm(trunk.norm),
            head=self.projection(self.model.lm_head),
            logit_cap=self.config.final_logit_softcapping if self.family.has_logit_cap else None,
            dtype=self.dtype,
            device=self.device,
            is_accelerated_invariant=self.is_accelerated_invariant,
        )

    def layer(self, layer: Any, index: int) -> Layer:
        names = self.family.result_norms
        norms = [self.norm(getattr(layer, name)) for name in names] if names else [None, None]
        mlp = self.mixture(layer) if hasattr(layer.mlp, "experts") else self.mlp(layer, norms[1])
        return Layer(self.attention(layer, index, norms[0]), mlp)

    def attention(self, layer: Any, index: int, result_norm: Norm | None) -> Attention:
        module, family, config = self.stock(layer.self_attn), self.family, self.config
        if module.layer_idx != index:  # It would write another layer's cache.
            raise self.refusal(module, f"has layer_idx={module.layer_idx}, but is layer {index}")
        q_norm = key_norm = None
        if family.has_qk_norms:
            q_norm, key_norm = self.norm(module.q_norm), self.norm(module.k_norm)
            if q_norm.eps != key_norm.eps:
                raise self.refusal(module, "has norms of Q and K that differ in eps")
        has_window = family.windows == "all" or (
            family.windows == "by layer type" and config.layer_types[index] == "sliding_attention"
        )
        rope_kind = config.layer_types[index] if family.has_rope_by_layer_type else None
        q_heads = module.o_proj.in_features // module.head_dim
        return Attention(
            norm=self.norm(layer.input_layernorm),
            qkv=[self.projection(getattr(module, name)) for name in family.qkv],
            q_norm=q_norm,
            key_norm=key_norm,
            rope=self.rope_indices.setdefault(rope_kind, len(self.rope_indices)),
            q_heads=q_heads,
            kv_heads=q_heads // module.num_key_value_groups,
            head_size=module.head_dim,
            scale=float(module.scaling),
            window=config.sliding_window if has_window else None,
            sinks=self.tensor(module, "sinks") if family.has_sinks else None,
            out=self.projection(module.o_proj),
            result_norm=result_norm,
        )

    def mlp(self, layer: Any, result_norm: Norm | None) -> Mlp:
        module = self.stock(layer.mlp)
        function = getattr(module, self.family.activation)
        if not (activation := activation_name(function)):
            raise self.refusal(module, f"has an unknown activation, {function!r}")
        return Mlp(
            norm=self.norm(getattr(layer, self.family.mlp_norm)),
            gate_up=[self.projection(getattr(module, name)) for name in self.family.gate_up],
            activation=activation,
            out=self.projection(module.down_proj),
            result_norm=result_norm,
        )

    def mixture(self, layer: Any) -> Mixture:
        block = self.stock(layer.mlp)
        router, experts = self.stock(getattr(block, self.family.router)), self.stock(block.experts)
        if why := why_not_served(experts):
            raise self.refusal(experts, f"is not served, since {why}")
        for name in STACKS:
            self.tensor(experts, name)
            if experts.has_bias:
                self.tensor(experts, f"{name}_bias")
        bias = self.tensor(router, "bias") if hasattr(router, "bias") else None
        return Mixture(
            norm=self.norm(getattr(layer, self.family.mlp_norm)),
            router=Projection(self.tensor(router, "weight"), bias, quantize_x=False),
            experts_per_token=router.top_k,
            normalizes=getattr(router, "norm_topk_prob", True),
            routes_in_float32=self.family.routes_in_float32,
            experts=operands_of(experts),
            module=experts,
        )

    def norm(self, module: Any) -> Norm:
        eps = float(getattr(self.stock(module), self.family.norm_eps))
        return Norm(self.tensor(module, "weight"), eps, self.family.norm_weight_offset, module)

    def projection(self, module: Any) -> Projection:
        is_ours = type(module) is Linear
        if not (is_ours or type(module) is torch.nn.Linear):
            what = f"is a {class_name(module)}: an adapter or another library's layer"
            raise self.refusal(module, what)
        self.is_accelerated_invariant |= is_ours and module.batch_invariant
        bias = None if module.bias is None else self.tensor(module, "bias")
        return Projection(self.tensor(module, "weight"), bias, is_ours and module.quantize_x)

    def stock(self, module: Any) -> Any:
        """Returns the module if its class is from the model's own source file, and else raises."""
        if type(module).__module__ != type(self.model).__module__:
            raise self.refusal(module, f"is a {class_name(module)}, and not the family's own")
        return module

    def tensor(self, module: Module, name: str) -> Tensor:
        tensor: Tensor = getattr(module, name)
        if type(tensor) not in (torch.nn.Parameter, Tensor, PackedWeight):
            raise self.refusal(module, f"has a {class_name(tensor)} as its {name}")
        if (tensor.dtype, tensor.device) != (self.dtype, self.device):
            raise self.refusal(
                module,
                f"has its {name} in {tensor.dtype} on {tensor.device}, while the embedding is in "
                f"{self.dtype} on {self.device}",
            )
        return tensor

    def refusal(self, module: object, what: str) -> CannotDecode:
        name = next((name for name, each in self.model.named_modules() if each is module), "a part")
        return CannotDecode(f"{name} {what}")
