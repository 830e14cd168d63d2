#include "torch_ops/core/gemm/planner.h"

#include <algorithm>
#include <cmath>

#include "torch_ops/core/error.h"
#include "torch_ops/core/gemm/cublaslt_float8.h"
#include "torch_ops/core/gemm/sm90/cost_model.h"
#include "torch_ops/core/gemm/sm90/float32_plans.h"
#include "torch_ops/core/gemm/sm90/grouped_plans.h"
#include "torch_ops/core/gemm/sm90/launch_shape.h"

namespace torch_ops {
namespace {

constexpr int kMaxTileSide = 256;
constexpr int kMostDecodeTokens = 128;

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
  const int unit = sm90::tile_unit(group).features;
  for (int features = sm90::kMmaFeatures; features <= kMaxTileSide;
       features += sm90::kMmaFeatures) {
    if (features - sm90::kMmaFeatures >= largest_n) return;
    const std::int64_t cluster_tiles =
        ceil_div(group.row_tiles(features), cluster.along_features()) * token_steps;
    const std::int64_t waves = ceil_div(cluster_tiles, resident_clusters);
    const std::int64_t most_tiles =
        waves * resident_clusters / token_steps * cluster.along_features();
    int trimmed = even_side(group.total_n(), most_tiles, unit);
    while (group.row_tiles(trimmed) > most_tiles) trimmed += unit;  // Each layer has a ragged tile.
    const int whole = std::min(features, even_side(largest_n, cluster.along_features(), unit));
    if (whole > features - sm90::kMmaFeatures) visit(whole, waves);
    if (trimmed < whole && trimmed > features - sm90::kMmaFeatures) visit(trimmed, waves);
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
  const int narrow_below_tokens = std::min(96, sm90::widest_tile_tokens(group) / 2);
  const int unit = sm90::tile_unit(group).tokens;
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
        // Narrow tiles serve to fill one wave. So does splitting K, unless invariance asks for it.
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

// Once the tensor cores are the limit, the two back ends run at the same rate, and what decides is
// whose tiles fit the problem. cuBLASLt has more shapes, so its time stays near the floor. This is
// on the cost model's scale, with the factors that left the fewest losses among random calls.
double cublaslt_estimate_us(const LinearProblem& problem, const DeviceDescription& device) {
  constexpr double kLaunchUs = 2.0;
  constexpr double kTensorSlowness = 1.14;
  constexpr double kDramSlowness = 1.6;
  constexpr double kTransposedFactor = 0.85;  // The model flatters our transposed tiles.
  constexpr double kSecondKernelUs = 4.1;
  constexpr double kActivationUsPerSum = 8.6e-6;
  constexpr double kResidualUsPerSum = 1.6e-6;
  const auto m = static_cast<double>(problem.m);
  const auto n = static_cast<double>(problem.n);
  const auto k = static_cast<double>(problem.k);
  const double tensor_us = 2 * m * n * k / (device.rates.flop_per_sm_us * device.sm_count);
  const double dram_us = 2 * (n * k + m * k + m * n) / device.rates.dram_bytes_per_us;
  double us = kLaunchUs + std::cbrt(std::pow(kTensorSlowness * tensor_us, 3) +
                                    std::pow(kDramSlowness * dram_us, 3));
  // However narrow the product, it takes this long to get through K.
  us = std::max(us, std::min(3.1 + 1e-3 * k, 6.8));
  if (problem.weight.transposed) us *= kTransposedFactor;
  if (problem.activation != Activation::kNone) us += kSecondKernelUs + kActivationUsPerSum * m * n;
  return problem.has_residual() ? us + kResidualUsPerSum * m * n : us;
}

bool is_for_training(const LinearGroup& group) {
  return group.first().keeps_slope || group.is_summed();
}

const char* why_cublaslt_is_faster(const LinearGroup& group, const DeviceDescription& device,
                                   const RankedPlan& best) {
  const LinearProblem& problem = group.first();
  if (problem.batch_invariant || is_for_training(group)) return nullptr;
  if (!problem.weight_format.is_dense()) {
    // It needs the codes untiled first, which only a small weight and a long x repay.
    const bool repays = problem.m >= 8192 && problem.n * problem.k <= 8 << 20 && problem.n >= 1024;
    // A partition may not hold the clusters of any of its FP8 kernels.
    return repays && !device.is_partition && cublaslt::float8_obstacle(group) == nullptr
               ? "cuBLASLt's FP8 kernels are faster for this many tokens"
               : nullptr;
  }
  // As in a weight's gradient, where the copy would be as large as the layer's input.
  if (problem.weight.transposed && problem.x.alignment_bytes < 16) {
    return "the Hopper kernel would have to copy x";
  }
  // Its kernels for odd sizes are slow, and it needs more kernels for a group.
  if (group.layers().size() > 1 || !problem.is_aligned() || problem.out_dtype != problem.dtype) {
    return nullptr;
  }
  if (problem.m > kMostDecodeTokens && best.estimate_us > cublaslt_estimate_us(problem, device)) {
    const bool copies_x = problem.x.transposed && !problem.weight.transposed;
    return copies_x ? "the Hopper kernel would have to copy the transposed x"
                    : "the Hopper kernel's tiles fit this size badly";
  }
  constexpr int kLongK = 32768;
  if (problem.activation == Activation::kNone && problem.k >= kLongK &&
      best.plan.cluster.split_k == kMaxClusterBlocks) {
    return "the Hopper kernel cannot split this K among enough blocks";
  }
  return nullptr;
}

PlanChoice lowest_estimate(const std::vector<RankedPlan>& ranked) {
  require(!ranked.empty(), "no plan of the Hopper kernel fits");
  return {ranked.front().plan, concat("the lowest estimate among ", ranked.size(), " plans")};
}

}  // namespace

std::vector<RankedPlan> rank_sm90_plans(const LinearGroup& group, const DeviceDescription& device) {
  if (group.is_grouped()) return sm90::grouped::rank_plans(group, device);
  if (group.first().dtype == DType::kFloat32) return sm90::float32::rank_plans(group, device);
  std::vector<RankedPlan> ranked;
  if (sm90::obstacle(group, device) != nullptr) return ranked;
  const auto& costs = sm90::CostModel::of(sm90::operands_of(group));
  for_each_candidate(group, device, [&](const Sm90Plan& plan) {
    sm90::LaunchShape shape{};
    if (sm90::lay_out(group, device, plan, shape) != nullptr) return;
    const bool shorter_stage_holds_all =
        shape.storage.ring.k_tiles_per_stage * sm90::k_tile_depth(sm90::operands_of(group)) <=
        plan.stage_k / 2;
    if (shorter_stage_holds_all) return;
    const sm90::KernelRow& kernel = sm90::kKernels[shape.kernel];
    const bool is_cut_down = plan.half_sm || plan.ping_pong || plan.rows > kernel.max_features() ||
                             plan.tokens > kernel.budget.max_tokens;
    if (kernel.weights.sums_segments && is_cut_down) return;
    const bool has_transposed_twin = !kernel.weights.sums_segments && !kernel.keeps_slopes();
    if (has_transposed_twin && sm90::can_read_transposed(group) && !kernel.weights.is_transposed) {
      return;
    }
    ranked.push_back({plan, costs.estimate_us(device, shape)});
  });
  std::ranges::sort(ranked, {}, &RankedPlan::estimate_us);
  return ranked;
}

const char* plan_obstacle(const LinearGroup& group, const DeviceDescription& device,
                          const Plan& plan) {
  const auto* own = std::get_if<Sm90Plan>(&plan);
  if (is_for_training(group) && (own == nullptr || group.first().dtype == DType::kFloat32)) {
    return "only the 16-bit Hopper kernel keeps slopes, or sums several layers";
  }
  if (group.is_grouped() && (own == nullptr || group.first().dtype == DType::kFloat32)) {
    return "only the 16-bit Hopper kernel has plans for a grouped product";
  }
  if (own != nullptr) {
    if (group.first().dtype == DType::kFloat32) return sm90::float32::obstacle(group, device, *own);
    sm90::LaunchShape shape{};
    return sm90::lay_out(group, device, *own, shape);
  }
  const LinearProblem& problem = group.first();
  if (!problem.weight_format.is_dense()) {
    if (const char* why = sm90::obstacle(group, device)) return why;
    if (const char* why = cublaslt::float8_obstacle(group)) return why;
  }
  const bool sums_something = std::min({problem.m, group.largest_n(), problem.k}) > 0;
  return problem.batch_invariant && sums_something ? "cuBLASLt is not batch-invariant" : nullptr;
}

const char* why_always_cublaslt(LayerKind kind, const DeviceDescription& device) {
  if (const char* why = sm90::obstacle(kind.dtype, device)) return why;
  if (kind.has_unaligned_transpose && !kind.batch_invariant) {
    return "the Hopper kernel would have to copy an operand of this transposed layer";
  }
  return nullptr;
}

PlanChoice choose_plan(const LinearGroup& group, const DeviceDescription& device) {
  const LinearProblem& problem = group.first();
  if (group.is_grouped()) {
    const char* why = sm90::obstacle(group, device);
    require(why == nullptr, "this grouped product needs launch_portable_grouped: ", why);
    return lowest_estimate(rank_sm90_plans(group, device));
  }
  if (const auto plan = sm90::float32::plan_that_beats_cublaslt(group, device)) {
    return {*plan, "float32 with few rows"};
  }
  if (problem.dtype == DType::kFloat32 && problem.weight_format.is_dense() &&
      device.sm90_obstacle.empty() && !problem.batch_invariant) {
    return {CublasLtPlan{}, "the float32 kernel would be slower, or does not take this call"};
  }
  // Over this many tokens a copy repays, since cuBLASLt's kernels for odd sizes are so slow. They
  // are slower yet with the fp32 sums that an epilogue needs.
  const bool is_plain =
      !problem.has_bias() && !problem.has_residual() && problem.activation == Activation::kNone;
  const int least_tokens_for_copy = is_plain ? 256 : 32;
  const bool copies_weight = group.has_transposed_weight() && !sm90::can_read_transposed(group) &&
                             problem.m < least_tokens_for_copy && !problem.keeps_slope;
  const char* why =
      why_always_cublaslt({problem.dtype, copies_weight, problem.batch_invariant}, device);
  if (why == nullptr) why = sm90::obstacle(group, device);
  const auto ranked = why == nullptr ? rank_sm90_plans(group, device) : std::vector<RankedPlan>();
  if (ranked.empty()) {
    const int segments = sm90::segments_of(problem);
    require(why != nullptr || device.resident_clusters[segments] > 0,
            "batch_invariant=True splits this packed layer's K among ", segments,
            " blocks, but this stream's SMs cannot hold such a cluster");
    if (why == nullptr) why = "no plan of the Hopper kernel fits";
    require(problem.weight_format.is_dense(), "no kernel takes this weight format: ", why);
    require(!is_for_training(group), "slopes and summed layers need the Hopper kernel, but ", why);
    require(plan_obstacle(group, device, CublasLtPlan{}) == nullptr,
            "batch_invariant=True needs the Hopper kernel, but ", why);
    return {CublasLtPlan{}, why};
  }
  if (const char* faster = why_cublaslt_is_faster(group, device, ranked.front())) {
    return {CublasLtPlan{}, faster};
  }
  return lowest_estimate(ranked);
}

}  // namespace torch_ops
