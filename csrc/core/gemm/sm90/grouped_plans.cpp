#include "torch_ops/core/gemm/sm90/grouped_plans.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "torch_ops/core/gemm/sm90/launch_shape.h"

namespace torch_ops::sm90::grouped {
namespace {

// The groups that are likely to have rows, if each row chooses its group at random.
struct Groups {
  double count;
  double mean_rows;

  static Groups of(const LinearGroup& group) {
    const auto rows = static_cast<double>(group.first().m);
    const double all = group.stack().groups;
    const double count = std::min(rows, std::ceil(all * (1 - std::pow(1 - 1 / all, rows))));
    return {count, rows / count};
  }

  // The expected number of tiles along the tokens, over all groups. A group's size is about
  // normally distributed, so this averages over eight quantiles.
  [[nodiscard]] double steps(int rows_each) const {
    constexpr std::array kDeviations{-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53};
    double sum = 0;
    for (const double deviation : kDeviations) {
      sum += std::ceil(std::max(1.0, mean_rows + deviation * std::sqrt(mean_rows - 1)) / rows_each);
    }
    return count * sum / kDeviations.size();
  }
};

// The largest tile that is worth trying, which follows from the mean group. Room for more tokens
// than that costs little, and a group that overflows its tile reads its weights twice. The limits
// are where the fastest kind changed on an H100, over four models' layers.
Sm90Plan kind_of_plan(const LinearGroup& group, double mean_rows) {
  const int weights = group.is_gated() ? 2 : 1;
  const int narrow = 128 / weights;
  const int wide = 256 / weights;
  const ClusterShape alone{1, 1, 1};
  if (operands_of(group) == Operands::kDecoded) {
    // Two blocks on an SM hide each other's epilogues, and decode with twice the warps.
    if (mean_rows <= 24) return {narrow, mean_rows <= 16 ? 32 : 48, 256, alone, /*half_sm=*/true};
    if (mean_rows <= 48) return {wide, mean_rows <= 36 ? 48 : 64, 256, alone};
    const bool is_long = group.first().k >= 8192;
    return {wide, 144, is_long ? 256 : 128, {1, is_long && mean_rows > 512 ? 2 : 1, 1}};
  }
  if (mean_rows <= (group.is_gated() ? 36 : 8)) return {narrow, 64, 256, alone};
  if (group.is_gated()) return {wide, mean_rows <= 128 ? 96 : 192, 64, {1, 2, 1}};
  if (mean_rows > 256 || group.has_transposed_weight()) {
    return {wide, group.has_transposed_weight() ? 128 : 144, 64, alone};
  }
  return {narrow, mean_rows <= 96 ? 128 : 192, 128, alone, /*half_sm=*/false, /*ping_pong=*/true};
}

// A rough estimate, which only has to tell how evenly the plans of one kind load the SMs.
double estimate_us(const DeviceDescription& device, const Groups& groups,
                   const LaunchShape& shape) {
  constexpr double kSmBytesPerUs = 45e3;       // What one SM can pull.
  constexpr double kTensorUsPerToken = 14e-4;  // These two are for one MMA tile and k-tile.
  constexpr double kDecodingUs = 0.06;
  constexpr double kTileUs = 0.7;
  constexpr double kSplitUs = 1.5;
  constexpr double kTailShare = 0.1;  // Of the last tile, during which DRAM is not kept busy.
  const TileGrid& grid = shape.grid;
  const KernelRow& kernel = kKernels[shape.kernel];
  const double steps = groups.steps(grid.tile.tokens * grid.cluster.along_tokens);
  const double tokens = grid.problem.tokens / (steps * grid.cluster.along_tokens);
  const double feature_bytes = kernel.weights_per_tile() * shape.feature_bytes;
  const double loading_us =
      (grid.tile.features * feature_bytes + tokens * kSwizzleRowBytes) / kSmBytesPerUs;
  const double multiplying_us =
      kernel.budget.consumers * kernel.budget.mma_tiles *
      (tokens * kTensorUsPerToken + (shape.format.is_dense() ? 0 : kDecodingUs));
  const double tile_us =
      ceil_div(grid.k_tiles, grid.cluster.split_k) * std::max(loading_us, multiplying_us) +
      kTileUs + (grid.cluster.split_k > 1 ? kSplitUs : 0);
  const double waves =
      steps * grid.cluster_tiles.features / device.resident_clusters[grid.cluster.blocks()];
  // Beyond one wave the routing decides how full the last one is.
  const double rounds = waves <= 1 ? 1 : (std::ceil(waves) + waves + 0.5) / 2;
  const double dram_us = groups.count * grid.problem.features * feature_bytes * grid.k_tiles /
                         device.rates.dram_bytes_per_us;
  return std::max(rounds * tile_us, dram_us) + kTailShare * tile_us + waves * kTileUs / 2;
}

// Halves the plan's stage until enough stages fit. Returns whether the plan can run.
bool lay_out_with_best_stage(const LinearGroup& group, const DeviceDescription& device,
                             Sm90Plan& plan, LaunchShape& shape) {
  for (;; plan.stage_k /= 2) {
    const bool fits = lay_out(group, device, plan, shape) == nullptr;
    if (plan.stage_k == kTileK) return fits;
    if (!fits) continue;
    const RingLayout& ring = shape.storage.ring;
    const bool holds_all =
        ring.stages * ring.k_tiles_per_stage * plan.cluster.split_k >= shape.grid.k_tiles;
    if (holds_all || ring.stages >= (shape.format.is_dense() ? 3 : 2)) return true;
  }
}

}  // namespace

std::vector<RankedPlan> rank_plans(const LinearGroup& group, const DeviceDescription& device) {
  std::vector<RankedPlan> ranked;
  if (obstacle(group, device) != nullptr) return ranked;
  const Groups groups = Groups::of(group);
  Sm90Plan kind = kind_of_plan(group, groups.mean_rows);
  if (device.resident_clusters[kind.cluster.blocks()] == 0) kind.cluster = {1, 1, 1};
  // A block of a split takes one tile only, so splits just serve to fill the first waves.
  const double waves = groups.steps(kind.tokens) *
                       static_cast<double>(ceil_div(group.first().n, kind.rows)) / device.sm_count;
  // The last product of a short layer leaves room for the next kernel to start.
  kind.half_sm |= waves <= 1 && groups.mean_rows <= 8 && !group.is_gated();
  const int most_split_k = 1 << (int{waves <= 1.25} + int{waves <= 0.25});
  const int unit = std::max(tile_unit(group).features, packed::kStripRows);
  for (int features = kind.rows; 4 * features >= 3 * kind.rows; features -= unit) {
    for (int split_k = 1; split_k <= most_split_k; split_k *= 2) {
      Sm90Plan plan = kind;
      plan.rows = features;
      plan.cluster.split_k = split_k;
      LaunchShape shape{};
      if (lay_out_with_best_stage(group, device, plan, shape)) {
        ranked.push_back({plan, estimate_us(device, groups, shape)});
      }
    }
  }
  // Among equals, the widest tile and then the fewest splits.
  std::ranges::sort(ranked, {}, [](const RankedPlan& each) {
    return std::tuple(each.estimate_us, -each.plan.rows, each.plan.cluster.split_k);
  });
  return ranked;
}

}  // namespace torch_ops::sm90::grouped
