// One warp's attention over a series of tiles, as in FlashAttention but transposed:
//
//   scores[16 tokens, 8 queries] = keys @ queries.T
//   sums[head size, 8 queries] += values.T @ weights
//
// The queries take the narrow side of mma.sync, where few of them waste the least. In both results
// a lane holds the same two queries, so it has the factors for its own sums.
#pragma once

#include "attention/partial.cuh"
#include "attention/tile.cuh"
#include "torch_ops/device/mma.cuh"
#include "torch_ops/device/reduction.cuh"

namespace torch_ops::attention {

template <class Element, int kHeadSize>
class OnlineSoftmax {
  using Row = attention::Row<Element, kHeadSize>;
  static constexpr int kSteps = kHeadSize / 16;
  // The largest weight is 2^kHeadroom, which keeps small ones above float16's subnormals.
  static constexpr float kHeadroom = ElementPair<Element>::kIsHalf ? 14 : 0;

 public:
  __device__ __forceinline__ OnlineSoftmax(const Row* queries, float scale)
      : scale_(scale * kLog2E) {
#pragma unroll
    for (int i = 0; i < kSteps / 2; ++i) {
      load_matrices(shared_address(&queries[lane_ % 8].values[32 * i + lane_ / 8 * 8]),
                    queries_[i]);
    }
  }

  // Only the first `tokens` of the tile count.
  __device__ __forceinline__ void weigh(Tile<kHeadSize> keys, int tokens) {
    float halves[2][4] = {};  // Two chains halve the latency.
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      std::uint32_t fragment[4];
      load_matrices(keys.address(lane_ % 16, lane_ / 16, 2 * step), fragment);
      multiply_in_warp<Element>(halves[step % 2], fragment, &queries_[step / 2][step % 2 * 2]);
    }
    float scores[4];  // Of tokens lane / 4 and 8 more, each for two queries.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float score = __fmul_rn(halves[0][i] + halves[1][i], scale_);
      scores[i] = static_cast<int>(lane_ / 4) + i / 2 * 8 < tokens ? score : -INFINITY;
    }
#pragma unroll
    for (int query = 0; query < 2; ++query)
      raise_reference(query, fmaxf(scores[query], scores[query + 2]));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::uint32_t pair = round_pair<Element>(exp2f(scores[2 * half] - references_[0]),
                                                     exp2f(scores[2 * half + 1] - references_[1]));
      // The total is of the rounded weights, so that the result stays an average.
      const float2 rounded = widen_pair<Element>(pair);
      totals_[0] += rounded.x;
      totals_[1] += rounded.y;
      weights_[half] = transposed_in_warp(pair);
    }
  }

  // Of the tile that was weighed last. Tokens that do not count must be zeros.
  __device__ __forceinline__ void add(Tile<kHeadSize> values) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      std::uint32_t fragment[4];
      load_matrices_transposed(values.address(lane_ % 8 + lane_ / 16 * 8, lane_ / 8 % 2, 2 * step),
                               fragment);
      multiply_in_warp<Element>(sums_[step], fragment, weights_);
    }
  }

  __device__ __forceinline__ void write_to(Partial<kHeadSize>* partials) const {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      Partial<kHeadSize>& partial = partials[lane_ % 4 * 2 + query];
      const float total = warp_sum(totals_[query], 32, /*spacing=*/4);
      if (lane_ < 4) partial.normalizer = {references_[query], total};
      float* values = reinterpret_cast<float*>(partial.weighted_values) + lane_ / 4;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) values[8 * i] = sums_[i / 2][i % 2 * 2 + query];
    }
  }

 private:
  __device__ __forceinline__ void raise_reference(int query, float score) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
      score = fmaxf(score, from_opposite_lane(score, distance));
    }
    // Rounded up, or a huge score's weight could exceed the headroom.
    const float reference = fmaxf(references_[query], __fadd_ru(score, -kHeadroom));
    const float factor = exp2f(references_[query] - reference);
    references_[query] = reference;
    totals_[query] *= factor;
#pragma unroll
    for (auto& sums : sums_) {
      sums[query] *= factor;
      sums[query + 2] *= factor;
    }
  }

  unsigned lane_ = threadIdx.x % 32;
  float scale_;
  std::uint32_t queries_[kSteps / 2][4];
  std::uint32_t weights_[2];
  float references_[2] = {kNoScore, kNoScore};
  float totals_[2] = {};  // Over this lane's tokens.
  float sums_[kSteps][4] = {};
};

}  // namespace torch_ops::attention
