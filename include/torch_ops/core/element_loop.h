// How a level-1 kernel walks over its operands' elements.
#pragma once

#include <cstdint>
#include <span>

#include "torch_ops/core/arithmetic.h"

namespace torch_ops {

// The widest access of one thread.
inline constexpr int kPackBytes = 16;

// In elements, for each operand of out = f(x, y).
struct ElementOffsets {
  std::int64_t out = 0;
  std::int64_t x = 0;
  std::int64_t y = 0;

  bool operator==(const ElementOffsets&) const = default;
};

// A nest of loops over operands of one shape, as shallow as their strides allow. The innermost
// comes first, and the order follows the output's memory.
struct ElementLoop {
  static constexpr int kMaxDims = 25;  // As in PyTorch's CUDA kernels.

  struct Dim {
    std::int64_t size = 1;
    ElementOffsets stride{1, 1, 1};
  };

  std::int64_t count = 1;
  int depth = 1;
  Dim dims[kMaxDims];  // Not a std::array, which kernels cannot index.

  static ElementLoop flat(std::int64_t count);

  using Sizes = std::span<const std::int64_t>;
  static ElementLoop over(Sizes sizes, Sizes out_strides, Sizes x_strides, Sizes y_strides);

  [[nodiscard]] bool is_flat() const {
    return depth == 1 && dims[0].stride == ElementOffsets{1, 1, 1};
  }

  // Whether it steps through whole, evenly spaced runs of `width` adjacent elements.
  [[nodiscard]] bool divides_into_packs(int width) const;
  // The same, except that an input may repeat one element along a run, as an expanded column does.
  [[nodiscard]] bool divides_into_packs_or_repeats(int width) const;
  // The same walk, with such a run as the element. An input that repeats still counts in elements.
  [[nodiscard]] ElementLoop in_packs(int width) const;

  [[nodiscard]] TORCH_OPS_HOST_DEVICE ElementOffsets offsets(std::int64_t index) const {
    ElementOffsets sum;
    for (int dim = 0; dim < depth; ++dim) {
      const std::int64_t outer = dim + 1 < depth ? index / dims[dim].size : 0;
      const std::int64_t position = index - outer * dims[dim].size;
      sum.out += position * dims[dim].stride.out;
      sum.x += position * dims[dim].stride.x;
      sum.y += position * dims[dim].stride.y;
      index = outer;
    }
    return sum;
  }
};

// Cuts a vector into a body of packs and at most a warp's worth of single elements at its edges.
// The body stays a pack clear of both ends, so that reading the aligned words around a misaligned
// pack never leaves the vector.
struct PackedRange {
  static constexpr int kMaxEdgeElements = 32;

  std::int64_t origin = 0;  // Where pack 0 would start: at or before element 0.
  std::int64_t begin = 0;   // Of the body.
  std::int64_t end = 0;
  std::int64_t count = 0;

  // Packs of `width` elements, counted from `lead` elements before the vector.
  static PackedRange of(std::int64_t count, int width, int lead = 0);

  [[nodiscard]] TORCH_OPS_HOST_DEVICE bool holds_pack_at(std::int64_t element) const {
    return element >= begin && element < end;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE int edge_elements() const {
    return static_cast<int>(count - (end - begin));
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE std::int64_t edge_element(int index) const {
    return index < begin ? index : end + (index - begin);
  }
};

}  // namespace torch_ops
