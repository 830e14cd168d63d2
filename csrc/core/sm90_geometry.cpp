#include "torch_ops/core/sm90_geometry.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "torch_ops/core/sm90_config.h"

namespace torch_ops::sm90 {
namespace {

// Leaves room for a tile's coordinates to run past the edge.
constexpr std::int64_t kMaxExtent = std::numeric_limits<int>::max() - (1 << 20);

// Weight rows in a band. With 128 x 256 tiles, a wave then covers 2048 rows by about 2048 tokens.
constexpr int kBandRows = 2048;

const char* malformed(const Sm90Plan& plan) {
  const auto is_multiple = [](int value, int unit) {
    return value > 0 && value <= 512 && value % unit == 0;
  };
  if (!is_multiple(plan.rows, 8) || !is_multiple(plan.tokens, kTokenGroup) ||
      !is_multiple(plan.stage_k, kBoxK)) {
    return "a tile's rows and tokens must be multiples of 8 and its K of 64, up to 512";
  }
  const ClusterShape& cluster = plan.cluster;
  if (cluster.along_rows < 1 || cluster.along_rows > 2 || cluster.along_tokens < 1 ||
      cluster.along_tokens > 2) {
    return "a cluster must be 1 or 2 blocks along the rows and along the tokens";
  }
  if (cluster.split_k < 1 || cluster.split_k > kMaxClusterBlocks / cluster.group_blocks()) {
    return "a cluster, its split included, must have 1 to 8 blocks";
  }
  return nullptr;
}

int first_config_for(const TileScheduler& tiles, bool gated, bool half_sm) {
  for (int index = 0; index < std::ssize(kKernelConfigs); ++index) {
    const KernelConfig& config = kKernelConfigs[index];
    if (config.gated == gated && tiles.tile_rows <= config.max_rows() &&
        tiles.tile_tokens <= config.max_tokens) {
      return half_sm && config.blocks_per_sm < 2 ? -1 : index;
    }
  }
  return -1;
}

TileScheduler cut_into_tiles(const LinearGroup& group, const Sm90Plan& plan) {
  const LinearProblem& problem = group.first();
  TileScheduler tiles{};
  tiles.m = static_cast<int>(problem.m);
  tiles.k_boxes = static_cast<int>(ceil_div(problem.k, kBoxK));
  tiles.tile_rows = std::min(plan.rows, round_up(static_cast<int>(group.largest_n()), 8));
  tiles.n = static_cast<int>(problem.n);
  for (const LinearProblem& layer : group.outputs().subspan(1)) {
    const int first_row = round_up(tiles.n, tiles.tile_rows);
    tiles.seams[tiles.seam_count++] = {tiles.n, first_row};
    tiles.n = first_row + static_cast<int>(layer.n);
  }
  tiles.tile_tokens = std::min(plan.tokens, round_up(tiles.m, kTokenGroup));
  tiles.cluster = plan.cluster;
  const int patch_rows = tiles.tile_rows * plan.cluster.along_rows;
  tiles.row_patches = ceil_div(tiles.n, patch_rows);
  tiles.token_patches = ceil_div(tiles.m, tiles.tile_tokens * plan.cluster.along_tokens);
  const int band_rows = group.is_gated() ? kBandRows / 2 : kBandRows;
  const int bands = ceil_div(tiles.row_patches, ceil_div(band_rows, patch_rows));
  tiles.band_patches = ceil_div(tiles.row_patches, bands);
  return tiles;
}

// Returns no stages if the budget does not hold a working ring.
SharedLayout lay_out_shared(const Geometry& geometry, const Sm90Plan& plan) {
  const TileScheduler& tiles = geometry.tiles;
  const KernelConfig& config = kKernelConfigs[geometry.config];
  const int slabs = config.consumers * config.slabs;
  const int split_k = tiles.cluster.split_k;
  const int boxes = ceil_div(tiles.k_boxes, split_k);
  const int tiles_per_block = ceil_div(tiles.patches(), geometry.clusters);
  const int budget_bytes = (plan.half_sm ? kHalfSmSharedBytes : kFullSmSharedBytes) - kBarrierBytes;

  SharedLayout layout{};
  layout.stage_boxes = std::min(plan.stage_k / kBoxK, boxes);
  layout.x_offset = config.weights() * tiles.tile_rows * kBoxRowBytes;
  layout.box_pair_bytes = layout.x_offset + tiles.tile_tokens * kBoxRowBytes;
  layout.stage_bytes = layout.stage_boxes * layout.box_pair_bytes;

  // stmatrix writes 16 tokens at a time.
  const int output_tokens = round_up(tiles.tile_tokens, 16);
  const int token_bytes = slabs / config.weights() * kBoxRowBytes;
  const int borrowable_tokens = std::min(output_tokens, layout.stage_bytes / token_bytes / 16 * 16);
  const int inbox_bytes =
      split_k == 1 ? 0 : slabs * kPartialBytes * round_up(tiles.tile_tokens / kTokenGroup, split_k);
  // The last slab of the last box is read in full, whatever the tile's height.
  const int surplus_rows = config.max_rows() - tiles.tile_rows;
  int behind_ring_bytes = std::max(0, surplus_rows - tiles.tile_tokens) * kBoxRowBytes;
  if (tiles_per_block > 1) {
    behind_ring_bytes =
        std::max(behind_ring_bytes, (output_tokens - borrowable_tokens) * token_bytes);
  }

  const std::int64_t steps = std::int64_t{tiles_per_block} * ceil_div(boxes, layout.stage_boxes);
  const int fitting = std::min((budget_bytes - behind_ring_bytes) / layout.stage_bytes, kMaxStages);
  // A slot is released only once the next one is full, so one slot serves one step only.
  if (fitting < std::min<std::int64_t>(steps, 2) || inbox_bytes > budget_bytes) return {};
  layout.stages = static_cast<int>(std::min<std::int64_t>(steps, fitting));

  const int ring_bytes = layout.stages * layout.stage_bytes;
  const int spare_bytes = budget_bytes - ring_bytes;
  layout.inbox_offset = inbox_bytes <= spare_bytes ? ring_bytes : 0;
  layout.staging_tokens = output_tokens;
  if (tiles_per_block > 1) {
    layout.staging_offset = ring_bytes;
    layout.staging_tokens = std::min(output_tokens, spare_bytes / token_bytes / 16 * 16);
    layout.borrowed_tokens = output_tokens - layout.staging_tokens;
  }
  layout.barrier_offset =
      std::max({ring_bytes + behind_ring_bytes, layout.inbox_offset + inbox_bytes,
                layout.staging_offset + layout.staging_tokens * token_bytes});
  layout.total_bytes = layout.barrier_offset + kBarrierBytes;
  return layout;
}

// Threads copy more slowly than TMA, so they only bring a weight that is read once.
int weight_piece_bytes(const LinearGroup& group, const Geometry& geometry) {
  int alignment_bytes = MatrixLayout::kMaxAlignmentBytes;
  for (const LinearProblem& layer : group.layers()) {
    alignment_bytes = std::min(alignment_bytes, layer.weight.alignment_bytes);
  }
  const TileScheduler& tiles = geometry.tiles;
  if (alignment_bytes >= 16 || group.has_transposed_weight() ||
      tiles.token_patches * tiles.cluster.along_tokens > 1 ||
      kKernelConfigs[geometry.config].consumer_registers > 0) {
    return 0;
  }
  const auto bytes = static_cast<int>(std::gcd(alignment_bytes, 2 * group.first().k));
  return bytes >= 4 ? bytes : 0;
}

}  // namespace

const char* obstacle(DType dtype, const DeviceDescription& device) {
  if (!device.sm90_obstacle.empty()) return device.sm90_obstacle.c_str();
  return size_bytes(dtype) == 2 ? nullptr : "the Hopper kernel takes float16 and bfloat16 only";
}

const char* obstacle(const LinearGroup& group, const DeviceDescription& device) {
  const LinearProblem& first = group.first();
  if (const char* why = obstacle(first.dtype, device)) return why;
  for (const LinearProblem& layer : group.layers()) {
    if (std::min({layer.m, layer.n, layer.k}) == 0) return "there is nothing to multiply";
  }
  if (std::max({first.m, group.total_n(), first.k}) > kMaxExtent) {
    return "the Hopper kernel takes M, N and K up to 2^31 - 2^20";
  }
  return nullptr;
}

const char* lay_out(const LinearGroup& group, const DeviceDescription& device, const Sm90Plan& plan,
                    Geometry& geometry) {
  const LinearProblem& problem = group.first();
  if (const char* why = obstacle(group, device)) return why;
  if (const char* why = malformed(plan)) return why;
  const int split_k = plan.cluster.split_k;
  if (split_k > 1 && problem.batch_invariant) return "batch_invariant=True rules out split-K";
  const int resident_clusters = device.resident_clusters[plan.cluster.blocks()];
  if (resident_clusters == 0) return "this stream's SMs cannot hold a cluster of that size";

  const TileScheduler& tiles = geometry.tiles = cut_into_tiles(group, plan);
  if (split_k > tiles.k_boxes) return "K is too short for that split";
  if (std::int64_t{tiles.row_patches} * tiles.token_patches > kMaxExtent / kMaxClusterBlocks) {
    return "it would take too many tiles";
  }
  geometry.config = first_config_for(tiles, group.is_gated(), plan.half_sm);
  if (geometry.config < 0) return "the tile's sums do not fit in the registers";

  const bool persistent = !plan.half_sm && split_k == 1;
  geometry.clusters = persistent ? std::min(tiles.patches(), resident_clusters) : tiles.patches();
  geometry.shared = lay_out_shared(geometry, plan);
  if (geometry.shared.stages == 0) return "it does not fit in shared memory";
  geometry.weight_piece_bytes = weight_piece_bytes(group, geometry);
  const auto repacked_bytes = [&](bool addressable, std::int64_t rows) {
    return addressable ? 0 : rows * repacked_stride(problem) * size_bytes(problem.dtype);
  };
  geometry.repacked_x_bytes = repacked_bytes(problem.x.has_aligned_rows(), problem.m);
  geometry.repacked_weight_bytes = 0;
  for (const LinearProblem& layer : group.layers()) {
    geometry.repacked_weight_bytes +=
        repacked_bytes(layer.weight.has_aligned_rows() || geometry.weight_piece_bytes > 0, layer.n);
  }
  return nullptr;
}

std::int64_t repacked_stride(const LinearProblem& problem) { return round_up(problem.k, kBoxK); }

}  // namespace torch_ops::sm90
