// activation(sums + bias) + residual: rounded once to 16 bits, or left in fp32. Of these, siblings
// have only their biases.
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
    prefetch_bias<Config>(params_.biases[tile.layer], tile, warp_ / 4);
  }

  // Prefetches the residual to L2. It arrives while the remaining stages are multiplied. Any
  // earlier, and the operands would push it out again.
  __device__ __forceinline__ void prefetch_after_loads(WorkTile tile) const {
    if (params_.residual.data == nullptr) return;
    constexpr int kSectorBytes = 32;
    const int element_bytes = params_.is_fp32 ? 4 : 2;
    const int lane = thread_index_afresh() % kWarpThreads;
#pragma unroll 1
    for (int token = lane / 4; token < tile.tokens; token += kWarpThreads / 4) {
      const std::int64_t first =
          (tile.first_token + token) * params_.residual.stride + tile.first_feature;
      const char* row = static_cast<const char*>(params_.residual.data) + first * element_bytes;
#pragma unroll 1
      for (int byte = lane % 4 * kSectorBytes; byte < tile.features * element_bytes;
           byte += 4 * kSectorBytes) {
        prefetch_to_l2(row + byte);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store(WorkTile tile, typename Config::Accumulators& sums,
                                        int last_slot) const {
    add_bias<Config>(params_.biases[tile.layer], tile, warp_ / 4, sums);
    activate<Config>(params_.activation, tile, sums);
    if (params_.is_fp32) {
      return store_fp32<Config>(params_.output.layers[0], params_.residual, tile, warp_ / 4, sums);
    }
    const OutputBuffer<Config, kOutputs> output(block_, params_.output, warp_, tile, last_slot);
    if (params_.residual.data != nullptr) {
      output.fill_adding(params_.residual, sums);
    } else {
      output.fill(sums);
    }
    output.write_out(maps_);
  }

 private:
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
