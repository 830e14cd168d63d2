#pragma once

#include <cstdint>

#include "torch_ops/core/gemm/linear_problem.h"

namespace torch_ops {

// The strides are in elements from one product to the next; 0 shares an input among them all.
struct Batch {
  std::int64_t count = 1;
  std::int64_t x_stride = 0;
  std::int64_t weight_stride = 0;
  std::int64_t out_stride = 0;  // And the residual's.

  bool operator==(const Batch&) const = default;
};

struct GemmFactors {
  double alpha = 1;
  double beta = 1;
};

// out = alpha * x @ weight.T + beta * residual, for each product of a batch.
struct GemmProblem {
  // What cuBLASLt's grids and 32-bit sizes hold, rounded down so that a cut keeps the alignment.
  static constexpr std::int64_t kMaxBatch = 65280;
  static constexpr std::int64_t kMaxExtent = std::int64_t{1} << 30;

  LinearProblem product;  // With no bias or activation. Its alignments hold for the whole batch.
  Batch batch;
  bool is_scaled = false;  // Whether alpha may differ from 1.

  bool operator==(const GemmProblem&) const = default;
};

}  // namespace torch_ops
