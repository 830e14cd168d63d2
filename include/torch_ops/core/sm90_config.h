// The compiled variants of the Hopper kernel, and the sizes that all of them share.
#pragma once

#include <array>

#include "torch_ops/core/arithmetic.h"

namespace torch_ops::sm90 {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kSlabRows = 64;   // Weight rows of one wgmma.
inline constexpr int kTokenGroup = 8;  // A wgmma's width is a multiple of this.
inline constexpr int kBoxK = 64;       // 16-bit elements in the widest swizzle.
inline constexpr int kBoxRowBytes = 128;
// An SM has 228 KiB, of which the driver keeps 1 KiB for each block.
inline constexpr int kFullSmSharedBytes = 227 * 1024;
inline constexpr int kHalfSmSharedBytes = 113 * 1024;
inline constexpr int kMaxStages = 16;
inline constexpr int kProducerWarps = 2;  // One for the weight and one for x.
inline constexpr int kCopierWarps = 3;    // In place of the former, if TMA cannot address it.
// Two barriers for each stage, and one for split-K.
inline constexpr int kRingBarrierBytes = 2 * kMaxStages * 8;
inline constexpr int kBarrierBytes = kRingBarrierBytes + 8;
// One slab by one token group in fp32: the unit that blocks exchange under split-K.
inline constexpr int kPartialBytes = kSlabRows * kTokenGroup * 4;

// A variant fixes only what sets the registers: who holds how large an accumulator. The tile's
// size within that, the ring, the cluster and the split are run-time arguments.
struct KernelConfig {
  int consumers;      // Warpgroups that multiply.
  int slabs;          // For each of them.
  int max_tokens;     // A multiple of 16.
  int blocks_per_sm;  // That the registers must allow.
  // With setmaxnreg, what a consumer thread takes over from the producer's warpgroup; else 0.
  int consumer_registers = 0;
  // A consumer's two slabs are the same rows of a gate's weight and of its partner's, so the two
  // sums of an output meet in one thread.
  bool gated = false;

  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int weights() const { return gated ? 2 : 1; }
  // Of each weight.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int max_rows() const {
    return consumers * slabs / weights() * kSlabRows;
  }
  // setmaxnreg acts on whole warpgroups.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int threads(bool with_copiers = false) const {
    const int producers =
        consumer_registers > 0 || with_copiers ? 1 + kCopierWarps : kProducerWarps;
    return consumers * kWarpgroupThreads + producers * kWarpThreads;
  }
  // Each quarter of an SM has 512 registers a lane for its warps, handed out in eights.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE constexpr int launch_registers() const {
    return 512 / ceil_div(blocks_per_sm * threads() / kWarpThreads, 4) / 8 * 8;
  }
};

inline constexpr bool kGated = true;

// A tile runs on the first row that holds it. The build finds the rows by `KernelConfig{`.
inline constexpr std::array kKernelConfigs{
    // Decode. Its code is short, which counts when it has to come from DRAM.
    KernelConfig{1, 1, 32, 2},
    KernelConfig{1, 1, 256, 2},
    // The widest two-slab tile that still leaves half the SM to the next kernel.
    KernelConfig{2, 1, 96, 2},
    KernelConfig{2, 1, 256, 1},
    // The largest tiles read the least for each FLOP; these two fill the register file.
    KernelConfig{3, 1, 192, 1, 152},
    KernelConfig{2, 2, 192, 1, 240},
    // Gated layers: decode, one consumer, and the largest tile.
    KernelConfig{1, 2, 32, 2, 0, kGated},
    KernelConfig{1, 2, 128, 2, 0, kGated},
    KernelConfig{2, 2, 192, 1, 240, kGated},
};

}  // namespace torch_ops::sm90
