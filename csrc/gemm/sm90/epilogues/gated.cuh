// activation(gate's sums) * up's sums, rounded to 16 bits. A consumer's two MMA tiles are the same
// features of the two weights, so both sums of an output lie in one thread.
#pragma once

#include "gemm/sm90/epilogues/output_buffer.cuh"

namespace torch_ops::sm90 {

template <class Config, class Scheduler>
class GatedEpilogue {
  static constexpr int kOutputs = Scheduler::kOutputs;
  static_assert(Config::kWeights == 2);

 public:
  struct Params {
    Activation activation;
    OutputParams<kOutputs> output;
  };
  using Maps = OutputMaps<kOutputs>;

  static void describe(const Launch& launch, Params& params, Maps& maps) {
    params.activation = launch.group.first().activation;
    describe_outputs(launch, params.output, maps);
  }

  __device__ __forceinline__ GatedEpilogue(const Block& block, const Params& params,
                                           const Maps& maps, int warp)
      : block_(block), params_(params), maps_(maps), warp_(warp) {}

  __device__ __forceinline__ void prefetch_before_mainloop(WorkTile /*tile*/) const {}
  __device__ __forceinline__ void prefetch_after_loads(WorkTile /*tile*/) const {}

  __device__ __forceinline__ void store(WorkTile tile, typename Config::Accumulators& sums,
                                        int last_slot) const {
    activate<Config>(params_.activation, tile, sums);
    store_activated(tile, sums, last_slot);
  }

 protected:
  __device__ __forceinline__ void store_activated(WorkTile tile,
                                                  typename Config::Accumulators& sums,
                                                  int last_slot) const {
    for_each_pair<Config>(tile, [&](int mma, int /*token*/, int first) {
#pragma unroll
      for (int i = first; i < first + kPairSums; ++i) {
        sums[mma][i] *= sums[Config::kOutputTiles + mma][i];
      }
    });
    OutputBuffer<Config, kOutputs>::store(block_, params_.output, &maps_, warp_, tile, last_slot,
                                          [&](const auto& buffer) { buffer.fill(sums); });
  }

  const Block& block_;
  const Params& params_;
  const Maps& maps_;
  int warp_;
};

template <>
struct EpilogueOf<EpilogueKind::kGated> {
  template <class Config, class Scheduler>
  using Type = GatedEpilogue<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
