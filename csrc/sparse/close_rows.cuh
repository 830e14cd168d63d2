// Adds up the pieces of split rows, always in the same order.
#pragma once

#include "sparse/operands.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/reduction.cuh"

namespace torch_ops::sparse {

inline constexpr int kClosingWarps = 8;

// A warp for each tile. `lanes` of it lie along the columns, and the rest along the row's pieces.
template <class T>
__global__ __launch_bounds__(32 * kClosingWarps) void close_rows_kernel(
    const __grid_constant__ Operands<T> operands, int lanes, unsigned panels) {
  using Sum = ValueSum<T>;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const std::int64_t index = std::int64_t{blockIdx.x / panels} * kClosingWarps + threadIdx.x / 32;
  if (index >= operands.pattern.shape.tiles()) return;
  const Tile tile = operands.pattern.tile(index);
  if (!tile.closes_row()) return;

  const int lane = threadIdx.x % 32;
  const std::int64_t column = std::int64_t{blockIdx.x % panels} * lanes + lane % lanes;
  Sum sum{};
  if (column < operands.width) {
#pragma unroll 8
    for (int back = lane / lanes; back <= tile.start.tiles_into_row; back += 32 / lanes) {
      sum += operands.partial(index - back, /*is_open=*/back > 0)[column];
    }
  }
  sum = warp_sum(sum, 32, lanes);
  if (lane < lanes && column < operands.width) {
    operands.store_row(tile.start.row, column, Pack<Sum, 1>{sum});
  }
}

// A vector's pieces are single numbers, so a lane is enough for a tile, and the grid is one wave.
// The warp joins in for a row of many pieces.
template <class T>
__global__ __launch_bounds__(32 * kClosingWarps) void close_vector_rows_kernel(
    const __grid_constant__ Operands<T> operands) {
  using Sum = ValueSum<T>;
  constexpr int kFewPieces = 8;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int lane = threadIdx.x % 32;
  const std::int64_t tiles = operands.pattern.shape.tiles();
  const std::int64_t index = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const Tile tile = operands.pattern.tile(min(index, tiles - 1));
  const int pieces = index < tiles && tile.closes_row() ? tile.start.tiles_into_row + 1 : 0;

  Sum sum{};
#pragma unroll
  for (int back = 0; back < kFewPieces; ++back) {
    if (back < pieces) sum += *operands.partial(index - back, /*is_open=*/back > 0);
  }
  for (unsigned owners = __ballot_sync(~0U, pieces > kFewPieces); owners != 0;
       owners &= owners - 1) {
    const int owner = __ffs(owners) - 1;
    const int owners_pieces = __shfl_sync(~0U, pieces, owner);
    Sum rest{};
#pragma unroll 16
    for (int back = kFewPieces + lane; back < owners_pieces; back += 32) {
      rest += *operands.partial(index - lane + owner - back, /*is_open=*/true);
    }
    rest = warp_sum(rest);
    if (lane == owner) sum += rest;
  }
  if (pieces > 0) operands.store_row(tile.start.row, 0, Pack<Sum, 1>{sum});
}

}  // namespace torch_ops::sparse
