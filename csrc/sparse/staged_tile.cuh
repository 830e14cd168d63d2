// A tile's entries in shared memory. They come in bulk copies that take no registers, so all of a
// tile is in flight at once, and its rows can then be walked in any order.
#pragma once

#include "sparse/operands.cuh"
#include "torch_ops/device/bulk_copy.cuh"

namespace torch_ops::sparse {

// Copies start and end at multiples of this many elements, so a tile's first entry is seldom in
// slot 0. Entries are named by their slots.
inline constexpr int kCopyUnit = kPackBytes / sizeof(std::uint16_t);
inline constexpr int kSlots = kMaxTileEntries + kCopyUnit;

template <class T>
struct TileStorage {
  alignas(kPackBytes) T values[kSlots];
  alignas(kPackBytes) std::uint16_t column_lows[kSlots];
  alignas(kPackBytes) std::uint16_t column_highs[kSlots];
  alignas(kPackBytes) std::uint16_t row_starts[round_up(kMaxTileRows, kCopyUnit) + kCopyUnit];
  std::uint64_t barrier;
};

using TileCopies = BulkCopies<4>;

template <class T>
class StagedTile : public Tile {
 public:
  using Sum = ValueSum<T>;

  // The whole block calls it, and it returns when the copies have landed.
  __device__ __forceinline__ StagedTile(const Operands<T>& operands, unsigned index,
                                        TileStorage<T>& storage, const TileCopies& copies)
      : Tile(operands.pattern.tile(index)), operands_(operands), storage_(storage) {
    const Pattern& pattern = operands.pattern;
    const bool streamed = operands.matrix_is_streamed;
    copies.start(0, streamed, [&] { return copy_of_values(); });
    copies.start(1, streamed, [&] {
      return copy_of(storage.column_lows, pattern.column_lows, start.entry, entries);
    });
    copies.start(2, streamed, [&] {
      return has_wide_columns()
                 ? copy_of(storage.column_highs, pattern.column_highs, start.entry, entries)
                 : Copy{};
    });
    copies.start(3, streamed, [&] {
      return copy_of(storage.row_starts, pattern.row_starts, start.row, pieces);
    });
    // The lanes that copy the last few values do not all arrive at the barrier.
    if (start.entry + entries > (pattern.shape.entries & -kCopyUnit)) __syncthreads();
    copies.wait();
  }

  __device__ __forceinline__ Slots slots() const {
    return {skew(start.entry), skew(start.entry) + entries};
  }

  // Empty beyond the last piece.
  __device__ __forceinline__ Slots slots_of(int piece) const {
    const std::uint16_t* row_starts = storage_.row_starts + skew(start.row);
    return {skew(start.entry) + first_entry(piece, row_starts),
            skew(start.entry) + first_entry(piece + 1, row_starts)};
  }

  __device__ __forceinline__ Sum value(int slot) const {
    return operands_.as_factor(storage_.values[slot]);
  }

  // Calls body(row_of_x), where row_of_x(slot) is the address of x[the slot's column][offset]. One
  // branch on the width of the columns then serves all that the body does.
  template <class Body>
  __device__ __forceinline__ void with_rows_of_x(std::int64_t offset, Body body) const {
    const auto rows_after = [&](const T* x, std::uint32_t rows) {
      return advanced(x, rows, operands_.x_stride_bytes);
    };
    if (has_wide_columns()) {
      body([&, x = operands_.x + offset](int slot) {
        return rows_after(
            x, Pattern::join_column(storage_.column_highs[slot], storage_.column_lows[slot]));
      });
    } else {
      body([&, x = rows_after(operands_.x + offset, start.lowest_column)](int slot) {
        return rows_after(x, (storage_.column_lows[slot] - start.lowest_column) & 0xffff);
      });
    }
  }

 private:
  static __device__ __forceinline__ int skew(std::int64_t index) { return index & (kCopyUnit - 1); }

  template <class Element>
  static __device__ __forceinline__ Copy copy_of(Element* to, const Element* array,
                                                 std::int64_t first, int count) {
    const int elements = (skew(first) + count + kCopyUnit - 1) & -kCopyUnit;
    return {to, array + (first - skew(first)), elements * static_cast<int>(sizeof(Element))};
  }

  // Unlike the pattern's arrays the values are not padded, so their last few go one by one.
  __device__ __forceinline__ Copy copy_of_values() const {
    Copy copy = copy_of(storage_.values, operands_.values, start.entry, entries);
    const T* from = static_cast<const T*>(copy.from);
    const int count = copy.bytes / sizeof(T);
    if (from + count > operands_.values + operands_.pattern.shape.entries) {
      copy.bytes -= kCopyUnit * sizeof(T);
      const int slot = count - kCopyUnit + threadIdx.x;
      if (slot < slots().end) storage_.values[slot] = from[slot];
    }
    return copy;
  }

  const Operands<T>& operands_;
  TileStorage<T>& storage_;
};

}  // namespace torch_ops::sparse
