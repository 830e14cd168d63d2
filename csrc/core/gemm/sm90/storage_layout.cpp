#include "torch_ops/core/gemm/sm90/storage_layout.h"

#include <algorithm>

#include "torch_ops/core/gemm/sm90/group_table.h"

namespace torch_ops::sm90 {
namespace {

constexpr int kStmatrixTokens = 16;
constexpr int kLeastPassTokens = 32;

// Fills in all of the RingLayout but the number of stages.
RingLayout lay_out_stage(const StorageNeeds& needs, int k_tiles) {
  const Extent tile = needs.grid.tile;
  RingLayout ring{};
  ring.k_tiles_per_stage = std::min(needs.k_tiles_per_stage, k_tiles);
  const int weights = needs.kernel.weights_per_tile();
  const bool is_packed = needs.kernel.weights.operands != Operands::kDense;
  ring.weight_bytes = is_packed ? 0 : tile.features * kSwizzleRowBytes;
  ring.x_offset = weights * ring.weight_bytes;
  ring.k_tile_bytes = ring.x_offset + tile.tokens * kSwizzleRowBytes;
  ring.stage_bytes = ring.k_tiles_per_stage * ring.k_tile_bytes;
  if (is_packed) {
    const auto packed = PackedStageLayout::of(needs.weight, needs.kernel.weights.operands, tile,
                                              ring.k_tiles_per_stage);
    ring.stage_bytes +=
        round_up(weights * packed.weight_bytes + packed.token_scales_bytes, kSwizzleAlignmentBytes);
  }
  if (needs.kernel.can_share_k() && needs.grid.cluster.split_k > 1 && !needs.batch_invariant &&
      tile.features <= kMmaFeatures) {
    ring.consumers_along_k = 2;
  }
  return ring;
}

// wgmma reads a whole MMA tile and a whole width whatever the tile's size, so in the last k-tile it
// may reach past the ring.
int overread_bytes(const StorageNeeds& needs, const RingLayout& ring) {
  const KernelRow& kernel = needs.kernel;
  const Extent tile = needs.grid.tile;
  const int tokens = kernel.widths.for_tokens(tile.tokens);
  const int last_x = (ring.k_tiles_per_stage - 1) * ring.k_tile_bytes + ring.x_offset;
  const int behind_x = ring.stage_bytes - last_x;
  const int extra_features = kernel.max_features() - tile.features;
  int bytes = tokens * kSwizzleRowBytes - behind_x;
  if (kernel.weights.operands == Operands::kDense) {
    bytes = std::max(bytes, extra_features * kSwizzleRowBytes - behind_x);
  } else if (kernel.weights.operands == Operands::kFloat8) {
    const int extra_scales_bytes = (tokens - tile.tokens) * static_cast<int>(sizeof(float));
    bytes = std::max({bytes, extra_features * packed::kTileColumns, extra_scales_bytes});
  }
  return std::max(0, bytes);
}

}  // namespace

PackedStageLayout PackedStageLayout::of(const packed::Layout& weight, Operands operands,
                                        Extent tile, int k_tiles) {
  // TMA needs 128, and wgmma's 64-byte swizzle 512.
  const int alignment_bytes = operands == Operands::kFloat8 ? 512 : 128;
  const int depth = k_tile_depth(operands);
  PackedStageLayout stage{};
  stage.offset = k_tiles * tile.tokens * kSwizzleRowBytes;
  stage.strips = tile.features / packed::kStripRows;
  stage.codes_bytes = k_tiles * depth / packed::kTileColumns * stage.strips * weight.k_tile_bytes();
  if (const int size = weight.format.group_size; size > 0) {
    // A stage starts at any k-tile, which may be a larger group's last.
    const std::int64_t reach = k_tiles * depth + std::max(0, size - depth);
    // The last k-tile reads all of its groups, also one beyond K. TMA fills that with zeros.
    const std::int64_t all = ceil_div(round_up(weight.k, depth), size);
    stage.groups = static_cast<int>(std::min(ceil_div(reach, size), all));
    if (operands == Operands::kFloat8) {
      stage.token_scales_bytes = k_tiles * tile.tokens * static_cast<int>(sizeof(float));
    }
  }
  stage.groups_bytes = stage.groups * stage.strips * weight.group_bytes();
  stage.weight_bytes = round_up(stage.codes_bytes + stage.groups_bytes, alignment_bytes);
  return stage;
}

std::optional<StorageLayout> lay_out_storage(const StorageNeeds& needs) {
  const TileGrid& grid = needs.grid;
  const int mma_tiles = needs.kernel.budget.consumers * needs.kernel.budget.mma_tiles;
  const int split_k = grid.cluster.split_k;
  const int k_tiles = ceil_div(grid.k_tiles, split_k);
  const bool is_ping_pong = needs.kernel.is_ping_pong();
  const bool is_persistent = needs.tiles_per_block > 1 || is_ping_pong;

  StorageLayout layout{};
  auto& [ring, partials, output, barriers_offset, group_table_bytes] = layout;
  group_table_bytes = needs.groups > 0 ? GroupTable::bytes_for(needs.groups) : 0;
  const int budget_bytes =
      needs.budget_bytes - static_cast<int>(sizeof(Barriers)) - group_table_bytes;
  ring = lay_out_stage(needs, k_tiles);
  partials.fragments = ceil_div(grid.tile.tokens / kFragmentTokens, split_k);
  const int partials_bytes = split_k == 1 ? 0
                                          : mma_tiles * split_k * partials.fragments *
                                                static_cast<int>(sizeof(PartialFragment));

  const int output_tokens = round_up(grid.tile.tokens, kStmatrixTokens);
  const int token_bytes =
      needs.kernel.budget.teams * mma_tiles / needs.kernel.weights_per_tile() * kSwizzleRowBytes;
  const auto output_tokens_in = [&](int bytes) {
    return std::min(output_tokens, bytes / token_bytes / kStmatrixTokens * kStmatrixTokens);
  };
  const int least_output_tokens = is_ping_pong ? std::min(output_tokens, kLeastPassTokens)
                                               : output_tokens - output_tokens_in(ring.stage_bytes);
  const int least_output_bytes = is_persistent ? least_output_tokens * token_bytes : 0;
  const int behind_ring_bytes = std::max(overread_bytes(needs, ring), least_output_bytes);

  const std::int64_t fills =
      std::int64_t{needs.tiles_per_block} * ceil_div(k_tiles, ring.k_tiles_per_stage);
  const int fitting = std::min((budget_bytes - behind_ring_bytes) / ring.stage_bytes, kMaxStages);
  // A stage may be held until the next one is full, so a ring of one can be filled only once.
  if (fitting < std::min<std::int64_t>(fills, 2) || partials_bytes > budget_bytes) return {};
  ring.stages = static_cast<int>(std::min<std::int64_t>(fills, fitting));

  const int ring_bytes = ring.stages * ring.stage_bytes;
  const int spare_bytes = budget_bytes - ring_bytes;
  partials.overlays_ring = partials_bytes > spare_bytes;
  partials.offset = partials.overlays_ring ? 0 : ring_bytes;
  output.offset = is_persistent ? ring_bytes : 0;
  output.tokens = is_persistent ? output_tokens_in(spare_bytes) : output_tokens;
  output.borrowed_tokens = is_ping_pong ? 0 : output_tokens - output.tokens;
  barriers_offset = std::max({ring_bytes + behind_ring_bytes, partials.offset + partials_bytes,
                              output.offset + output.tokens * token_bytes});
  return layout;
}

}  // namespace torch_ops::sm90
