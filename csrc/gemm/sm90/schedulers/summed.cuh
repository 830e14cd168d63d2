// One output that is the sum of several products. Their k-tiles are numbered end to end, and TMA
// pads each product's last one with zeros, so only the producers need to know where a product ends.
#pragma once

#include <algorithm>
#include <limits>

#include "gemm/sm90/schedulers/one_layer.cuh"

namespace torch_ops::sm90 {

struct SummedLayers : OneLayer {
  static constexpr int kMostTerms = kMaxLayers;

  int first_k_tiles[kMostTerms];

  static SummedLayers of(const Launch& launch) {
    SummedLayers layers{};
    std::ranges::fill(layers.first_k_tiles, std::numeric_limits<int>::max());
    int k_tiles = 0;
    for (int* first = layers.first_k_tiles; const LinearProblem& term : launch.group.terms()) {
      *first++ = k_tiles;
      k_tiles += static_cast<int>(ceil_div(term.k, kTileK));
    }
    return layers;
  }

  __device__ __forceinline__ Term term_at(int k) const {
    Term term{0, k};
#pragma unroll
    for (int index = 1; index < kMostTerms; ++index) {
      if (k >= first_k_tiles[index]) term = {index, k - first_k_tiles[index]};
    }
    return term;
  }
};

template <>
struct SchedulerOf<SchedulerKind::kSummed> {
  using Type = PersistentScheduler<SummedLayers>;
};

}  // namespace torch_ops::sm90
