// How a weight's values are stored. packed_layout.h says where the bytes of a packed one lie.
#pragma once

#include <array>
#include <cstdint>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/dtype.h"

namespace torch_ops {

// Exported programs hold the numbers of these two enums, so new values go at the end.
enum class WeightEncoding : std::uint8_t {
  kDense,     // Each value is an element of the problem's dtype.
  kLossless,  // bfloat16 in 12 bits, with a table of the values that those cannot hold.
  kFloat8,    // e4m3, never NaN.
  kInt8,      // Unsigned, less a zero point, which is 128 unless the groups have their own.
  kInt4,      // Likewise, with 8.
  kMxFloat4,  // e2m1.
};

inline constexpr std::array kPackedEncodings{WeightEncoding::kLossless, WeightEncoding::kFloat8,
                                             WeightEncoding::kInt8, WeightEncoding::kInt4,
                                             WeightEncoding::kMxFloat4};

// The type of the scales that vary along K.
enum class GroupScale : std::uint8_t { kNone, kExponent, kFloat16, kBFloat16, kFloat32 };

// A format that no kernel takes is refused. It never falls back to being read as a dense one.
struct WeightFormat {
  static constexpr int kSmallestGroup = 32;
  static constexpr int kWholeRow = 1 << 30;

  WeightEncoding encoding = WeightEncoding::kDense;
  GroupScale group_scale = GroupScale::kNone;
  bool has_zero_points = false;
  int group_size = 0;  // With group scales, a power of two from kSmallestGroup to kWholeRow.

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr bool is_dense() const {
    return encoding == WeightEncoding::kDense && !has_groups() && !has_zero_points &&
           group_size == 0;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr bool has_groups() const {
    return group_scale != GroupScale::kNone;
  }

  // Whether it is one of the packed formats that exist.
  [[nodiscard]] constexpr bool is_packed() const {
    using enum GroupScale;
    const bool is_power_of_two = (group_size & (group_size - 1)) == 0;
    if (has_groups() ? group_size < kSmallestGroup || !is_power_of_two
                     : group_size != 0 || has_zero_points) {
      return false;
    }
    switch (encoding) {
      case WeightEncoding::kLossless:
        return group_scale == kNone;
      case WeightEncoding::kFloat8:
        return (group_scale == kNone || group_scale == kFloat32) && !has_zero_points;
      case WeightEncoding::kInt8:
        return group_scale == kNone || group_scale == kFloat32;
      case WeightEncoding::kInt4:
        return group_scale == kFloat16 || group_scale == kBFloat16 || group_scale == kFloat32;
      case WeightEncoding::kMxFloat4:
        return group_scale == kExponent && group_size == kSmallestGroup && !has_zero_points;
      case WeightEncoding::kDense:
        break;
    }
    return false;
  }

  // Whether its values can be rebuilt in this 16-bit type with nothing rounded but themselves.
  [[nodiscard]] constexpr bool decodes_to(DType dtype) const {
    if (encoding == WeightEncoding::kLossless || group_scale == GroupScale::kBFloat16) {
      return dtype == DType::kBFloat16;
    }
    return group_scale != GroupScale::kFloat16 || dtype == DType::kFloat16;
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int scale_bytes() const {
    if (group_scale == GroupScale::kFloat32) return 4;
    if (group_scale == GroupScale::kExponent) return 1;
    return has_groups() ? 2 : 0;
  }

  constexpr bool operator==(const WeightFormat&) const = default;
};

// Of one value, as the Hopper kernel reads it.
TORCH_OPS_HOST_DEVICE constexpr int code_bits(WeightEncoding encoding) {
  if (encoding == WeightEncoding::kDense) return 16;
  if (encoding == WeightEncoding::kLossless) return 12;
  return encoding == WeightEncoding::kFloat8 || encoding == WeightEncoding::kInt8 ? 8 : 4;
}

}  // namespace torch_ops
