// A forward pass for training. Beside the result it stores each layer's slope: the result's
// derivative by that layer's sums. The backward pass then only multiplies its gradient by those.
//
//   result                     slopes
//   f(sums + bias) + residual  f'(sums + bias)
//   f(gate) * up               f'(gate) * up, and f(gate)
//
// That is up to three times the stores, which only ping-pong hides.
#pragma once

#include "gemm/sm90/epilogues/gated.cuh"
#include "gemm/sm90/epilogues/standard.cuh"

namespace torch_ops::sm90 {

// What both kinds add to the epilogue that computes their result.
template <class Config, class Result>
class SlopeStores : public Result {
  static_assert(Config::kIsPingPong);

 public:
  struct Params : Result::Params {
    OutputParams<Config::kWeights> slopes;
  };
  using Maps = typename Result::Maps;

  static void describe(const Launch& launch, Params& params, Maps& maps) {
    Result::describe(launch, params, maps);
    const std::int64_t n = launch.group.first().n;
    params.slopes = {.is_aligned = n % 8 == 0};
    for (int i = 0; i < Config::kWeights; ++i) {
      params.slopes.layers[i] = {launch.pointers[i].slope, n};
    }
  }

  __device__ __forceinline__ SlopeStores(const Block& block, const Params& params, const Maps& maps,
                                         int warp)
      : Result(block, params, maps, warp), slopes_(params.slopes) {}

 protected:
  template <class Fill>
  __device__ __forceinline__ void store_slope(int layer, WorkTile tile, Fill fill) const {
    tile.layer = layer;
    OutputBuffer<Config, Config::kWeights>::store(this->block_, slopes_, /*maps=*/nullptr,
                                                  this->warp_, tile, /*last_slot=*/0, fill);
  }

 private:
  const OutputParams<Config::kWeights>& slopes_;
};

template <class Config, class Scheduler>
struct SlopeEpilogue : SlopeStores<Config, StandardEpilogue<Config, Scheduler>> {
  using SlopeStores<Config, StandardEpilogue<Config, Scheduler>>::SlopeStores;

  __device__ __forceinline__ void store(WorkTile tile, typename Config::Accumulators& sums,
                                        int last_slot) const {
    add_bias<Config>(this->params_.biases[0], tile, /*consumer=*/0, sums);
    with_activation_slope(this->params_.activation, [&](auto slope) {
      this->store_slope(0, tile, [&](const auto& buffer) {
        buffer.fill_with([&](int mma, int i) { return slope(opaque(sums[mma][i])); });
      });
    });
    this->store_biased(tile, sums, last_slot);
  }
};

template <class Config, class Scheduler>
struct GatedSlopesEpilogue : SlopeStores<Config, GatedEpilogue<Config, Scheduler>> {
  using SlopeStores<Config, GatedEpilogue<Config, Scheduler>>::SlopeStores;

  __device__ __forceinline__ void store(WorkTile tile, typename Config::Accumulators& sums,
                                        int last_slot) const {
    with_activation_slope(this->params_.activation, [&](auto slope) {
      this->store_slope(0, tile, [&](const auto& buffer) {
        buffer.fill_with([&](int mma, int i) {
          return slope(opaque(sums[mma][i])) * sums[Config::kOutputTiles + mma][i];
        });
      });
    });
    activate<Config>(this->params_.activation, tile, sums);
    this->store_slope(1, tile, [&](const auto& buffer) { buffer.fill(sums); });
    this->store_activated(tile, sums, last_slot);
  }
};

template <>
struct EpilogueOf<EpilogueKind::kWithSlope> {
  template <class Config, class Scheduler>
  using Type = SlopeEpilogue<Config, Scheduler>;
};

template <>
struct EpilogueOf<EpilogueKind::kGatedWithSlopes> {
  template <class Config, class Scheduler>
  using Type = GatedSlopesEpilogue<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
