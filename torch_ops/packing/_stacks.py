"""Stacks of weights as the grouped operators take them."""

from collections.abc import Sequence

from torch import Tensor

from torch_ops.packing._products import check_dtypes_agree
from torch_ops.packing._weight import PackedWeight, data_of, refusal


def stack_operand(op: str, name: str, x: Tensor, stack: Tensor) -> tuple[Tensor, Sequence[int]]:
    """The bytes and their format, or a dense stack and no format."""
    if not isinstance(stack, PackedWeight):
        return stack, ()
    if stack._is_transposed:
        raise refusal(f"its transpose as {op}'s {name}")
    data, (dtype, matrix_bytes, format) = data_of(stack), stack._as_stack
    if data.dim() != (2 if format else 3):
        raise RuntimeError(
            f"{op}: expected {name} of shape [groups, out, in], got {[*stack.shape]}"
        )
    if type(x) is not Tensor or x.dtype is not dtype:
        check_dtypes_agree(op, name, x, stack)
    if not format:
        return data.to(dtype), ()
    # Without the padding between matrices: the operator infers the escapes' room from the size.
    return data.narrow(1, 0, matrix_bytes), format
