// Questions about how a checked call would run on CUDA tensors.
#pragma once

#include <string>
#include <vector>

#include "ops/gemm/grouped/call.h"
#include "ops/gemm/linear/questions.h"

namespace torch_ops::ops::grouped {

// A list for each product.
using PlanNames = std::vector<std::vector<std::string>>;

PlanNames cuda_plan_names(const GroupedCall& call);
PlanNames cuda_plan_names(const ExpertsCall& call);
linear::LinearExplanation explain_cuda(const GroupedCall& call);
linear::LinearExplanation explain_cuda(const ExpertsCall& call);

}  // namespace torch_ops::ops::grouped
