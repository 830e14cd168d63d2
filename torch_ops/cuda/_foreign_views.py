"""Tensors over memory that is not PyTorch's."""

from typing import NoReturn

from torch import Tensor


def refusing_to_be_sent(tensor: Tensor, message: str) -> Tensor:
    """Makes multiprocessing raise `message` for this tensor and all its views.

    PyTorch would look the address up in its own allocator, and report an invalid pointer.
    """

    def refuse() -> NoReturn:
        raise TypeError(message)

    # The views share this object, which PyTorch keeps for as long as the storage lives.
    vars(tensor.untyped_storage())["_share_cuda_"] = refuse
    return tensor
