"""A checkpoint's quantised experts, which become one packed weight for each stack.

transformers would merge their codes as if they were weights. So it only sets memory aside for
them, and they are read from the files afterwards, a stack at a time.
"""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import Parameter

from torch_ops.nn._checkpoints.formats import format_of
from torch_ops.nn._checkpoints.formats.layer_format import CheckpointError, Layer
from torch_ops.nn._checkpoints.offloading import fetched, give_to_hook
from torch_ops.nn._checkpoints.stored_matrix import StoredMatrix, may_be_codes
from torch_ops.nn._experts import STACKS, is_experts, stack_of, why_not_served
from torch_ops.packing import PackedWeight, pack
from torch_ops.packing._codes import Codes
from torch_ops.packing._contents import Contents
from torch_ops.packing._shards import stacked

# What each stack's parts are called where experts are stored one by one.
PART_NAMES: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
}
_ONE_BY_ONE = re.compile(r"(?P<module>.*experts)\.\d+\.(?P<part>\w+)\.(?P<suffix>\w+)")
_STACKED = re.compile(rf"(?P<module>.+)\.(?P<stack>{'|'.join(STACKS)})(?:[._](?P<tail>\w+))?")


class _Source(NamedTuple):
    key: str
    expert: int | None = None  # Within a tensor that holds them all.


