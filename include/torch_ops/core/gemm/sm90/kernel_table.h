// The Hopper kernels that are compiled, as the planner sees them.
#pragma once

#include <array>
#include <cstdint>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/gemm/sm90/sizes.h"
#include "torch_ops/core/gemm/weight_format.h"

namespace torch_ops::sm90 {

// What the tensor cores multiply.
enum class Operands : std::uint8_t {
  kDense,    // 16-bit weights and x.
  kDecoded,  // Packed weights, made 16-bit in registers. Compiled for each of kPackedEncodings.
  kFloat8,   // e4m3 weights and x.
};

// The elements of K in a k-tile.
TORCH_OPS_HOST_DEVICE constexpr int k_tile_depth(Operands operands) {
  return operands == Operands::kFloat8 ? kFloat8TileK : kTileK;
}

// Each value names a file in csrc/gemm/sm90/weights, schedulers or epilogues.
struct WeightPathKind {
  Operands operands = Operands::kDense;
  int copier_warps = 0;  // They load a weight that TMA cannot address.
  bool is_transposed = false;
  bool has_transposed_x = false;
  bool sums_segments = false;  // One block sums the segments in turn: see segments.h.

  bool operator==(const WeightPathKind&) const = default;
};
inline constexpr WeightPathKind kDenseWeights{};
inline constexpr WeightPathKind kUnalignedWeights{.copier_warps = 3};
inline constexpr WeightPathKind kTransposedWeights{.is_transposed = true};
inline constexpr WeightPathKind kBothTransposed{.is_transposed = true, .has_transposed_x = true};
inline constexpr WeightPathKind kSegmentedWeights{.sums_segments = true};
inline constexpr WeightPathKind kPackedWeights{Operands::kDecoded};
inline constexpr WeightPathKind kFloat8Weights{Operands::kFloat8};

enum class SchedulerKind : std::uint8_t { kOneLayer, kSiblings, kSummed, kGrouped };
enum class EpilogueKind : std::uint8_t {
  kStandard,
  kBias,
  kGated,
  kWithSlope,
  kGatedWithSlopes,
  kStackedGate
};

// The accumulators' shape, which sets the register count. The tile's size within that, the stages,
// the cluster and the split are run-time arguments.
struct RegisterBudget {
  int consumers;      // Warpgroups that multiply one tile.
  int mma_tiles;      // For each consumer.
  int max_tokens;     // A multiple of 16.
  int blocks_per_sm;  // How many blocks must fit the registers of an SM.
  // With setmaxnreg, what a consumer thread has once the producers gave up theirs; else 0.
  int consumer_registers = 0;
  int teams = 1;  // Sets of such consumers. Two take turns with the block's tiles.
};
inline constexpr RegisterBudget kPingPong{1, 2, 192, 1, 240, 2};

// The numbers of tokens for which a kernel has a mainloop: `least`, and the multiples of `step`
// from there to its max_tokens.
struct MmaWidths {
  int least = kFragmentTokens;
  int step = kFragmentTokens;

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int for_tokens(int tokens) const {
    return tokens <= least ? least : round_up(tokens, step);
  }
};

struct KernelRow {
  WeightPathKind weights;
  SchedulerKind scheduler;
  EpilogueKind epilogue;
  RegisterBudget budget;
  MmaWidths widths{};

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr bool is_gated() const {
    using enum EpilogueKind;
    return epilogue == kGated || epilogue == kGatedWithSlopes || epilogue == kStackedGate;
  }
  // A gated consumer's two MMA tiles are the same features of the gate and the up weight.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int weights_per_tile() const {
    return is_gated() ? 2 : 1;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr bool keeps_slopes() const {
    return epilogue == EpilogueKind::kWithSlope || epilogue == EpilogueKind::kGatedWithSlopes;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr bool is_ping_pong() const {
    return budget.teams > 1;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int max_features() const {
    return budget.consumers * budget.mma_tiles / weights_per_tile() * kMmaFeatures;
  }
  // Whether two consumers can take turns with one MMA tile's k-tiles: see consumers_along_k.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr bool can_share_k() const {
    return weights.operands == Operands::kDecoded && budget.consumers == 2 &&
           budget.mma_tiles == 1 && budget.blocks_per_sm > 1;
  }
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr bool is_grouped() const {
    return scheduler == SchedulerKind::kGrouped;
  }
  // A grouped kernel gathers x, up to 64 rows with each warp.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int x_warps() const {
    return is_grouped() && budget.max_tokens > 64 ? 3 : 1;
  }
  // After the consumers come the producer warps of x and of the weight, or its copier warps.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int threads(bool with_copiers = false) const {
    const int producers = (x_warps() + (with_copiers ? weights.copier_warps : 1)) * kWarpThreads;
    // setmaxnreg acts on whole warpgroups.
    return budget.teams * budget.consumers * kWarpgroupThreads +
           (budget.consumer_registers > 0 ? kWarpgroupThreads : producers);
  }
  // Each quarter of an SM has 512 registers a lane for its warps, handed out in eights.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int launch_registers() const {
    return 512 / ceil_div(budget.blocks_per_sm * threads() / kWarpThreads, 4) / 8 * 8;
  }
};

