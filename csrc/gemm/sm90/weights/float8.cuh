// e4m3 weights times quantized x, on the FP8 tensor cores, which read the codes as they lie.
//
// Those tensor cores keep only about 14 bits of a sum. So each k-tile is summed apart and then
// added to the fp32 sums, which is also when the scales of a block are applied.
#pragma once

#include "gemm/sm90/weights/packed_loader.cuh"
#include "torch_ops/core/gemm/sm90/quantized_x.h"

namespace torch_ops::sm90 {

// Calls visit(i, its feature's scale, its token's scale) for a thread's sums of one MMA tile.
template <int kTokens>
__device__ __forceinline__ void for_each_scaled(float2 features, auto load_two_tokens, auto visit) {
#pragma unroll
  for (int fragment = 0; fragment < kTokens / kFragmentTokens; ++fragment) {
    const float2 tokens = load_two_tokens(fragment * kFragmentTokens);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      visit(4 * fragment + i, i < 2 ? features.x : features.y, i % 2 == 0 ? tokens.x : tokens.y);
    }
  }
}

template <class Config, bool kHasBlocks, class Finish>
struct Float8Multiplier {
  using Codes = wgmma::SwizzledOperand<packed::kTileColumns>;

  const PackedStage& layout;
  const Block& block;
  int consumer;
  Finish finish;

  // While one consumer adds, the tensor cores work for another.
  template <int kTokens>
  __device__ __forceinline__ void multiply_stage(typename Config::Accumulators& sums, KTile k_tile,
                                                 int first, int end) const {
    const SharedAddress stage = k_tile.start();
    Codes codes(stage);
    int k = first;
#pragma unroll 1
    do {
#pragma unroll
      for (int mma = 0; mma < Config::kMmaTiles; ++mma) {
        float part[kTokens / 2];
        multiply<kTokens>(part, codes, k_tile, mma);
        if constexpr (kHasBlocks) {
          add_scaled<kTokens>(sums[mma], part, stage, first, k, mma);
        } else {
#pragma unroll
          for (int i = 0; i < kTokens / 2; ++i) sums[mma][i] += part[i];
        }
      }
      k_tile.advance();
      codes = codes.plus_bytes(2 * layout.code_tile_bytes);
    } while (++k < end);
  }

  template <int kTokens>
  __device__ __forceinline__ void multiply(auto& part, Codes codes, KTile k_tile, int mma) const {
    codes = codes.plus_bytes(layout.codes_of(Config::weight_of(mma)) +
                             Config::first_feature_of(consumer, mma) * packed::kTileColumns);
    wgmma::begin_group();
#pragma unroll
    for (int byte = 0; byte < kSwizzleRowBytes; byte += kMmaKBytes) {
      const Codes tile =
          byte < packed::kTileColumns ? codes : codes.plus_bytes(layout.code_tile_bytes);
      wgmma::multiply<wgmma::Float8, kTokens>(part, tile.plus_bytes(byte % packed::kTileColumns),
                                              k_tile.start_operand().plus_bytes(byte),
                                              /*accumulate=*/byte > 0);
    }
    wgmma::commit_group();
    wgmma::wait<0>();
    wgmma::order_reads<kTokens>(part);
  }

  // The stage holds the block's k-tiles from `first` on.
  template <int kTokens>
  __device__ __forceinline__ void add_scaled(auto& sums, const auto& part, SharedAddress stage,
                                             int first, int k, int mma) const {
    const int before = block.k_range.first;
    const SharedPointer<float> group{stage + layout.groups_of(Config::weight_of(mma)) +
                                     layout.group_offset(before + k) -
                                     layout.group_offset(before + first)};
    const auto features = group + (Config::first_feature_of(consumer, mma) + thread_feature());
    const auto tokens = SharedPointer<float>{stage + layout.codes_of(Config::kWeights)} +
                        ((k - first) * block.grid.tile.tokens + thread_token());
    for_each_scaled<kTokens>(
        {*features, *(features + 8)},
        [&](int token) { return *(tokens + token).template as<float2>(); },
        [&](int i, float feature, float token) {
          sums[i] = fmaf(part[i] * feature, token, sums[i]);
        });
  }
};

