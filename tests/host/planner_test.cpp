#include "torch_ops/core/gemm/planner.h"

#include <gtest/gtest.h>

#include "devices.h"
#include "torch_ops/core/error.h"
#include "torch_ops/core/gemm/sm90/launch_shape.h"
#include "torch_ops/core/gemm/tuned_plans.h"

namespace torch_ops {
namespace {

LinearProblem bf16(std::int64_t m, std::int64_t n, std::int64_t k) {
  return LinearProblem::contiguous(m, n, k, DType::kBFloat16);
}

LinearProblem transposed(LinearProblem problem) {
  problem.weight = MatrixLayout::of(nullptr, problem.n, problem.dtype);
  problem.weight.transposed = true;
  return problem;
}

LinearProblem float32(std::int64_t m, std::int64_t n, std::int64_t k) {
  return LinearProblem::contiguous(m, n, k, DType::kFloat32);
}

bool picks_cublaslt(const LinearProblem& problem, const DeviceDescription& device = h100()) {
  return std::holds_alternative<CublasLtPlan>(choose_plan(problem, device).plan);
}

sm90::LaunchShape chosen_shape(const LinearProblem& problem,
                               const DeviceDescription& device = h100()) {
  sm90::LaunchShape shape{};
  const Sm90Plan plan = std::get<Sm90Plan>(choose_plan(problem, device).plan);
  EXPECT_EQ(sm90::lay_out(problem, device, plan, shape), nullptr);
  return shape;
}

TEST(Planner, FillsTheGpuInOneWaveAtDecodeSizes) {
  for (int m = 1; m <= 128; ++m) {
    const sm90::TileGrid grid = chosen_shape(bf16(m, 6144, 4096)).grid;
    EXPECT_GE(grid.cluster_tile_count() * grid.cluster.blocks(), 120) << m;
    EXPECT_LE(grid.cluster_tile_count(), h100().resident_clusters.at(grid.cluster.blocks())) << m;
    EXPECT_EQ(grid.cluster_tiles.tokens, 1) << "the weight must be read once, M = " << m;
  }
}

TEST(Planner, RefusesAWeightFormatThatNoKernelTakes) {
  for (const WeightFormat format :
       {WeightFormat{WeightEncoding::kInt4}, WeightFormat{.group_size = 128},
        WeightFormat{static_cast<WeightEncoding>(99)}}) {
    LinearProblem problem = bf16(16, 4096, 4096);
    problem.weight_format = format;
    for (const DeviceDescription& device : {h100(), a100()}) {
      EXPECT_THROW(choose_plan(problem, device), Error);
      EXPECT_NE(plan_obstacle(problem, device, CublasLtPlan{}), nullptr);
      EXPECT_NE(plan_obstacle(problem, device, Sm90Plan{64, 16, 64, {}}), nullptr);
    }
  }
}

TEST(WeightFormat, IsPartOfTheTuningKey) {
  const TunedPlans tuned({{"H100", 132, DType::kBFloat16, 64, 64, 1, 8, CublasLtPlan{}}});
  LinearProblem problem = bf16(4, 64, 64);
  EXPECT_NE(tuned.find(problem, h100()), nullptr);
  problem.weight_format.encoding = WeightEncoding::kInt8;
  EXPECT_EQ(tuned.find(problem, h100()), nullptr);
}

TEST(Planner, GivesAGroupOneLaunchAtEveryM) {
  for (int m = 1; m < 20000; m += 1 + m / 3) {
    const std::array qkv{bf16(m, 4096, 4096), bf16(m, 1024, 4096), bf16(m, 1024, 4096)};
    const LinearProblem gate = bf16(m, 14336, 4096);
    for (const LinearGroup& group :
         {LinearGroup::siblings(qkv), LinearGroup::gated(gate, gate.weight)}) {
      EXPECT_TRUE(std::holds_alternative<Sm90Plan>(choose_plan(group, h100()).plan)) << m;
    }
  }
}

TEST(Planner, GivesAGroupedProductAPlanThatRunsAtEveryM) {
  for (const int groups : {1, 8, 128, 1024}) {
    for (const GateRows gate : {GateRows::kNone, GateRows::kFirstHalf, GateRows::kEven}) {
      for (int m = 1; m < 300000; m += 1 + m / 2) {
        const LinearGroup group =
            LinearGroup::grouped(bf16(m, 768, 2048), {groups, 2 * 1536 * 2048, 0, gate});
        sm90::LaunchShape shape{};
        const Sm90Plan plan = std::get<Sm90Plan>(choose_plan(group, h100()).plan);
        EXPECT_EQ(sm90::lay_out(group, h100(), plan, shape), nullptr) << groups << ", " << m;
      }
    }
  }
}

TEST(Planner, GivesEveryConsumerOfAGatedTileFeatures) {
  for (const auto& [n, k] : {std::pair{14336, 4096}, {11008, 4096}, {3584, 8192}}) {
    for (int m = 256; m <= 1024; m += 8) {
      const LinearProblem gate = bf16(m, n, k);
      const LinearGroup group = LinearGroup::gated(gate, gate.weight);
      sm90::LaunchShape shape{};
      const Sm90Plan plan = std::get<Sm90Plan>(choose_plan(group, h100()).plan);
      ASSERT_EQ(sm90::lay_out(group, h100(), plan, shape), nullptr);
      const int consumers = sm90::kKernels.at(shape.kernel).budget.consumers;
      EXPECT_GT(shape.grid.tile.features, (consumers - 1) * sm90::kMmaFeatures) << m << " x " << n;
    }
  }
}

TEST(Planner, ChoosesAsItSaysForAKindOfLayer) {
  for (const DeviceDescription& device : {h100(), a100()}) {
    for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
      for (const int n : {4096, 4099}) {
        const char* why = why_always_cublaslt({dtype, n % 8 != 0, false}, device);
        for (const int m : {1, 31, n % 8 == 0 ? 5000 : 8}) {
          LinearProblem problem = transposed(LinearProblem::contiguous(m, n, 4096, dtype));
          problem.activation = Activation::kRelu;
          EXPECT_EQ(picks_cublaslt(problem, device), why != nullptr);
        }
      }
    }
  }
}

TEST(Planner, TakesALoneLayerInBraces) {
  EXPECT_EQ(choose_plan({8, 64, 64}, a100()).reason, "the GPU is not a Hopper");
}

TEST(LinearGroup, RefusesLayersThatCannotShareALaunch) {
  LinearProblem activated = bf16(8, 64, 64);
  activated.activation = Activation::kRelu;
  for (const std::vector<LinearProblem>& layers : {std::vector<LinearProblem>{},
                                                   std::vector(kMaxLayers + 1, bf16(8, 64, 64)),
                                                   {bf16(8, 64, 64), bf16(9, 64, 64)},
                                                   {activated, activated}}) {
    EXPECT_THROW(LinearGroup::siblings(layers), Error);
  }
  activated.bias = activated.weight;
  EXPECT_THROW(LinearGroup::gated(activated, activated.weight), Error);
}

TEST(Planner, CutsAnInvariantKAtTheSamePlacesForEveryM) {
  for (const auto& [n, k, segments] :
       {std::array{256, 7168, 8}, {64, 4096, 4}, {128, 2048, 1}, {4096, 14336, 1}}) {
    for (int m = 1; m < 20000; m += 1 + m / 3) {
      for (LinearProblem problem : {bf16(m, n, k), transposed(bf16(m, n, k))}) {
        problem.batch_invariant = true;
        for (const DeviceDescription& device : {h100(), h100_partition()}) {
          const sm90::LaunchShape shape = chosen_shape(problem, device);
          const bool in_one_block = sm90::kKernels.at(shape.kernel).weights.sums_segments;
          EXPECT_EQ(shape.grid.cluster.split_k, in_one_block ? 1 : segments) << m << " x " << n;
          EXPECT_EQ(shape.storage.ring.consumers_along_k, 1);
        }
      }
    }
  }
}

TEST(Planner, HasAPlanForSegmentsInAPartitionUnlessTheyArePacked) {
  LinearProblem layer = bf16(1, 764, 7273);
  layer.batch_invariant = true;
  for (; layer.m < 1000; layer.m += 7) {
    EXPECT_NO_THROW(choose_plan(LinearGroup::gated(layer, layer.weight), h100_partition()));
  }
  layer.weight_format = {WeightEncoding::kInt8};
  layer.weight = {packed::Layout{layer.weight_format, layer.n, layer.k}.total_bytes(), 256};
  EXPECT_NO_THROW(choose_plan(layer, h100()));
  EXPECT_THROW(choose_plan(layer, h100_partition()), Error);
}

TEST(Planner, HasAPlanForEveryTrainingLaunch) {
  for (int m = 1; m < 20000; m += 1 + m / 3) {
    LinearProblem layer = bf16(m, 1096, 520);
    layer.activation = Activation::kSilu;
    layer.keeps_slope = true;
    const std::array terms{transposed(bf16(m, 520, 1096)), transposed(bf16(m, 520, 8))};
    for (const LinearGroup& group : {LinearGroup(layer), LinearGroup::gated(layer, layer.weight),
                                     LinearGroup::summed(terms)}) {
      EXPECT_TRUE(std::holds_alternative<Sm90Plan>(choose_plan(group, h100()).plan)) << m;
      EXPECT_THROW(choose_plan(group, a100()), Error);
    }
  }
}

TEST(Planner, KeepsAPersistentGridWithinAPartition) {
  LinearProblem problem = bf16(4096, 4096, 4096);
  problem.batch_invariant = true;
  const sm90::LaunchShape shape = chosen_shape(problem, h100_partition());
  EXPECT_EQ(shape.clusters * shape.grid.cluster.blocks(), 16);
}

TEST(Planner, LeavesToCublasLtWhatTheKernelCannotDo) {
  EXPECT_EQ(choose_plan(bf16(8, 64, 64), a100()).reason, "the GPU is not a Hopper");
  EXPECT_TRUE(picks_cublaslt(LinearProblem::contiguous(8, 64, 64, DType::kFloat64)));
  EXPECT_TRUE(picks_cublaslt(bf16(8, 64, 0)));
  EXPECT_TRUE(picks_cublaslt(bf16(std::int64_t{1} << 31, 8, 8)));
}

TEST(Planner, LeavesToCublasLtWhatItDoesFaster) {
  EXPECT_FALSE(picks_cublaslt(transposed(bf16(128, 4096, 4096))));
  EXPECT_TRUE(picks_cublaslt(transposed(bf16(512, 4096, 4096))));
  EXPECT_TRUE(picks_cublaslt(transposed(bf16(8, 4099, 4096))));
  EXPECT_FALSE(picks_cublaslt(transposed(bf16(5000, 4099, 4096))));
  EXPECT_TRUE(picks_cublaslt(transposed(bf16(8, 4096, 4099))));
  LinearProblem awkward = bf16(1254, 384, 7168);
  EXPECT_TRUE(picks_cublaslt(awkward));
  awkward.activation = Activation::kSilu;
  EXPECT_FALSE(picks_cublaslt(awkward));
  EXPECT_FALSE(picks_cublaslt(bf16(1254, 385, 7168)));
  EXPECT_TRUE(picks_cublaslt(bf16(1024, 1024, 1024)));
  EXPECT_FALSE(picks_cublaslt(bf16(256, 256, 256)));
  EXPECT_TRUE(picks_cublaslt(bf16(64, 64, 65536)));
  EXPECT_FALSE(picks_cublaslt(bf16(16, 16384, 53248)));
}

TEST(Planner, ReadsATransposedWeightInPlaceAtEverySize) {
  for (const int n : {8, 200, 1096, 28672}) {
    for (int m = 1; m < 20000; m += 1 + m / 3) {
      LinearProblem problem = transposed(bf16(m, n, 1024));
      problem.batch_invariant = true;
      const sm90::LaunchShape shape = chosen_shape(problem);
      EXPECT_TRUE(sm90::kKernels.at(shape.kernel).weights.is_transposed) << m << " x " << n;
      EXPECT_EQ(shape.repacked_weight_bytes, 0);
    }
  }
}

TEST(Planner, TakesFloat32ForFewRowsOrLittleWork) {
  EXPECT_FALSE(picks_cublaslt(float32(8, 6144, 4096)));
  EXPECT_FALSE(picks_cublaslt(float32(40, 256, 576)));
  EXPECT_FALSE(picks_cublaslt(float32(12, 256, 576)));
  EXPECT_FALSE(picks_cublaslt(float32(14, 8192, 3072)));
  EXPECT_TRUE(picks_cublaslt(float32(32, 6144, 4096)));
  EXPECT_TRUE(picks_cublaslt(float32(1, 64, 28672))) << "it would leave most SMs idle";
  EXPECT_TRUE(picks_cublaslt(float32(8, 6144, 4098)));
  EXPECT_TRUE(picks_cublaslt(float32(8, 6144, 4096), a100()));
}

TEST(Planner, NeverDropsBatchInvariance) {
  LinearProblem problem = bf16(8, 4096, 4096);
  problem.batch_invariant = problem.weight.transposed = true;
  EXPECT_FALSE(picks_cublaslt(problem));
  EXPECT_THROW(choose_plan(problem, a100()), Error);
  EXPECT_NE(plan_obstacle(problem, h100(), CublasLtPlan{}), nullptr);
}

TEST(Planner, NeedsNoWorkspaceForAlignedInputsOfAnyN) {
  for (const std::int64_t n : {8, 4099, 50257}) {
    const sm90::LaunchShape shape = chosen_shape(bf16(16, n, 768));
    EXPECT_EQ(shape.repacked_x_bytes + shape.repacked_weight_bytes, 0);
  }
}

TEST(TunedPlans, ApplyToTheirOwnKindOfLaunch) {
  const LinearProblem layer = bf16(4, 64, 128);
  const std::array groups{LinearGroup(layer), LinearGroup::gated(layer, layer.weight),
                          LinearGroup::siblings(std::array{layer, bf16(4, 8, 128)})};
  std::vector<TunedPlan> plans(3, {"H100", 132, DType::kBFloat16, 64, 128, 1, 8, Sm90Plan{}});
  plans[1].is_gated = true;
  plans[2].siblings = {8};
  for (std::size_t tuned = 0; tuned < plans.size(); ++tuned) {
    for (std::size_t asked = 0; asked < groups.size(); ++asked) {
      EXPECT_EQ(TunedPlans({plans[tuned]}).find(groups[asked], h100()) != nullptr, tuned == asked);
    }
  }
}

TEST(TunedPlans, LeaveTf32ItsTensorCores) {
  const Plan plan = parse_plan("sm90_8x8x128_cluster1x1_split1_half");
  const TunedPlans tuned({{"H100", 132, DType::kFloat32, 64, 128, 1, 8, plan}});
  LinearProblem problem = float32(8, 64, 128);
  EXPECT_NE(tuned.find(problem, h100()), nullptr);
  problem.allow_tf32 = true;
  EXPECT_EQ(tuned.find(problem, h100()), nullptr);
}

TEST(TunedPlans, ApplyToTheirRangeOnTheirGpu) {
  const TunedPlans tuned({{"H100", 132, DType::kBFloat16, 64, 128, 9, 16, CublasLtPlan{}}});
  for (int m = 1; m < 20; ++m) {
    EXPECT_EQ(tuned.find(bf16(m, 64, 128), h100()) != nullptr, m >= 9 && m <= 16);
  }
  EXPECT_EQ(tuned.find(bf16(9, 128, 64), h100()), nullptr);
  EXPECT_EQ(tuned.find(bf16(9, 64, 128), h100_partition()), nullptr);
  EXPECT_FALSE(tuned.is_only_for_others(h100_partition()));
  EXPECT_TRUE(tuned.is_only_for_others(a100()));
  EXPECT_FALSE(TunedPlans().is_only_for_others(a100()));
}

}  // namespace
}  // namespace torch_ops
