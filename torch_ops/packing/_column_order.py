"""Products with a weight whose columns are stored sorted by group.

The operators see only the sorted matrix, so x gets the same order first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops.packing._weight import PackedWeight, data_of


def operator_bytes(weight: PackedWeight) -> Tensor:
    """The weight's bytes without the column order at their end, which the operators do not know."""
    layout, data = weight._contents.layout, data_of(weight)
    return data[: layout.operator_bytes] if layout and layout.column_order else data


def share_order(weights: Sequence[Tensor]) -> bool:
    """Whether one gathered x serves all the packed ones."""
    orders = [each._column_order for each in weights if isinstance(each, PackedWeight)]
    return all(each == orders[0] for each in orders)


def gathered(x: Tensor, weight: Tensor) -> Tensor:
    """x with its columns in the order in which the weight's are stored."""
    order = _order_of(weight)
    if order is None or x.shape[-1:] != order.shape or x.device != order.device:
        return x  # If x does not fit, the product raises the clearer error.
    columns: Tensor = torch.ops.torch_ops._gather_columns.default(x, order)
    return columns


def scattered(columns: Tensor, weight: Tensor) -> Tensor:
    """Undoes `gathered`."""
    order = _order_of(weight)
    return columns if order is None else columns.index_select(-1, order.argsort())


def _order_of(weight: Tensor) -> Tensor | None:
    if not isinstance(weight, PackedWeight):
        return None
    layout = weight._contents.layout
    return layout.order(data_of(weight)) if layout and layout.column_order else None
