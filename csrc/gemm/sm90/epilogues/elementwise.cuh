// What epilogues do to the sums while those are in registers, in fp32.
#pragma once

#include "gemm/sm90/config.cuh"
#include "torch_ops/device/activation.cuh"

namespace torch_ops::sm90 {

// The unit of an epilogue's work is a pair of fragments: 16 tokens, and eight sums a thread.
inline constexpr int kPairTokens = 2 * kFragmentTokens;
inline constexpr int kPairSums = 8;

// Calls visit(MMA tile, first token, index of the first sum) for the pairs that the tile reaches.
template <class Config, class Visit>
__device__ __forceinline__ void for_each_pair(WorkTile tile, Visit visit) {
#pragma unroll
  for (int pair = 0; pair < Config::kFragments / 2; ++pair) {
    if (pair * kPairTokens >= tile.tokens) break;
#pragma unroll
    for (int mma = 0; mma < Config::kOutputTiles; ++mma) {
      visit(mma, pair * kPairTokens, pair * kPairSums);
    }
  }
}

// Copies the sums of the `index`-th pair, in for_each_pair's order. Registers take only constant
// indices, so this is a binary search in code.
template <class Config, int kWeight = 0, int kFirst = 0,
          int kEnd = Config::kFragments / 2 * Config::kOutputTiles>
__device__ __forceinline__ void pick_pair(const typename Config::Accumulators& sums, int index,
                                          float (&values)[kPairSums]) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kFirst + 1 == kEnd) {
    const float* first = &sums[kWeight * Config::kOutputTiles + kFirst % Config::kOutputTiles]
                              [kFirst / Config::kOutputTiles * kPairSums];
#pragma unroll
    for (int i = 0; i < kPairSums; ++i) values[i] = device::opaque(first[i]);
  } else if (index < kMiddle) {
    pick_pair<Config, kWeight, kFirst, kMiddle>(sums, index, values);
  } else {
    pick_pair<Config, kWeight, kMiddle, kEnd>(sums, index, values);
  }
}

// Called before the mainloop, so that the bias arrives during it.
template <class Config>
__device__ __forceinline__ void prefetch_bias(const typename Config::Element* bias, WorkTile tile,
                                              int consumer) {
  if (bias == nullptr) return;
#pragma unroll
  for (int mma = 0; mma < Config::kOutputTiles; ++mma) {
    const WorkTile mma_tile = Config::mma_tile_of(tile, consumer, mma);
    if (thread_feature() < mma_tile.features) {
      device::prefetch_to_l1(bias + mma_tile.first_feature + thread_feature());
    }
    __syncwarp();
  }
}

template <class Config, int kWeight = 0>
__device__ __forceinline__ void add_bias(const typename Config::Element* bias, WorkTile tile,
                                         int consumer, typename Config::Accumulators& sums) {
  if (bias == nullptr) return;
  float addends[Config::kOutputTiles][2];
#pragma unroll
  for (int i = 0; i < 2 * Config::kOutputTiles; ++i) {
    const WorkTile mma_tile = Config::mma_tile_of(tile, consumer, i / 2);
    const int feature = thread_feature() + i % 2 * 8;
    addends[i / 2][i % 2] = feature < mma_tile.features ? bias[mma_tile.first_feature + feature]
                                                        : typename Config::Element{};
  }
  for_each_pair<Config>(tile, [&](int mma, int /*token*/, int first) {
#pragma unroll
    for (int i = 0; i < kPairSums; ++i) {
      sums[kWeight * Config::kOutputTiles + mma][first + i] += addends[mma][i / 2 % 2];
    }
  });
}

template <class Config>
__device__ __forceinline__ void activate(Activation activation, WorkTile tile,
                                         typename Config::Accumulators& sums) {
  device::with_activation(activation, [&](auto function) {
    for_each_pair<Config>(tile, [&](int mma, int /*token*/, int first) {
#pragma unroll
      for (int i = first; i < first + kPairSums; ++i) sums[mma][i] = function(sums[mma][i]);
    });
  });
}

}  // namespace torch_ops::sm90
