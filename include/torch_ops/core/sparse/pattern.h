// Where a sparse matrix's entries are: CSR, cut into tiles of equal work and stored in 16-bit
// pieces.
//
// Walking the matrix takes one step for each entry and one for each row's end. A tile is kTileSteps
// of those, so neither huge rows nor empty ones unbalance it. A cut that would fall inside a short
// row moves back to that row's start, and only long rows are ever split.
//
// Within a tile, the low 16 bits of a row's start tell all of it. The same goes for the columns of
// a tile that spans fewer than 2^16, so their high halves are an array of their own that it skips.
//
// In a power-law graph a few thousand columns have half of the entries. A large pattern has room
// for a hash table of those, whose elements of x an SpMV keeps in shared memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "torch_ops/core/arithmetic.h"

namespace torch_ops::sparse {

inline constexpr int kTileSteps = 896;
inline constexpr int kShortRowEntries = 128;
inline constexpr int kMaxTileEntries = kTileSteps + kShortRowEntries;
inline constexpr int kMaxTileRows = kTileSteps + 1;
inline constexpr std::int64_t kMaxSide = std::numeric_limits<std::int32_t>::max();
inline constexpr std::int32_t kWideColumns = -1;
inline constexpr int kMaxPopularColumns = 30 << 10;
inline constexpr std::uint16_t kPopularMark = 1 << 15;  // In a column's high half.

// A column's one possible place in a table of popular ones.
TORCH_OPS_HOST_DEVICE std::uint32_t popular_place(std::uint32_t column, std::uint32_t places) {
  return std::uint64_t{column * 0x9E3779B1U} * places >> 32;
}

struct Shape {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t entries = 0;

  [[nodiscard]] TORCH_OPS_HOST_DEVICE std::int64_t tiles() const {
    return ceil_div(rows + entries, kTileSteps);
  }

  // Every SM loads the table, which only this many entries repay.
  [[nodiscard]] bool may_have_popular_columns() const { return entries >= 1 << 23; }
};

// A tile ends where the next one starts, and one more follows the last.
struct TileStart {
  std::int64_t entry;
  std::int32_t row;
  std::int32_t tiles_into_row;  // How many earlier tiles hold entries of that row.
  std::int32_t lowest_column;   // Or kWideColumns.
  std::int32_t longest_piece;
};

// A piece is what a tile has of one row. Pieces and entries are counted from the tile's start.
struct Tile {
  TileStart start;
  int entries;
  int pieces;
  bool ends_inside_row;

  TORCH_OPS_HOST_DEVICE Tile(const TileStart& first, const TileStart& next)
      : start(first),
        entries(static_cast<int>(next.entry - first.entry)),
        pieces(next.row - first.row + (next.tiles_into_row > 0 ? 1 : 0)),
        ends_inside_row(next.tiles_into_row > 0) {}

  [[nodiscard]] TORCH_OPS_HOST_DEVICE bool has_wide_columns() const {
    return start.lowest_column == kWideColumns;
  }

  // Whether the first piece is the last one of a row that is split.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE bool closes_row() const {
    return start.tiles_into_row > 0 && pieces > (ends_inside_row ? 1 : 0);
  }

  // Up to piece == pieces. `row_starts` begins at the tile's first row.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE int first_entry(int piece,
                                                      const std::uint16_t* row_starts) const {
    if (piece == 0) return 0;
    return piece >= pieces ? entries : static_cast<std::uint16_t>(row_starts[piece] - start.entry);
  }
};

// A view of one block of memory, aligned to 16 bytes. Each array is padded to a multiple of that.
struct Pattern {
  Shape shape;
  TileStart* tile_starts;
  std::int32_t* popular_columns;
  std::uint16_t* row_starts;
  std::uint16_t* column_lows;
  std::uint16_t* column_highs;

  static std::int64_t bytes(const Shape& shape);
  static Pattern at(const void* memory, const Shape& shape);

  [[nodiscard]] TORCH_OPS_HOST_DEVICE Tile tile(std::int64_t index) const {
    return {tile_starts[index], tile_starts[index + 1]};
  }

  static TORCH_OPS_HOST_DEVICE std::int32_t join_column(std::uint16_t high, std::uint16_t low) {
    return (high << 16 | low) & ~(kPopularMark << 16);
  }

