// bfloat16 from 12 bits. The few values outside their row's 16 exponents are patched into the
// registers, so the tensor cores get the dense weight's very bits.
#pragma once

#include "gemm/sm90/decoders/decoder.cuh"

namespace torch_ops::sm90 {

// A warp's walk through its strip's escapes. Waiting for a load would stall the whole warpgroup. So
// the warp holds a window of escapes, one in each lane, and has already requested the next window.
class Escapes {
 public:
  __device__ __forceinline__ void begin(const Strip& strip, int lane) {
    rows_ = &strip.rows;
    matrix_ = strip.matrix;
    strip_ = strip.in_weight;
    lane_ = lane;
    const int span = strip.first_k / packed::kSpanTiles;
    due_ = span * kSpanHalfTiles;
    request(span, 0);
  }

  // `half_tile` counts the halves of k-tiles through the whole weight.
  __device__ __forceinline__ void patch(int half_tile, HalfTile& fragments) {
#pragma unroll 1
    while (__builtin_expect(due_ <= half_tile, 0)) {
      const int span = static_cast<unsigned>(due_) / kSpanHalfTiles;
      if (__builtin_expect(escape_ == packed::kNoEscape, 0)) take_next_window(span);
      const std::uint32_t next = __shfl_sync(kAllLanes, window_, index_++);
      apply(half_tile - span * kSpanHalfTiles, fragments);
      escape_ = next;
      // An escape's top bits are its half tile. If this span has another window, that is due now.
      const int window_end = next_first_ > 0 ? 0 : kSpanHalfTiles;
      due_ = span * kSpanHalfTiles + (next == packed::kNoEscape ? window_end : next >> 25);
    }
  }

 private:
  static constexpr unsigned kSpanHalfTiles = 2 * packed::kSpanTiles;
  static constexpr int kWindow = kWarpThreads - 1;  // The last lane always holds kNoEscape.

  // Does nothing if escape_ is kNoEscape, or lies in a k-tile that this warp skips.
  __device__ __forceinline__ void apply(unsigned half_tile_in_span, HalfTile& fragments) const {
    const std::uint32_t target = escape_ >> 17 ^ (half_tile_in_span << 8 | lane_);
    const std::uint32_t selectors = (escape_ >> 16 & 1) != 0 ? 0x5410 : 0x3254;
#pragma unroll
    for (int i = 0; i < 4 * kHalfTileSteps; ++i) {
      std::uint32_t& pair = fragments[i / 4][i % 4];
      permute_bytes_if(target == i * kWarpThreads, pair, escape_, selectors);
    }
  }

  __device__ __forceinline__ void take_next_window(int span) {
    window_ = next_window_;
    index_ = 0;
    const bool is_full = __shfl_sync(kAllLanes, window_, kWindow - 1) != packed::kNoEscape;
    request(is_full ? span : span + 1, is_full ? next_first_ + kWindow : 0);
  }

  __device__ __forceinline__ void request(int span, int first) {
    const int index = first + lane_;
    next_first_ = first;
    next_window_ = packed::kNoEscape;
    load_if(span < rows_->spans && lane_ < kWindow && index < rows_->escape_capacity, next_window_,
            rows_->escapes(matrix_, strip_, span) + index);
  }

  const PackedRows* rows_;
  int matrix_;
  int strip_;
  int lane_;
  std::uint32_t escape_ = packed::kNoEscape;
  int due_;  // The half tile of that escape, or else the one that needs the next window.
  std::uint32_t window_ = packed::kNoEscape;
  int index_ = 0;
  std::uint32_t next_window_;
  int next_first_;  // Its place in its span's list.
};

class LosslessDecoder {
 public:
  struct Group {};

  __device__ __forceinline__ void begin(const Strip& strip, int lane) {
    const std::uint8_t* bases = strip.row_values<std::uint8_t>() + lane / 4;
    const std::uint32_t rows[] = {bases[0], bases[8]};
    escapes_.begin(strip, lane);
    bases_ = __byte_perm(rows[0], rows[1], 0x4400);
  }

  __device__ __forceinline__ Group load_group(SharedAddress /*address*/) const { return {}; }

  __device__ __forceinline__ void decode(const Codes<3>& codes, Group /*group*/, int half, int k,
                                         HalfTile& fragments) {
#pragma unroll
    for (int i = 0; i < 2 * kHalfTileSteps; ++i) {  // Two pairs at a time.
      const std::uint32_t nibbles = codes[2][half * kHalfTileSteps + i / 2];
      const std::uint32_t high_bytes =
          (__funnelshift_l(nibbles, nibbles, i % 2 * 4) & 0x87878787) + bases_;
      fragments[i / 2][i % 2 * 2] = __byte_perm(codes[half][i], high_bytes, 0x5140);
      fragments[i / 2][i % 2 * 2 + 1] = __byte_perm(codes[half][i], high_bytes, 0x7362);
    }
    escapes_.patch(2 * k + half, fragments);
  }

  __device__ __forceinline__ void finish(auto& /*sums*/) const {}

 private:
  std::uint32_t bases_;  // Of the four high bytes in a word.
  Escapes escapes_;
};

template <>
struct DecodersOf<WeightEncoding::kLossless, __nv_bfloat16> {
  static __device__ __forceinline__ void choose(WeightFormat /*format*/, auto run) {
    run.template operator()<LosslessDecoder>();
  }
};

}  // namespace torch_ops::sm90
