// 16-bit weights that lie as [K, N], read in place: wgmma transposes them as it reads. The products
// and their order are the dense path's, and so are the bits.
//
//   A k-tile of one MMA tile, as TMA swizzles it:
//
//     row-major            transposed
//        64 of K              64 features
//      +--+--+--+--+        +-----------+
//   64 | 0| 1| 2| 3|     64 |-----0-----|   The numbers are the four
//      |  |  |  |  |     of |-----1-----|   wgmma that read it.
//      |  |  |  |  |      K |-----2-----|
//      +--+--+--+--+        +-----3-----+
#pragma once

#include "gemm/sm90/weights/dense.cuh"

namespace torch_ops::sm90 {

// A box is one MMA tile wide, so a tile's features come in whole ones. TMA gives zeros beyond N.
struct ColumnMajor {
  using Maps = CUtensorMap;

  static Maps map(Launch& launch, const void* weight, const LinearProblem& layer) {
    const std::int64_t rows = launch.group.weight_rows(layer);
    return runtime::tensor_map(launch.stacked({weight, layer.k, rows, 2 * layer.weight.stride}),
                               {kTileK, kMmaFeatures});
  }
  static __device__ __forceinline__ const CUtensorMap& choose(const Maps& map, bool /*is_edge*/) {
    return map;
  }

  static __device__ __forceinline__ int loaded_features(WorkTile tile) {
    return round_up(tile.features, kMmaFeatures);
  }

  static __device__ __forceinline__ void for_each_box(WorkTile tile, int k, auto visit) {
#pragma unroll 1
    for (int feature = 0; feature < tile.features; feature += kMmaFeatures) {
      visit(feature * kSwizzleRowBytes, tile.first_feature + feature, k * kTileK);
    }
  }

  static __device__ __forceinline__ auto operand(wgmma::Descriptor mma_tile, int step) {
    constexpr int kStepRows = kMmaKBytes / 2;
    return wgmma::Transposed{mma_tile.plus_bytes(step * kStepRows * kSwizzleRowBytes)};
  }
};

template <>
struct WeightPathOf<kTransposedWeights> {
  template <class Config, class Scheduler>
  using Type = DenseWeights<Config, Scheduler, ColumnMajor>;
};

// As in a weight's gradient.
template <>
struct WeightPathOf<kBothTransposed> {
  template <class Config, class Scheduler>
  using Type = DenseWeights<Config, Scheduler, ColumnMajor, ColumnMajor>;
};

}  // namespace torch_ops::sm90
