// Reads the values of a packed weight, on the host and on any GPU. The Hopper kernel has its own,
// faster conversions, and is tested against these.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/dtype.h"
#include "torch_ops/core/gemm/packed_layout.h"

namespace torch_ops::packed {

// Neighbours in a row that are read together. They share their scale.
inline constexpr int kChunkColumns = 8;

struct Range {
  std::int64_t begin;
  std::int64_t end;

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr std::int64_t size() const { return end - begin; }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr bool contains(std::int64_t index) const {
    return begin <= index && index < end;
  }
};

// Some rows and columns of a weight, to be written as a dense matrix. Each value is rounded once.
struct Unpacking {
  Layout layout;
  const void* weight;         // Aligned to 16 bytes.
  std::int64_t weight_bytes;  // At least the layout's.
  Range rows;
  Range columns;  // They begin at a multiple of kChunkColumns.
  DType dtype;
  // Writes value / the row's factor * relative_gain() instead, which 16 bits hold even where the
  // value overflows them. Lossless weights have no factors, and ignore this.
  bool is_relative;
  void* out;
  std::int64_t out_stride;
};

// A power of two that brings a row's largest relative value close to the largest float16.
constexpr float relative_gain(const WeightFormat& format, DType dtype) {
  if (dtype != DType::kFloat16) return 1;
  switch (format.group_scale) {
    case GroupScale::kExponent:
      return 0x1p13F;  // Times 6.
    case GroupScale::kFloat16:
      return 0x1p-4F;  // Times 15 * 65504.
    case GroupScale::kBFloat16:
      return 0x1p11F;  // Times 15 * 2.
    case GroupScale::kFloat32:
      return 0x1p6F;  // Times 448 * 2.
    case GroupScale::kNone:
      break;
  }
  return 1;
}

template <class To, class From>
TORCH_OPS_HOST_DEVICE To with_bits_of(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

// A finite number of a narrow floating-point type. It takes no branch, and passes through no
// subnormal float, which a CPU handles slowly or flushes to zero: a subnormal number is read with
// a leading 1, which is then taken away.
template <int kExponentBits, int kMantissaBits>
TORCH_OPS_HOST_DEVICE float widened(std::uint32_t sign, std::uint32_t magnitude) {
  constexpr std::uint32_t kRebias = 128U - (1U << (kExponentBits - 1));
  const auto is_subnormal = static_cast<std::uint32_t>(magnitude >> kMantissaBits == 0);
  const std::uint32_t exponent = (kRebias + is_subnormal) << 23;
  const float value = with_bits_of<float>((magnitude << (23 - kMantissaBits)) + exponent) -
                      with_bits_of<float>(is_subnormal * exponent);
  return with_bits_of<float>(with_bits_of<std::uint32_t>(value) | sign << 31);
}

// Rounded toward zero, with the last bit set if that lost anything. Rounding this to 16 bits gives
// what rounding the exact product would.
TORCH_OPS_HOST_DEVICE float product_rounded_to_odd(float a, float b) {
#ifdef __CUDA_ARCH__
  const std::uint32_t is_inexact = __fmul_ru(a, b) > __fmul_rd(a, b);
  return __uint_as_float(__float_as_uint(__fmul_rz(a, b)) | is_inexact);
#else
  const double exact = static_cast<double>(a) * b;
  const float nearest = a * b;
  const auto is_above = static_cast<std::uint32_t>(std::abs(nearest) > std::abs(exact));
  const auto is_below = static_cast<std::uint32_t>(std::abs(nearest) < std::abs(exact));
  return with_bits_of<float>((with_bits_of<std::uint32_t>(nearest) - is_above) | is_above |
                             is_below);
#endif
}

// Element is the C++ type of the Unpacking's dtype. Whatever the weight's bytes hold, nothing is
// read beyond them or written outside the rows and columns.
template <class Element>
class Decoder {
 public:
  struct Chunk {
    Element values[kChunkColumns];
  };

  explicit Decoder(const Unpacking& job)
      : job_(job),
        codes_(static_cast<const std::uint8_t*>(job.weight)),
        groups_(codes_ + job.layout.groups_offset()),
        rows_(codes_ + job.layout.rows_offset()),
        escapes_(codes_ + job.layout.escapes_offset()),
        k_tiles_(job.layout.k_tiles()),
        escape_capacity_(job.layout.escape_capacity(job.weight_bytes)),
        bytes_per_group_(job.layout.strips() * job.layout.group_bytes()),
        gain_(relative_gain(job.layout.format, job.dtype)) {
    while (1 << group_shift_ < job.layout.format.group_size) ++group_shift_;
  }

  // The decoder of the matrix that lies `bytes` further on in a stack.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE Decoder further(std::int64_t bytes) const {
    Decoder other = *this;
    other.codes_ += bytes;
    other.groups_ += bytes;
    other.rows_ += bytes;
    other.escapes_ += bytes;
    return other;
  }

  // The same decoder for other rows and columns, and another destination.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE Decoder aimed_at(Range rows, Range columns, Element* out,
                                                       std::int64_t out_stride) const {
    Decoder other = *this;
    other.job_.rows = rows;
    other.job_.columns = columns;
    other.job_.out = out;
    other.job_.out_stride = out_stride;
    return other;
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE const Unpacking& job() const { return job_; }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE std::int64_t escape_capacity() const {
    return escape_capacity_;
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE Element* destination(std::int64_t row,
                                                           std::int64_t column) const {
    return static_cast<Element*>(job_.out) + (row - job_.rows.begin) * job_.out_stride +
           (column - job_.columns.begin);
  }

  // The values from `column` on, which is a multiple of kChunkColumns. Where a lossless weight has
  // an escape, the value is wrong until write_escape replaces it.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE Chunk chunk(std::uint64_t row, std::uint64_t column) const {
    if (job_.layout.is_lossless()) return lossless_chunk(row, column);
    float codes[kChunkColumns];
    read_codes(row, column, codes);
    const Real scale = scale_at(row, column);
    const GroupScale kind = job_.layout.format.group_scale;
    const bool has_long_scale =
        kind == GroupScale::kFloat32 || (kind == GroupScale::kNone && !job_.is_relative);
    Chunk chunk;
    if (sizeof(Element) == 2 && has_long_scale) {
      for (int i = 0; i < kChunkColumns; ++i) {
        chunk.values[i] = Element(product_rounded_to_odd(codes[i], static_cast<float>(scale)));
      }
    } else {
      for (int i = 0; i < kChunkColumns; ++i) chunk.values[i] = Element(codes[i] * scale);
    }
    return chunk;
  }

  // Writes one escape of a strip's span, if it is among the rows and these columns.
  TORCH_OPS_HOST_DEVICE void write_escape(std::int64_t strip, std::int64_t span, std::int64_t index,
                                          Range columns) const {
    const auto word = load<std::uint32_t>(
        escapes_ + 4 * ((strip * job_.layout.spans() + span) * escape_capacity_ + index));
    const std::uint32_t k_tile = word >> 26;
    if (k_tile >= kSpanTiles) return;  // As kNoEscape has it.
    const std::uint32_t step = word >> 24 & 3;
    const std::uint32_t pair = word >> 22 & 3;
    const std::uint32_t lane = word >> 17 & 31;
    const std::int64_t row = strip * kStripRows + (pair % 2 * 8 + lane / 4);
    const std::int64_t column = (span * kSpanTiles + k_tile) * kTileColumns +
                                (16 * step + pair / 2 * 8 + lane % 4 * 2 + (word >> 16 & 1));
    if (job_.rows.contains(row) && columns.contains(column)) {
      *destination(row, column) = from_bfloat16(word & 0xFFFF);
    }
  }

 private:
  using Real = std::conditional_t<std::is_same_v<Element, double>, double, float>;

  static constexpr int kChunkLanes = kChunkColumns / 2;  // Neighbours, which hold a pair each.

  template <class Word>
  TORCH_OPS_HOST_DEVICE static Word load(const std::uint8_t* aligned) {
    Word word;
    memcpy(&word, __builtin_assume_aligned(aligned, sizeof(Word)), sizeof(Word));
    return word;
  }

  TORCH_OPS_HOST_DEVICE static FragmentIndex index_of(std::uint64_t row, std::uint64_t column) {
    return {static_cast<int>(row % kStripRows), static_cast<int>(column % kTileColumns)};
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE const std::uint8_t* k_tile_at(std::uint64_t row,
                                                                    std::uint64_t column,
                                                                    int vectors) const {
    return codes_ + (row / kStripRows * k_tiles_ + column / kTileColumns) * vectors * kVectorBytes;
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE Element from_bfloat16(std::uint32_t bits) const {
    if constexpr (sizeof(Element) == 2) {  // A conversion would lose a NaN's payload.
      if (job_.dtype == DType::kBFloat16) return with_bits_of<Element>(std::uint16_t(bits));
    }
    return Element(with_bits_of<float>(bits << 16));
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE Chunk lossless_chunk(std::uint64_t row,
                                                           std::uint64_t column) const {
    const FragmentIndex at = index_of(row, column);
    const std::uint8_t* first = k_tile_at(row, column, 3) + at.lane * kLaneBytes;
    const std::uint8_t* lows = first + at.step / 2 * kVectorBytes + at.step % 2 * 8 + 2 * at.pair;
    const std::uint8_t* highs = first + 2 * kVectorBytes + 4 * at.step;
    const std::uint32_t bases = rows_[row] * 0x0101U;
    Chunk chunk;
    for (int lane = 0; lane < kChunkLanes; ++lane) {
      const std::uint32_t low = load<std::uint16_t>(lows + lane * kLaneBytes);
      auto word = load<std::uint32_t>(highs + lane * kLaneBytes);
      if (at.pair >= 2) word = word << 4 | word >> 28;
      const std::uint32_t high = (word >> (at.pair % 2 * 16) & 0x8787) + bases;
      chunk.values[2 * lane] = from_bfloat16((high & 0xFF) << 8 | (low & 0xFF));
      chunk.values[2 * lane + 1] = from_bfloat16((high & 0xFF00) | low >> 8);
    }
    return chunk;
  }

  // Less the zero point, if they are integers.
  TORCH_OPS_HOST_DEVICE void read_codes(std::uint64_t row, std::uint64_t column,
                                        float (&codes)[kChunkColumns]) const {
    const FragmentIndex at = index_of(row, column);
    const WeightEncoding encoding = job_.layout.format.encoding;
    // Each lane's two codes lie `bits` apart in one word.
    const auto read = [&](auto word_type, const std::uint8_t* first, int bits, auto value_of) {
      for (int lane = 0; lane < kChunkLanes; ++lane) {
        const std::uint32_t word =
            load<decltype(word_type)>(first + lane_offset(encoding, at.lane + lane));
        codes[2 * lane] = value_of(word);
        codes[2 * lane + 1] = value_of(word >> bits);
      }
    };
    const auto read_bytes = [&](auto value_of) {
      const std::uint8_t* vector = k_tile_at(row, column, 2) + at.pair % 2 * kVectorBytes;
      read(std::uint16_t{}, vector + 4 * at.step + at.pair / 2 * 2, 8, value_of);
    };
    const auto read_nibbles = [&](auto value_of) {
      read(std::uint32_t{}, k_tile_at(row, column, 1) + 4 * at.step, 16, value_of);
    };

    if (encoding == WeightEncoding::kFloat8) {
      read_bytes([](std::uint32_t bits) { return widened<4, 3>(bits >> 7 & 1, bits & 0x7F); });
    } else if (encoding == WeightEncoding::kMxFloat4) {
      read_nibbles([&](std::uint32_t bits) {
        return widened<2, 1>(bits >> mx_sign_bit(at.pair) & 1,
                             bits >> mx_magnitude_bit(at.pair) & 7);
      });
    } else if (encoding == WeightEncoding::kInt8) {
      const int zero = zero_point_at(row, column, 128);
      read_bytes([&](std::uint32_t bits) { return float(int(bits & 0xFF) - zero); });
    } else {
      const int zero = zero_point_at(row, column, 8);
      read_nibbles([&](std::uint32_t bits) { return float(int(bits >> 4 * at.pair & 15) - zero); });
    }
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE const std::uint8_t* group_at(std::uint64_t row,
                                                                   std::uint64_t column) const {
    return groups_ + (column >> group_shift_) * bytes_per_group_ +
           row / kStripRows * job_.layout.group_bytes();
  }

  TORCH_OPS_HOST_DEVICE static int interleaved(std::uint64_t row) {
    return static_cast<int>(row % 8 * 2 + row / 8 % 2);
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE int zero_point_at(std::uint64_t row, std::uint64_t column,
                                                        int otherwise) const {
    const WeightFormat& format = job_.layout.format;
    if (!format.has_zero_points) return otherwise;
    return group_at(row, column)[kStripRows * format.scale_bytes() + interleaved(row)];
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE Real scale_at(std::uint64_t row, std::uint64_t column) const {
    const auto row_factor = load<float>(rows_ + 4 * row);
    const Real factor = job_.is_relative ? gain_ : row_factor;
    const GroupScale kind = job_.layout.format.group_scale;
    if (kind == GroupScale::kNone) return factor;
    const std::uint8_t* scales = group_at(row, column);
    if (kind == GroupScale::kExponent) return std::ldexp(factor, scales[interleaved(row)] - 254);
    if (kind == GroupScale::kFloat32) {
      const auto scale = load<float>(scales + 4 * (row % kStripRows));
      return job_.is_relative ? scale * (gain_ * reciprocal_of_power(row_factor)) : scale;
    }
    const std::uint32_t bits = load<std::uint16_t>(scales + 2 * interleaved(row));
    return factor * (kind == GroupScale::kFloat16 ? widened<5, 10>(bits >> 15, bits & 0x7FFF)
                                                  : with_bits_of<float>(bits << 16));
  }

  TORCH_OPS_HOST_DEVICE static float reciprocal_of_power(float power_of_two) {
    return with_bits_of<float>((254U << 23) - with_bits_of<std::uint32_t>(power_of_two));
  }

  Unpacking job_;
  const std::uint8_t* codes_;
  const std::uint8_t* groups_;
  const std::uint8_t* rows_;
  const std::uint8_t* escapes_;
  std::int64_t k_tiles_;
  std::int64_t escape_capacity_;
  std::int64_t bytes_per_group_;  // Of all strips.
  int group_shift_ = 0;
  float gain_;
};

}  // namespace torch_ops::packed
