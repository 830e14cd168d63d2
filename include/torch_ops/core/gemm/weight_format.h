// How a weight's values are stored.
#pragma once

#include <cstdint>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/dtype.h"

namespace torch_ops {

enum class WeightEncoding : std::uint8_t {
  kDense,  // Each value is an element of the problem's dtype.
};

// A format that no kernel takes is refused. It never falls back to being read as a dense one.
struct WeightFormat {
  static constexpr int kGroupScaleBytes = 4;  // A 16-bit scale, and room for a zero point.

  WeightEncoding encoding = WeightEncoding::kDense;
  int code_bits = 0;    // Of one value, in an encoding that has codes.
  int scale_group = 0;  // How many values along K share a scale, if the scales vary along K.

  [[nodiscard]] constexpr bool is_dense() const { return *this == WeightFormat{}; }

  // What a kernel has to read for `k` values of one feature.
  [[nodiscard]] constexpr std::int64_t bytes_for(std::int64_t k, DType dtype) const {
    if (is_dense()) return k * size_bytes(dtype);
    const std::int64_t groups = scale_group > 0 ? ceil_div(k, scale_group) : 0;
    return ceil_div(k * code_bits, 8) + groups * kGroupScaleBytes;
  }

  constexpr bool operator==(const WeightFormat&) const = default;
};

}  // namespace torch_ops
