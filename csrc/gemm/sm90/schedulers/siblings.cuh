// Layers that read the same x, such as Q, K and V. Each only adds tiles to the grid.
#pragma once

#include "gemm/sm90/schedulers/persistent.cuh"

namespace torch_ops::sm90 {

struct Siblings : LayerBoundaries {
  static constexpr int kMost = kMaxLayers;
  static constexpr int kMostTerms = 1;

  static Siblings of(const Launch& launch) { return {launch.shape.layers}; }
};

template <>
struct SchedulerOf<SchedulerKind::kSiblings> {
  using Type = PersistentScheduler<Siblings>;
};

}  // namespace torch_ops::sm90
