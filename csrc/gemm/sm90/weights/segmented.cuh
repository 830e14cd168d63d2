// Dense weights whose K is summed in the segments of segments.h, by one block. It gives the bits of
// a cluster that splits K among as many blocks: see split_k.cuh.
#pragma once

#include "gemm/sm90/weights/dense.cuh"

namespace torch_ops::sm90 {

template <class Config>
class SegmentedMultiplier : public DenseMultiplier<Config> {
  using Accumulators = typename Config::Accumulators;

 public:
  __device__ __forceinline__ SegmentedMultiplier(int consumer, int segments)
      : DenseMultiplier<Config>{consumer}, segments_(segments) {
    // Split-K adds its partial sums to +0, so this does too. A sibling with a single segment must
    // keep its sums' very bits, and only adding to -0 also keeps the sign of a zero.
    const float zero = segments > 1 ? 0.0F : -0.0F;
    for_each_total([&](int mma, int i) { totals_[mma][i] = zero; });
  }

  __device__ __forceinline__ int segments() const { return segments_; }

  // While one consumer adds, the tensor cores work for the other.
  template <int kTokens>
  __device__ __forceinline__ void close_segment(Accumulators& sums) {
#pragma unroll
    for (auto& mma_tile : sums) wgmma::order_reads<kTokens>(mma_tile);
    for_each_total<kTokens>([&](int mma, int i) { totals_[mma][i] += sums[mma][i]; });
  }

  __device__ __forceinline__ void finish(Accumulators& sums) const {
    for_each_total([&](int mma, int i) { sums[mma][i] = totals_[mma][i]; });
  }

 private:
  template <int kTokens = Config::kFragments * kFragmentTokens, class Visit>
  static __device__ __forceinline__ void for_each_total(Visit visit) {
#pragma unroll
    for (int mma = 0; mma < Config::kMmaTiles; ++mma) {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) visit(mma, i);
    }
  }

  int segments_;
  Accumulators totals_;
};

template <class Config, class Scheduler>
class SegmentedWeights : public DenseWeights<Config, Scheduler> {
  using Dense = DenseWeights<Config, Scheduler>;

 public:
  struct Params : Dense::Params {
    int segments[Scheduler::kOutputs];
  };
  using Maps = typename Dense::Maps;

  static void describe(Launch& launch, Params& params, Maps& maps) {
    Dense::describe(launch, params, maps);
    std::ranges::transform(launch.group.outputs(), params.segments, segments_of);
  }

  __device__ __forceinline__ SegmentedWeights(const Block& block, const Params& params,
                                              const Maps& maps)
      : Dense(block, params, maps), params_(params) {}

  __device__ __forceinline__ void with_multiplier(WorkTile tile, int consumer, auto run) const {
    run(SegmentedMultiplier<Config>(consumer, warp_uniform(params_.segments[tile.layer])));
  }

 private:
  const Params& params_;
};

template <>
struct WeightPathOf<kSegmentedWeights> {
  template <class Config, class Scheduler>
  using Type = SegmentedWeights<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
