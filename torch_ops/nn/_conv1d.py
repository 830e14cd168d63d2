"""GPT-2's linear layer, whose weight is [in, out]. Imported only for a model that has one."""

import torch
from torch import Tensor
from transformers import pytorch_utils

from torch_ops.nn._linear import apply_layer


class Conv1D(pytorch_utils.Conv1D):
    batch_invariant = False
    quantize_x = False

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return apply_layer(self, x, self.weight.t())
        result: Tensor = torch.ops.torch_ops.linear(
            x, self.weight.t(), self.bias, batch_invariant=self.batch_invariant
        )
        return result
