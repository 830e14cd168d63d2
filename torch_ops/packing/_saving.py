"""What a pickle holds of a packed weight: plain codes and scales, never the layout in memory."""

import traceback
from typing import Any

import torch
from torch import Tensor

from torch_ops.packing._codes import Codes, from_tensors, join_nibbles, split_nibbles, to_tensors
from torch_ops.packing._contents import Contents

VERSION = 1


def to_record(contents: Contents) -> dict[str, Any]:
    """Its tensors are on the CPU, since `torch.save` holds those of a whole model at once."""

    def on_host(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or tensor.is_meta else tensor.cpu()

    scheme, plain = contents.scheme, contents.decode()
    record = {
        "version": VERSION,
        "format": scheme.format,
        "dtype": contents.dtype,
        # map_location moves this, as it would a dense weight.
        "device": torch.zeros(1, dtype=torch.uint8, device=contents.data.device),
    }
    if not isinstance(plain, Codes):
        return {**record, "values": on_host(plain)}
    codes, scales, zero_points = to_tensors(plain)
    columns = codes.shape[-1]
    if scheme.format in ("int4", "mxfp4"):
        codes = join_nibbles(codes.view(torch.uint8) & 15).view(codes.dtype)
    return {
        **record,
        "columns": columns,
        "group_size": scheme.group_size,
        "codes": on_host(codes),
        "scales": on_host(scales),
        "zero_points": on_host(zero_points),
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
    stored = record["values" if record["format"] == "lossless" else "codes"].to(device)
    if record["format"] == "lossless":
        return Contents.encode(stored, record["dtype"])

    if record["format"] in ("int4", "mxfp4"):
        stored = split_nibbles(stored.view(torch.uint8)).view(stored.dtype)
        if stored.dtype == torch.int8:
            stored = stored.bitwise_xor_(8).sub_(8)  # From four bits in two's complement.
    scales, zero_points = (
        None if record[name] is None else record[name].to(device)
        for name in ("scales", "zero_points")
    )
    codes = stored[..., : record["columns"]]
    plain = from_tensors(record["format"], codes, scales, zero_points, record["group_size"])
    return Contents.encode(plain, record["dtype"])
