#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "torch_ops/core/gemm/linear_problem.h"
#include "torch_ops/core/gemm/weight_stack.h"

namespace torch_ops {

// The most layers in one launch. Each makes the kernel's argument half a kilobyte longer.
inline constexpr int kMaxLayers = 4;

// The layers of one launch. Each has a weight of its own.
class LinearGroup {
 public:
  // A single layer is a group too, and the only kind that may have any epilogue.
  LinearGroup(const LinearProblem& layer) : layers_{layer} {}

  // Up to kMaxLayers with one x and an output each, such as Q, K and V. They may differ in n,
  // weight, bias and out, and have no activation, residual or wider output.
  static LinearGroup siblings(std::span<const LinearProblem> layers);

  // out = activation(x @ gate.T) * (x @ up.T), with no bias, residual or wider output.
  static LinearGroup gated(const LinearProblem& gate, const MatrixLayout& up_weight);

  // out = x1 @ weight1.T + x2 @ weight2.T + ..., as in the gradient of an x that siblings read. Up
  // to kMaxLayers, which may differ in k, x and weight, and have no epilogue.
  static LinearGroup summed(std::span<const LinearProblem> terms);

  // One layer whose weight and bias are stacks, with no residual or wider output. Its m counts the
  // rows of all groups, and its n the outputs. Only a gated one has an activation.
  static LinearGroup grouped(const LinearProblem& layer, const WeightStack& stack);

  [[nodiscard]] bool is_gated() const { return kind_ == Kind::kGated; }
  [[nodiscard]] bool is_grouped() const { return stack_.groups > 0; }
  [[nodiscard]] const WeightStack& stack() const { return stack_; }
  [[nodiscard]] std::int64_t weight_rows(const LinearProblem& layer) const {
    return stack_.gate_rows == GateRows::kNone ? layer.n : 2 * layer.n;
  }
  // Only in a summed group does each layer have an x of its own.
  [[nodiscard]] bool is_summed() const { return kind_ == Kind::kSummed; }
  // Only the 16-bit Hopper kernel takes these.
  [[nodiscard]] bool is_for_training() const { return is_summed() || first().keeps_slope; }
  // For what all layers share.
  [[nodiscard]] const LinearProblem& first() const { return layers_.front(); }
  [[nodiscard]] std::span<const LinearProblem> layers() const { return {layers_.data(), size_}; }
  // The layers that have an output: of a gated or summed group, only the first.
  [[nodiscard]] std::span<const LinearProblem> outputs() const {
    return layers().first(kind_ == Kind::kSiblings ? size_ : 1);
  }

  // The layers that have an x of their own: only the first, unless the group is summed.
  [[nodiscard]] std::span<const LinearProblem> terms() const {
    return layers().first(is_summed() ? size_ : 1);
  }

  [[nodiscard]] bool has_transposed_weight() const;
  // How many tiles of this many weight rows cover the outputs. No tile spans two of them.
  [[nodiscard]] std::int64_t row_tiles(int tile_rows) const;
  [[nodiscard]] std::int64_t total_n() const { return row_tiles(1); }
  [[nodiscard]] std::int64_t largest_n() const;

  bool operator==(const LinearGroup& other) const {
    return kind_ == other.kind_ && stack_ == other.stack_ &&
           std::ranges::equal(layers(), other.layers());
  }

 private:
  enum class Kind : std::uint8_t { kSiblings, kGated, kSummed };

  std::array<LinearProblem, kMaxLayers> layers_;
  std::size_t size_ = 1;
  Kind kind_ = Kind::kSiblings;
  WeightStack stack_;
};

}  // namespace torch_ops
