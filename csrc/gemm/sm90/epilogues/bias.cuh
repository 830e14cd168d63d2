// sums + bias, rounded to 16 bits, for each of several layers or groups.
#pragma once

#include "gemm/sm90/epilogues/output_buffer.cuh"

namespace torch_ops::sm90 {

template <class Config, class Scheduler>
class BiasEpilogue {
  using Element = typename Config::Element;
  static constexpr int kOutputs = Scheduler::kOutputs;

 public:
  struct Params {
    const Element* biases[kOutputs];
    std::int64_t bias_stride;  // From group to group.
    OutputParams<kOutputs> output;
  };
  using Maps = OutputMaps<kOutputs>;

  static void describe(const Launch& launch, Params& params, Maps& maps) {
    for (std::size_t i = 0; i < launch.group.outputs().size(); ++i) {
      params.biases[i] = static_cast<const Element*>(launch.pointers[i].bias);
    }
    params.bias_stride = launch.group.stack().bias_stride;
    describe_outputs(launch, params.output, maps);
  }

  __device__ __forceinline__ BiasEpilogue(const Block& block, const Params& params,
                                          const Maps& maps, int warp)
      : block_(block), params_(params), maps_(maps), warp_(warp) {}

  __device__ __forceinline__ void prefetch_before_mainloop(WorkTile tile) const {
    prefetch_bias<Config>(bias(tile), tile, Config::consumer_of(warp_));
  }

  __device__ __forceinline__ void prefetch_after_loads(WorkTile /*tile*/) const {}

  __device__ __forceinline__ void store(WorkTile tile, typename Config::Accumulators& sums,
                                        int last_slot) const {
    add_bias<Config>(bias(tile), tile, Config::consumer_of(warp_), sums);
    OutputBuffer<Config, kOutputs>::store(block_, params_.output, &maps_, warp_, tile, last_slot,
                                          [&](const auto& buffer) { buffer.fill(sums); });
  }

 private:
  __device__ __forceinline__ const Element* bias(WorkTile tile) const {
    return params_.biases[tile.layer] + (Config::kIsGrouped ? tile.group * params_.bias_stride : 0);
  }

  const Block& block_;
  const Params& params_;
  const Maps& maps_;
  int warp_;
};

template <>
struct EpilogueOf<EpilogueKind::kBias> {
  template <class Config, class Scheduler>
  using Type = BiasEpilogue<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
