"""How a packed weight is stored, as far as a plan's speed depends on it."""

from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from torch_ops import _C
from torch_ops.packing import PackedWeight, pack
from torch_ops.packing._layout import WHOLE_ROW
from torch_ops.packing._scheme import Format


@dataclass(frozen=True)
class WeightFormat:
    """Mirrors WeightFormat in core/gemm/weight_format.h, with names for the enums' values."""

    encoding: Format
    group_scale: str = "none"
    has_zero_points: bool = False
    group_size: int = 0

    @staticmethod
    def of(weight: Tensor) -> "WeightFormat | None":
        """None for a weight that the dense operators multiply by."""
        if not isinstance(weight, PackedWeight) or weight._layout is None:
            return None
        _, _, _, _, scale, has_zero_points, group_size, _ = weight._layout
        scale_name = _C.GroupScale(scale).name
        return WeightFormat(weight.format, scale_name, bool(has_zero_points), group_size)

    def __str__(self) -> str:
        if not self.group_size:
            return self.encoding
        group = "row" if self.group_size == WHOLE_ROW else self.group_size
        zero_points = " and zero points" * self.has_zero_points
        return f"{self.encoding} ({self.group_scale} scales{zero_points} for each {group})"

    def native(self) -> _C.WeightFormat:
        """Raises ValueError unless there is such a packed format."""
        encoding = _C.WeightEncoding.__members__.get(self.encoding)
        scale = _C.GroupScale.__members__.get(self.group_scale)
        if encoding is not None and scale is not None and 0 <= self.group_size <= WHOLE_ROW:
            native = _C.WeightFormat(encoding, scale, self.has_zero_points, self.group_size)
            if native.is_packed():
                return native
        raise ValueError(f"expected a packed format as 'weight_format', got {astuple(self)}")

    def pack(self, weight: Tensor) -> PackedWeight:
        """Packs the weight in this format, to multiply an x of the weight's dtype."""
        packed = pack(
            weight.to(self._made_for(weight.dtype)),
            self.encoding,
            group_size=self._group(),
            symmetric=not self.has_zero_points,
        )
        return _for_x_in(packed, weight.dtype)

    def from_signs(self, signs: Tensor) -> PackedWeight:
        """The signs times 1 or 2, at random for each group, so that a wrong scale shows."""
        if self.encoding == "lossless":
            return self.pack(signs)
        n, k = signs.shape
        groups = (n, -(-k // (self.group_size or k)))
        doubles = signs.new_empty(groups, dtype=torch.uint8).random_(2)
        scales, zero_points = doubles + 1.0, None
        if self.encoding == "mxfp4":  # In e2m1, 2 is 1 and 10 is -1.
            codes, scales = (6 - 4 * signs).to(torch.uint8), doubles + 127
        elif self.encoding == "fp8":
            codes = signs.to(torch.float8_e4m3fn)
        else:
            codes = signs.to(torch.int8)
        if self.has_zero_points:
            zero_points = codes.new_empty(groups).random_(-6, 7)
            codes += zero_points.repeat_interleave(min(self.group_size, k), dim=1)[:, :k]
        made_for, group = self._made_for(signs.dtype), self._group()
        packed = PackedWeight.from_codes(
            self.encoding, codes, scales, zero_points, dtype=made_for, group_size=group
        )
        return _for_x_in(packed, signs.dtype)

    def _made_for(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype to pack in. For int4 it decides the dtype of the stored scales."""
        return getattr(torch, self.group_scale) if self.encoding == "int4" else dtype

    def _group(self) -> tuple[int, int] | None:
        if self.encoding in ("lossless", "mxfp4"):
            return None
        return (1, -1 if self.group_size in (0, WHOLE_ROW) else self.group_size)


def _for_x_in(weight: PackedWeight, dtype: torch.dtype) -> PackedWeight:
    converted = weight.to(dtype)
    assert isinstance(converted, PackedWeight)
    return converted