class StoredStack:
    def __init__(
        self,
        module: Any,
        name: str,
        matrices: list[list[tuple[str, dict[str, _Source]]]],
        headers: Mapping[str, Tensor],
        settings: dict[str, Any],
    ) -> None:
        """`matrices` has each expert's parts: their stored names, and their tensors by suffix."""
        self.module, self.name, self.attribute = module, name, name.rpartition(".")[2]
        stack = stack_of(module, self.attribute)
        self.dtype, (_, n, k) = stack.dtype, stack.shape

        def stored_matrix(stored_name: str, sources: dict[str, _Source], rows: int) -> StoredMatrix:
            stored = {suffix: _part_of(headers[each.key], each) for suffix, each in sources.items()}
            return StoredMatrix(settings, Layer((stored_name, name), rows, k, stored))

        self.experts = [
            [(stored_matrix(*part, n // len(parts)), part[1]) for part in parts]
            for parts in matrices
        ]
        self.keys = {each.key for parts in matrices for _, part in parts for each in part.values()}
        first = self.experts[0][0][0]
        self.format, scheme = first.format, first.format.scheme
        has_zero_points = scheme.middle_code and any("zero" in suffix for suffix in first.stored)
        blank = torch.empty(
            stack.shape,
            dtype=torch.float32 if self.dtype == torch.float64 else self.dtype,
            device="meta",
        )
        options: dict[str, Any] = {
            "group_size": scheme.group_size,
            "symmetric": not has_zero_points,
        }
        self.packed_bytes = pack(blank, scheme.format, **options).nbytes

    def make_room(self, model: Any) -> None:
        """Replaces the stack by a placeholder of its packed size, for `device_map` to place."""
        module, room = self.module, f"room_for_{self.attribute}"
        # Models' own initialisers need its shape. As a parameter or buffer it would get memory.
        setattr(module, self.attribute, module._parameters.pop(self.attribute).detach())
        empty = torch.empty(self.packed_bytes, dtype=torch.uint8, device="meta")
        module.register_parameter(room, Parameter(empty, requires_grad=False))
        module._is_hf_initialized = True
        prefix = re.escape(self.name.removesuffix(self.attribute))
        ignored = {
            "missing": f"^{prefix}{room}$",
            "unexpected": rf"^{prefix}(\d+\.|{self.attribute})",
        }
        for kind, pattern in ignored.items():
            attribute = f"_keys_to_ignore_on_load_{kind}"
            setattr(model, attribute, {*(getattr(model, attribute) or ()), pattern})

    def pack(self, files: Mapping[str, str]) -> None:
        """Reads the experts and packs them. `files` maps each stored tensor's key to its file."""
        module, room = self.module, f"room_for_{self.attribute}"
        device = fetched(module, room).device
        # Not an inference tensor, so that adapters can be trained on top.
        with _reader(files, device) as read, torch.inference_mode(False):
            matrices = ([self._codes(*part, read) for part in parts] for parts in self.experts)
            packed = PackedWeight(
                Contents.encode(stacked(matrices), self.dtype), module.is_transposed
            )
            # The copy takes the room's place, where the allocator would otherwise keep a hole.
            delattr(module, room)
            weight = Parameter(packed.clone(), requires_grad=False)
        cast(PackedWeight, weight)._contents.trains_if_unpacked = True
        delattr(module, self.attribute)
        module.register_parameter(self.attribute, weight)
        for name in sorted(module._parameters, key=lambda name: (name.startswith("down"), name)):
            module._parameters[name] = module._parameters.pop(name)  # Back in their first order.
        give_to_hook(module, self.attribute)

    def _codes(
        self, matrix: StoredMatrix, sources: dict[str, _Source], read: Callable[[_Source], Tensor]
    ) -> Codes:
        codes = matrix.codes({suffix: read(source) for suffix, source in sources.items()})
        if codes.group_indices is not None:
            raise CheckpointError(f"{matrix.name} has desc_act, which experts cannot have")
        if codes.scheme.format != self.format.scheme.format:
            raise CheckpointError(
                f"{matrix.name} is {codes.scheme.format}, but {self.experts[0][0][0].name} is "
                f"{self.format.scheme.format}. The experts of a layer need one format"
            )
        return codes


def find_stored_stacks(
    model: Any,
    headers: Mapping[str, Tensor],
    in_model: Callable[[str], tuple[str, bool]],
    settings: dict[str, Any],
) -> list[StoredStack]:
    """`in_model` gives the model's name for a stored one, and whether transformers reshapes it."""
    modules = {name: each for name, each in model.named_modules() if is_experts(each)}
    if not modules:
        return []
    # By the stack's name in the model, and then by a matrix's stored name and the suffix.
    found: dict[str, dict[str, dict[str, str]]] = collections.defaultdict(dict)
    for key in headers:
        if match := _ONE_BY_ONE.fullmatch(key):
            matrix, suffix = key.rpartition(".")[0], match["suffix"]
            name = in_model(f"{matrix}.weight")[0]
        elif (match := _STACKED.fullmatch(key)) and match["tail"] != "bias":
            matrix, suffix = (
                f"{match['module']}.{match['stack']}",
                _suffix_of(match["tail"], settings),
            )
            name = in_model(matrix)[0]
        else:
            continue
        if (parts := name.rpartition("."))[0] in modules and parts[2] in STACKS:
            found[name].setdefault(matrix, {})[suffix] = key

    stacks, format = [], format_of(settings)
    for name, keys in found.items():
        tensors = ((suffix, headers[key]) for each in keys.values() for suffix, key in each.items())
        if not any(may_be_codes(format, *each) for each in tensors):
            continue
        module_name, _, stack = name.rpartition(".")
        module, first = modules[module_name], next(iter(keys))
        if why := why_not_served(module):
            raise CheckpointError(f"{first} is quantised, but its experts cannot be packed: {why}")
        matrices = _matrices_of(keys, stack, len(getattr(module, stack)), headers)
        stacks.append(StoredStack(module, name, matrices, headers, settings))
    return stacks


def _suffix_of(tail: str | None, settings: dict[str, Any]) -> str:
    """The suffix that a linear layer has for this tensor: `down_proj_scale` is `weight_scale`."""
    if tail is None or tail == "weight":
        return "weight"
    return tail if tail in format_of(settings).SUFFIXES else f"weight_{tail}"


def _matrices_of(
    keys: dict[str, dict[str, str]], stack: str, count: int, headers: Mapping[str, Tensor]
) -> list[list[tuple[str, dict[str, _Source]]]]:
    first = next(iter(keys))
    if not (match := _ONE_BY_ONE.fullmatch(f"{first}.weight")):
        for key in keys[first].values():
            if headers[key].shape[:1] != (count,):
                raise CheckpointError(
                    f"expected {key} for {count} experts, got {[*headers[key].shape]}"
                )
        return [
            [(first, {suffix: _Source(key, expert) for suffix, key in keys[first].items()})]
            for expert in range(count)
        ]
    parts = next((each for each in PART_NAMES[stack] if match["part"] in each), (match["part"],))
    names = [[f"{match['module']}.{expert}.{part}" for part in parts] for expert in range(count)]
    if unknown := keys.keys() - {*itertools.chain(*names)}:
        raise CheckpointError(f"{min(unknown)} is none of the {count} experts' matrices")
    return [
        [
            (name, {suffix: _Source(key) for suffix, key in keys.get(name, {}).items()})
            for name in each
        ]
        for each in names
    ]


def _part_of(tensor: Tensor, source: _Source) -> Tensor:
    return tensor if source.expert is None else tensor[source.expert]


@contextlib.contextmanager
def _reader(
    files: Mapping[str, str], device: torch.device
) -> Iterator[Callable[[_Source], Tensor]]:
    with contextlib.ExitStack() as opened:

        @functools.cache
        def file_of(path: str) -> Any:
            if not path.endswith(".safetensors"):
                raise CheckpointError(f"expected quantised experts in safetensors, got {path}")
            return opened.enter_context(safe_open(path, "pt"))

        @functools.cache
        def whole(key: str) -> Tensor:
            tensor: Tensor = file_of(files[key]).get_tensor(key)
            return tensor

        yield lambda source: _part_of(whole(source.key), source).to(device)
