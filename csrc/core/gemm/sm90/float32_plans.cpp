#include "torch_ops/core/gemm/sm90/float32_plans.h"

#include <algorithm>
#include <cmath>

#include "torch_ops/core/arithmetic.h"

namespace torch_ops::sm90::float32 {
namespace {

constexpr std::int64_t kMostTokens = 1024;
constexpr std::int64_t kMostExtent = 1 << 24;  // Keeps the grid and all indices within 32 bits.

constexpr Sm90Plan plan_with(int warps) {
  return {kTileRows, kTileTokens, warps * kWarpK, {1, 1, 1}, /*half_sm=*/true};
}

double dram_us(std::int64_t rows, std::int64_t k, const DeviceDescription& device) {
  return static_cast<double>(rows * k) * sizeof(float) / device.rates.dram_bytes_per_us;
}

// Both estimates were fitted on an H100, to 634 layers of random sizes. A launch is bound by the
// latency of its steps, by the SMs' rate or by DRAM.
double estimate_us(const LinearProblem& layer, std::int64_t rows, int warps,
                   const DeviceDescription& device) {
  constexpr double kLaunchUs = 1.32;
  constexpr double kStepLatencyUs = 0.59;
  constexpr double kEndLatencyUs = 0.32;
  constexpr double kStepSmUs = 0.116;  // For each warp.
  constexpr double kEndSmUs = 0.069;
  constexpr double kDramSlowness = 1.19;
  constexpr int kWarpsPerSm = 12;
  const auto blocks =
      static_cast<double>(ceil_div(layer.m, kTileTokens) * ceil_div(rows, kTileRows));
  const auto steps = static_cast<double>(ceil_div(layer.k, warps * kWarpK));
  const int resident_blocks = device.sm_count * (kWarpsPerSm / warps);
  const double latency_us =
      std::ceil(blocks / resident_blocks) * (steps * kStepLatencyUs + kEndLatencyUs);
  const double sm_us = blocks * warps / device.sm_count * (steps * kStepSmUs + kEndSmUs);
  return kLaunchUs + std::cbrt(std::pow(latency_us, 3) + std::pow(sm_us, 3) +
                               std::pow(kDramSlowness * dram_us(rows, layer.k, device), 3));
}

// cuBLASLt has a good kernel for a single row, and otherwise multiplies 32 at a time.
double cublaslt_us(const LinearProblem& layer, const DeviceDescription& device) {
  const bool is_underfilled = layer.m <= 16 && layer.k < 8192;
  const double products_per_sm_us = (is_underfilled ? 12e6 : 16e6) / 132;
  const double launch_us = layer.m == 1 || layer.k < kWarpK ? 2.5 : 4;
  if (layer.m == 1) return launch_us + 1.1 * dram_us(layer.n, layer.k, device);
  const double products =
      static_cast<double>(round_up(layer.m, 32) * layer.n) * static_cast<double>(layer.k);
  return launch_us + products / (products_per_sm_us * device.sm_count);
}

}  // namespace

const char* obstacle(const LinearGroup& group, const DeviceDescription& device,
                     const Sm90Plan& plan) {
  const LinearProblem& first = group.first();
  if (!device.sm90_obstacle.empty()) return device.sm90_obstacle.c_str();
  const int warps = plan.stage_k / kWarpK;
  if (warps < 1 || warps > kMostWarps || plan != plan_with(warps) ||
      !first.weight_format.is_dense()) {
    return "the Hopper kernel takes float16 and bfloat16 only, and float32 has plans of its own";
  }
  if (first.batch_invariant) return "the float32 kernel is not batch-invariant";
  for (const LinearProblem& layer : group.layers()) {
    if (std::min({layer.m, layer.n, layer.k}) == 0) return "there is nothing to multiply";
    if (layer.m > kMostTokens ||
        std::max({layer.n, layer.k, layer.x.stride, layer.weight.stride, layer.residual.stride,
                  layer.out.stride}) > kMostExtent) {
      return "the float32 kernel takes M up to 1024, and N, K and strides up to 2^24";
    }
    if (layer.k % 4 != 0 || !layer.x.has_aligned_rows() || !layer.weight.has_aligned_rows()) {
      return "the float32 kernel needs K in fours, and rows on 16-byte boundaries";
    }
  }
  return nullptr;
}

std::vector<RankedPlan> rank_plans(const LinearGroup& group, const DeviceDescription& device) {
  std::vector<RankedPlan> ranked;
  for (int warps = 1; warps <= kMostWarps; warps *= 2) {
    if (obstacle(group, device, plan_with(warps)) != nullptr) continue;
    double us = 0;
    for (const LinearProblem& layer : group.outputs()) {
      us += estimate_us(layer, group.is_gated() ? 2 * layer.n : layer.n, warps, device);
    }
    ranked.push_back({plan_with(warps), us});
  }
  std::ranges::sort(ranked, {}, &RankedPlan::estimate_us);
  return ranked;
}

std::optional<Sm90Plan> plan_that_beats_cublaslt(const LinearGroup& group,
                                                 const DeviceDescription& device) {
  if (group.first().dtype != DType::kFloat32 || group.first().allow_tf32) return std::nullopt;
  const std::vector<RankedPlan> ranked = rank_plans(group, device);
  if (ranked.empty()) return std::nullopt;
  double rival_us = 0;
  for (const LinearProblem& layer : group.layers()) rival_us += cublaslt_us(layer, device);
  return ranked.front().estimate_us < rival_us ? std::optional(ranked.front().plan) : std::nullopt;
}

}  // namespace torch_ops::sm90::float32
