#include <gtest/gtest.h>

#include <array>
#include <random>
#include <vector>

#include "torch_ops/core/sparse/pattern.h"

namespace torch_ops::sparse {
namespace {

struct Analysed {
  std::vector<std::int64_t> row_starts{0};
  std::vector<std::int32_t> rows;
  std::vector<std::int32_t> columns;
  std::vector<std::int64_t> memory;
  Pattern pattern{};
  Findings findings;

  // Runs of rows whose lengths lie around the limits, with columns drawn from `span` in a row.
  Analysed(unsigned seed, int span) {
    constexpr std::array kLengths{
        0, 1, 7, kShortRowEntries, kShortRowEntries + 1, kTileSteps - 1, kTileSteps, 70'000};
    std::mt19937 random(seed);
    for (int run = 0; run < 8; ++run) {
      const int length = kLengths.at(random() % kLengths.size());
      for (auto count = 1 + random() % (1 + 2000 / (length + 1)); count > 0; --count) {
        rows.insert(rows.end(), length, static_cast<int>(row_starts.size()) - 1);
        row_starts.push_back(std::ssize(rows));
      }
    }
    while (columns.size() < rows.size())
      columns.push_back(65'000 + static_cast<int>(random() % 2) * (span - 1));
    const Shape shape{std::ssize(row_starts) - 1, 65'000 + span, std::ssize(rows)};
    memory.resize(Pattern::bytes(shape) / sizeof(std::int64_t));
    pattern = Pattern::at(memory.data(), shape);
    findings = analyse_on_cpu({shape, {row_starts.data(), true}, {columns.data(), false}}, pattern);
  }
};

TEST(SparsePattern, DecodesToWhatWasGiven) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    const Analysed matrix(seed, 200'000);
    std::vector<std::int32_t> rows(matrix.rows.size(), -1);
    std::vector<std::int32_t> columns(rows);
    decode_on_cpu(matrix.pattern, rows.data(), columns.data());
    ASSERT_EQ(rows, matrix.rows);
    ASSERT_EQ(columns, matrix.columns);
    for (std::int64_t index = 0; index < matrix.pattern.shape.tiles(); ++index) {
      const Tile tile = matrix.pattern.tile(index);
      for (int entry = 0; entry < tile.entries; entry += 13) {
        ASSERT_EQ(matrix.pattern.row(tile, entry), rows.at(tile.start.entry + entry));
      }
    }
  }
}

TEST(SparsePattern, TilesFitSharedMemoryAndFinishEachRowOnce) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    const Analysed matrix(seed, 1);
    std::int64_t finished_rows = 0;
    int open_tiles = 0;
    bool splits = false;
    for (std::int64_t index = 0; index < matrix.pattern.shape.tiles(); ++index) {
      const Tile tile = matrix.pattern.tile(index);
      ASSERT_TRUE(tile.entries <= kMaxTileEntries && tile.pieces >= 1 &&
                  tile.pieces <= kMaxTileRows);
      ASSERT_EQ(tile.start.row, finished_rows);
      ASSERT_EQ(tile.start.tiles_into_row, open_tiles);
      const int finished = tile.pieces - (tile.ends_inside_row ? 1 : 0);
      ASSERT_EQ(tile.closes_row(), open_tiles > 0 && finished > 0);
      finished_rows += finished;
      open_tiles = (finished > 0 ? 0 : open_tiles) + (tile.ends_inside_row ? 1 : 0);
      if (tile.ends_inside_row) {
        splits = true;
        ASSERT_GT(matrix.row_starts.at(finished_rows + 1) - matrix.row_starts.at(finished_rows),
                  kShortRowEntries);
      }
    }
    ASSERT_EQ(finished_rows, matrix.pattern.shape.rows);
    ASSERT_EQ(matrix.findings.first_split_row != Findings::kNowhere, splits);
  }
}

TEST(SparsePattern, ColumnsAreNarrowUpToASpanOf65536) {
  const auto has_wide_tile = [](const Analysed& matrix) {
    for (std::int64_t index = 0; index < matrix.pattern.shape.tiles(); ++index) {
      if (matrix.pattern.tile(index).has_wide_columns()) return true;
    }
    return false;
  };
  EXPECT_FALSE(has_wide_tile(Analysed(1, 65'536)));
  EXPECT_TRUE(has_wide_tile(Analysed(1, 65'537)));
}

}  // namespace
}  // namespace torch_ops::sparse
