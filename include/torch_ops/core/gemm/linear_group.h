#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "torch_ops/core/gemm/linear_problem.h"

namespace torch_ops {

// In one launch. Each makes the kernel's argument half a kilobyte longer.
inline constexpr int kMaxLayers = 4;

// The layers of one launch. They read the same x, and each has a weight of its own.
class LinearGroup {
 public:
  // A single layer is a group too, and the only kind that may have any epilogue.
  LinearGroup(const LinearProblem& layer) : layers_{layer} {}

  // Up to kMaxLayers with an output each, such as Q, K and V. They may differ in n, weight, bias
  // and out, and have no activation, residual or wider output.
  static LinearGroup siblings(std::span<const LinearProblem> layers);

  // out = activation(x @ gate.T) * (x @ up.T), with no bias, residual or wider output.
  static LinearGroup gated(const LinearProblem& gate, const MatrixLayout& up_weight);

  [[nodiscard]] bool is_gated() const { return is_gated_; }
  // For what all layers share.
  [[nodiscard]] const LinearProblem& first() const { return layers_.front(); }
  [[nodiscard]] std::span<const LinearProblem> layers() const { return {layers_.data(), size_}; }
  // The layers that have an output: all but a gated layer's up weight.
  [[nodiscard]] std::span<const LinearProblem> outputs() const {
    return layers().first(is_gated_ ? 1 : size_);
  }

  [[nodiscard]] bool has_transposed_weight() const;
  // How many tiles of this many weight rows cover the outputs. No tile spans two of them.
  [[nodiscard]] std::int64_t row_tiles(int tile_rows) const;
  [[nodiscard]] std::int64_t total_n() const { return row_tiles(1); }
  [[nodiscard]] std::int64_t largest_n() const;

  bool operator==(const LinearGroup& other) const {
    return is_gated_ == other.is_gated_ && std::ranges::equal(layers(), other.layers());
  }

 private:
  std::array<LinearProblem, kMaxLayers> layers_;
  std::size_t size_ = 1;
  bool is_gated_ = false;
};

}  // namespace torch_ops
