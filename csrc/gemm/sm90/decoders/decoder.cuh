// What PackedWeights asks of a format. A format is one file, which ends by specialising DecodersOf.
// core/gemm/packed_layout.h says where its bits lie.
//
// A Decoder is one lane's view of one strip. The lane holds rows r and r + 8, which are the even
// and the odd registers of a fragment, and the low and the high half of whatever comes in pairs.
//   Group                            what it reads from a stage for one group of scales
//   begin(strip, lane)               once the previous kernel is done
//   load_group(address)              returns that, without waiting for it
//   decode(codes, group, half, k, fragments)     for one half of the weight's k-th k-tile
//   finish(sums)                     applies what is left of the rows' scales
#pragma once

#include "gemm/sm90/parts.cuh"
#include "torch_ops/core/gemm/packed_layout.h"
#include "torch_ops/device/element_pair.cuh"

namespace torch_ops::sm90 {

static_assert(packed::kTileColumns == kTileK);

// Half a k-tile is the smallest group, and two wgmmas.
inline constexpr int kHalfTileSteps = 2;
using HalfTile = wgmma::Fragment[kHalfTileSteps];

// A lane's part of a k-tile, in vectors of four words.
template <int kVectors>
using Codes = std::uint32_t[kVectors][4];

// A packed weight's ROWS and ESCAPES sections, which consumers read straight from global memory.
struct PackedRows {
  const char* data;
  int strips;
  int spans;
  int escape_capacity;
  std::int64_t matrix_stride_bytes;  // In a stack.

  __device__ __forceinline__ const char* of_matrix(int matrix) const {
    return data + matrix * matrix_stride_bytes;
  }
  __device__ __forceinline__ const std::uint32_t* escapes(int matrix, int strip, int span) const {
    const auto* table =
        reinterpret_cast<const std::uint32_t*>(of_matrix(matrix) + strips * packed::kStripRows);
    return table + std::int64_t{strip * spans + span} * escape_capacity;
  }
};

struct Strip {
  const PackedRows& rows;
  int matrix;
  int in_tile;
  int in_weight;
  int first_k;  // The k-tile at which the block starts.
  bool has_zero_points;

  template <class Value>
  __device__ __forceinline__ const Value* row_values() const {
    return reinterpret_cast<const Value*>(rows.of_matrix(matrix)) + in_weight * packed::kStripRows;
  }

  // Prefetches what Decoder::begin() reads.
  __device__ __forceinline__ void prefetch_to_l2(WeightEncoding encoding) const {
    if (encoding == WeightEncoding::kLossless) {
      device::prefetch_to_l2(row_values<std::uint8_t>());
      device::prefetch_to_l2(rows.escapes(matrix, in_weight, first_k / packed::kSpanTiles));
    } else {
      device::prefetch_to_l2(row_values<float>());
      device::prefetch_to_l2(row_values<float>() + packed::kStripRows / 2);
    }
  }
};

// choose(format, run) calls run<the Decoder for that format>().
template <WeightEncoding, class Element>
struct DecodersOf;

}  // namespace torch_ops::sm90
