// Which layers with quantize_x cuBLASLt can take, and in what slices of the weight.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "torch_ops/core/gemm/linear_group.h"
#include "torch_ops/core/gemm/packed_layout.h"

namespace torch_ops::cublaslt {

inline constexpr std::int64_t kFloat8SliceBytes = 30'000'000;

// Slices are about equal, and cut at multiples of 256 rows, which keeps every operand's alignment.
// 0 if K is too long for that.
inline std::int64_t float8_slice_rows(const LinearProblem& problem) {
  const std::int64_t row_bytes = round_up(problem.k, packed::kTileColumns);
  const std::int64_t most = kFloat8SliceBytes / row_bytes / 256 * 256;
  if (most == 0) return 0;
  return std::min(problem.n, round_up(ceil_div(problem.n, ceil_div(problem.n, most)), 256));
}

// Why cuBLASLt cannot run this packed layer, or null. It must be one that the Hopper kernel takes.
inline const char* float8_obstacle(const LinearGroup& group) {
  const LinearProblem& problem = group.first();
  if (!problem.quantize_x || problem.weight_format.has_groups()) {
    return "cuBLASLt takes a packed weight only as fp8 with one scale for a row, and quantize_x";
  }
  if (group.layers().size() > 1 || problem.activation != Activation::kNone ||
      problem.has_residual() || problem.out_dtype != problem.dtype) {
    return "with quantize_x, cuBLASLt takes a single layer with no epilogue but a bias";
  }
  if (problem.n % packed::kStripRows != 0 || !problem.out.has_aligned_rows() ||
      (problem.has_bias() && !problem.bias.has_aligned_rows())) {
    return "with quantize_x, cuBLASLt needs N in sixteens, and the bias and the result aligned";
  }
  if (float8_slice_rows(problem) == 0 || problem.out.stride >= std::numeric_limits<int>::max()) {
    return "the rows are too long for cuBLASLt";
  }
  return nullptr;
}

}  // namespace torch_ops::cublaslt
