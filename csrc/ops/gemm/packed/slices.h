// The plan "unpack", for every device: a slice of the weight at a time is unpacked, and the dense
// operator multiplies by it. It saves memory and no time.
//
// A 16-bit x gets 16-bit slices, for the tensor cores. Their values are relative to their rows'
// factors, as in the Hopper kernel, so that they stay in range. The factors go on the fp32 sums.
#pragma once

#include <string_view>

#include "ops/gemm/linear/questions.h"
#include "ops/gemm/packed/call.h"
#include "torch_ops/core/gemm/packed_values.h"

namespace torch_ops::ops::linear {

// The operators promise at most 32 MB of temporaries. This leaves room for the allocator's
// rounding.
inline constexpr std::int64_t kTemporaryBytes = 28'000'000;

// x's dtype, or float32 where 16 bits would not hold a row's weights, or an x quantized in blocks.
at::ScalarType slice_dtype(const PackedCall& call);
at::ScalarType slice_dtype(const PackedGatedCall& call);

// These take checked calls, and ignore their plan. `out` can be viewed as a matrix, and overlaps
// no input unless it is the residual.
void multiply_in_slices(const PackedCall& call, const Tensor& out);
void multiply_in_slices(const PackedGatedCall& call, const Tensor& out);

LinearExplanation explain_slices(const PackedCall& call, std::string_view why);
LinearExplanation explain_slices(const PackedGatedCall& call, std::string_view why);

Tensor transposed_product(const TransposedCall& call);

// Calls visit(range) for the pieces of [0, extent).
void for_each_piece(std::int64_t extent, std::int64_t piece, auto visit) {
  for (std::int64_t begin = 0; begin < extent; begin += piece) {
    visit(packed::Range{begin, std::min(begin + piece, extent)});
  }
}

// How many of `extent` items fit in `bytes`: all, or else a multiple of 128 or 8 if possible, and
// at least 1.
std::int64_t piece_within(std::int64_t bytes, std::int64_t bytes_each, std::int64_t extent);

inline Tensor part_of(const Tensor& tensor, std::int64_t dim, packed::Range range) {
  return tensor.narrow(dim, range.begin, range.size());
}

}  // namespace torch_ops::ops::linear
