// A launch as the tuner and the benchmarks name it: by its first layer, and the others' N.
#pragma once

#include <cstdint>
#include <vector>

#include "torch_ops/core/gemm/linear_group.h"

namespace torch_ops {

inline LinearGroup group_of(LinearProblem first, bool is_gated,
                            const std::vector<std::int64_t>& siblings) {
  if (is_gated) {
    first.activation = Activation::kSilu;
    return LinearGroup::gated(first, first.weight);
  }
  std::vector<LinearProblem> layers{first};
  for (const std::int64_t n : siblings) {
    LinearProblem& layer = layers.emplace_back(first);
    layer.n = n;
    layer.out = MatrixLayout::of(nullptr, n, layer.out_dtype);
  }
  return siblings.empty() ? first : LinearGroup::siblings(layers);
}

}  // namespace torch_ops
