"""The forms that a benchmark's weights can take, by the names that its command line knows."""

from typing import NamedTuple

from torch import Tensor

from torch_ops.packing import pack
from torch_ops.packing._scheme import Format


class Packing(NamedTuple):
    """Arguments of ``pack`` and of ``linear``."""

    format: Format | None = None
    group_size: int | None = None
    symmetric: bool = True
    quantize_x: bool = False

    def pack(self, weight: Tensor) -> Tensor:
        """A bias stays as it is."""
        if self.format is None or weight.dim() == 1:
            return weight
        return pack(weight, self.format, group_size=self.group_size, symmetric=self.symmetric)

    @property
    def tolerance(self) -> float:
        """Of a sum's error, over the sums' root mean square."""
        if self.quantize_x:
            return 0.2
        # A kernel may round a code times its scale to 16 bits.
        return 0 if self.format in (None, "lossless") else 0.02


DENSE = Packing()
PACKINGS = {
    "lossless": Packing("lossless"),
    "fp8": Packing("fp8"),
    "int8": Packing("int8"),
    "fp8+x": Packing("fp8", quantize_x=True),
    "int4": Packing("int4"),
    "mxfp4": Packing("mxfp4"),
    "fp8-block": Packing("fp8", 128),
    "fp8-block+x": Packing("fp8", 128, quantize_x=True),
    "int4-zeros": Packing("int4", symmetric=False),
}
FORMATS = {"dense": DENSE, **PACKINGS}
