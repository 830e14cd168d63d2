// A sparse matrix times a dense one, on the CPU. One thread sums a whole row, in an order that the
// row alone decides, so the bits do not depend on the number of threads.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "torch_ops/core/sparse/pattern.h"

namespace torch_ops::sparse {

// x and the result are contiguous, with `width` columns.
template <class Value, class Sum>
struct RowProducts {
  Pattern pattern;
  const Value* values;
  const Value* x;
  std::int64_t width;
  Value* rounded;  // One of these two gets the result.
  Sum* unrounded;

  // The rows that start in these tiles.
  [[gnu::flatten]] void write(std::int64_t first_tile, std::int64_t end_tile) const {
    for (std::int64_t index = first_tile; index < end_tile; ++index) {
      const Tile tile = pattern.tile(index);
      if (width != 1) {
        for_each_row(index, [&](std::int64_t row, Entries entries) { write_row(row, entries); });
      } else if (tile.ends_inside_row || tile.entries == 0) {
        write_elements(index, [&](std::int64_t entry) { return x[pattern.column(entry)]; });
      } else if (tile.has_wide_columns()) {
        write_wide_elements(index, tile);
      } else {
        const std::int32_t lowest = tile.start.lowest_column;
        write_elements(index, [&, near = x + lowest](std::int64_t entry) {
          return near[static_cast<std::uint16_t>(pattern.column_lows[entry] - lowest)];
        });
      }
    }
  }

 private:
  struct Entries {
    std::int64_t begin;
    std::int64_t end;
  };

  void for_each_row(std::int64_t index, auto visit) const {
    const Tile tile = pattern.tile(index);
    const std::uint16_t* starts = pattern.row_starts + tile.start.row;
    const std::int64_t first = tile.start.entry;
    int piece = tile.start.tiles_into_row > 0 ? 1 : 0;
    if (piece >= tile.pieces) return;
    const std::int64_t last_end =
        tile.ends_inside_row ? end_of_row(index + 1) : first + tile.entries;
    std::int64_t begin = first + tile.first_entry(piece, starts);
    for (; piece < tile.pieces; ++piece) {
      const std::int64_t end =
          piece + 1 < tile.pieces ? first + tile.first_entry(piece + 1, starts) : last_end;
      visit(tile.start.row + piece, Entries{begin, end});
      begin = end;
    }
  }

  // Of the one that this tile continues.
  [[nodiscard]] std::int64_t end_of_row(std::int64_t index) const {
    while (!pattern.tile(index).closes_row()) ++index;
    const Tile tile = pattern.tile(index);
    return tile.start.entry + tile.first_entry(1, pattern.row_starts + tile.start.row);
  }

  // The columns are joined first, in a loop that vectorises. More loads of x then overlap.
  void write_wide_elements(std::int64_t index, const Tile& tile) const {
    constexpr int kUnit = 8;  // The pattern's arrays are padded to that.
    const std::int64_t first = tile.start.entry & -kUnit;
    std::uint32_t columns[kMaxTileEntries + kUnit];
    for (std::int64_t done = 0; first + done < tile.start.entry + tile.entries; done += kUnit) {
      for (int i = 0; i < kUnit; ++i) columns[done + i] = pattern.column(first + done + i);
    }
    write_elements(index, [&](std::int64_t entry) { return x[columns[entry - first]]; });
  }

  // Of a vector. Terms are widened eight at a time, since that costs as much as a product.
  void write_elements(std::int64_t index, auto factor_of) const {
    const auto term = [&](std::int64_t entry) { return values[entry] * factor_of(entry); };
    for_each_row(index, [&](std::int64_t row, Entries entries) {
      const auto four = [&](std::int64_t i) {
        return (term(i) + term(i + 1)) + (term(i + 2) + term(i + 3));
      };
      Sum sum{};
      std::int64_t i = entries.begin;
      constexpr int kAhead = 512;  // The hardware's own prefetcher falls behind.
      __builtin_prefetch(values + entries.end + kAhead);
      for (; i + 8 <= entries.end; i += 8) {
        __builtin_prefetch(values + i + kAhead);
        __builtin_prefetch(pattern.column_lows + i + 2 * kAhead);
        __builtin_prefetch(pattern.column_highs + i + 2 * kAhead);
        sum += Sum(four(i) + four(i + 4));
      }
      Value rest{};
      if (i + 4 <= entries.end) rest = four(std::exchange(i, i + 4));
      for (; i < entries.end; ++i) rest += term(i);
      store(row, sum + Sum(rest));
    });
  }

  void write_row(std::int64_t row, Entries entries) const {
    std::int64_t column = 0;
    for (; column + 16 <= width; column += 16) write_columns<16>(row, entries, column);
    for (; column + 4 <= width; column += 4) write_columns<4>(row, entries, column);
    for (; column < width; ++column) write_columns<1>(row, entries, column);
  }

  template <int kColumns>
  void write_columns(std::int64_t row, Entries entries, std::int64_t first) const {
    std::array<Sum, kColumns> sums{};
    for (std::int64_t entry = entries.begin; entry < entries.end; ++entry) {
      const Sum value(values[entry]);
      const Value* factors = x + pattern.column(entry) * width + first;
#pragma GCC unroll 16
      for (int i = 0; i < kColumns; ++i) sums[i] += value * Sum(factors[i]);
    }
    for (int i = 0; i < kColumns; ++i) store(row * width + first + i, sums[i]);
  }

  void store(std::int64_t index, Sum sum) const {
    if (rounded != nullptr) {
      rounded[index] = Value(sum);
    } else {
      unrounded[index] = sum;
    }
  }
};

}  // namespace torch_ops::sparse