// A tile runs on the first row that suits its layers and holds it. The build compiles one file for
// each line that starts with `KernelRow{`. Add rows at the end: the first nine are released, as
// kKernelConfigs.
inline constexpr auto kKernels = [] {
  using enum SchedulerKind;
  using enum EpilogueKind;
  // The numbers are a RegisterBudget {consumers, mma_tiles, max_tokens, blocks_per_sm, ...}, and
  // then MmaWidths {least, step}.
  return std::array{
      // Decode. Its code is short, which counts when it has to come from DRAM.
      KernelRow{kUnalignedWeights, kOneLayer, kStandard, {1, 1, 32, 2}},
      KernelRow{kUnalignedWeights, kOneLayer, kStandard, {1, 1, 256, 2}},
      // The widest tile of 128 features that still leaves half the SM to the next kernel.
      KernelRow{kUnalignedWeights, kOneLayer, kStandard, {2, 1, 96, 2}},
      KernelRow{kUnalignedWeights, kOneLayer, kStandard, {2, 1, 256, 1}},
      // The largest tiles read the least for each FLOP. They leave no registers for copiers.
      KernelRow{kDenseWeights, kOneLayer, kStandard, {3, 1, 192, 1, 152}},
      KernelRow{kDenseWeights, kOneLayer, kStandard, {2, 2, 192, 1, 240}},

      KernelRow{kUnalignedWeights, kOneLayer, kGated, {1, 2, 32, 2}},
      KernelRow{kUnalignedWeights, kOneLayer, kGated, {1, 2, 128, 2}},
      KernelRow{kDenseWeights, kOneLayer, kGated, {2, 2, 192, 1, 240}},

      // Choosing among weights at run time would cost a single layer 0.1 to 0.4 us.
      KernelRow{kUnalignedWeights, kSiblings, kBias, {1, 1, 32, 2}},
      KernelRow{kUnalignedWeights, kSiblings, kBias, {1, 1, 256, 2}},
      KernelRow{kUnalignedWeights, kSiblings, kBias, {2, 1, 96, 2}},
      KernelRow{kUnalignedWeights, kSiblings, kBias, {2, 1, 256, 1}},
      KernelRow{kDenseWeights, kSiblings, kBias, {3, 1, 192, 1, 152}},
      KernelRow{kDenseWeights, kSiblings, kBias, {2, 2, 192, 1, 240}},

      // Each of these rows is compiled for every format, so they have fewer widths. A siblings' row
      // also runs one layer, and only the shortest launches gain enough for a row of their own.
      KernelRow{kPackedWeights, kOneLayer, kStandard, {2, 1, 64, 2}, {8, 16}},
      KernelRow{kPackedWeights, kSiblings, kBias, {2, 1, 64, 2}, {8, 16}},
      // For a wide layer: one block on each SM, so that all SMs have the same load.
      KernelRow{kPackedWeights, kOneLayer, kStandard, {2, 2, 32, 1}, {8, 16}},
      KernelRow{kPackedWeights, kSiblings, kStandard, {2, 1, 256, 1, 240}, {96, 32}},
      KernelRow{kPackedWeights, kSiblings, kStandard, {3, 1, 128, 1}, {64, 32}},
      KernelRow{kPackedWeights, kOneLayer, kGated, {1, 2, 64, 2}, {8, 16}},
      KernelRow{kPackedWeights, kOneLayer, kGated, {2, 2, 32, 1}, {8, 16}},
      KernelRow{kPackedWeights, kOneLayer, kGated, {2, 2, 128, 1, 240}, {64, 32}},

      // These need registers for one k-tile's sums beside the totals.
      KernelRow{kFloat8Weights, kSiblings, kStandard, {1, 1, 64, 2}, {16, 16}},
      KernelRow{kFloat8Weights, kSiblings, kStandard, {2, 1, 64, 2}, {16, 16}},
      KernelRow{kFloat8Weights, kSiblings, kStandard, {2, 1, 128, 1, 240}, {80, 16}},
      KernelRow{kFloat8Weights, kSiblings, kStandard, {3, 1, 128, 1, 160}, {64, 16}},
      KernelRow{kFloat8Weights, kOneLayer, kGated, {1, 2, 64, 2}, {16, 16}},
      KernelRow{kFloat8Weights, kOneLayer, kGated, {2, 2, 112, 1, 240}, {64, 16}},

      // The dense tiles again, with half as many widths.
      KernelRow{kTransposedWeights, kOneLayer, kStandard, {1, 1, 32, 2}},
      KernelRow{kTransposedWeights, kSiblings, kStandard, {1, 1, 256, 2}, {16, 16}},
      KernelRow{kTransposedWeights, kSiblings, kStandard, {2, 1, 96, 2}, {16, 16}},
      KernelRow{kTransposedWeights, kSiblings, kStandard, {2, 1, 256, 1}, {112, 16}},
      KernelRow{kTransposedWeights, kSiblings, kStandard, {3, 1, 192, 1, 152}, {16, 16}},
      KernelRow{kTransposedWeights, kSiblings, kStandard, {2, 2, 192, 1, 240}, {16, 16}},
      KernelRow{kTransposedWeights, kOneLayer, kGated, {1, 2, 128, 2}, {16, 16}},
      KernelRow{kTransposedWeights, kOneLayer, kGated, {2, 2, 192, 1, 240}, {16, 16}},

      // Many tiles a block, whose epilogues overlap the next tile's products.
      KernelRow{kDenseWeights, kSiblings, kStandard, kPingPong},
      KernelRow{kDenseWeights, kOneLayer, kGated, kPingPong},
      KernelRow{kTransposedWeights, kSiblings, kStandard, kPingPong, {16, 16}},

      // Batch invariance on narrow layers. They hold one segment's sums beside the totals.
      KernelRow{kSegmentedWeights, kSiblings, kStandard, {2, 1, 192, 1, 240}, {16, 16}},
      KernelRow{kSegmentedWeights, kOneLayer, kGated, {2, 2, 96, 1, 240}, {16, 16}},

      // Training: the forward pass, the gradient of an x that several layers read, and a weight's.
      KernelRow{kDenseWeights, kOneLayer, kWithSlope, kPingPong, {16, 16}},
      KernelRow{kDenseWeights, kOneLayer, kGatedWithSlopes, kPingPong, {16, 16}},
      KernelRow{kTransposedWeights, kSummed, kBias, {2, 1, 256, 1}, {32, 16}},
      KernelRow{kBothTransposed, kSiblings, kStandard, {2, 1, 256, 1}, {64, 64}},

      // Grouped products. Gathering takes registers, so their consumers get fewer.
      KernelRow{kDenseWeights, kGrouped, kBias, {2, 1, 64, 2}},
      KernelRow{kDenseWeights, kGrouped, kBias, {2, 2, 192, 1, 232}, {16, 16}},
      KernelRow{kDenseWeights, kGrouped, kBias, {1, 2, 192, 1, 232, 2}, {16, 16}},
      KernelRow{kDenseWeights, kGrouped, kStackedGate, {1, 2, 64, 2}},
      KernelRow{kDenseWeights, kGrouped, kStackedGate, {2, 2, 192, 1, 232}, {16, 16}},
      KernelRow{kTransposedWeights, kGrouped, kBias, {2, 1, 64, 2}, {16, 16}},
      KernelRow{kTransposedWeights, kGrouped, kBias, {2, 2, 192, 1, 232}, {32, 32}},
      KernelRow{kTransposedWeights, kGrouped, kStackedGate, {1, 2, 64, 2}, {16, 16}},
      KernelRow{kTransposedWeights, kGrouped, kStackedGate, {2, 2, 192, 1, 232}, {32, 32}},
      KernelRow{kPackedWeights, kGrouped, kBias, {2, 1, 64, 2}, {8, 16}},
      KernelRow{kPackedWeights, kGrouped, kBias, {2, 2, 144, 1, 232}, {48, 48}},
      KernelRow{kPackedWeights, kGrouped, kStackedGate, {1, 2, 64, 2}, {8, 16}},
      KernelRow{kPackedWeights, kGrouped, kStackedGate, {2, 2, 144, 1, 232}, {48, 48}},
  };
}();

}  // namespace torch_ops::sm90
