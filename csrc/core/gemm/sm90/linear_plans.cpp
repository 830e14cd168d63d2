#include "torch_ops/core/gemm/sm90/linear_plans.h"

#include <algorithm>

#include "torch_ops/core/gemm/sm90/cost_model.h"
#include "torch_ops/core/gemm/sm90/launch_shape.h"

namespace torch_ops::sm90 {
namespace {

constexpr int kMaxTileSide = 256;

constexpr ClusterShape kClusterShapes[] = {
    {1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {2, 2, 1}, {1, 1, 2}, {2, 1, 2}, {1, 2, 2}, {1, 1, 3},
    {1, 1, 4}, {2, 1, 4}, {1, 2, 3}, {1, 2, 4}, {1, 1, 5}, {1, 1, 6}, {1, 1, 8},
};

// The smallest side that covers `extent` in `tiles` tiles.
int even_side(std::int64_t extent, std::int64_t tiles, int unit) {
  return static_cast<int>(round_up(ceil_div(extent, tiles), unit));
}

// For each number of MMA tiles, visits two numbers of features: that of the whole MMA tiles, and
// the least one that needs no more waves.
template <class Visit>
void for_each_feature_count(const LinearGroup& group, ClusterShape cluster,
                            std::int64_t token_steps, int resident_clusters, Visit visit) {
  const std::int64_t largest_n = group.largest_n();
  const int unit = tile_unit(group).features;
  for (int features = kMmaFeatures; features <= kMaxTileSide; features += kMmaFeatures) {
    if (features - kMmaFeatures >= largest_n) return;
    const std::int64_t cluster_tiles =
        ceil_div(group.row_tiles(features), cluster.along_features()) * token_steps;
    const std::int64_t waves = ceil_div(cluster_tiles, resident_clusters);
    const std::int64_t most_tiles =
        waves * resident_clusters / token_steps * cluster.along_features();
    int trimmed = even_side(group.total_n(), most_tiles, unit);
    while (group.row_tiles(trimmed) > most_tiles) trimmed += unit;  // Each layer has a ragged tile.
    const int whole = std::min(features, even_side(largest_n, cluster.along_features(), unit));
    if (whole > features - kMmaFeatures) visit(whole, waves);
    if (trimmed < whole && trimmed > features - kMmaFeatures) visit(trimmed, waves);
    // Tiny weights are bound by latency, and there fewer, taller tiles can win.
    for (int taller = 2 * trimmed; taller < whole && taller <= 32; taller *= 2) {
      visit(taller, waves);
    }
  }
}

template <class Visit>
void for_each_candidate(const LinearGroup& group, const DeviceDescription& device, Visit visit) {
  const LinearProblem& problem = group.first();
  // Any M divides into tiles of at least half the widest, so some plan is always left.
  const int narrow_below_tokens = std::min(96, widest_tile_tokens(group) / 2);
  const int unit = tile_unit(group).tokens;
  for (const ClusterShape cluster : kClusterShapes) {
    const int resident_clusters = device.resident_clusters[cluster.blocks()];
    if (resident_clusters == 0) continue;
    for (int tokens = unit; tokens <= kMaxTileSide; tokens += unit) {
      const std::int64_t token_steps = ceil_div(problem.m, tokens * cluster.along_tokens);
      const bool narrower_would_do =
          even_side(problem.m, token_steps * cluster.along_tokens, unit) < tokens;
      if (narrower_would_do || (cluster.along_tokens > 1 && tokens >= problem.m)) continue;
      const bool is_narrow = token_steps > 1 && tokens < narrow_below_tokens;
      const auto with_features = [&](int features, std::int64_t waves) {
        // Narrow tiles and split-K only serve to fill a single wave, unless batch invariance asks
        // for the split.
        if (waves > 1 && (is_narrow || (cluster.split_k > 1 && !problem.batch_invariant))) return;
        for (const int stage_k : {64, 128, 256, 512}) {
          if (((waves > 1 && problem.m > kMostDecodeTokens) || problem.keeps_slope) &&
              stage_k <= 128) {
            visit(Sm90Plan{features, tokens, stage_k, cluster, false, /*ping_pong=*/true});
          }
          visit(Sm90Plan{features, tokens, stage_k, cluster, /*half_sm=*/false});
          // Over many waves of wide tiles, a large ring beats a second block on the SM.
          if (waves > 2 && token_steps > 1) continue;
          visit(Sm90Plan{features, tokens, stage_k, cluster, /*half_sm=*/true});
        }
      };
      for_each_feature_count(group, cluster, token_steps, resident_clusters, with_features);
    }
  }
}

// Whether the plan only repeats another candidate, or copies a weight that others read in place.
bool is_redundant(const LinearGroup& group, const Sm90Plan& plan, const LaunchShape& shape) {
  const int stage_k = shape.storage.ring.k_tiles_per_stage * k_tile_depth(operands_of(group));
  if (stage_k <= plan.stage_k / 2) return true;  // K is so short that half the stage holds it.
  const KernelRow& kernel = kKernels[shape.kernel];
  if (kernel.weights.sums_segments) {
    // lay_out has cut such a plan down to one that is a candidate itself.
    return plan.half_sm || plan.ping_pong || plan.rows > kernel.max_features() ||
           plan.tokens > kernel.budget.max_tokens;
  }
  // No kernel that keeps slopes reads a transposed weight.
  return can_read_transposed(group) && !kernel.weights.is_transposed && !kernel.keeps_slopes();
}

}  // namespace

std::vector<RankedPlan> rank_linear_plans(const LinearGroup& group,
                                          const DeviceDescription& device) {
  std::vector<RankedPlan> ranked;
  if (obstacle(group, device) != nullptr) return ranked;
  const CostModel& costs = CostModel::of(operands_of(group));
  for_each_candidate(group, device, [&](const Sm90Plan& plan) {
    LaunchShape shape{};
    if (lay_out(group, device, plan, shape) != nullptr || is_redundant(group, plan, shape)) return;
    ranked.push_back({plan, costs.estimate_us(device, shape)});
  });
  std::ranges::sort(ranked, {}, &RankedPlan::estimate_us);
  return ranked;
}

}  // namespace torch_ops::sm90
