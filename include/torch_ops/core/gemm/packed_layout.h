// Where the bytes of a packed [N, K] weight lie in memory. Users' files hold plain codes and
// scales instead, so only exported programs know this layout, and they name its version.
//
//   | codes | groups, if there are any | rows | escapes, if it is lossless |
//
// N is padded to strips of 16 rows, which is what a warp multiplies, and K to k-tiles of 64.
// Padding is zero bytes. Numbers are little-endian.
//
// CODES are [strip][k-tile][vector][lane][16 bytes], in the order in which the tensor cores take
// them from registers: see FragmentIndex.
//   fp8, int8  Vector pair % 2 has the byte at 4 step + 2 (pair / 2) + half. The lanes are
//              swizzled, which makes a k-tile 16 rows of 64 bytes that wgmma can also read.
//   int4       A lane's word `step` has the code at bit 16 half + 4 pair.
//   mxfp4      The same word and half, with the bits at mx_magnitude_bit and mx_sign_bit.
//   lossless   Three vectors. Low bytes are whole: vector step / 2, byte 8 (step % 2) + 2 pair +
//              half. The third has a word for each step, whose byte 2 (pair % 2) + half has the
//              high byte's sign in bit 7, and its other bits, less the row's base, in bits 0 to 2.
//              For pairs 2 and 3 that holds once the word is rotated left by 4.
//
// GROUPS are [group][strip][16 scales, then 16 zero points of a byte if it has them]. fp32 scales
// are in row order. All else is in the order 0, 8, 1, 9, ..., since a lane holds rows r and r + 8.
//
// ROWS, in order, have an fp32 factor, or if it is lossless a base of 0 to 120 in a byte.
// A weight is
//   without groups      code * factor
//   16-bit scales       (code - zero point) * scale * factor
//   exponents           code * 2^(exponent - 254) * factor
//   fp32 scales         (code - zero point) * scale
// With groups the factor is a power of two, which keeps a 16-bit product of code and scale in
// range. It brings a row's largest scale, by magnitude, to [2^15, 2^16) if that is float16 and to
// [1, 2) if bfloat16, and its largest exponent to 254. fp32 scales stay as they are, and the
// largest over the factor is in [1, 2), as far as a factor of 2^-100 to 2^100 can make it so.
//
// ESCAPES are [strip][span of 32 k-tiles][capacity] words, ascending and then filled up with
// kNoEscape. A word has the value in its low half, and in its high half the position:
// k-tile % 32 << 10 | (4 step + pair) << 6 | lane << 1 | half. The capacity is what the weight's
// remaining bytes hold, at least 1.
#pragma once

#include <cstdint>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/gemm/weight_format.h"

namespace torch_ops::packed {

inline constexpr int kLayoutVersion = 1;

inline constexpr int kStripRows = 16;
inline constexpr int kTileColumns = 64;
inline constexpr int kLaneBytes = 16;
inline constexpr int kVectorBytes = 32 * kLaneBytes;
inline constexpr int kSpanTiles = 32;
inline constexpr int kSectionAlignmentBytes = 256;
inline constexpr std::uint32_t kNoEscape = ~0U;

// Where an e2m1 code's three bits of magnitude start, and where its sign is, in 16 bits.
TORCH_OPS_HOST_DEVICE constexpr int mx_magnitude_bit(int pair) { return 0x0936 >> 4 * pair & 15; }
TORCH_OPS_HOST_DEVICE constexpr int mx_sign_bit(int pair) { return 0xDECF >> 4 * pair & 15; }

// Where a lane's 16 bytes lie in a vector. For 8-bit codes that is wgmma's 64-byte swizzle.
TORCH_OPS_HOST_DEVICE constexpr int lane_offset(WeightEncoding encoding, int lane) {
  return (code_bits(encoding) == 8 ? lane ^ lane >> 3 : lane) * kLaneBytes;
}

// Who holds an element of a strip's k-tile. A step is one wgmma: 16 columns, for which each lane
// has four pairs of neighbours, a register each.
struct FragmentIndex {
  int step;
  int lane;
  int pair;
  int half;

  TORCH_OPS_HOST_DEVICE constexpr FragmentIndex(int row, int column)
      : step(column / 16),
        lane(row % 8 * 4 + column % 8 / 2),
        pair(column % 16 / 8 * 2 + row / 8),
        half(column % 2) {}
};

struct Layout {
  WeightFormat format;
  std::int64_t n;
  std::int64_t k;

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr bool is_lossless() const {
    return format.encoding == WeightEncoding::kLossless;
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t strips() const {
    return ceil_div(n, kStripRows);
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t k_tiles() const {
    return ceil_div(k, kTileColumns);
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t spans() const {
    return ceil_div(k_tiles(), kSpanTiles);
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t groups() const {
    return format.has_groups() ? ceil_div(k, format.group_size) : 0;
  }

  // Of one strip.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int k_tile_bytes() const {
    return kStripRows * kTileColumns * code_bits(format.encoding) / 8;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int group_bytes() const {
    return kStripRows * (format.scale_bytes() + (format.has_zero_points ? 1 : 0));
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t groups_offset() const {
    return strips() * k_tiles() * k_tile_bytes();
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t rows_offset() const {
    return groups_offset() + round_up(groups() * strips() * group_bytes(), kSectionAlignmentBytes);
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t escapes_offset() const {
    return rows_offset() + strips() * kStripRows * (is_lossless() ? 1 : 4);
  }

  // What one more escape in each strip and span takes.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t bytes_per_capacity() const {
    return is_lossless() ? 4 * strips() * spans() : 0;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t total_bytes(
      std::int64_t escape_capacity = 1) const {
    return escapes_offset() + escape_capacity * bytes_per_capacity();
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t escape_capacity(
      std::int64_t bytes) const {
    return bytes_per_capacity() > 0 ? (bytes - escapes_offset()) / bytes_per_capacity() : 0;
  }
};

}  // namespace torch_ops::packed
