"""GPT-2's linear layer, whose weight is [in, out]. Imported only for a model that has one."""

from torch import Tensor
from transformers import pytorch_utils

from torch_ops.nn._linear import apply_layer


class Conv1D(pytorch_utils.Conv1D):
    batch_invariant = False

    def forward(self, x: Tensor) -> Tensor:
        return apply_layer(x, self.weight.t(), self.bias, self.batch_invariant)
