#include "torch_ops/core/gemm/plan.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "torch_ops/core/error.h"

namespace torch_ops {
namespace {

// Users store these names, so they must keep their meaning.
TEST(PlanName, SaysWhatItAlwaysSaid) {
  const std::pair<const char*, Plan> known[] = {
      {"cublaslt", CublasLtPlan{}},
      {"cublaslt_66_23_35_1_0_0_2_0_3", CublasLtPlan{{{66, 23, 35, 1, 0, 0, 2, 0, 3}}}},
      {"sm90_48x16x128_cluster2x1_split1_half", Sm90Plan{48, 16, 128, {2, 1, 1}, true}},
      {"sm90_128x256x64_cluster1x2_split3_full", Sm90Plan{128, 256, 64, {1, 2, 3}, false}},
  };
  for (const auto& [name, plan] : known) {
    EXPECT_EQ(plan_name(plan), name);
    EXPECT_TRUE(parse_plan(name) == plan) << name;
  }
}

TEST(PlanName, RefusesEveryTruncationAndExtension) {
  const std::string name = "sm90_48x16x128_cluster2x1_split1_half";
  for (std::size_t length = 0; length < name.size(); ++length) {
    EXPECT_THROW(parse_plan(name.substr(0, length)), Error) << length;
  }
  for (const char* other :
       {"sm90_48x16x128_cluster2x1_split1_half_full", "cublaslt_1_2", "cublaslt ",
        "sm90_99999999999x16x128_cluster2x1_split1_half", "cublaslt_-1_0_0_0_0_0_0_0_0"}) {
    EXPECT_THROW(parse_plan(other), Error) << other;
  }
}

// Under ASan, this is also what shows that the reader stays within its text.
TEST(PlanName, AGarbledOneIsRefusedOrKeepsItsMeaning) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const std::string_view letters = "0123456789_x-";
  int accepted = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string name =
        round % 2 == 0 ? "sm90_48x16x128_cluster2x1_split1_half" : "cublaslt_66_23_35_1_0_0_2_0_3";
    name.replace(random() % name.size(), random() % 3, random() % 12,
                 letters[random() % letters.size()]);
    const std::vector<char> unterminated(name.begin(), name.end());
    try {
      const Plan plan = parse_plan({unterminated.data(), unterminated.size()});
      ASSERT_TRUE(parse_plan(plan_name(plan)) == plan) << name;
      ++accepted;
    } catch (const Error& error) {
      ASSERT_TRUE(std::string_view(error.what()).ends_with("'" + name + "'"));
    }
  }
  EXPECT_GT(accepted, 1000);
}

}  // namespace
}  // namespace torch_ops
