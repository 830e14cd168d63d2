"""What a user asks to have timed: shapes, or the launches of an accelerated model."""

import collections
import json
import tempfile
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module, ModuleDict

from torch_ops import _C
from torch_ops.bench._experts_layer import ExpertsLayer
from torch_ops.bench._formats import FORMATS
from torch_ops.bench._layer import Layer
from torch_ops.bench._linear_layers import LinearLayers
from torch_ops.nn._accelerate import accelerate, replacement_classes
from torch_ops.nn._experts import STACKS, is_experts, stack_of, why_not_served
from torch_ops.nn._linear import matrix_of
from torch_ops.nn._pack_choice import choose_layers


class Entry(NamedTuple):
    layer: Layer
    formats: tuple[str, ...]
    """Of those asked for. In the others, the model keeps this layer dense."""
    name: str = ""
    calls: int = 1
    """How many such layers the model has."""

    @property
    def title(self) -> str:
        times = f" ({self.calls} in the model)" if self.calls > 1 else ""
        return f"{self.name}{times}: {self.layer}" if self.name else str(self.layer)


class Workload(NamedTuple):
    entries: list[Entry]
    share: float | None = None
    """Of a model's matrix weights, that the entries hold."""


def of_shapes(
    shapes: Sequence[tuple[tuple[int, ...], int]], formats: Sequence[str], is_gated: bool
) -> Workload:
    if is_gated and any(len(widths) > 1 for widths, _ in shapes):
        raise ValueError("expected one N for a gated layer, such as 14336x4096")
    layers = (LinearLayers(n * 2 if is_gated else n, k, is_gated) for n, k in shapes)
    return Workload([Entry(layer, tuple(formats)) for layer in dict.fromkeys(layers)])


def of_model(model: Module, formats: Sequence[str], with_experts: bool = True) -> Workload:
    """Accelerates it, which may be on the meta device, to see which layers share a launch."""
    packed = {name: _packed_modules(model, name) for name in formats}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That no weight has values.
        sizes = accelerate(model).matrix_weights
    names: dict[tuple[Layer, tuple[str, ...]], list[str]] = collections.defaultdict(list)
    held = 0
    for modules, layer in _launches(model, with_experts):
        taken = tuple(name for name in formats if packed[name].issuperset(modules))
        names[layer, taken].append(" + ".join(map(_short_name, modules)))
        held += sum(sizes.get(each, 0) for each in modules)
    if not names:
        raise ValueError(f"found no linear layer in {type(model).__name__}")
    if empty := [name for name, size in sizes.items() if not size]:
        raise ValueError(f"expected sizes above 0, but {empty[0]} has an empty weight")
    entries = [Entry(*key, ", ".join(dict.fromkeys(e)), len(e)) for key, e in names.items()]
    return Workload(entries, held / sum(sizes.values()))


def empty_model(name_or_path: str, dtype: torch.dtype) -> Module:
    """From its config alone. Of a model that also sees or hears, only the language model."""
    import transformers

    config = _read_config(name_or_path)
    with_heads = (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText)
    fitting = (each for each in with_heads if type(config) in each._model_mapping)
    guessed: Any = next(fitting, transformers.AutoModel)
    named = getattr(transformers, (config.architectures or [""])[0], None)
    try:
        with torch.device("meta"):
            model: Any = (named._from_config if named else guessed.from_config)(config, dtype=dtype)
    except Exception as error:  # Each model reads its config in a way of its own.
        raise ValueError(f"cannot build a model from {name_or_path}'s config: {error!r}") from error
    whole: Module = model.eval()
    if config.get_text_config() is config:
        return whole
    model = getattr(model, "thinker", model)  # Qwen's Omni models also hold one that speaks.
    return ModuleDict({"model": model.get_decoder(), "lm_head": model.get_output_embeddings()})


def _read_config(name_or_path: str) -> Any:  # noqa: ANN401
    from transformers import AutoConfig

    path = Path(name_or_path).expanduser()
    try:
        if not (path.exists() or name_or_path.startswith((".", "/", "~"))):
            return AutoConfig.from_pretrained(name_or_path, trust_remote_code=False)
        # transformers would refuse the byte order mark that some editors write.
        settings = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settings))
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each class of config checks its own fields.
        raise ValueError(f"cannot read the config of {name_or_path}: {error}") from error


def _short_name(name: str) -> str:
    """Without the block that holds it, unless the rest is a mere number."""
    parts = name.split(".")
    return ".".join(parts[-2:]) if parts[-1].isdigit() else parts[-1]


def _packed_modules(model: Module, name: str) -> set[str]:
    """Those that would have this format after ``nn.pack``."""
    if (format := FORMATS[name].format) is None:
        return {name for name, _ in model.named_modules()}
    choice = choose_layers(model, format, skipped=(), is_loading=True)
    stacks = {each.rpartition(".")[0] for each in choice.stacks}
    return stacks | {each for group in choice.groups for each in group}


def _launches(model: Module, with_experts: bool) -> Iterator[tuple[Collection[str], Layer]]:
    """The names of each launch's modules, and its shape."""
    ours: tuple[type[Module], ...] = tuple(replacement_classes().values())
    shared: set[Module] = set()
    for name, module in model.named_modules():
        for is_gated, keys in getattr(module, "_torch_ops_launches", ()):
            for start in range(0, len(keys), _C.MAX_LAYERS):
                children = {
                    f"{name}.{key}".lstrip("."): getattr(module, key)
                    for key in keys[start : start + _C.MAX_LAYERS]
                }
                if shared.isdisjoint(children.values()):
                    shared.update(children.values())
                    yield children, _linear_layers([*children.values()], is_gated)
        if isinstance(module, ours) and module not in shared:
            yield [name], _linear_layers([module], is_gated=False)
        elif with_experts and is_experts(module) and not why_not_served(module):
            count, hidden, inner = stack_of(module, STACKS[1]).shape
            if each_token := _experts_per_token(model.get_submodule(name.rpartition(".")[0])):
                yield [name], ExpertsLayer(count, each_token, hidden, inner)


def _linear_layers(modules: Sequence[Module], is_gated: bool) -> LinearLayers:
    matrices = [*map(matrix_of, modules)]
    has_bias = any(each.bias is not None for each in modules)
    return LinearLayers(
        tuple(len(each) for each in matrices),
        matrices[0].shape[1],
        is_gated and not has_bias,  # gated_linear takes none, so these run as siblings.
        has_bias,
        is_transposed=not matrices[0].is_contiguous(),
    )


def _experts_per_token(block: Module) -> int | None:
    """The router, the block that holds it or the config says so, under one of these names."""
    holders = [e for module in block.modules() for e in (module, getattr(module, "config", None))]
    keys = ("top_k", "num_experts_per_tok", "top_k_experts")
    counts = (getattr(holder, key, None) for holder in holders for key in keys)
    return next((count for count in counts if isinstance(count, int)), None)
