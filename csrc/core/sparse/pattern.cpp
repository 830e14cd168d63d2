#include "torch_ops/core/sparse/pattern.h"

#include <algorithm>
#include <array>

namespace torch_ops::sparse {
namespace {

// Of the arrays in a Pattern's order, and of its end.
std::array<std::int64_t, 6> byte_offsets(const Shape& shape) {
  const std::array sizes{
      (shape.tiles() + 1) * std::int64_t{sizeof(TileStart)},
      std::int64_t{shape.may_have_popular_columns() ? 4 * kMaxPopularColumns : 0},
      2 * (shape.rows + 1), 2 * shape.entries, 2 * shape.entries};
  std::array<std::int64_t, 6> offsets{};
  for (std::size_t i = 0; i < sizes.size(); ++i)
    offsets[i + 1] = offsets[i] + round_up(sizes[i], 16);
  return offsets;
}

void describe_tile(const Pattern& pattern, std::int64_t index) {
  const Tile tile = pattern.tile(index);
  TileStart& start = pattern.tile_starts[index];
  const std::uint16_t* row_starts = pattern.row_starts + start.row;
  for (int piece = 0; piece < tile.pieces; ++piece) {
    const int length =
        tile.first_entry(piece + 1, row_starts) - tile.first_entry(piece, row_starts);
    start.longest_piece = std::max(start.longest_piece, length);
  }
  std::int32_t lowest = kMaxSide;
  std::int32_t highest = 0;
  for (std::int64_t entry = start.entry; entry < start.entry + tile.entries; ++entry) {
    lowest = std::min(lowest, pattern.column(entry));
    highest = std::max(highest, pattern.column(entry));
  }
  start.lowest_column = Csr::column_base(lowest, highest);
}

}  // namespace

std::int64_t Pattern::bytes(const Shape& shape) { return byte_offsets(shape).back(); }

Pattern Pattern::at(const void* memory, const Shape& shape) {
  auto* first = static_cast<std::byte*>(const_cast<void*>(memory));
  const std::array offsets = byte_offsets(shape);
  const auto array = [&](int i) { return reinterpret_cast<std::uint16_t*>(first + offsets.at(i)); };
  return {shape,
          reinterpret_cast<TileStart*>(first),
          reinterpret_cast<std::int32_t*>(array(1)),
          array(2),
          array(3),
          array(4)};
}

Findings analyse_on_cpu(const Csr& csr, const Pattern& pattern) {
  for (std::int64_t row = 0; row <= csr.shape.rows; ++row) {
    if (!csr.has_good_start(row)) return {.first_bad_row_start = static_cast<std::uint64_t>(row)};
    pattern.row_starts[row] = static_cast<std::uint16_t>(csr.row_starts[row]);
  }
  for (std::int64_t entry = 0; entry < csr.shape.entries; ++entry) {
    const std::int64_t column = csr.columns[entry];
    if (!csr.is_column(column)) return {.first_bad_column = static_cast<std::uint64_t>(entry)};
    pattern.set_column(entry, column);
  }
  Findings findings;
  for (std::int64_t tile = csr.shape.tiles(); tile >= 0; --tile) {
    const TileStart& start = pattern.tile_starts[tile] = csr.cut(tile);
    if (start.tiles_into_row > 0) findings.first_split_row = start.row;
    if (tile < csr.shape.tiles()) describe_tile(pattern, tile);
  }
  return findings;
}

void decode_on_cpu(const Pattern& pattern, std::int32_t* rows, std::int32_t* columns) {
  for (std::int64_t index = 0; index < pattern.shape.tiles(); ++index) {
    const Tile tile = pattern.tile(index);
    const std::uint16_t* row_starts = pattern.row_starts + tile.start.row;
    for (int piece = 0; piece < tile.pieces; ++piece) {
      std::fill(rows + tile.start.entry + tile.first_entry(piece, row_starts),
                rows + tile.start.entry + tile.first_entry(piece + 1, row_starts),
                tile.start.row + piece);
    }
  }
  for (std::int64_t entry = 0; entry < pattern.shape.entries; ++entry) {
    columns[entry] = pattern.column(entry);
  }
}

}  // namespace torch_ops::sparse
