// Questions about how a checked packed call would run on CUDA tensors.
#pragma once

#include <string>
#include <vector>

#include "ops/gemm/linear/questions.h"
#include "ops/gemm/packed/call.h"

namespace torch_ops::ops::linear {

// A call that takes several launches is answered for its first.
template <class Call>
std::vector<std::string> packed_cuda_plan_names(const Call& call);
template <class Call>
LinearExplanation explain_packed_cuda(const Call& call);

}  // namespace torch_ops::ops::linear
