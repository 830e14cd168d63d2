// e4m3 weights times quantized x, on the FP8 tensor cores. The bytes travel as a dense weight's do.
//
// Those tensor cores keep only about 14 bits of a sum. So each k-tile is summed apart and then added
// to the fp32 sums, which is also when the scales of a block are applied.
#pragma once

#include <bit>

#include "gemm/sm90/weights/dense.cuh"
#include "torch_ops/core/gemm/sm90/quantized_x.h"

namespace torch_ops::sm90 {

// Where a k-tile's block scales lie, behind its x.
template <class Config>
struct BlockScales {
  static constexpr int kFeatures = Config::kConsumers * Config::kOutputTiles * kMmaFeatures;

  __device__ __forceinline__ BlockScales(KTile k_tile, const TileGrid& grid)
      : of_tokens{k_tile.x() + grid.tile.tokens * kSwizzleRowBytes} {}

  __device__ __forceinline__ SharedPointer<float> of_features(int weight) const {
    return of_tokens + (Config::kFragments * kFragmentTokens + weight * kFeatures);
  }

  SharedPointer<float> of_tokens;
};

// A thread's sum i has the feature i / 2 % 2 and the token i % 2 of its two in fragment i / 4.
template <int kTokens>
__device__ __forceinline__ void for_each_scaled(float2 features, auto load_token_scales, auto visit) {
#pragma unroll
  for (int fragment = 0; fragment < kTokens / kFragmentTokens; ++fragment) {
    const float2 tokens = load_token_scales(fragment * kFragmentTokens);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      visit(4 * fragment + i, i < 2 ? features.x : features.y, i % 2 == 0 ? tokens.x : tokens.y);
    }
  }
}

// `scale_rows(sums)` is empty if there are block scales.
template <class Config, bool kHasBlocks, class ScaleRows>
struct Float8Multiplier {
  using Accumulators = typename Config::Accumulators;
  static constexpr bool kCompletesStages = true;

  const TileGrid& grid;
  int consumer;
  ScaleRows finish;

  template <int kTokens>
  __device__ __forceinline__ void begin(Accumulators& sums) const {
    clear<Config>(sums);
  }

  template <int kTokens>
  __device__ __forceinline__ void multiply_stage(Accumulators& sums, KTile k_tile, int first,
                                                 int end, auto release_earlier_stage) const {
    int k = first;
#pragma unroll 1
    do {
#pragma unroll
      for (int mma = 0; mma < Config::kMmaTiles; ++mma) multiply<kTokens>(sums[mma], k_tile, mma);
      k_tile.advance();
    } while (++k < end);
    release_earlier_stage(first);
  }

  // While one consumer adds, the tensor cores work for another.
  template <int kTokens>
  __device__ __forceinline__ void multiply(auto& sums, KTile k_tile, int mma) const {
    const int first_feature = Config::first_feature_of(consumer, mma);
    const auto weights =
        k_tile.weight_operand(Config::weight_of(mma)).plus_bytes(first_feature * kSwizzleRowBytes);
    float part[kTokens / 2];
    wgmma::begin_group();
#pragma unroll
    for (int byte = 0; byte < kSwizzleRowBytes; byte += kMmaKBytes) {
      wgmma::multiply<wgmma::Float8, kTokens>(part, weights.plus_bytes(byte),
                                              k_tile.x_operand().plus_bytes(byte),
                                              /*accumulate=*/byte > 0);
    }
    wgmma::commit_group();
    wgmma::wait<0>();
    wgmma::order_reads<kTokens>(part);
    if constexpr (kHasBlocks) {
      const BlockScales<Config> scales(k_tile, grid);
      const auto features = scales.of_features(Config::weight_of(mma)) + first_feature + thread_feature();
      const auto tokens = scales.of_tokens + thread_token();
      for_each_scaled<kTokens>(
          {*features, *(features + 8)},
          [&](int token) { return *(tokens + token).template as<float2>(); },
          [&](int i, float feature, float token) { sums[i] = fmaf(part[i] * feature, token, sums[i]); });
    } else {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[i] += part[i];
    }
  }
};

template <class Config, class Scheduler>
class Float8Weights : public DenseWeights<Config, Scheduler> {
  using Dense = DenseWeights<Config, Scheduler>;
  static constexpr int kWordScales = 2;  // In an element of the scales' tensor maps.

 public:
  struct Params : Dense::Params {
    bool has_blocks;
    int group_shift;  // From a k-tile to its group.
    const float* token_scales;
    const float* row_factors[Dense::kMatrices];
  };
  struct Maps : Dense::Maps {
    CUtensorMap token_scales;
    CUtensorMap group_scales[Dense::kMatrices];
  };

