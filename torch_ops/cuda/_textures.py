"""Images and volumes in CUDA arrays: textures to sample, and surfaces for kernels to write."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from torch_ops import _C
from torch_ops.cuda._arguments import Device, checked_shape, cuda_device, plain_data, stream_on
from torch_ops.cuda._lifetime import allocating, refuse_capture, release_with
from torch_ops.cuda._pitched import copy_

Filter = Literal["nearest", "linear"]
Padding = Literal["wrap", "border", "reflection", "zeros"]

# In the order of CUDA's enums, whose "border" is our "zeros".
_FILTERS: tuple[Filter, ...] = ("nearest", "linear")
_PADDINGS: tuple[Padding, ...] = ("wrap", "border", "reflection", "zeros")
_SIGNED, _UNSIGNED, _FLOAT = range(3)
_TEXTURE_KINDS = {torch.uint8: _UNSIGNED, torch.float16: _FLOAT, torch.float32: _FLOAT}
_KINDS = _TEXTURE_KINDS | dict.fromkeys([torch.int8, torch.int16, torch.int32], _SIGNED)
_MAX_CHANNELS = 4


@dataclass(frozen=True)
class ArrayInfo:
    """As the driver reports it."""

    dtype: torch.dtype
    array_channels: tuple[int, ...]  # Of each array: 1, 2 or 4.
    extents: tuple[tuple[int, ...], ...]  # Of each level: ([depth,] height, width).


@dataclass(frozen=True)
class TextureInfo(ArrayInfo):
    filter: Filter
    padding: Padding
    normalized_coordinates: bool
    normalized_values: bool
    max_anisotropy: int


class _Arrays:
    """[C, H, W] or [C, D, H, W], with up to four channels in each array."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, mipmaps: bool
    ) -> None:
        self._name = type(self).__name__
        self.dtype, self.device = dtype, device
        if not 0 < min(shape) <= max(shape) < 2**31:
            raise ValueError(f"{self._name}: expected sizes from 1 to 2^31 - 1, got {[*shape]}")
        refuse_capture(f"Creating a {self._name}")
        self._channels, *sides = shape
        extent = [*reversed(sides), 0][:3]

        def allocate(channels: int) -> "_C.CudaArray":
            texel = _KINDS[dtype], dtype.itemsize, channels if channels <= 2 else _MAX_CHANNELS
            return _C.CudaArray(device.index, texel, extent, mipmaps)

        firsts = range(0, self._channels, _MAX_CHANNELS)
        self._arrays = allocating(
            self._name, lambda: [allocate(self._channels - i) for i in firsts]
        )
        self._extents = tuple(tuple(filter(None, each))[::-1] for each in self._arrays[0].extents)

    def _write(self, tensor: Tensor, shape: torch.Size) -> None:
        tensor = plain_data(self._name, "tensor", tensor)
        if (tensor.shape, tensor.dtype) != (shape, self.dtype):
            raise ValueError(
                f"{self._name}.write: expected {[*shape]} in {self.dtype}, "
                f"got {[*tensor.shape]} in {tensor.dtype}"
            )
        if tensor.device != self.device:  # Tensor.to would pack pinned rows ahead of the stream.
            tensor = copy_(torch.empty_like(tensor, device=self.device), tensor)
        planes = tensor.view(self._channels, *self._extents[0])
        for array, group in zip(self._arrays, planes.split(_MAX_CHANNELS), strict=True):
            array.write(*_layout_of(group), stream_on(self.device))

    def _read(self, level: int) -> Tensor:
        out = torch.empty(
            self._channels, *self._extents[level], dtype=self.dtype, device=self.device
        )
        for array, group in zip(self._arrays, out.split(_MAX_CHANNELS), strict=True):
            array.read(level, *_layout_of(group), stream_on(self.device))
        return out

    def _info(self) -> ArrayInfo:
        kind, size, _ = self._arrays[0].format
        dtype = next(each for each in _KINDS if (_KINDS[each], each.itemsize) == (kind, size))
        return ArrayInfo(dtype, tuple(array.format[2] for array in self._arrays), self._extents)


def _layout_of(planes: Tensor) -> tuple[int, int, Sequence[int]]:
    volume = planes if planes.dim() == 4 else planes[:, None]
    return volume.data_ptr(), len(volume), volume.stride()


