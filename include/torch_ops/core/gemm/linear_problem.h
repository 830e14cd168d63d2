#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "torch_ops/core/activation.h"
#include "torch_ops/core/dtype.h"
#include "torch_ops/core/gemm/weight_format.h"

namespace torch_ops {

// Where the elements of a matrix lie. One of its two strides is 1.
struct MatrixLayout {
  static constexpr int kMaxAlignmentBytes = 256;

  std::int64_t stride = 0;  // Elements from row to row, or from column to column if transposed.
  int alignment_bytes = 0;  // The power of two that divides the address of every row (or column).
  bool transposed = false;

  static MatrixLayout of(const void* data, std::int64_t stride, DType dtype,
                         bool transposed = false) {
    const auto bits = reinterpret_cast<std::uintptr_t>(data) |
                      static_cast<std::uintptr_t>(stride * size_bytes(dtype)) | kMaxAlignmentBytes;
    return {stride, static_cast<int>(bits & -bits), transposed};
  }

  // What TMA and 16-byte accesses need.
  [[nodiscard]] bool has_aligned_rows() const { return !transposed && alignment_bytes >= 16; }

  bool operator==(const MatrixLayout&) const = default;
};

// out[m, n] = activation(x[m, k] @ weight[n, k].T + bias[n]) + residual[m, n]
//
// All that a plan may depend on, and no addresses, so that it can key a cache.
struct LinearProblem {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  DType dtype = DType::kFloat16;      // Of x, weight and bias.
  DType out_dtype = DType::kFloat16;  // Of out and residual: dtype or its accumulator's.
  Activation activation = Activation::kNone;
  bool batch_invariant = false;
  bool allow_tf32 = false;
  MatrixLayout x{};
  MatrixLayout weight{};    // If it is packed, the stride is its size in bytes.
  MatrixLayout bias{};      // Only its alignment counts. The default means no bias.
  MatrixLayout residual{};  // Never transposed. The default means no residual.
  MatrixLayout out{};       // Never transposed.
  WeightFormat weight_format{};
  bool quantize_x = false;  // For an fp8 weight: see sm90/quantized_x.h.
  // For a backward pass, also store the derivative of `out` by this layer's sums.
  bool keeps_slope = false;

  // A plain product of contiguous matrices, as cudaMalloc aligns them.
  static LinearProblem contiguous(std::int64_t m, std::int64_t n, std::int64_t k, DType dtype) {
    LinearProblem problem;
    problem.m = m;
    problem.n = n;
    problem.k = k;
    problem.dtype = problem.out_dtype = dtype;
    problem.x = problem.weight = MatrixLayout::of(nullptr, k, dtype);
    problem.out = MatrixLayout::of(nullptr, n, dtype);
    return problem;
  }

  [[nodiscard]] bool has_bias() const { return bias.alignment_bytes != 0; }
  [[nodiscard]] bool has_residual() const { return residual.alignment_bytes != 0; }

  // Whether every matrix can be moved 16 bytes at a time, up to its edges.
  [[nodiscard]] bool is_aligned() const {
    const auto aligned = [](const MatrixLayout& layout) { return layout.alignment_bytes >= 16; };
    return n % 8 == 0 && k % 8 == 0 && (!x.transposed || m % 8 == 0) && aligned(x) &&
           aligned(weight) && aligned(out) && (!has_bias() || aligned(bias)) &&
           (!has_residual() || aligned(residual));
  }

  [[nodiscard]] std::size_t hash() const {
    std::size_t sum = 0;
    for (const std::int64_t part : {m, n, k, x.stride}) {
      sum = sum * 1000003 + static_cast<std::size_t>(part);
    }
    return sum;
  }

  bool operator==(const LinearProblem&) const = default;
};

}  // namespace torch_ops