  static void describe(Launch& launch, Params& params, Maps& maps) {
    const Extent tile = launch.shape.grid.tile;
    const WeightFormat format = launch.group.first().weight_format;
    const QuantizedX x(launch.group.first());
    params = {{launch.prefetched_k_tiles(), launch.evicts_weight_first()},
              x.has_blocks,
              std::countr_zero(static_cast<unsigned>(format.group_size / kFloat8TileK)),
              reinterpret_cast<const float*>(launch.free_workspace)};
    if (x.has_blocks) {
      maps.token_scales = map_scales(params.token_scales, x.blocks, x.scale_stride, tile.tokens);
    }
    for (std::size_t i = 0; i < launch.pointers.size(); ++i) {
      const LinearProblem& layer = launch.group.layers()[i];
      const packed::Layout layout{format, layer.n, layer.k};
      const char* data = static_cast<const char*>(launch.pointers[i].weight);
      maps.weights[i] = OperandMaps::of_bytes(data, layer.n, layout.k_tiles() * packed::kTileColumns, tile.features);
      params.row_factors[i] = reinterpret_cast<const float*>(data + layout.rows_offset());
      if (!x.has_blocks) continue;
      maps.group_scales[i] = map_scales(data + layout.groups_offset(), layout.groups(),
                                        layout.strips() * packed::kStripRows, tile.features);
    }
  }

  __device__ __forceinline__ Float8Weights(const Block& block, const Params& params,
                                           const Maps& maps)
      : Dense(block, params, maps), grid_(block.grid), params_(params), maps_(maps) {}

  __device__ __forceinline__ void produce(const Scheduler& scheduler, int warp) const {
    if (warp > 0) return;
    const int scale_count = grid_.tile.tokens + Config::kWeights * grid_.tile.features;
    const int bytes = params_.has_blocks ? scale_count * sizeof(float) : 0;
    Dense::produce_with(scheduler, bytes, [&](WorkTile tile, KTile k_tile, int k, auto copy) {
      if (!params_.has_blocks) return;
      const BlockScales<Config> scales(k_tile, grid_);
      copy(scales.of_tokens.address, maps_.token_scales, int3{tile.first_token / kWordScales, 0, k});
      for (int w = 0; w < Config::kWeights; ++w) {
        copy(scales.of_features(w).address, maps_.group_scales[tile.layer + w],
             int3{tile.first_feature / kWordScales, 0, k >> params_.group_shift});
      }
    });
  }

  __device__ __forceinline__ void with_multiplier(WorkTile tile, int consumer, auto run) const {
    if (params_.has_blocks) {
      const auto leave = [](auto& /*sums*/) {};
      return run(Float8Multiplier<Config, true, decltype(leave)>{grid_, consumer, leave});
    }
    prefetch_row_scales(tile, consumer);
    const auto scale = [&](auto& sums) { scale_rows(tile, consumer, sums); };
    run(Float8Multiplier<Config, false, decltype(scale)>{grid_, consumer, scale});
  }

 private:
  static CUtensorMap map_scales(const void* data, std::int64_t rows, std::int64_t stride, int box) {
    const std::int64_t bytes = stride * std::int64_t{sizeof(float)};
    return runtime::tensor_map(
        data, {{{stride / kWordScales, box / kWordScales}, {1, 1, bytes}, {rows, 1, bytes}}});
  }

  // Of this thread's first feature, if the tile has it. A weight has factors for whole strips.
  __device__ __forceinline__ const float* row_factor(WorkTile tile, int consumer, int mma, int row) const {
    const int feature = Config::first_feature_of(consumer, mma) + thread_feature() + row;
    const float* factors = params_.row_factors[tile.layer + Config::weight_of(mma)];
    return factors + (feature < tile.features ? tile.first_feature + feature : 0);
  }

  __device__ __forceinline__ void prefetch_row_scales(WorkTile tile, int consumer) const {
    if (const int token = 2 * consumer_thread(); token < tile.tokens) {
      prefetch_to_l1(params_.token_scales + tile.first_token + token);
    }
#pragma unroll
    for (int mma = 0; mma < Config::kMmaTiles; ++mma) {
      prefetch_to_l1(row_factor(tile, consumer, mma, consumer_thread() % 2 * 8));
    }
  }

  // Never fused with the epilogue's additions: all kernels must round alike.
  __device__ __forceinline__ void scale_rows(WorkTile tile, int consumer,
                                             typename Config::Accumulators& sums) const {
    const float* tokens = params_.token_scales + tile.first_token + thread_token();
#pragma unroll
    for (int mma = 0; mma < Config::kMmaTiles; ++mma) {
      for_each_scaled<Config::kFragments * kFragmentTokens>(
          {*row_factor(tile, consumer, mma, 0), *row_factor(tile, consumer, mma, 8)},
          [&](int token) {
            return token < tile.tokens ? *reinterpret_cast<const float2*>(tokens + token) : float2{};
          },
          [&](int i, float feature, float token) { sums[mma][i] = __fmul_rn(sums[mma][i] * feature, token); });
    }
  }

  const TileGrid& grid_;
  const Params& params_;
  const Maps& maps_;
};

template <>
struct WeightPathOf<kFloat8Weights> {
  template <class Config, class Scheduler>
  using Type = Float8Weights<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