class Texture(_Arrays):
    """A copy of a [C, H, W] or [C, D, H, W] tensor in uint8, float16 or float32, to be sampled."""

    def __init__(
        self,
        tensor: Tensor,
        *,
        filter: Filter = "linear",
        padding: Padding = "zeros",
        mipmaps: bool = False,
    ) -> None:
        tensor = plain_data("Texture", "tensor", tensor)
        if tensor.dim() not in (3, 4):
            raise ValueError(f"Texture: expected [C, H, W] or [C, D, H, W], got {[*tensor.shape]}")
        choices = [
            ("dtype", tensor.dtype, _TEXTURE_KINDS),
            ("filter", filter, _FILTERS),
            ("padding", padding, _PADDINGS),
        ]
        for name, given, allowed in choices:
            if given not in allowed:
                raise ValueError(f"Texture: expected a {name} among {[*allowed]}, got {given!r}")
        self.shape = tensor.shape
        device = cuda_device("Texture", tensor.device if tensor.is_cuda else None)
        super().__init__(self.shape, tensor.dtype, device, bool(mipmaps))
        modes = _FILTERS.index(filter), _PADDINGS.index(padding)
        self._textures = [_C.TextureObject(array, *modes) for array in self._arrays]
        release_with(self, self._textures, [device])
        self.write(tensor)

    @property
    def info(self) -> TextureInfo:
        filter, padding, coordinates, values, anisotropy = self._textures[0].descriptor
        modes = _FILTERS[filter], _PADDINGS[padding], bool(coordinates), bool(values), anisotropy
        of = self._info()
        return TextureInfo(of.dtype, of.array_channels, of.extents, *modes)

    def write(self, tensor: Tensor) -> None:
        """Replaces the content, and builds the mipmaps again."""
        self._write(tensor, self.shape)

    def level(self, index: int) -> Tensor:
        """A copy of a mipmap. Level 0 is the tensor itself."""
        if not -len(self._extents) <= index < len(self._extents):
            raise IndexError(f"Texture.level: it has {len(self._extents)} levels, got {index}")
        return self._read(index % len(self._extents))

    def sample(
        self, grid: Tensor, *, align_corners: bool = False, level: float | None = None
    ) -> Tensor:
        """`F.grid_sample` without the batch: [..., 2 or 3] coordinates give [C, ...] in float32.

        With mipmaps, the distance between neighbours in the grid picks the level by default.
        """
        grid = plain_data("Texture.sample", "grid", grid)
        dims = len(self.shape) - 1
        if (grid.shape[-1:], grid.dtype, grid.device) != ((dims,), torch.float32, self.device):
            raise ValueError(
                f"Texture.sample: expected a grid of [..., {dims}] in torch.float32 on "
                f"{self.device}, got {[*grid.shape]} in {grid.dtype} on {grid.device}"
            )
        if level is not None and not 0 <= level <= len(self._extents) - 1:
            raise ValueError(
                f"Texture.sample: expected a level from 0 to {len(self._extents) - 1}, got {level}"
            )
        if level is None and sum(side > 1 for side in grid.shape[:-1]) < 2:  # A list of points.
            level = 0
        grid = grid.contiguous()
        *outer, height, width = 1, 1, *grid.shape[:-1]
        sides = math.prod(outer), height, width
        out = grid.new_empty(self._channels, *grid.shape[:-1])
        for index, texture in enumerate(self._textures):
            first = index * _MAX_CHANNELS
            planes = out.data_ptr() + first * out.stride(0) * out.itemsize
            channels = min(_MAX_CHANNELS, self._channels - first)
            stream = stream_on(self.device)
            texture.sample(
                grid.data_ptr(), planes, channels, sides, bool(align_corners), level, stream
            )
        return out

    def _kernel_argument(self) -> tuple[str, int, int]:
        if len(self._textures) > 1:
            raise ValueError(f"a kernel's texture has at most 4 channels, got {self._channels}")
        return "texture", self._textures[0].handle, self.device.index


class Surface(_Arrays):
    """Zeros in [H, W], [C, H, W] or [C, D, H, W], with up to 4 channels, for kernels to write."""

    def __init__(self, shape: Sequence[int], *, dtype: torch.dtype, device: Device = None) -> None:
        self.shape = torch.Size(checked_shape("Surface", shape, dtype))
        planes = (1, *self.shape) if len(self.shape) == 2 else self.shape
        if len(planes) not in (3, 4) or planes[0] > _MAX_CHANNELS:
            raise ValueError(
                "Surface: expected [H, W], or [C, H, W] or [C, D, H, W] with C <= 4, "
                f"got {[*self.shape]}"
            )
        if dtype not in _KINDS:
            raise ValueError(f"Surface: expected a dtype among {[*_KINDS]}, got {dtype}")
        super().__init__(planes, dtype, cuda_device("Surface", device), mipmaps=False)
        release_with(self, self._arrays, [self.device])
        self.write(torch.zeros((), dtype=dtype, device=self.device).expand(self.shape))

    @property
    def info(self) -> ArrayInfo:
        return self._info()

    def read(self) -> Tensor:
        return self._read(0).view(self.shape)

    def write(self, tensor: Tensor) -> None:
        self._write(tensor, self.shape)

    def _kernel_argument(self) -> tuple[str, int, int]:
        return "surface", self._arrays[0].surface, self.device.index
