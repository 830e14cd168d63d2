// The loop over a grid that the host knows. Cluster c of C takes cluster tiles c, c + C, and so on.
#pragma once

#include "gemm/sm90/parts.cuh"

namespace torch_ops::sm90 {

// `Layers` is the Params: it finds the layer of a tile of the grid, and the term of a k-tile.
template <class Layers>
class PersistentScheduler {
 public:
  using Params = Layers;
  static constexpr int kOutputs = Layers::kMost;
  static constexpr int kTerms = Layers::kMostTerms;

  static Params describe(const Launch& launch) { return Layers::of(launch); }

  __device__ __forceinline__ PersistentScheduler(const Block& block, const Layers& layers)
      : block_(block), layers_(layers), first_tile_(tile(cluster::index())) {}

  __device__ __forceinline__ WorkTile first_tile() const { return first_tile_; }

  __device__ __forceinline__ Term term_at(int k) const {
    if constexpr (kTerms > 1) return layers_.term_at(k);
    return {0, k};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit) const {
    const int count = block_.grid.cluster_tile_count();
    WorkTile current = first_tile_;
    for (int next = cluster::index() + cluster::count();; next += cluster::count()) {
      visit(current, /*is_last=*/next >= count);
      if (next >= count) return;
      current = tile(next);
    }
  }

 private:
  __device__ __forceinline__ WorkTile tile(int index) const {
    return layers_.locate(block_.grid.work_tile(index, block_.coord()), block_.grid);
  }

  const Block& block_;
  const Layers& layers_;
  // Found once, in code that all warps share: fetching code is much of a short kernel's time.
  WorkTile first_tile_;
};

}  // namespace torch_ops::sm90
