// A block's shared memory. Its sizes are run-time values, so the host lays it out here, and the
// kernel's SharedStorage turns the layout into typed views.
//
//   | stage 0 | stage 1 | ... | partial sums, or output buffer | barriers | (group table) |
//
//   a stage  = | k-tile | k-tile | ...
//   a k-tile = | weight | (up weight) | x |
//
// Packed weights come a stage at a time, and lie behind k-tiles that hold only x:
//
//   a stage  = | k-tile | k-tile | ... | codes | groups | (up's codes | groups) | (x's scales) |
#pragma once

#include <cstdint>
#include <optional>

#include "torch_ops/core/gemm/packed_layout.h"
#include "torch_ops/core/gemm/sm90/kernel_table.h"
#include "torch_ops/core/gemm/sm90/tile_grid.h"

namespace torch_ops::sm90 {

struct Barriers {
  struct {
    std::uint64_t full;
    std::uint64_t empty;
  } stages[kMaxStages];
  std::uint64_t partials;
};

// One fragment of a consumer's accumulators: the unit that blocks exchange under split-K.
struct PartialFragment {
  float by_thread[kWarpgroupThreads][4];
};

// The ring buffer of stages, which starts the shared memory.
struct RingLayout {
  int stages;
  int k_tiles_per_stage;
  int stage_bytes;
  int k_tile_bytes;
  int weight_bytes;  // Of each weight in a k-tile.
  int x_offset;      // In a k-tile.
  // The consumers that hold the same features and take turns with the k-tiles: 1, or 2 where a
  // split tile would leave the second idle. One warp alone cannot decode as fast as DRAM delivers.
  int consumers_along_k = 1;
};

// One packed weight's part of a stage. Codes are [k-tile][strip], and groups [group][strip].
struct PackedStageLayout {
  int offset;        // Of the first weight's codes.
  int weight_bytes;  // From there to the next weight's.
  int strips;
  int codes_bytes;
  int groups;  // The most that a stage's K can reach into.
  int groups_bytes;
  int token_scales_bytes;  // [k-tile][token], if x is quantized in blocks.

  static PackedStageLayout of(const packed::Layout& weight, Operands operands, Extent tile,
                              int k_tiles);
};

// Where a block receives the partial sums of the fragments that it finishes under split-K.
struct PartialsLayout {
  int offset;
  int fragments;       // How many of each MMA tile a block finishes.
  bool overlays_ring;  // If there is no room behind it.
};

// Where the output waits to be stored. A block with a single tile is done with the ring by then,
// and writes over it. Otherwise the ring is refilling, and the output goes behind it. The first
// tokens, if not all fit there, borrow the stage that was read last. With ping-pong there is time
// to spare instead: each team has a buffer of `tokens`, through which its tile goes in passes.
struct OutputBufferLayout {
  int offset;
  int tokens;
  int borrowed_tokens;
};

struct StorageLayout {
  RingLayout ring;
  PartialsLayout partials;
  OutputBufferLayout output_buffer;
  int barriers_offset;
  int group_table_bytes = 0;

  [[nodiscard]] constexpr int total_bytes() const {
    return barriers_offset + static_cast<int>(sizeof(Barriers)) + group_table_bytes;
  }
};

struct StorageNeeds {
  const KernelRow& kernel;
  const TileGrid& grid;
  packed::Layout weight;  // Its format may be dense.
  int tiles_per_block;
  int k_tiles_per_stage;  // At most.
  int budget_bytes;
  bool batch_invariant = false;
  int groups = 0;
};

// Nothing if the budget does not hold a working ring.
std::optional<StorageLayout> lay_out_storage(const StorageNeeds& needs);

}  // namespace torch_ops::sm90
