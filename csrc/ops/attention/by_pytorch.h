// Attention by PyTorch's operators, in fp32 or wider, for checked calls on any device. No length is
// read on the host, and the temporaries do not grow with the caches' capacity.
#pragma once

#include "ops/attention/call.h"

namespace torch_ops::ops::attention {

Tensor attend_by_pytorch(const AttentionCall& call);

// Writes the new token to the caches, and returns the query to attend with.
Tensor append_by_pytorch(const AppendCall& call);

}  // namespace torch_ops::ops::attention
