// All tiles belong to one output.
#pragma once

#include "gemm/sm90/schedulers/persistent.cuh"

namespace torch_ops::sm90 {

struct OneLayer {
  static constexpr int kMost = 1;
  static constexpr int kMostTerms = 1;

  static OneLayer of(const Launch& /*launch*/) { return {}; }

  __device__ __forceinline__ WorkTile locate(WorkTile tile, const TileGrid& /*grid*/) const {
    return tile;
  }
};

template <>
struct SchedulerOf<SchedulerKind::kOneLayer> {
  using Type = PersistentScheduler<OneLayer>;
};

}  // namespace torch_ops::sm90
