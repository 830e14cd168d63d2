#include "torch_ops/core/element_loop.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "torch_ops/core/error.h"

namespace torch_ops {
namespace {

using Sizes = std::vector<std::int64_t>;
using Visits = std::vector<std::tuple<std::int64_t, std::int64_t, std::int64_t>>;

Visits visits_of(const ElementLoop& loop, int width = 1) {
  Visits visits;
  for (std::int64_t index = 0; index < loop.count; ++index) {
    const ElementOffsets at = loop.offsets(index);
    for (int i = 0; i < width; ++i) {
      visits.emplace_back(at.out * width + i, at.x * width + i, at.y * width + i);
    }
  }
  return visits;
}

TEST(ElementLoop, OperandsThatAreDenseInOneOrderAreFlat) {
  const Sizes strides{1, 999, 12, 3};
  const auto loop = ElementLoop::over(Sizes{3, 1, 5, 4}, strides, strides, strides);
  EXPECT_TRUE(loop.is_flat());
  EXPECT_EQ(loop.count, 60);
  EXPECT_EQ(ElementLoop::over(Sizes{3, 0}, Sizes{1, 3}, Sizes{1, 3}, Sizes{1, 3}).count, 0);
  EXPECT_EQ(ElementLoop::over({}, {}, {}, {}).count, 1);
}

TEST(ElementLoop, VisitsEveryElementInTheOutputsOrder) {
  const auto loop =
      ElementLoop::over(Sizes{2, 3, 4}, Sizes{12, 1, 3}, Sizes{0, 8, 2}, Sizes{100, 2, 6});
  Visits expected;
  for (int i = 0; i < 24; ++i) {
    const int a = i / 12;
    const int b = i % 3;
    const int c = i / 3 % 4;
    expected.emplace_back(i, 8 * b + 2 * c, 100 * a + 2 * b + 6 * c);
  }
  EXPECT_EQ(visits_of(loop), expected);
}

TEST(ElementLoop, PacksNeedWholeAlignedRuns) {
  const auto rows = [](std::int64_t columns, std::int64_t x_stride) {
    return ElementLoop::over(Sizes{5, columns}, Sizes{16, 1}, Sizes{x_stride, 1}, Sizes{0, 1});
  };
  ASSERT_TRUE(rows(8, 24).divides_into_packs(4));
  EXPECT_EQ(visits_of(rows(8, 24).in_packs(4), 4), visits_of(rows(8, 24)));
  EXPECT_FALSE(rows(8, 26).divides_into_packs(4));
  EXPECT_FALSE(rows(10, 24).divides_into_packs(4));
}

TEST(ElementLoop, AnExpandedColumnRepeatsWithinAPack) {
  const auto loop = ElementLoop::over(Sizes{5, 8}, Sizes{8, 1}, Sizes{3, 0}, Sizes{16, 1});
  EXPECT_FALSE(loop.divides_into_packs(4));
  ASSERT_TRUE(loop.divides_into_packs_or_repeats(4));
  EXPECT_EQ(loop.in_packs(4).offsets(5), (ElementOffsets{.out = 5, .x = 6, .y = 9}));
}

TEST(ElementLoop, RefusesTooManyDimensions) {
  Sizes strides{1};
  while (strides.size() <= ElementLoop::kMaxDims) strides.push_back(3 * strides.back());
  EXPECT_THROW(ElementLoop::over(Sizes(strides.size(), 2), strides, strides, strides), Error);
}

TEST(PackedRange, CoversEachElementOnceAndKeepsClearOfTheEnds) {
  for (const int width : {2, 4, 8}) {
    for (int lead = 0; lead < 8 * width; ++lead) {
      for (int count = 0; count < 100; ++count) {
        const auto range = PackedRange::of(count, width, lead);
        std::vector<int> visits(count);
        for (std::int64_t first = range.origin; first < count + width; first += width) {
          if (!range.holds_pack_at(first)) continue;
          ASSERT_EQ((first + lead) % width, 0);
          ASSERT_TRUE(first >= width && first + 2 * width <= count);
          for (int i = 0; i < width; ++i) ++visits.at(first + i);
        }
        ASSERT_LE(range.edge_elements(), PackedRange::kMaxEdgeElements);
        for (int i = 0; i < range.edge_elements(); ++i) ++visits.at(range.edge_element(i));
        ASSERT_EQ(std::ranges::count(visits, 1), count) << width << " " << lead;
      }
    }
  }
}

}  // namespace
}  // namespace torch_ops
