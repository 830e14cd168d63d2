// bfloat16 from 12 bits. The few values outside their row's 16 exponents are patched into the
// registers, so the tensor cores get the dense weight's very bits, and give the dense kernel's.
#pragma once

#include "gemm/sm90/decoders/decoder.cuh"

namespace torch_ops::sm90 {

// A warp's walk through its strip's escapes. All lanes take the same steps.
class EscapeCursor {
 public:
  __device__ __forceinline__ void begin(const Strip& strip, int lane) {
    const KRange range = strip.k_range;
    capacity_ = strip.rows.escape_capacity;
    span_ = range.first / packed::kSpanTiles;
    last_span_ = (range.first + range.count - 1) / packed::kSpanTiles;
    list_ = strip.escapes(span_);
    index_ = 0;
    if (span_ + lane <= last_span_) prefetch_to_l1(strip.escapes(span_ + lane));
    __syncwarp();
    do advance();
    while (half_tile_ < 2 * range.first);
  }

  // Which half of which k-tile the next escape lies in, counted through the whole weight.
  __device__ __forceinline__ int half_tile() const { return half_tile_; }
  __device__ __forceinline__ int fragment_register() const { return word_ >> 22 & 7; }
  __device__ __forceinline__ int lane() const { return word_ >> 17 & 31; }
  __device__ __forceinline__ bool is_high_half() const { return (word_ >> 16 & 1) != 0; }
  __device__ __forceinline__ std::uint32_t value_in_low_half() const { return word_; }

  __device__ __forceinline__ void advance() {
#pragma unroll 1
    for (; span_ <= last_span_; ++span_, list_ += capacity_, index_ = 0) {
      if (index_ == capacity_) continue;
      word_ = warp_uniform(list_[index_++]);
      if (word_ == packed::kNoEscape) continue;
      half_tile_ = span_ * 2 * packed::kSpanTiles + (word_ >> 25);
      return;
    }
    half_tile_ = INT_MAX;
  }

 private:
  const std::uint32_t* list_;
  int capacity_;
  int span_;
  int last_span_;
  int index_;
  std::uint32_t word_;
  int half_tile_;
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
      const std::uint32_t high_bytes = (__funnelshift_l(nibbles, nibbles, i % 2 * 4) & 0x87878787) + bases_;
      fragments[i / 2][i % 2 * 2] = __byte_perm(codes[half][i], high_bytes, 0x5140);
      fragments[i / 2][i % 2 * 2 + 1] = __byte_perm(codes[half][i], high_bytes, 0x7362);
    }
#pragma unroll 1
    for (; __builtin_expect(escapes_.half_tile() == 2 * k + half, 0); escapes_.advance()) patch(fragments);
  }

  __device__ __forceinline__ void finish(auto& /*sums*/) const {}

 private:
  __device__ __forceinline__ void patch(HalfTile& fragments) const {
    const bool is_mine = consumer_thread() % kWarpThreads == escapes_.lane();
    const int target = is_mine ? escapes_.fragment_register() : -1;
    const std::uint32_t selectors = escapes_.is_high_half() ? 0x5410 : 0x3254;
#pragma unroll
    for (int i = 0; i < 4 * kHalfTileSteps; ++i) {
      std::uint32_t& pair = fragments[i / 4][i % 4];
      pair = permute_bytes(pair, escapes_.value_in_low_half(), i == target ? selectors : 0x3210);
    }
  }

  std::uint32_t bases_;  // Of the four high bytes in a word.
  EscapeCursor escapes_;
};

template <>
struct DecodersOf<WeightEncoding::kLossless, __nv_bfloat16> {
  static __device__ __forceinline__ void choose(WeightFormat /*format*/, auto run) {
    run.template operator()<LosslessDecoder>();
  }
};

}  // namespace torch_ops::sm90
