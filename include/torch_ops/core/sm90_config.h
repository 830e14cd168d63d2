// The released names for gemm/sm90/sizes.h and kernel_table.h. Only users' programs include it.
#pragma once

#include <array>

#include "torch_ops/core/gemm/sm90/storage_layout.h"

namespace torch_ops::sm90 {

inline constexpr int kSlabRows = kMmaFeatures;
inline constexpr int kTokenGroup = kFragmentTokens;
inline constexpr int kBoxK = kTileK;
inline constexpr int kBoxRowBytes = kSwizzleRowBytes;
inline constexpr int kProducerWarps = 2;
inline constexpr int kCopierWarps = kUnalignedWeights.copier_warps;
inline constexpr int kRingBarrierBytes = sizeof(Barriers::stages);
inline constexpr int kBarrierBytes = sizeof(Barriers);
inline constexpr int kPartialBytes = sizeof(PartialFragment);
inline constexpr bool kGated = true;

struct KernelConfig {
  int consumers;
  int slabs;
  int max_tokens;
  int blocks_per_sm;
  int consumer_registers = 0;
  bool gated = false;

  static constexpr KernelConfig of(const KernelRow& row) {
    const auto [consumers, slabs, max_tokens, blocks_per_sm, registers, teams] = row.budget;
    return {consumers, slabs, max_tokens, blocks_per_sm, registers, row.is_gated()};
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr KernelRow row() const {
    return {{{}, kCopierWarps},
            SchedulerKind::kOneLayer,
            gated ? EpilogueKind::kGated : EpilogueKind::kStandard,
            {consumers, slabs, max_tokens, blocks_per_sm, consumer_registers}};
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int weights() const {
    return row().weights_per_tile();
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int max_rows() const {
    return row().max_features();
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int threads(bool with_copiers = false) const {
    return row().threads(with_copiers);
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int launch_registers() const {
    return row().launch_registers();
  }

  bool operator==(const KernelConfig&) const = default;
};

// The dense rows for one layer, with which kKernels starts.
inline constexpr auto kKernelConfigs = [] {
  std::array<KernelConfig, 9> configs{};
  for (std::size_t i = 0; i < configs.size(); ++i) configs[i] = KernelConfig::of(kKernels[i]);
  return configs;
}();

}  // namespace torch_ops::sm90
