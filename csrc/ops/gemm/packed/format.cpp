#include "ops/gemm/packed/format.h"

#include <algorithm>
#include <array>
#include <limits>

namespace torch_ops::ops::linear {
namespace {

// So that layout_of narrows nothing away, and no count of bytes overflows.
bool is_in_range(at::IntArrayRef format) {
  constexpr std::int64_t kLargestInt = std::numeric_limits<int>::max();
  constexpr std::array<std::int64_t, kFormatInts> kLargest{
      packed::kLayoutVersion,
      kLargestInt,
      kLargestInt,
      static_cast<int>(WeightEncoding::kMxFloat4),
      static_cast<int>(GroupScale::kFloat32),
      1,
      WeightFormat::kWholeRow,
      3};
  return std::ranges::equal(format, kLargest, [](std::int64_t value, std::int64_t largest) {
    return 0 <= value && value <= largest;
  });
}

}  // namespace

void check_format_count(const char* op, at::IntArrayRef formats, std::size_t count) {
  TORCH_CHECK(formats.size() == count * kFormatInts, op, ": expected a format of ", kFormatInts,
              " ints for each weight, so ", count * kFormatInts, " in all, got ", formats.size());
}

void check_packed_weight(const char* op, ArgumentName name, const Tensor& weight,
                         at::IntArrayRef format, bool is_stack) {
  TORCH_CHECK(format[0] == packed::kLayoutVersion, op, ": expected ", name_of(name),
              " in layout version ", packed::kLayoutVersion, ", got version ", format[0],
              ". Export the program again with this release of torch_ops.");
  const packed::Layout layout = layout_of(format);
  TORCH_CHECK(is_in_range(format) && layout.format.is_packed(), op,
              ": expected a known format for ", name_of(name), ", with N and K below 2^31, got ",
              format);
  TORCH_CHECK(weight.scalar_type() == at::kByte && weight.dim() == (is_stack ? 2 : 1), op,
              ": expected ", name_of(name), " to be a ", is_stack ? "matrix" : "vector",
              " of uint8, got ", name_of(weight.scalar_type()), " of shape ", weight.sym_sizes());
  const c10::SymInt& bytes = weight.sym_sizes().back();
  const std::int64_t least_bytes = layout.total_bytes();
  // What a lossless weight has beyond that is room for escapes.
  TORCH_CHECK(layout.is_lossless() ? bytes.sym_ge(least_bytes).expect_true(__FILE__, __LINE__)
                                   : expect_equal(bytes, least_bytes),
              op, ": expected ", name_of(name), " to have ",
              layout.is_lossless() ? "at least " : "", least_bytes, " bytes for its format ",
              format, ", got ", bytes);
}

}  // namespace torch_ops::ops::linear
