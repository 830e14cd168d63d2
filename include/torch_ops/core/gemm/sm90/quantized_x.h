// x as the FP8 tensor cores take it, in the workspace:
//
//   | scales [block][token] | codes [token][K] |
//
// A block is a whole row, or 128 columns if the weight's scales vary along K too. Its scale is its
// largest magnitude / 448, but at least 2^-126, and a code is x * (1 / scale), rounded to e4m3.
// Within each 64 columns the codes are in the order of the weight's: see packed_layout.h.
#pragma once

#include <cstdint>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/gemm/linear_problem.h"
#include "torch_ops/core/gemm/sm90/sizes.h"

namespace torch_ops::sm90 {

struct QuantizedX {
  explicit QuantizedX(const LinearProblem& problem)
      : has_blocks(problem.weight_format.has_groups()),
        blocks(has_blocks ? ceil_div(problem.k, kFloat8TileK) : 1),
        scale_stride(round_up(problem.m, 256)),
        row_bytes(round_up(problem.k, kFloat8TileK)),
        codes_offset(blocks * scale_stride * std::int64_t{sizeof(float)}),
        total_bytes(codes_offset + problem.m * row_bytes) {}

  bool has_blocks;
  std::int64_t blocks;
  std::int64_t scale_stride;
  std::int64_t row_bytes;
  std::int64_t codes_offset;
  std::int64_t total_bytes;
};

}  // namespace torch_ops::sm90
