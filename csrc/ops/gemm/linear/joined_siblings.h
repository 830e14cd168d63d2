#pragma once

#include <vector>

#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {

// The results of linear_multi, with a history in which one launch gives x its gradient.
std::vector<Tensor> joined_siblings(const MultiCall& call);

}  // namespace torch_ops::ops::linear
