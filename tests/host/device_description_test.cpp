#include "torch_ops/core/device_description.h"

#include <gtest/gtest.h>

namespace torch_ops {
namespace {

constexpr DeviceRates kMeasured;

TEST(DeviceRates, FollowTheClocksAndTheBus) {
  const DeviceRates rates = DeviceRates::of("NVIDIA H200", 2 * 2619'000, 2 * 5120, 990'000);
  EXPECT_DOUBLE_EQ(rates.dram_bytes_per_us, 4 * kMeasured.dram_bytes_per_us);
  EXPECT_DOUBLE_EQ(rates.flop_per_sm_us, kMeasured.flop_per_sm_us / 2);
}

TEST(DeviceRates, StayAnH100sWhereTheDriverGivesNoClocks) {
  const DeviceRates rates = DeviceRates::of("NVIDIA GB10", 0, 256, 0);
  EXPECT_EQ(rates.dram_bytes_per_us, kMeasured.dram_bytes_per_us);
  EXPECT_EQ(rates.flop_per_sm_us, kMeasured.flop_per_sm_us);
}

TEST(DeviceRates, KnowAnH20ByItsName) {
  for (const char* name : {"NVIDIA H20", "NVIDIA H20-3e"}) {
    EXPECT_LT(DeviceRates::of(name, 2619'000, 6144, 1980'000).flop_per_sm_us,
              kMeasured.flop_per_sm_us / 3);
  }
}

}  // namespace
}  // namespace torch_ops
