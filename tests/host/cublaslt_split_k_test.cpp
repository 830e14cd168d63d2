#include "torch_ops/core/gemm/cublaslt_split_k.h"

#include <gtest/gtest.h>

#include "torch_ops/core/arithmetic.h"

namespace torch_ops::cublaslt {
namespace {

std::int64_t terms_covered(std::int64_t k, std::int64_t split) {
  return split == 1 ? k : split * 64 * ceil_div(k / split, std::int64_t{64});
}

TEST(CublasLtSplitK, KnowsTheSplitsThatLeaveTermsOver) {
  EXPECT_TRUE(drops_terms(14088, 20));
  EXPECT_FALSE(drops_terms(14080, 20));
  EXPECT_FALSE(drops_terms(14088, 19));
  EXPECT_TRUE(may_drop_terms(14088));
  EXPECT_FALSE(may_drop_terms(64));
}

TEST(CublasLtSplitK, ASoundSplitCoversAllOfK) {
  for (std::int64_t k = 1; k <= 32768; ++k) {
    for (std::int32_t split = 1; split <= 132; ++split) {
      const std::int32_t sound = sound_split(kFirstFaultyAlgorithm, k, split);
      ASSERT_GE(terms_covered(k, sound), k) << k << " in " << split;
      ASSERT_TRUE(sound == split || (sound < split && drops_terms(k, split)));
    }
  }
}

TEST(CublasLtSplitK, LeavesTheOlderAlgorithmsAlone) {
  EXPECT_EQ(sound_split(21, 14088, 20), 20);
  EXPECT_EQ(sound_split(kFirstFaultyAlgorithm, 14088, 20), 19);
}

}  // namespace
}  // namespace torch_ops::cublaslt
