// What the kernel takes on trust from its launch shape, for every plan of many problems.
#include "torch_ops/core/gemm/sm90/launch_shape.h"

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <random>
#include <vector>

#include "devices.h"
#include "torch_ops/core/gemm/planner.h"

namespace torch_ops::sm90 {
namespace {

constexpr std::array kFormats{
    WeightFormat{WeightEncoding::kLossless},
    WeightFormat{WeightEncoding::kFloat8},
    WeightFormat{WeightEncoding::kFloat8, GroupScale::kFloat32, false, 256},
    WeightFormat{WeightEncoding::kInt8, GroupScale::kFloat32, true, 32},
    WeightFormat{WeightEncoding::kInt4, GroupScale::kBFloat16, false, 128},
    WeightFormat{WeightEncoding::kInt4, GroupScale::kBFloat16, true, WeightFormat::kWholeRow},
    WeightFormat{WeightEncoding::kMxFloat4, GroupScale::kExponent, false, 32},
};

using Check = std::function<void(const LinearGroup&, const Sm90Plan&, const LaunchShape&)>;

// Single, gated and sibling layers take turns.
void for_each_shape(int problems, const Check& check, bool are_packed = false) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  const auto size = [&](int most_bits) {
    const auto bits = 1 + random() % most_bits;
    return static_cast<std::int64_t>(1 + random() % (1U << bits));
  };
  for (int i = 0; i < problems && !testing::Test::HasFailure(); ++i) {
    const DeviceDescription device = i % 4 == 0 ? h100_partition() : h100();
    const std::int64_t m = size(12);
    const std::int64_t k = size(14);
    std::vector<LinearProblem> layers(i % 3 == 2 ? 2 + random() % (kMaxLayers - 1) : 1);
    const WeightFormat format = are_packed ? kFormats[random() % kFormats.size()] : WeightFormat{};
    for (auto& layer : layers) {
      layer = LinearProblem::contiguous(m, size(15), k, DType::kBFloat16);
      if (!are_packed) continue;
      layer.weight_format = format;
      layer.weight = {packed::Layout{format, layer.n, k}.total_bytes(), 256};
      layer.quantize_x = format.encoding == WeightEncoding::kFloat8 && i % 5 < 3;
    }
    const LinearGroup group = i % 3 == 1 ? LinearGroup::gated(layers[0], layers[0].weight)
                                         : LinearGroup::siblings(layers);
    const std::vector<RankedPlan> ranked = rank_sm90_plans(group, device);
    ASSERT_FALSE(ranked.empty()) << "problem " << i;
    for (const RankedPlan& each : ranked) {
      SCOPED_TRACE(testing::Message() << plan_name(each.plan) << " for problem " << i);
      LaunchShape shape{};
      ASSERT_EQ(lay_out(group, device, each.plan, shape), nullptr);
      check(group, each.plan, shape);
    }
  }
}

TEST(TileGrid, HandsOutEveryOutputAndEveryKTileOnce) {
  for_each_shape(90, [](const LinearGroup& group, const Sm90Plan&, const LaunchShape& shape) {
    const TileGrid& grid = shape.grid;
    // For each layer and tile, the next k-tile that is still owed.
    std::map<std::array<int, 3>, int> next_k;
    std::vector<std::int64_t> outputs(group.outputs().size());
    for (int index = 0; index < grid.cluster_tile_count(); ++index) {
      for (int rank = 0; rank < grid.cluster.blocks(); ++rank) {
        const ClusterCoord coord(grid.cluster, rank);
        const WorkTile tile = shape.layers.locate(grid.work_tile(index, coord), grid);
        const KRange range = grid.k_range(coord);
        ASSERT_GT(range.count, 0);
        ASSERT_LT(tile.layer, std::ssize(outputs));
        if (tile.features == 0 || tile.tokens == 0) continue;
        ASSERT_EQ(tile.first_feature % grid.tile.features + tile.first_token % grid.tile.tokens, 0);
        ASSERT_LE(tile.first_feature + tile.features, group.outputs()[tile.layer].n);
        int& next = next_k[{tile.layer, tile.first_feature, tile.first_token}];
        ASSERT_EQ(range.first, next);
        next += range.count;
        if (next == grid.k_tiles) outputs[tile.layer] += std::int64_t{tile.features} * tile.tokens;
      }
    }
    for (std::size_t layer = 0; layer < outputs.size(); ++layer) {
      EXPECT_EQ(outputs[layer], grid.problem.tokens * group.outputs()[layer].n);
    }
  });
}

TEST(TileGrid, BlocksThatMulticastNeedTheSameOperands) {
  const TileGrid grid{{1000, 700}, 9, {64, 48}, {2, 2, 2}, {8, 8}, 3};
  for (int index = 0; index < grid.cluster_tile_count(); ++index) {
    for (int rank = 0; rank < 8; ++rank) {
      const auto tile_of = [&](int other) { return grid.work_tile(index, {grid.cluster, other}); };
      EXPECT_EQ(tile_of(rank).first_token, tile_of(rank ^ 1).first_token);
      EXPECT_EQ(tile_of(rank).first_feature, tile_of(rank ^ 2).first_feature);
      EXPECT_EQ(grid.k_range({grid.cluster, rank}).first,
                grid.k_range({grid.cluster, rank ^ 3}).first);
    }
  }
}

TEST(StorageLayout, HoldsEverythingWithinTheBudget) {
  for_each_shape(600, [](const LinearGroup& group, const Sm90Plan& plan, const LaunchShape& shape) {
    const auto& [ring, partials, output, barriers_offset, group_table_bytes] = shape.storage;
    const TileGrid& grid = shape.grid;
    const KernelRow& kernel = kKernels.at(shape.kernel);
    EXPECT_EQ(kernel.epilogue == EpilogueKind::kGated, group.is_gated());
    EXPECT_TRUE(kernel.scheduler == SchedulerKind::kSiblings || group.outputs().size() == 1);
    EXPECT_EQ(kernel.is_ping_pong(), plan.ping_pong);
    const int output_tiles = kernel.budget.teams * kernel.max_features() / kMmaFeatures;
    const int ring_bytes = ring.stages * ring.stage_bytes;
    EXPECT_LE(shape.storage.total_bytes(), plan.half_sm ? kHalfSmSharedBytes : kFullSmSharedBytes);
    EXPECT_LE(ring.stages, kMaxStages);
    EXPECT_EQ((ring.weight_bytes | ring.x_offset | ring.k_tile_bytes | output.offset) % 1024, 0);
    const int rows_read =
        (kernel.weights_per_tile() - 1) * grid.tile.features + kernel.max_features();
    EXPECT_LE(ring_bytes - ring.k_tile_bytes + rows_read * kSwizzleRowBytes, barriers_offset);

    EXPECT_GE(output.borrowed_tokens + output.tokens,
              plan.ping_pong ? 16 : round_up(grid.tile.tokens, 16));
    EXPECT_LE(output_tiles * output.borrowed_tokens * kSwizzleRowBytes, ring.stage_bytes);
    EXPECT_LE(output.offset + output_tiles * output.tokens * kSwizzleRowBytes, barriers_offset);
    const bool loops = shape.clusters < grid.cluster_tile_count() || plan.ping_pong;
    EXPECT_EQ(output.offset, loops ? ring_bytes : 0);
    const int split_k = grid.cluster.split_k;
    const int fills = ceil_div(ceil_div(grid.k_tiles, split_k), ring.k_tiles_per_stage);
    EXPECT_GE(ring.stages, loops || fills > 1 ? 2 : 1);

    if (split_k > 1) {
      EXPECT_FALSE(loops);
      EXPECT_GE(partials.fragments * split_k * kFragmentTokens, grid.tile.tokens);
      EXPECT_EQ(partials.overlays_ring, partials.offset < ring_bytes);
      const int fragments = kernel.weights_per_tile() * output_tiles * split_k * partials.fragments;
      EXPECT_LE(partials.offset + fragments * sizeof(PartialFragment), barriers_offset);
    }
  });
}

TEST(StorageLayout, HoldsAllThatIsReadOfPackedWeights) {
  const auto check = [](const LinearGroup& group, const Sm90Plan& plan, const LaunchShape& shape) {
    const RingLayout& ring = shape.storage.ring;
    const TileGrid& grid = shape.grid;
    const KernelRow& kernel = kKernels.at(shape.kernel);
    const LinearProblem& layer = group.first();
    const Operands operands = layer.quantize_x ? Operands::kFloat8 : Operands::kDecoded;
    ASSERT_EQ(kernel.weights.operands, operands);
    EXPECT_LE(shape.storage.total_bytes(), plan.half_sm ? kHalfSmSharedBytes : kFullSmSharedBytes);
    EXPECT_EQ(ring.stage_bytes % kSwizzleAlignmentBytes, 0);
    EXPECT_TRUE(ring.consumers_along_k == 1 || grid.cluster.split_k > 1);

    const packed::Layout weight{layer.weight_format, layer.n, layer.k};
    const auto stage = PackedStageLayout::of(weight, operands, grid.tile, ring.k_tiles_per_stage);
    const int weights_end = stage.offset + kernel.weights_per_tile() * stage.weight_bytes;
    EXPECT_LE(weights_end + stage.token_scales_bytes, ring.stage_bytes);
    const int room = shape.storage.barriers_offset - (ring.stages - 1) * ring.stage_bytes;
    const int extra_tokens = kernel.widths.for_tokens(grid.tile.tokens) - grid.tile.tokens;
    EXPECT_LE(stage.offset + extra_tokens * kSwizzleRowBytes, room);
    if (layer.quantize_x) {
      const int extra_features = kernel.max_features() - grid.tile.features;
      EXPECT_LE(weights_end + extra_features * packed::kTileColumns, room);
    }

    if (!weight.format.has_groups()) return;
    const std::int64_t depth = k_tile_depth(operands);
    for (int first = 0; first < std::min(grid.k_tiles, 9); ++first) {
      const std::int64_t end = std::min(first + ring.k_tiles_per_stage, grid.k_tiles) * depth;
      const int size = weight.format.group_size;
      EXPECT_LT((end - 1) / size - first * depth / size, stage.groups);
    }
  };
  for_each_shape(300, check, /*are_packed=*/true);
}

TEST(LaunchShape, RefusesMalformedPlans) {
  const LinearProblem problem = LinearProblem::contiguous(512, 512, 128, DType::kFloat16);
  for (const Sm90Plan& plan :
       {Sm90Plan{0, 8, 64, {}}, Sm90Plan{-8, 8, 64, {}}, Sm90Plan{64, 12, 64, {}},
        Sm90Plan{64, 8, 32, {}}, Sm90Plan{64, 8, 64, {4, 1, 1}}, Sm90Plan{64, 8, 64, {1, 0, 1}},
        Sm90Plan{64, 8, 64, {2, 2, 3}}, Sm90Plan{64, 8, 64, {1, 1, 0}},
        Sm90Plan{64, 8, 64, {1, 1, 3}}, Sm90Plan{256, 256, 64, {}},
        Sm90Plan{128, 256, 64, {}, true}}) {
    LaunchShape shape{};
    EXPECT_NE(lay_out(problem, h100(), plan, shape), nullptr) << plan_name(plan);
  }
}

}  // namespace
}  // namespace torch_ops::sm90
