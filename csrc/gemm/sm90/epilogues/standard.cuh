// activation(sums + bias) + residual: rounded once to 16 bits, or left in fp32. Sibling layers take
// a bias each, and none of the rest.
#pragma once

#include "gemm/sm90/epilogues/fp32_output.cuh"
#include "gemm/sm90/epilogues/output_buffer.cuh"

namespace torch_ops::sm90 {

template <class Config, class Scheduler>
class StandardEpilogue {
  using Element = typename Config::Element;
  static constexpr int kOutputs = Scheduler::kOutputs;

 public:
  struct Params {
    const Element* biases[kOutputs];
    GlobalMatrix<const void> residual;
    Activation activation;
    bool is_fp32;
    OutputParams<kOutputs> output;
  };
  using Maps = OutputMaps<kOutputs>;

  static void describe(const Launch& launch, Params& params, Maps& maps) {
    const LinearProblem& layer = launch.group.first();
    for (std::size_t i = 0; i < launch.pointers.size(); ++i) {
      params.biases[i] = static_cast<const Element*>(launch.pointers[i].bias);
    }
    params.residual = {launch.pointers[0].residual, layer.residual.stride};
    params.activation = layer.activation;
    params.is_fp32 = layer.out_dtype == DType::kFloat32;
    describe_outputs(launch, params.output, maps);
  }

  __device__ __forceinline__ StandardEpilogue(const Block& block, const Params& params,
                                              const Maps& maps, int warp)
      : block_(block), params_(params), maps_(maps), warp_(warp) {}

  __device__ __forceinline__ void prefetch_before_mainloop(WorkTile tile) const {
    prefetch_bias<Config>(params_.biases[tile.layer], tile, Config::consumer_of(warp_));
  }

  // The residual reaches L2 while the remaining stages are multiplied. Any earlier, and the
  // operands would push it out again. With ping-pong x's warp is too busy, so store_biased
  // prefetches it instead.
  __device__ __forceinline__ void prefetch_after_loads(WorkTile tile) const {
    if constexpr (!Config::kIsPingPong) prefetch_residual<kWarpThreads>(tile);
  }

  __device__ __forceinline__ void store(WorkTile tile, typename Config::Accumulators& sums,
                                        int last_slot) const {
    add_bias<Config>(params_.biases[tile.layer], tile, Config::consumer_of(warp_), sums);
    store_biased(tile, sums, last_slot);
  }

 protected:
  __device__ __forceinline__ void store_biased(WorkTile tile, typename Config::Accumulators& sums,
                                               int last_slot) const {
    if constexpr (Config::kIsPingPong) prefetch_residual<kWarpgroupThreads>(tile);
    activate<Config>(params_.activation, tile, sums);
    if (params_.is_fp32) {
      return store_fp32<Config>(params_.output.layers[0], params_.residual, tile,
                                Config::consumer_of(warp_), sums);
    }
    const auto fill = [&](const auto& buffer) {
      if (params_.residual.data != nullptr) {
        buffer.fill_adding(params_.residual, sums);
      } else {
        buffer.fill(sums);
      }
    };
    OutputBuffer<Config, kOutputs>::store(block_, params_.output, &maps_, warp_, tile, last_slot,
                                          fill);
  }

  template <int kThreads>
  __device__ __forceinline__ void prefetch_residual(WorkTile tile) const {
    if (params_.residual.data == nullptr) return;
    constexpr int kSectorBytes = 32;
    const int element_bytes = params_.is_fp32 ? 4 : 2;
    const int thread = thread_index_afresh() % kThreads;
#pragma unroll 1
    for (int token = thread / 4; token < tile.tokens; token += kThreads / 4) {
      const std::int64_t first =
          (tile.first_token + token) * params_.residual.stride + tile.first_feature;
      const char* row = static_cast<const char*>(params_.residual.data) + first * element_bytes;
#pragma unroll 1
      for (int byte = thread % 4 * kSectorBytes; byte < tile.features * element_bytes;
           byte += 4 * kSectorBytes) {
        prefetch_to_l2(row + byte);
      }
    }
    __syncwarp();
  }

  const Block& block_;
  const Params& params_;
  const Maps& maps_;
  int warp_;
};

template <>
struct EpilogueOf<EpilogueKind::kStandard> {
  template <class Config, class Scheduler>
  using Type = StandardEpilogue<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
