// What the kernel takes on trust from its geometry, for every plan of many problems.
#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <random>
#include <vector>

#include "devices.h"
#include "torch_ops/core/planner.h"
#include "torch_ops/core/sm90_config.h"
#include "torch_ops/core/sm90_geometry.h"

namespace torch_ops::sm90 {
namespace {

using Check = std::function<void(const LinearGroup&, const Sm90Plan&, const Geometry&)>;

// Lone, gated and sibling layers take turns.
void for_each_geometry(int problems, const Check& check) {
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
    for (auto& layer : layers) layer = LinearProblem::contiguous(m, size(15), k, DType::kFloat16);
    const LinearGroup group = i % 3 == 1 ? LinearGroup::gated(layers[0], layers[0].weight)
                                         : LinearGroup::siblings(layers);
    const std::vector<RankedPlan> ranked = rank_sm90_plans(group, device);
    ASSERT_FALSE(ranked.empty()) << "problem " << i;
    for (const RankedPlan& each : ranked) {
      SCOPED_TRACE(testing::Message() << plan_name(each.plan) << " for problem " << i);
      Geometry geometry{};
      ASSERT_EQ(lay_out(group, device, each.plan, geometry), nullptr);
      check(group, each.plan, geometry);
    }
  }
}

TEST(TileScheduler, HandsOutEveryOutputAndEveryBoxOnce) {
  for_each_geometry(90, [](const LinearGroup& group, const Sm90Plan&, const Geometry& geometry) {
    const TileScheduler& tiles = geometry.tiles;
    // For each layer and tile, the next box of K that is still owed.
    std::map<std::array<int, 3>, int> next_box;
    std::vector<std::int64_t> outputs(group.outputs().size());
    for (int patch = 0; patch < tiles.patches(); ++patch) {
      for (int rank = 0; rank < tiles.cluster.blocks(); ++rank) {
        const ClusterPlace place(tiles.cluster, rank);
        const Tile tile = tiles.tile(patch, place);
        const BoxRange boxes = tiles.boxes(place);
        ASSERT_GT(boxes.count, 0);
        ASSERT_LT(tile.layer, std::ssize(outputs));
        if (tile.rows == 0 || tile.tokens == 0) continue;
        ASSERT_EQ(tile.first_row % tiles.tile_rows + tile.first_token % tiles.tile_tokens, 0);
        ASSERT_LE(tile.first_row + tile.rows, group.outputs()[tile.layer].n);
        int& next = next_box[{tile.layer, tile.first_row, tile.first_token}];
        ASSERT_EQ(boxes.first, next);
        next += boxes.count;
        if (next == tiles.k_boxes) outputs[tile.layer] += std::int64_t{tile.rows} * tile.tokens;
      }
    }
    for (std::size_t layer = 0; layer < outputs.size(); ++layer) {
      EXPECT_EQ(outputs[layer], tiles.m * group.outputs()[layer].n);
    }
  });
}

TEST(TileScheduler, BlocksThatMulticastNeedTheSameBoxes) {
  const TileScheduler tiles{1000, 700, 9, 64, 48, {2, 2, 2}, 8, 8, 3};
  for (int patch = 0; patch < tiles.patches(); ++patch) {
    for (int rank = 0; rank < 8; ++rank) {
      const auto tile_of = [&](int other) { return tiles.tile(patch, {tiles.cluster, other}); };
      EXPECT_EQ(tile_of(rank).first_token, tile_of(rank ^ 1).first_token);
      EXPECT_EQ(tile_of(rank).first_row, tile_of(rank ^ 2).first_row);
      EXPECT_EQ(tiles.boxes({tiles.cluster, rank}).first,
                tiles.boxes({tiles.cluster, rank ^ 3}).first);
    }
  }
}

TEST(SharedLayout, HoldsEverythingWithinTheBudget) {
  for_each_geometry(600, [](const LinearGroup& group, const Sm90Plan& plan,
                            const Geometry& geometry) {
    const SharedLayout& shared = geometry.shared;
    const TileScheduler& tiles = geometry.tiles;
    const KernelConfig& config = kKernelConfigs.at(geometry.config);
    EXPECT_EQ(config.gated, group.is_gated());
    const int slabs = config.max_rows() / kSlabRows;
    const int ring_bytes = shared.stages * shared.stage_bytes;
    EXPECT_LE(shared.total_bytes, plan.half_sm ? kHalfSmSharedBytes : kFullSmSharedBytes);
    EXPECT_LE(shared.stages, kMaxStages);
    EXPECT_EQ((shared.x_offset | shared.box_pair_bytes | shared.staging_offset) % 1024, 0);
    const int rows_read = (config.weights() - 1) * tiles.tile_rows + config.max_rows();
    EXPECT_LE(ring_bytes - shared.box_pair_bytes + rows_read * kBoxRowBytes, shared.barrier_offset);

    EXPECT_GE(shared.borrowed_tokens + shared.staging_tokens, round_up(tiles.tile_tokens, 16));
    EXPECT_LE(slabs * shared.borrowed_tokens * kBoxRowBytes, shared.stage_bytes);
    EXPECT_LE(shared.staging_offset + slabs * shared.staging_tokens * kBoxRowBytes,
              shared.barrier_offset);
    const bool loops = geometry.clusters < tiles.patches();
    EXPECT_EQ(shared.staging_offset, loops ? ring_bytes : 0);
    const int steps = ceil_div(ceil_div(tiles.k_boxes, tiles.cluster.split_k), shared.stage_boxes);
    EXPECT_GE(shared.stages, loops || steps > 1 ? 2 : 1);

    if (const int split_k = tiles.cluster.split_k; split_k > 1) {
      EXPECT_FALSE(loops);
      const int inbox_bytes = config.weights() * slabs * split_k *
                              ceil_div(tiles.tile_tokens / kTokenGroup, split_k) * kPartialBytes;
      EXPECT_LE(shared.inbox_offset + inbox_bytes, shared.barrier_offset);
    }
  });
}

TEST(Geometry, RefusesMalformedPlans) {
  const LinearProblem problem = LinearProblem::contiguous(512, 512, 128, DType::kFloat16);
  for (const Sm90Plan& plan :
       {Sm90Plan{0, 8, 64, {}}, Sm90Plan{-8, 8, 64, {}}, Sm90Plan{64, 12, 64, {}},
        Sm90Plan{64, 8, 32, {}}, Sm90Plan{64, 8, 64, {4, 1, 1}}, Sm90Plan{64, 8, 64, {1, 0, 1}},
        Sm90Plan{64, 8, 64, {2, 2, 3}}, Sm90Plan{64, 8, 64, {1, 1, 0}},
        Sm90Plan{64, 8, 64, {1, 1, 3}}, Sm90Plan{256, 256, 64, {}},
        Sm90Plan{128, 256, 64, {}, true}}) {
    Geometry geometry{};
    EXPECT_NE(lay_out(problem, h100(), plan, geometry), nullptr) << plan_name(plan);
  }
}

}  // namespace
}  // namespace torch_ops::sm90
