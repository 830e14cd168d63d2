// The linear operators on CUDA tensors, and questions about how a checked call would run.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {

void linear_out_cuda(const LinearCall& call, const Tensor& out);

struct LinearExplanation {
  std::string plan;
  std::string reason;
  std::size_t workspace_bytes = 0;
};

// A MultiCall is answered for its first launch.
template <class Call>
std::vector<std::string> cuda_plan_names(const Call& call);
template <class Call>
LinearExplanation explain_cuda(const Call& call);

}  // namespace torch_ops::ops::linear
