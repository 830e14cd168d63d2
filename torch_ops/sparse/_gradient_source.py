"""Where the gradient of a copied or unpickled matrix goes.

Autograd's history cannot be copied. So a matrix is copied together with the leaf tensor that gave
it its values, and is then joined to that leaf's copy, which the copied module holds too.
"""

import torch
from torch import Tensor


def leaf_or_none(values: Tensor) -> Tensor | None:
    return values if values.is_leaf and values.requires_grad else None


def with_gradient_to(leaf: Tensor | None, values: Tensor) -> Tensor:
    """`values`, with their gradient going to `leaf`. Without a leaf, backward raises.

    The leaf may have changed since the matrix copied it, so its own values are not used.
    """
    with torch.inference_mode(False), torch.enable_grad():
        if leaf is None:
            result = values.clone().requires_grad_()
            result.register_hook(_refuse_gradient)
            return result.clone()
        if leaf.is_inference():
            return values
        was_trained = leaf.requires_grad  # One that is frozen now may be trained later.
        leaf.requires_grad_()
        result = leaf.to(values, copy=True)
        leaf.requires_grad_(was_trained)
        result.detach().copy_(values)
        return result


def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError(
        "CsrMatrix: this one was copied or unpickled, and the values of the original were computed "
        "from other tensors, which their gradient cannot reach. Call update_values_ on the copy, "
        "with values computed anew, or with detached ones if they need no gradient."
    )
