// A program that was written against the released headers still compiles, and gets their values.
#include <gtest/gtest.h>

#include "devices.h"
#include "torch_ops/core/cost_model.h"
#include "torch_ops/core/gemm_problem.h"
#include "torch_ops/core/host_vectors.h"
#include "torch_ops/core/linear_group.h"
#include "torch_ops/core/linear_problem.h"
#include "torch_ops/core/plan.h"
#include "torch_ops/core/planner.h"
#include "torch_ops/core/sm90_config.h"
#include "torch_ops/core/sm90_geometry.h"
#include "torch_ops/core/sparse_pattern.h"
#include "torch_ops/core/tile_scheduler.h"
#include "torch_ops/core/tuned_plans.h"

namespace torch_ops::sm90 {
namespace {

TEST(ReleasedHeaders, DescribeALaunch) {
  const auto layer = [](int n) { return LinearProblem::contiguous(200, n, 512, DType::kFloat16); };
  const std::array layers{layer(100), layer(300)};
  const LinearGroup group = LinearGroup::siblings(layers);
  const Sm90Plan plan{128, 104, 128, {2, 1, 2}};
  Geometry geometry{};
  ASSERT_EQ(lay_out(group, h100(), plan, geometry), nullptr);

  const KernelConfig& config = kKernelConfigs.at(geometry.config);
  EXPECT_EQ(geometry.config, 3);
  EXPECT_EQ(config.max_rows(), 2 * kSlabRows);
  EXPECT_EQ(config.threads(true), 2 * kWarpgroupThreads + (1 + kCopierWarps) * kWarpThreads);

  const TileScheduler& tiles = geometry.tiles;
  EXPECT_EQ(tiles.patches(), 4);
  EXPECT_EQ(tiles.seams[0].next_first_row, 128);
  const ClusterPlace place(tiles.cluster, 3);
  EXPECT_EQ(place.row, 1);
  const Tile tile = tiles.tile(3, place);
  EXPECT_EQ(std::tie(tile.layer, tile.first_row, tile.rows, tile.first_token, tile.tokens),
            std::tuple(1, 256, 44, 104, 96));
  EXPECT_EQ(tiles.tile_without_seams(3, place).first_row, 384);
  const BoxRange boxes = tiles.boxes(place);
  EXPECT_EQ(boxes.first * kBoxK, 256);

  const SharedLayout& shared = geometry.shared;
  EXPECT_EQ(shared.box_pair_bytes, (128 + 104) * kBoxRowBytes);
  EXPECT_EQ(shared.inbox_offset, 2 * shared.stage_bytes);
  EXPECT_EQ(shared.total_bytes, shared.inbox_offset + 28 * kPartialBytes + kBarrierBytes);

  LaunchShape shape{};
  ASSERT_EQ(lay_out(group, h100(), plan, shape), nullptr);
  shape.has_aligned_outputs = true;  // A Geometry says nothing of the epilogue.
  EXPECT_EQ(CostModel{}.estimate_us(h100(), geometry), CostModel{}.estimate_us(h100(), shape));
}

}  // namespace
}  // namespace torch_ops::sm90
