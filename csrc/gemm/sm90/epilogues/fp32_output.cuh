// An fp32 output, straight from the registers. It needs no transposition: a warp's eight features
// of a token already fill a 32-byte sector.
#pragma once

#include "gemm/sm90/epilogues/elementwise.cuh"
#include "gemm/sm90/epilogues/outputs.cuh"

namespace torch_ops::sm90 {

__device__ __forceinline__ void store_fp32_pair(const GlobalMatrix<void>& out,
                                                const GlobalMatrix<const void>& residual,
                                                WorkTile mma_tile, int first_token,
                                                float (&values)[kPairSums]) {
  const int feature = thread_feature();
  const int token = first_token + thread_token();
  const auto for_each_value = [&](auto* matrix, std::int64_t stride, auto visit) {
    matrix += (mma_tile.first_token + token) * stride + (mma_tile.first_feature + feature);
#pragma unroll
    for (int i = 0; i < kPairSums; ++i) {
      const int down = i / 4 * kFragmentTokens + i % 2;
      const int along = i / 2 % 2 * 8;
      if (token + down < mma_tile.tokens && feature + along < mma_tile.features) {
        visit(values[i], matrix[down * stride + along]);
      }
    }
  };
  if (residual.data != nullptr) {
    for_each_value(static_cast<const float*>(residual.data), residual.stride,
                   [](float& value, const float& addend) { value = __fadd_rn(value, addend); });
  }
  for_each_value(static_cast<float*>(out.data), out.stride,
                 [](float value, float& stored) { stored = value; });
}

// A loop, since the addresses and bounds of every pair would be much of the kernel's code.
template <class Config>
__device__ __forceinline__ void store_fp32(const GlobalMatrix<void>& out,
                                           const GlobalMatrix<const void>& residual, WorkTile tile,
                                           int consumer,
                                           const typename Config::Accumulators& sums) {
#pragma unroll 1
  for (int index = 0; index < ceil_div(tile.tokens, kPairTokens) * Config::kOutputTiles; ++index) {
    float values[kPairSums];
    pick_pair<Config>(sums, index, values);
    store_fp32_pair(out, residual,
                    Config::mma_tile_of(tile, consumer, index % Config::kOutputTiles),
                    index / Config::kOutputTiles * kPairTokens, values);
  }
}

}  // namespace torch_ops::sm90