  // Of an entry that is counted from the tile's start.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE std::int32_t row(const Tile& tile, int entry) const {
    int piece = 0;
    for (int beyond = tile.pieces; piece + 1 < beyond;) {
      const int middle = (piece + beyond) / 2;
      (tile.first_entry(middle, row_starts + tile.start.row) <= entry ? piece : beyond) = middle;
    }
    return tile.start.row + piece;
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE std::int32_t column(std::int64_t entry) const {
    return join_column(column_highs[entry], column_lows[entry]);
  }

  TORCH_OPS_HOST_DEVICE void set_column(std::int64_t entry, std::int64_t column) const {
    column_lows[entry] = static_cast<std::uint16_t>(column);
    column_highs[entry] = static_cast<std::uint16_t>(column >> 16);
  }
};

// An array of int32 or int64, as users give them.
struct Indices {
  const void* data = nullptr;
  bool is_64_bit = false;

  TORCH_OPS_HOST_DEVICE std::int64_t operator[](std::int64_t index) const {
    return is_64_bit ? static_cast<const std::int64_t*>(data)[index]
                     : static_cast<const std::int32_t*>(data)[index];
  }
};

// The steps of the analysis that the CPU and the GPU share.
struct Csr {
  Shape shape;
  Indices row_starts;
  Indices columns;

  // Up to row == shape.rows.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE bool has_good_start(std::int64_t row) const {
    const std::int64_t start = row_starts[row];
    const bool is_in_order = row == 0 ? start == 0 : start >= row_starts[row - 1];
    return is_in_order && (row == shape.rows ? start == shape.entries : start <= shape.entries);
  }

  [[nodiscard]] TORCH_OPS_HOST_DEVICE bool is_column(std::int64_t column) const {
    return column >= 0 && column < shape.columns;
  }

  // It reads only within row_starts, even if those are bad. The last two fields are left to fill.
  [[nodiscard]] TORCH_OPS_HOST_DEVICE TileStart cut(std::int64_t tile) const {
    const std::int64_t step = tile * kTileSteps;
    std::int64_t row = 0;  // The last one that starts at or before that step.
    for (std::int64_t beyond = shape.rows + 1; row + 1 < beyond;) {
      const std::int64_t middle = (row + beyond) / 2;
      (row_starts[middle] <= step - middle ? row : beyond) = middle;
    }
    const std::int64_t start = row_starts[row];
    const bool splits =
        row < shape.rows && start < step - row && row_starts[row + 1] - kShortRowEntries > start;
    return {splits ? step - row : start, static_cast<std::int32_t>(row),
            static_cast<std::int32_t>(splits ? tile - (start + row) / kTileSteps : 0), 0, 0};
  }

  static TORCH_OPS_HOST_DEVICE std::int32_t column_base(std::int32_t lowest, std::int32_t highest) {
    return highest - lowest < (1 << 16) ? lowest : kWideColumns;
  }
};

// What a launch has to know of a pattern. It crosses the dispatcher as an integer.
struct Traits {
  bool has_split_rows = true;
  bool is_scattered = false;
  std::uint16_t popular_places = 0;  // 0 if the table is not worth using.

  static Traits from_bits(std::int64_t bits) {
    return {(bits & 1) != 0, (bits & 2) != 0, static_cast<std::uint16_t>(bits >> 2)};
  }
  [[nodiscard]] std::int64_t bits() const {
    return (has_split_rows ? 1 : 0) | (is_scattered ? 2 : 0) | popular_places << 2;
  }
};

// What an analysis reports. The pattern is usable only if nothing is bad.
struct Findings {
  static constexpr std::uint64_t kNowhere = ~std::uint64_t{0};

  std::uint64_t first_bad_row_start = kNowhere;
  std::uint64_t first_bad_column = kNowhere;
  std::uint64_t first_split_row = kNowhere;
  // Entries of tiles with wide columns that are not near the one before. Only the GPU counts them.
  std::uint64_t jumps = 0;
  // Of the second analysis, which is for large scattered patterns on the GPU.
  std::uint64_t popular_entries = 0;
  std::uint16_t popular_places = 0;

  [[nodiscard]] Traits traits(const Shape& shape) const {
    const auto entries = static_cast<std::uint64_t>(shape.entries);
    return {first_split_row != kNowhere, 2 * jumps > entries,
            5 * popular_entries > entries ? popular_places : std::uint16_t{0}};
  }
};

Findings analyse_on_cpu(const Csr& csr, const Pattern& pattern);

// Each entry's row and column.
void decode_on_cpu(const Pattern& pattern, std::int32_t* rows, std::int32_t* columns);

}  // namespace torch_ops::sparse
