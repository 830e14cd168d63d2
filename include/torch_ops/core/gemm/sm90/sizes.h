// The sizes that all Hopper kernels share. docs/architecture.md draws them.
//
// "Features" count along N, the weight's rows, and "tokens" along M, the rows of x. The kernel
// swaps the operands, so the letters M and N would mean the opposite to wgmma.
#pragma once

namespace torch_ops::sm90 {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupThreads = 128;

// An MMA tile is what one wgmma computes: 64 features by any number of fragments of 8 tokens.
inline constexpr int kMmaFeatures = 64;
inline constexpr int kFragmentTokens = 8;
// A k-tile is 64 elements of K: one row of the 128-byte swizzle.
inline constexpr int kTileK = 64;
inline constexpr int kFloat8TileK = 128;  // The same bytes, where both operands are e4m3.
inline constexpr int kMostStageK = 512;
inline constexpr int kSwizzleRowBytes = 128;
// The features, or tokens, in a swizzled row of a transposed operand.
inline constexpr int kTransposedBoxRows = 64;
inline constexpr int kMmaKBytes = 32;  // What one wgmma multiplies of a swizzled row.
inline constexpr int kSwizzleAlignmentBytes = 8 * kSwizzleRowBytes;

// An SM has 228 KiB, of which the driver keeps 1 KiB for each block.
inline constexpr int kFullSmSharedBytes = 227 * 1024;
inline constexpr int kHalfSmSharedBytes = 113 * 1024;
inline constexpr int kMaxStages = 16;

}  // namespace torch_ops::sm90
