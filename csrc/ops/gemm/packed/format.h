// The 8 ints that say what a packed weight's bytes mean:
//
//   layout version, N, K, WeightEncoding, GroupScale, has_zero_points, group_size, too_wide
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/binding/argument_checks.h"
#include "torch_ops/core/gemm/packed_layout.h"

namespace torch_ops::ops::linear {

inline constexpr std::size_t kFormatInts = 8;

// Raises unless `count` weights have a format each.
void check_format_count(const char* op, at::IntArrayRef formats, std::size_t count);

// Raises unless it is a format that this release knows, and the tensor has the bytes for it:
// in each of its rows, if it is a stack.
void check_packed_weight(const char* op, ArgumentName name, const Tensor& weight,
                         at::IntArrayRef format, bool is_stack = false);

// One of several formats that lie end to end. This and the functions below check nothing.
inline at::IntArrayRef format_at(at::IntArrayRef formats, std::size_t index) {
  return {formats.data() + index * kFormatInts, kFormatInts};
}

inline packed::Layout layout_of(at::IntArrayRef format) {
  return {.format = {.encoding = static_cast<WeightEncoding>(format[3]),
                     .group_scale = static_cast<GroupScale>(format[4]),
                     .has_zero_points = format[5] != 0,
                     .group_size = static_cast<int>(format[6])},
          .n = format[1],
          .k = format[2]};
}

// Whether a row's scales lie too far apart for this 16-bit type to hold all its weights at once.
inline bool is_too_wide(at::IntArrayRef format, at::ScalarType dtype) {
  return (dtype == at::kHalf && (format[7] & 1) != 0) ||
         (dtype == at::kBFloat16 && (format[7] & 2) != 0);
}

// What explanations and errors say of such a weight.
inline constexpr const char* kTooWideReason = "a row's scales lie too far apart for x's dtype";

}  // namespace torch_ops::ops::linear
