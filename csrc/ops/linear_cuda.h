// Questions about how a checked call on CUDA tensors would run.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "ops/linear.h"

namespace torch_ops::ops {

struct LinearExplanation {
  std::string plan;
  std::string reason;
  std::size_t workspace_bytes = 0;
};

std::vector<std::string> cuda_plan_names(const LinearCall& call);
LinearExplanation explain_cuda(const LinearCall& call);

}  // namespace torch_ops::ops
