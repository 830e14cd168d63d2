// The gated epilogue of a grouped product, whose matrices hold gate and up rows together and may
// have biases. Config::weight_rows says which rows a consumer's two MMA tiles are.
#pragma once

#include "gemm/sm90/epilogues/output_buffer.cuh"

namespace torch_ops::sm90 {

template <class Config, class Scheduler>
class StackedGateEpilogue {
  using Element = typename Config::Element;
  using Accumulators = typename Config::Accumulators;
  static_assert(Config::kWeights == 2 && Config::kOutputTiles == 1);

 public:
  struct Params {
    const Element* bias;
    std::int64_t bias_stride;
    Activation activation;
    float limit;
    OutputParams<1> output;
  };
  using Maps = OutputMaps<1>;

  static void describe(const Launch& launch, Params& params, Maps& maps) {
    const WeightStack& stack = launch.group.stack();
    params = {static_cast<const Element*>(launch.pointers.front().bias), stack.bias_stride,
              launch.group.first().activation, stack.gate_limit};
    describe_outputs(launch, params.output, maps);
  }

  __device__ __forceinline__ StackedGateEpilogue(const Block& block, const Params& params,
                                                 const Maps& maps, int warp)
      : block_(block), params_(params), maps_(maps), warp_(warp) {}

  __device__ __forceinline__ void prefetch_before_mainloop(WorkTile tile) const {
    for (int w = 0; w < 2; ++w) prefetch_bias<Config>(bias(tile), rows(tile, w), consumer());
  }

  __device__ __forceinline__ void store(WorkTile tile, Accumulators& sums, int last_slot) const {
    add_bias<Config, 0>(bias(tile), rows(tile, 0), consumer(), sums);
    add_bias<Config, 1>(bias(tile), rows(tile, 1), consumer(), sums);
    if (block_.grid.interleaves_gate) return store_interleaved(tile, sums);
    gate([&](auto visit) {
      for_each_pair<Config>(tile, [&](int /*mma*/, int /*token*/, int first) {
#pragma unroll
        for (int i = first; i < first + kPairSums; ++i) visit(sums[0][i], sums[1][i]);
      });
    });
    OutputBuffer<Config, 1>::store(block_, params_.output, &maps_, warp_, tile, last_slot,
                                   [&](const auto& buffer) { buffer.fill(sums); });
  }

 private:
  // for_each(visit) calls visit(gate, up), and the result replaces the gate.
  __device__ __forceinline__ void gate(auto for_each) const {
    if (const float limit = params_.limit; limit > 0) {
      return for_each([&](float& gate, float up) {
        constexpr float kSteepness = kMinusLog2E * static_cast<float>(kClampedGateSteepness);
        gate = gate > limit ? limit : gate;  // Unlike fminf, these keep a NaN.
        up = fabsf(up) > limit ? copysignf(limit, up) : up;
        gate = sigmoid_gated(gate, kSteepness * gate) * (up + 1);
      });
    }
    with_activation(params_.activation, [&](auto function) {
      for_each([&](float& gate, float /*up*/) { gate = function(gate); });
    });
    for_each([](float& gate, float up) { gate *= up; });
  }

  // With interleaved rows, a lane holds only gates or only ups, and the lane 4 away holds their
  // partners. The two swap, so that one has both sums of the first MMA tile, and the other those of
  // the second. stmatrix cannot undo the order that this leaves, so the outputs go straight to
  // memory.
  __device__ __forceinline__ void store_interleaved(WorkTile tile, const Accumulators& sums) const {
    const GlobalMatrix<void>& out = params_.output.layers[0];
    const int row = Config::first_feature_of(consumer(), 0) + thread_feature();
    const bool is_up = row % 2 == 1;
    Element* features = static_cast<Element*>(out.data) + tile.first_feature +
                        (row + (is_up ? tile.features : 0)) / 2;
#pragma unroll 1
    for (int pair = 0; pair * kPairTokens < tile.tokens; ++pair) {
      float gates[kPairSums];
      float ups[kPairSums];
      pick_pair<Config, 0>(sums, pair, gates);
      pick_pair<Config, 1>(sums, pair, ups);
#pragma unroll
      for (int i = 0; i < kPairSums; ++i) {
        const float received = __shfl_xor_sync(kAllLanes, is_up ? gates[i] : ups[i], 4);
        gates[i] = is_up ? received : gates[i];
        ups[i] = is_up ? ups[i] : received;
      }
      gate([&](auto visit) {
#pragma unroll
        for (int i = 0; i < kPairSums; ++i) visit(gates[i], ups[i]);
      });
#pragma unroll
      for (int i = 0; i < kPairSums; ++i) {
        const int token = pair * kPairTokens + thread_token() + i / 4 * kFragmentTokens + i % 2;
        const int further = i / 2 % 2 * 8;
        if (token < tile.tokens && row + further < tile.features) {
          features[(tile.first_token + token) * out.stride + further / 2] = Element(gates[i]);
        }
      }
    }
  }

  __device__ __forceinline__ WorkTile rows(WorkTile tile, int weight) const {
    return Config::weight_rows(block_.grid, tile, weight);
  }
  __device__ __forceinline__ const Element* bias(WorkTile tile) const {
    return params_.bias + tile.group * params_.bias_stride;
  }
  __device__ __forceinline__ int consumer() const { return Config::consumer_of(warp_); }

  const Block& block_;
  const Params& params_;
  const Maps& maps_;
  int warp_;
};

template <>
struct EpilogueOf<EpilogueKind::kStackedGate> {
  template <class Config, class Scheduler>
  using Type = StackedGateEpilogue<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