template <class Config, class Scheduler>
class Float8Weights : public PackedLoader<Config, Scheduler> {
  using Loader = PackedLoader<Config, Scheduler>;

 public:
  struct Params : Loader::Params {
    const float* token_scales;
  };
  struct Maps : Loader::Maps {
    CUtensorMap token_scales;
  };

  static void describe(Launch& launch, Params& params, Maps& maps) {
    Loader::describe(launch, params, maps);
    params.token_scales = reinterpret_cast<const float*>(launch.free_workspace);
    if (const QuantizedX x(launch.group.first()); x.has_blocks) {
      maps.token_scales =
          Loader::map_rows(params.token_scales, x.blocks, x.scale_stride * sizeof(float),
                           launch.shape.storage.ring.k_tiles_per_stage,
                           launch.shape.grid.tile.tokens * sizeof(float));
    }
  }

  __device__ __forceinline__ Float8Weights(const Block& block, const Params& params,
                                           const Maps& maps)
      : Loader(block, params, maps), params_(params), maps_(maps) {}

  __device__ __forceinline__ void produce(const Scheduler& scheduler, int warp) const {
    if (warp > 0) return;
    const int bytes = params_.stage.token_scales_bytes;
    this->fill_stages(scheduler, bytes, [&](WorkTile tile, SharedAddress stage, int k, auto copy) {
      if (bytes == 0) return;
      const int word = tile.first_token / static_cast<int>(Loader::kWordBytes / sizeof(float));
      copy(stage + params_.stage.codes_of(Config::kWeights), maps_.token_scales, int3{word, 0, k});
    });
  }

  __device__ __forceinline__ void with_multiplier(WorkTile tile, int consumer, auto run) const {
    if (params_.format.has_groups()) {
      const auto leave = [](auto& /*sums*/) {};
      return run(Float8Multiplier<Config, true, decltype(leave)>{params_.stage, this->block_,
                                                                 consumer, leave});
    }
    prefetch_row_scales(tile, consumer);
    const auto scale = [&](auto& sums) { scale_rows(tile, consumer, sums); };
    run(Float8Multiplier<Config, false, decltype(scale)>{params_.stage, this->block_, consumer,
                                                         scale});
  }

 private:
  // The row factor of this thread's first feature. That of its second is 8 further.
  __device__ __forceinline__ const float* row_factor(WorkTile tile, int consumer, int mma) const {
    return this->own_strip(tile, consumer, mma).template row_values<float>() + warp_lane() / 4;
  }

  __device__ __forceinline__ void prefetch_row_scales(WorkTile tile, int consumer) const {
    if (const int token = 2 * warpgroup_thread(); token < tile.tokens) {
      prefetch_to_l1(params_.token_scales + tile.first_token + token);
    }
#pragma unroll
    for (int mma = 0; mma < Config::kMmaTiles; ++mma) {
      prefetch_to_l1(row_factor(tile, consumer, mma) + warpgroup_thread() % 2 * 8);
    }
  }

  // Never fused with the epilogue's additions: all kernels must round alike.
  __device__ __forceinline__ void scale_rows(WorkTile tile, int consumer,
                                             typename Config::Accumulators& sums) const {
    const float* tokens = params_.token_scales + tile.first_token + thread_token();
#pragma unroll
    for (int mma = 0; mma < Config::kMmaTiles; ++mma) {
      const float* factors = row_factor(tile, consumer, mma);
      for_each_scaled<Config::kFragments * kFragmentTokens>(
          {factors[0], factors[8]},
          [&](int token) {
            return token < tile.tokens ? *reinterpret_cast<const float2*>(tokens + token)
                                       : float2{};
          },
          [&](int i, float feature, float token) {
            sums[mma][i] = __fmul_rn(sums[mma][i] * feature, token);
          });
    }
  }

  const Params& params_;
  const Maps& maps_;
};

template <>
struct WeightPathOf<kFloat8Weights> {
  template <class Config, class Scheduler>
  using Type = Float8Weights<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
