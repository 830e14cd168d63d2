"""What a pickle holds of a packed weight: plain codes and scales, never the layout in memory."""

import traceback
from typing import Any

import torch
from torch import Tensor

from torch_ops.packing._codes import Codes, from_tensors, join_nibbles, split_nibbles, to_tensors
from torch_ops.packing._contents import Contents

VERSION = 1


def to_record(contents: Contents) -> dict[str, Any]:
    scheme, plain = contents.scheme, contents.decode()
    record = {
        "version": VERSION,
        "format": scheme.format,
        "dtype": contents.dtype,
        # map_location moves this, as it would a dense weight.
        "device": torch.zeros(1, dtype=torch.uint8, device=contents.data.device),
    }
    if not isinstance(plain, Codes):
        return {**record, "values": _stored(plain)}
    codes, scales, zero_points = to_tensors(plain)
    columns = codes.shape[-1]
    if scheme.format in ("int4", "mxfp4"):
        codes = join_nibbles(codes.view(torch.uint8) & 15).view(codes.dtype)
    return {
        **record,
        "columns": columns,
        # An exported program that is saved with the weight counts on it.
        "scale_precision": contents.layout and contents.layout.group_scale,
        "group_size": scheme.group_size,
        "codes": _stored(codes),
        "scales": _stored(scales),
        "zero_points": None if zero_points is None else _stored(zero_points),
        "group_indices": None if plain.group_indices is None else _stored(plain.group_indices),
    }


def from_record(record: dict[str, Any]) -> Contents:
    if record.get("version") != VERSION:
        raise RuntimeError(
            f"PackedWeight: expected a weight saved in format version {VERSION}, got version "
            f"{record.get('version')!r}. A newer torch_ops may be able to load it."
        )
    if any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None)):
        raise RuntimeError(
            "PackedWeight: cannot be loaded from torch.save's legacy format, which reads tensors "
            "only after their owners are built. Save without _use_new_zipfile_serialization=False."
        )
    device = record["device"].device
    if record["format"] == "lossless":
        return Contents.encode(_loaded(record["values"], device), record["dtype"])

    codes, scales = _loaded(record["codes"], device), _loaded(record["scales"], device)
    zero_points = record["zero_points"] and _loaded(record["zero_points"], device)
    if record["format"] in ("int4", "mxfp4"):
        codes = split_nibbles(codes.view(torch.uint8)).view(codes.dtype)[..., : record["columns"]]
        if codes.dtype == torch.int8:
            codes = codes.bitwise_xor_(8).sub_(8)  # From four bits in two's complement.
    indices = record.get("group_indices") and _loaded(record["group_indices"], device)
    groups = (record["group_size"], indices)
    plain = from_tensors(record["format"], codes, scales, zero_points, *groups)
    contents = Contents.encode(plain, record["scale_precision"] or record["dtype"])
    return contents.with_data(contents.data, record["dtype"])


def _stored(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
    """Moves it to the CPU, since `torch.save` holds those of a whole model at once.

    One-byte dtypes go as uint8, since plain pickle cannot load fp8.
    """
    on_host = tensor if tensor.is_meta else tensor.cpu()
    return on_host.view(torch.uint8) if tensor.element_size() == 1 else on_host, tensor.dtype


def _loaded(stored: tuple[Tensor, torch.dtype], device: torch.device) -> Tensor:
    return stored[0].to(device).view(stored[1])
