// A matrix whose columns jump about, times a vector. There the limit is how often a load of x
// misses L1, so this kernel stages nothing: all the shared memory that it goes without is L1. A
// block also takes neighbouring tiles in turn, which have some of their x in common.
#pragma once

#include "sparse/row_sums.cuh"
#include "torch_ops/device/execution.cuh"

namespace torch_ops::sparse {

// An entry's slot is its number in the tile.
struct UnstagedTile : Tile {
  const std::uint16_t* row_starts;

  __device__ __forceinline__ UnstagedTile(const Pattern& pattern, unsigned index)
      : Tile(pattern.tile(index)), row_starts(pattern.row_starts + start.row) {}

  __device__ __forceinline__ Slots slots() const { return {0, entries}; }
  __device__ __forceinline__ Slots slots_of(int piece) const {
    return {first_entry(piece, row_starts), first_entry(piece + 1, row_starts)};
  }
};

template <class T>
__device__ __forceinline__ void multiply_unstaged(const Operands<T>& operands, const Tile& tile,
                                                  ValueSum<T>* products) {
  const std::uint16_t* lows = operands.pattern.column_lows + tile.start.entry;
  const std::uint16_t* highs = operands.pattern.column_highs + tile.start.entry;
  const T* values = operands.values + tile.start.entry;
  std::uint32_t columns[kSpmvGathers];
  T factors[kSpmvGathers];
  T xs[kSpmvGathers];
  // Beyond the end, the last entry again: without predicates, all loads go out together.
#pragma unroll
  for (int i = 0; i < kSpmvGathers; ++i) {
    const unsigned entry = min(i * kSpmvThreads + threadIdx.x, tile.entries - 1U);
    columns[i] = load_once(highs + entry) << 16 | load_once(lows + entry);
    factors[i] = load_once(values + entry);
  }
#pragma unroll
  for (int i = 0; i < kSpmvGathers; ++i)
    xs[i] = *advanced(operands.x, columns[i], operands.x_stride_bytes);
#pragma unroll
  for (int i = 0; i < kSpmvGathers; ++i) {
    products[i * kSpmvThreads + threadIdx.x] = operands.as_factor(factors[i]) * ValueSum<T>(xs[i]);
  }
}

template <class T>
__global__ __launch_bounds__(
    kSpmvThreads, sizeof(T) <= 4 ? 10
                  : sizeof(T) == 8
                      ? 8
                      : 1) void scattered_spmv_kernel(const __grid_constant__ Operands<T> operands,
                                                      unsigned tiles, unsigned block_tiles) {
  __shared__ ValueSum<T> products[kMaxTileEntries];
  __shared__ ValueSum<T> run_sums[kSpmvThreads];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const unsigned first = blockIdx.x * block_tiles;
#pragma unroll 1
  for (unsigned index = first; index < min(first + block_tiles, tiles); ++index) {
    const UnstagedTile tile(operands.pattern, index);
    if (threadIdx.x < tile.pieces) prefetch_to_l1(tile.row_starts + threadIdx.x);
    __syncthreads();  // The last tile's rows are done with its products.
    if (tile.entries > 0) multiply_unstaged(operands, tile, products);
    RowSums(operands, index, tile).store_sums_of(products, run_sums);
  }
}

}  // namespace torch_ops::sparse
