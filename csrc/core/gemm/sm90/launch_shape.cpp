#include "torch_ops/core/gemm/sm90/launch_shape.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "torch_ops/core/gemm/sm90/group_table.h"
#include "torch_ops/core/gemm/sm90/quantized_x.h"
#include "torch_ops/core/gemm/sm90/segments.h"

namespace torch_ops::sm90 {
namespace {

// Leaves room for a tile's coordinates to run past the edge.
constexpr std::int64_t kMaxExtent = std::numeric_limits<int>::max() - (1 << 20);

// Weight rows in a raster group. With 128 x 256 tiles, a wave then covers about 2048 x 2048.
constexpr int kRasterFeatures = 2048;

const char* malformed(const Sm90Plan& plan) {
  const auto is_multiple = [](int value, int unit) {
    return value > 0 && value <= kMostStageK && value % unit == 0;
  };
  if (!is_multiple(plan.rows, 8) || !is_multiple(plan.tokens, kFragmentTokens) ||
      !is_multiple(plan.stage_k, kTileK)) {
    return "a tile's rows and tokens must be multiples of 8 and its K of 64, up to 512";
  }
  const ClusterShape& cluster = plan.cluster;
  if (cluster.along_features() < 1 || cluster.along_features() > 2 || cluster.along_tokens < 1 ||
      cluster.along_tokens > 2) {
    return "a cluster must be 1 or 2 blocks along the rows and along the tokens";
  }
  if (cluster.split_k < 1 || cluster.split_k > kMaxClusterBlocks / cluster.multicast_blocks()) {
    return "a cluster, its split included, must have 1 to 8 blocks";
  }
  if (plan.ping_pong && (plan.half_sm || cluster.split_k > 1)) {
    return "ping-pong needs a whole SM and all of K";
  }
  return nullptr;
}

const char* unsuited_to_format(const LinearGroup& group, const Sm90Plan& plan) {
  const LinearProblem& problem = group.first();
  if (!problem.weight_format.is_dense() && plan.rows % packed::kStripRows != 0) {
    return "a tile of packed weights has rows in sixteens";
  }
  if (group.is_grouped() && plan.cluster.along_features() > 1) {
    return "the blocks of a grouped product cannot share x";
  }
  if (plan.stage_k % k_tile_depth(operands_of(group)) != 0)
    return "with quantize_x, K comes in steps of 128";
  if (problem.quantize_x && problem.weight_format.has_groups() && plan.cluster.along_tokens > 1) {
    return "with quantize_x, blocks cannot share a weight that has groups";
  }
  return nullptr;
}

bool has_segments(const LinearGroup& group) {
  return !group.is_grouped() && std::ranges::any_of(group.layers(), [](const auto& each) {
    return segments_of(each) > 1;
  });
}

const char* unsuited_to_invariance(const LinearGroup& group, const Sm90Plan& plan) {
  if (!group.first().batch_invariant) return nullptr;
  const int split_k = plan.cluster.split_k;
  if (group.is_grouped()) {
    return split_k > 1 ? "batch_invariant=True rules out split-K for a grouped product" : nullptr;
  }
  if (split_k == 1 && operands_of(group) == Operands::kDense) return nullptr;
  for (const LinearProblem& layer : group.layers()) {
    if (segments_of(layer) == split_k) continue;
    if (segments_of(layer) == 1) return "batch_invariant=True rules out split-K for this N and K";
    return segments_of(layer) == 4 ? "batch_invariant=True splits this K in 4"
                                   : "batch_invariant=True splits this K in 8";
  }
  return nullptr;
}

// The weight path that reads as much as it can in place.
WeightPathKind best_path(const LinearGroup& group) {
  if (!can_read_transposed(group)) return {operands_of(group)};
  const MatrixLayout& x = group.first().x;
  return x.transposed && x.alignment_bytes >= 16 ? kBothTransposed : kTransposedWeights;
}

Extent tile_unit(const WeightPathKind& path) {
  const int features = path.operands == Operands::kDense ? 8 : packed::kStripRows;
  return {path.is_transposed ? kMmaFeatures : features,
          path.has_transposed_x ? kTransposedBoxRows : kFragmentTokens};
}

bool suits(const KernelRow& kernel, const LinearGroup& group, WeightPathKind path) {
  path.copier_warps = kernel.weights.copier_warps;  // Copiers are optional, so they do not count.
  if (kernel.weights != path || kernel.is_gated() != group.is_gated() ||
      kernel.keeps_slopes() != group.first().keeps_slope ||
      kernel.is_grouped() != group.is_grouped()) {
    return false;
  }
  if (group.is_grouped()) return true;
  if (group.is_summed()) return kernel.scheduler == SchedulerKind::kSummed;
  return group.outputs().size() > 1 ? kernel.scheduler == SchedulerKind::kSiblings
                                    : kernel.epilogue != EpilogueKind::kBias;
}

std::optional<int> first_kernel_for(const LinearGroup& group, Extent tile, const Sm90Plan& plan,
                                    const WeightPathKind& path) {
  for (int index = 0; index < std::ssize(kKernels); ++index) {
    const KernelRow& kernel = kKernels[index];
    if (tile.features <= kernel.max_features() && tile.tokens <= kernel.budget.max_tokens &&
        kernel.is_ping_pong() == plan.ping_pong && suits(kernel, group, path)) {
      return plan.half_sm && kernel.budget.blocks_per_sm < 2 ? std::nullopt : std::optional(index);
    }
  }
  return std::nullopt;
}

// Few kernels sum segments, but every plan without a split has to run. So its tile is cut down to
// the largest that those kernels have.
Sm90Plan cut_down_for_segments(const LinearGroup& group, const Sm90Plan& plan) {
  const KernelRow& kernel = *std::ranges::find_if(kKernels, [&](const KernelRow& each) {
    return each.weights.sums_segments && each.is_gated() == group.is_gated();
  });
  return {std::min(plan.rows, kernel.max_features()),
          std::min(plan.tokens, kernel.budget.max_tokens), plan.stage_k, plan.cluster};
}

void cut_into_tiles(const LinearGroup& group, const Sm90Plan& plan, Extent unit,
                    LaunchShape& shape) {
  const LinearProblem& problem = group.first();
  TileGrid& grid = shape.grid;
  grid.problem = {static_cast<int>(problem.n), static_cast<int>(problem.m)};
  grid.k_tiles = 0;
  for (const LinearProblem& term : group.terms()) {
    grid.k_tiles += static_cast<int>(ceil_div(term.k, k_tile_depth(operands_of(group))));
  }
  grid.tile = {std::min(plan.rows, round_up(static_cast<int>(group.largest_n()), unit.features)),
               std::min(plan.tokens, round_up(grid.problem.tokens, unit.tokens))};
  shape.layers = {};
  for (const LinearProblem& layer : group.outputs().subspan(1)) {
    const int first = round_up(grid.problem.features, grid.tile.features);
    shape.layers.boundaries[shape.layers.count++] = {grid.problem.features, first};
    grid.problem.features = first + static_cast<int>(layer.n);
  }
  grid.cluster = plan.cluster;
  const int cluster_features = grid.tile.features * plan.cluster.along_features();
  grid.cluster_tiles = {
      ceil_div(grid.problem.features, cluster_features),
      ceil_div(grid.problem.tokens, grid.tile.tokens * plan.cluster.along_tokens)};
  if (group.is_grouped()) {
    // At worst, each group's last tile holds one row.
    const int groups = std::min(group.stack().groups, grid.problem.tokens);
    grid.cluster_tiles.tokens =
        groups + (grid.problem.tokens - groups) / (grid.tile.tokens * plan.cluster.along_tokens);
    grid.interleaves_gate = group.stack().gate_rows == GateRows::kEven;
  }
  const int raster_features = group.is_gated() ? kRasterFeatures / 2 : kRasterFeatures;
  const int raster_groups =
      ceil_div(grid.cluster_tiles.features, ceil_div(raster_features, cluster_features));
  grid.raster_width = ceil_div(grid.cluster_tiles.features, raster_groups);
}

// Threads copy more slowly than TMA, so they only bring a weight that is read once.
int weight_piece_bytes(const LinearGroup& group, const LaunchShape& shape) {
  int alignment_bytes = MatrixLayout::kMaxAlignmentBytes;
  for (const LinearProblem& layer : group.layers()) {
    alignment_bytes = std::min(alignment_bytes, layer.weight.alignment_bytes);
  }
  const TileGrid& grid = shape.grid;
  if (alignment_bytes >= 16 || group.has_transposed_weight() ||
      grid.cluster_tiles.tokens * grid.cluster.along_tokens > 1 ||
      kKernels[shape.kernel].weights.copier_warps == 0) {
    return 0;
  }
  const auto bytes = static_cast<int>(std::gcd(alignment_bytes, 2 * group.first().k));
  return bytes >= 4 ? bytes : 0;
}

void count_repacked_bytes(const LinearGroup& group, LaunchShape& shape) {
  const LinearProblem& problem = group.first();
  const std::int64_t row_bytes = repacked_stride(problem) * size_bytes(problem.dtype);
  const WeightPathKind& path = kKernels[shape.kernel].weights;
  const bool reads_x_in_place = problem.x.has_aligned_rows() || path.has_transposed_x;
  shape.repacked_x_bytes = reads_x_in_place ? 0 : problem.m * row_bytes;
  if (problem.quantize_x) shape.repacked_x_bytes = QuantizedX(problem).total_bytes;
  shape.repacked_weight_bytes = 0;
  if (shape.weight_piece_bytes > 0 || path.is_transposed) return;
  for (const LinearProblem& layer : group.layers()) {
    if (!layer.weight.has_aligned_rows()) shape.repacked_weight_bytes += layer.n * row_bytes;
  }
}

// Lays a well-formed plan out on a kernel with this weight path.
const char* fit(const LinearGroup& group, const DeviceDescription& device, const Sm90Plan& plan,
                const WeightPathKind& path, LaunchShape& shape) {
  const LinearProblem& problem = group.first();
  const Extent unit = tile_unit(path);
  if (plan.rows % unit.features != 0 || plan.tokens % unit.tokens != 0) {
    return "a tile of a transposed operand has its side in multiples of 64";
  }
  const int split_k = plan.cluster.split_k;
  const int resident_clusters = device.resident_clusters[plan.cluster.blocks()];
  if (resident_clusters == 0) return "this stream's SMs cannot hold a cluster of that size";

  cut_into_tiles(group, plan, unit, shape);
  const TileGrid& grid = shape.grid;
  if (split_k > grid.k_tiles) return "K is too short for that split";
  if (std::int64_t{grid.cluster_tiles.features} * grid.cluster_tiles.tokens >
      kMaxExtent / kMaxClusterBlocks) {
    return "it would take too many tiles";
  }
  const std::optional<int> kernel = first_kernel_for(group, grid.tile, plan, path);
  if (!kernel && plan.ping_pong) return "no ping-pong kernel takes this call with such a tile";
  if (!kernel) return "the tile's sums do not fit in the registers";
  shape.kernel = *kernel;

  const int cluster_tiles = grid.cluster_tile_count();
  // A grouped kernel's block is slow to start, so it loops over tiles even on half an SM.
  const bool is_persistent = (!plan.half_sm || group.is_grouped()) && split_k == 1;
  const int places = (plan.half_sm ? 2 : 1) * resident_clusters;
  shape.clusters = is_persistent ? std::min(cluster_tiles, places) : cluster_tiles;
  const packed::Layout weight{problem.weight_format, group.weight_rows(problem), problem.k};
  shape.format = problem.weight_format;
  shape.activates = problem.activation != Activation::kNone;
  shape.adds_residual = problem.has_residual();
  shape.has_aligned_outputs = std::ranges::all_of(group.outputs(), [](const LinearProblem& layer) {
    return layer.n % 8 == 0 && layer.out.has_aligned_rows() &&
           (!layer.has_residual() || layer.residual.has_aligned_rows());
  });
  const std::int64_t k_tiles = ceil_div(problem.k, k_tile_depth(path.operands));
  shape.feature_bytes = static_cast<double>(weight.rows_offset()) /
                        static_cast<double>(weight.strips() * packed::kStripRows * k_tiles);
  const auto storage =
      lay_out_storage({.kernel = kKernels[shape.kernel],
                       .grid = grid,
                       .weight = weight,
                       .tiles_per_block = ceil_div(cluster_tiles, shape.clusters),
                       .k_tiles_per_stage = plan.stage_k / k_tile_depth(operands_of(group)),
                       .budget_bytes = plan.half_sm ? kHalfSmSharedBytes : kFullSmSharedBytes,
                       .batch_invariant = problem.batch_invariant,
                       .groups = group.stack().groups});
  if (!storage) return "it does not fit in shared memory";
  shape.storage = *storage;
  shape.weight_piece_bytes = weight_piece_bytes(group, shape);
  count_repacked_bytes(group, shape);
  shape.loads_x_by_stage = !group.is_grouped() && code_bits(problem.weight_format.encoding) == 4 &&
                           problem.k % kTileK == 0 &&
                           problem.m <= std::min(grid.tile.tokens, 2 * kFragmentTokens);
  return nullptr;
}

// A grouped product has no workspace for copies.
const char* stack_obstacle(const LinearGroup& group) {
  const LinearProblem& layer = group.first();
  const WeightStack& stack = group.stack();
  if (stack.groups > kMostGroups) return "the Hopper kernel takes up to 1024 groups";
  if (layer.k % 8 != 0 || !layer.x.has_aligned_rows() || layer.x.stride > kMaxExtent ||
      layer.weight.alignment_bytes < 16 || stack.matrix_stride_bytes % 16 != 0) {
    return "the Hopper kernel needs a grouped product's K in eights, and its rows on 16-byte "
           "boundaries";
  }
  const int unit = layer.weight_format.is_dense() ? 8 : packed::kStripRows;
  if (group.is_gated() && (layer.n % unit != 0 || 2 * layer.n > kMaxExtent)) {
    return "the Hopper kernel needs a gated stack's outputs in eights, or in sixteens if it is "
           "packed";
  }
  return nullptr;
}

}  // namespace

Operands operands_of(const LinearGroup& group) {
  if (group.first().quantize_x) return Operands::kFloat8;
  return group.first().weight_format.is_dense() ? Operands::kDense : Operands::kDecoded;
}

bool can_read_transposed(const LinearGroup& group) {
  return std::ranges::all_of(group.layers(), [](const LinearProblem& layer) {
    return layer.weight.transposed && layer.weight.alignment_bytes >= 16;
  });
}

Extent tile_unit(const LinearGroup& group) { return tile_unit(best_path(group)); }

int segments_of(const LinearProblem& layer) {
  return layer.batch_invariant ? invariant_segments(layer.n, layer.k) : 1;
}

int widest_tile_tokens(const LinearGroup& group) {
  const bool sums_segments = has_segments(group) && operands_of(group) == Operands::kDense;
  int tokens = 0;
  for (const KernelRow& kernel : kKernels) {
    if (sums_segments ? suits(kernel, group, kSegmentedWeights)
                      : suits(kernel, group, best_path(group)) ||
                            suits(kernel, group, {operands_of(group)})) {
      tokens = std::max(tokens, kernel.budget.max_tokens);
    }
  }
  return tokens;
}

const char* obstacle(DType dtype, const DeviceDescription& device) {
  if (!device.sm90_obstacle.empty()) return device.sm90_obstacle.c_str();
  const bool is_taken = dtype == DType::kFloat16 || dtype == DType::kBFloat16;
  return is_taken ? nullptr : "the Hopper kernel takes float16 and bfloat16 only";
}

const char* obstacle(const LinearGroup& group, const DeviceDescription& device) {
  const LinearProblem& first = group.first();
  if (const char* why = obstacle(first.dtype, device)) return why;
  if (const WeightFormat& format = first.weight_format; !format.is_dense()) {
    if (!format.is_packed()) return "the Hopper kernel does not take this weight format";
    if (!format.decodes_to(first.dtype)) return "the weight was packed for the other 16-bit dtype";
  }
  if (const WeightFormat& format = first.weight_format; first.quantize_x) {
    if (format.encoding != WeightEncoding::kFloat8) return "quantize_x needs an fp8 weight";
    if (format.has_groups() && format.group_size < kFloat8TileK) {
      return "the FP8 tensor cores take groups of at least 128";
    }
  }
  for (const LinearProblem& layer : group.layers()) {
    if (std::min({layer.m, layer.n, layer.k}) == 0) return "there is nothing to multiply";
    if (layer.weight_format.is_dense()) continue;
    if (!layer.weight.has_aligned_rows()) return "a packed weight must be aligned to 16 bytes";
    if (layer.weight.stride <
        packed::Layout{layer.weight_format, group.weight_rows(layer), layer.k}.total_bytes()) {
      return "a packed weight has fewer bytes than its format and shape need";
    }
  }
  std::int64_t k = 0;
  for (const LinearProblem& term : group.terms()) k += term.k;
  if (std::max({first.m, group.total_n(), k}) > kMaxExtent) {
    return "the Hopper kernel takes M, N and K up to 2^31 - 2^20";
  }
  const auto has_aligned_x = [](const LinearProblem& term) { return term.x.has_aligned_rows(); };
  if (group.is_summed() &&
      !(can_read_transposed(group) && std::ranges::all_of(group.terms(), has_aligned_x))) {
    return "summed layers need row-major x and transposed weights, on 16-byte boundaries";
  }
  if (first.keeps_slope && (!first.weight_format.is_dense() || has_segments(group))) {
    return "no kernel keeps the slopes of a packed layer, or of one whose K has segments";
  }
  return group.is_grouped() ? stack_obstacle(group) : nullptr;
}

const char* lay_out(const LinearGroup& group, const DeviceDescription& device, const Sm90Plan& plan,
                    LaunchShape& shape) {
  if (const char* why = obstacle(group, device)) return why;
  if (const char* why = malformed(plan)) return why;
  if (const char* why = unsuited_to_format(group, plan)) return why;
  if (const char* why = unsuited_to_invariance(group, plan)) return why;
  if (plan.cluster.split_k == 1 && has_segments(group)) {
    return fit(group, device, cut_down_for_segments(group, plan), kSegmentedWeights, shape);
  }
  // A plan whose tiles do not suit the transposed kernels runs on row-major copies.
  const WeightPathKind best = best_path(group);
  if (best.has_transposed_x && fit(group, device, plan, best, shape) == nullptr) return nullptr;
  if (best.is_transposed && fit(group, device, plan, kTransposedWeights, shape) == nullptr) {
    return nullptr;
  }
  return fit(group, device, plan, group.is_grouped() ? best : WeightPathKind{best.operands}, shape);
}

std::int64_t repacked_stride(const LinearProblem& problem) { return round_up(problem.k, kTileK); }

}  // namespace torch_ops::sm90
