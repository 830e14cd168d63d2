#include "gemm/sm90/launch.h"

#include <algorithm>

#include "gemm/sm90/quantize_x.h"
#include "gemm/sm90/repack.h"
#include "torch_ops/core/gemm/sm90/quantized_x.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops::sm90 {
namespace {

constexpr double kSmBytesPerUs = 24 * 1024;  // One SM's share of DRAM.

// What DRAM could deliver to each SM in the usual gap between two kernels. Decoding 8- and 12-bit
// codes makes that gap longer, the more so for a large weight.
int gap_bytes_per_sm(const LaunchShape& shape, const DeviceDescription& device) {
  const int bits = code_bits(shape.format.encoding);
  if (bits == 16 || bits == 4) return 44 * 1024;
  const double bytes =
      shape.feature_bytes * shape.grid.k_tiles * shape.grid.problem.features / device.sm_count;
  return static_cast<int>(std::clamp(bytes / 12, 72.0 * 1024, 110.0 * 1024));
}

bool has_an_sm_for_each_block(const LaunchShape& shape, const DeviceDescription& device) {
  return shape.clusters <= device.resident_clusters[shape.grid.cluster.blocks()];
}

}  // namespace

OperandMaps OperandMaps::of(const runtime::TmaMatrix& matrix, runtime::TmaBox tile,
                            std::int64_t tiled_rows) {
  OperandMaps maps{};
  if (tiled_rows >= tile.rows) maps.full = runtime::tensor_map(matrix, tile);
  tile.rows = static_cast<int>(tiled_rows % tile.rows);
  if (tile.rows > 0) maps.edge = runtime::tensor_map(matrix, tile);
  return maps;
}

runtime::TmaMatrix Launch::dense_operand(const void* data, const MatrixLayout& layout,
                                         std::int64_t rows) {
  const std::int64_t k = group.first().k;
  std::int64_t stride = layout.stride;
  if (!layout.has_aligned_rows()) {
    stride = repacked_stride(group.first());
    repack_rows(data, layout, rows, k, free_workspace, stride, stream);
    data = free_workspace;
    free_workspace += 2 * rows * stride;
  }
  return {data, rows, k, 2 * stride};
}

runtime::TmaMatrix Launch::stacked(runtime::TmaMatrix weight) const {
  weight.matrices = group.stack().groups;
  weight.matrix_stride_bytes = group.stack().matrix_stride_bytes;
  return weight;
}

runtime::TmaMatrix Launch::x_operand() {
  const LinearProblem& problem = group.first();
  if (!problem.quantize_x) return dense_operand(pointers.front().x, problem.x, problem.m);
  quantize_x(pointers.front().x, problem, free_workspace, stream);
  const QuantizedX x(problem);
  // TMA only moves bytes, so the codes can pass as half as many 16-bit elements.
  return {free_workspace + x.codes_offset, problem.m, x.row_bytes / 2, x.row_bytes};
}

OperandMaps Launch::map_x(std::size_t term) {
  const LinearProblem& layer = group.terms()[term];
  if (kKernels[shape.kernel].weights.has_transposed_x) {
    const CUtensorMap map = runtime::tensor_map(
        {pointers[term].x, layer.k, layer.m, 2 * layer.x.stride}, {kTileK, kTransposedBoxRows});
    return {map, map};
  }
  const runtime::TmaBox box{shape.grid.tile.tokens, kTileK};
  if (term > 0)
    return OperandMaps::of({pointers[term].x, layer.m, layer.k, 2 * layer.x.stride}, box, layer.m);
  if (!shape.loads_x_by_stage) return OperandMaps::of(x_operand(), box, layer.m);
  const CUtensorMap map =
      runtime::tensor_map(x_operand(), box, shape.storage.ring.k_tiles_per_stage, kSwizzleRowBytes);
  return {map, map};
}

// True if each weight tile is read by one cluster only, or by up to 4 that run at the same time.
bool Launch::evicts_weight_first() const {
  const TileGrid& grid = shape.grid;
  if (group.is_grouped()) {
    return grid.problem.tokens / group.stack().groups <=
           grid.tile.tokens * grid.cluster.along_tokens;
  }
  const bool is_one_wave =
      grid.cluster_tile_count() <= device.resident_clusters[grid.cluster.blocks()];
  return grid.cluster_tiles.tokens <= (is_one_wave ? 4 : 1);
}

bool Launch::evicts_x_first() const {
  constexpr std::int64_t kL2Bytes = 50 << 20;
  return shape.grid.cluster_tiles.features == 1 && group.first().m * group.first().k * 2 > kL2Bytes;
}

// About what DRAM delivers between one kernel's last load and the next one's first. More than that
// only delays the loads proper.
int Launch::prefetched_k_tiles() const {
  // 4-bit codes are decoded no faster than they arrive, so there a head start is of no use.
  const bool has_head_start = code_bits(shape.format.encoding) > 4;
  const int more_bytes =
      has_head_start ? static_cast<int>(handover.idle_dram_us * kSmBytesPerUs) : 0;
  const int bytes_per_sm = gap_bytes_per_sm(shape, device) + more_bytes;
  const int most_bytes_per_block = 128 * 1024 + more_bytes;
  const TileGrid& grid = shape.grid;
  const int clusters =
      group.is_grouped()
          ? shape.clusters
          : std::min(grid.cluster_tiles.features, device.resident_clusters[grid.cluster.blocks()]);
  const int blocks = clusters * grid.cluster.along_features() * grid.cluster.split_k;
  // The gated decode kernel prefetches the full amount of each of its two weights, which is 1%
  // faster.
  const KernelRow& kernel = kKernels[shape.kernel];
  const int shares = kernel.budget.max_tokens <= 32 ? kernel.weights_per_tile() : 1;
  const int bytes =
      std::min(shares * bytes_per_sm * device.sm_count / blocks, most_bytes_per_block);
  return ceil_div(bytes, kernel.weights_per_tile() * grid.tile.features *
                             static_cast<int>(shape.feature_bytes));
}

// The next kernel's blocks should be placed before the first of ours ends, or two of them would
// land on that SM and decode at half speed. Our blocks end about a sixth of their K apart.
int Launch::lead_k_tiles() const {
  const int k_tiles = shape.grid.k_tiles / shape.grid.cluster.split_k;
  return has_an_sm_for_each_block(shape, device) ? k_tiles / 6 : 0;
}

void Launch::run(const void* kernel, void* params) const {
  const int cluster_blocks = shape.grid.cluster.blocks();
  const bool can_spread = has_an_sm_for_each_block(shape, device);
  // With over half of an SM's shared memory, no two of these blocks can land on one.
  const int least_bytes = can_spread && handover.frees_sms_unevenly ? kHalfSmSharedBytes + 128 : 0;
  const int shared_bytes = std::max(shape.storage.total_bytes(), least_bytes);
  const runtime::Grid grid{
      .blocks = shape.clusters * cluster_blocks,
      .threads = dim3(kKernels[shape.kernel].threads(shape.weight_piece_bytes > 0)),
      .shared_bytes = static_cast<std::size_t>(shared_bytes),
      .cluster_blocks = cluster_blocks};
  runtime::launch_sm90_early(kernel, grid, stream, &params);
  // Blocks that need a whole SM leave the next ones only the few SMs that have none.
  const bool fills_sms = kKernels[shape.kernel].budget.blocks_per_sm == 1 ||
                         shape.storage.total_bytes() > kHalfSmSharedBytes;
  runtime::leave_handover(stream, {.frees_sms_unevenly = !can_spread || fills_sms});
}

}  // namespace torch_ops::sm90
