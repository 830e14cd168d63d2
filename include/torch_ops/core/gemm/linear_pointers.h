#pragma once

#include "torch_ops/core/gemm/weight_stack.h"

namespace torch_ops {

// Where a LinearProblem's operands lie. They must be aligned as the problem says. `out` may be
// `residual`, and overlaps nothing else.
struct LinearPointers {
  const void* x = nullptr;
  const void* weight = nullptr;
  const void* bias = nullptr;
  const void* residual = nullptr;
  void* out = nullptr;
  void* slope = nullptr;  // A contiguous [m, n] in x's dtype, aligned to 16 bytes.
  Routing routing{};      // Of a grouped product.
};

}  // namespace torch_ops
