// The linear operators on CUDA tensors, and questions about how a checked call would run.
#pragma once

#include <string>
#include <vector>

#include "ops/gemm/linear/call.h"
#include "ops/gemm/linear/questions.h"

namespace torch_ops::ops::linear {

void linear_out_cuda(const LinearCall& call, const Tensor& out);

// The sum of each grad @ weight in one launch. Undefined if the Hopper kernel does not take them.
Tensor try_summed_cuda(at::TensorList grads, at::TensorList weights);

// A MultiCall is answered for its first launch.
template <class Call>
std::vector<std::string> cuda_plan_names(const Call& call);
template <class Call>
LinearExplanation explain_cuda(const Call& call);

}  // namespace torch_ops::ops::linear
