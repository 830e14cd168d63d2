"""Looking rows up in a packed weight, for a head that is tied to the embedding."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ops.packing._chunks import CHUNK_ELEMENTS, STRIP_ROWS
from torch_ops.packing._contents import unpack
from torch_ops.packing._layout import Layout
from torch_ops.packing._weight import PackedWeight, implements, refusal


@implements(torch.ops.aten.embedding.default)
def _embedding(weight: Tensor, indices: Tensor, *options_of_the_gradient: object) -> Tensor:
    is_matrix = isinstance(weight, PackedWeight) and weight.dim() == 2 and not weight._is_transposed
    if not isinstance(weight, PackedWeight) or not is_matrix:
        raise refusal("embedding but as an [N, K] weight")
    if weight._column_order:
        raise refusal("embedding with group_indices")
    if weight._layout is None:
        return F.embedding(indices, weight._data).to(weight.dtype)
    like = weight._data.new_empty(0, dtype=weight.dtype)  # AOTInductor would garble a dtype.
    rows: Tensor = torch.ops.torch_ops_python.unpack_rows(
        weight._data, weight._layout, indices, like
    )
    return rows


def _empty_rows(data: Tensor, format: Sequence[int], indices: Tensor, like: Tensor) -> Tensor:
    return like.new_empty((*indices.shape, format[2]))


def _unpack_rows(data: Tensor, format: Sequence[int], indices: Tensor, like: Tensor) -> Tensor:
    """Unpacks only the strips that hold these rows, and never waits for the device."""
    layout = Layout.of_operands(data, format)
    result = _empty_rows(data, format, indices, like)
    # Through F.embedding, so that a bad index fails as it does for a dense weight.
    rows = F.embedding(indices, torch.arange(layout.n, device=data.device)[:, None]).flatten()
    step = max(CHUNK_ELEMENTS // (STRIP_ROWS * max(layout.k, 1)), 1)
    for part, out in zip(
        rows.split(step), result.view(len(rows), layout.k).split(step), strict=True
    ):
        smaller = layout._replace(n=STRIP_ROWS * len(part))
        strips = smaller.allocate((), data.device)
        for target, source in zip(smaller.sections(strips), layout.sections(data), strict=True):
            target.copy_(source.index_select(-2, part // STRIP_ROWS))
        wanted = torch.arange(0, smaller.n, STRIP_ROWS, device=data.device) + part % STRIP_ROWS
        torch.index_select(unpack(strips, smaller, like.dtype), 0, wanted, out=out)
    return result


# An operator, so that one compiled graph serves any number of tokens.
_library = torch.library.Library("torch_ops_python", "FRAGMENT")
_library.define("unpack_rows(Tensor weight, int[] format, Tensor indices, Tensor like) -> Tensor")
_library.impl("unpack_rows", _unpack_rows, "CompositeExplicitAutograd")
_library.impl("unpack_rows", _empty_rows, "Meta")
