// A product is one kernel over the tiles, and if any row is split, one that closes those rows.
#include <algorithm>
#include <bit>

#include "sparse/scattered_spmv.cuh"
#include "sparse/spmm.cuh"
#include "sparse/spmv.cuh"
#include "torch_ops/core/error.h"
#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops::sparse {
namespace {

constexpr int kClosingWarps = 8;

// A warp for each tile. `lanes` of it lie along the columns, and the rest along the row's pieces.
template <class T>
__global__ __launch_bounds__(32 * kClosingWarps) void close_rows_kernel(
    const __grid_constant__ Operands<T> operands, int lanes, unsigned slabs) {
  using Sum = ValueSum<T>;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const std::int64_t index = std::int64_t{blockIdx.x / slabs} * kClosingWarps + threadIdx.x / 32;
  if (index >= operands.pattern.shape.tiles()) return;
  const Tile tile = operands.pattern.tile(index);
  if (!tile.closes_row()) return;

  const int lane = threadIdx.x % 32;
  const std::int64_t column = std::int64_t{blockIdx.x % slabs} * lanes + lane % lanes;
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

int lanes_for(std::int64_t items) {
  return std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(items, 32));
}

template <class T>
bool moves_in_packs(const Operands<T>& operands) {
  const auto is_aligned = [](const auto& rows) {
    return is_pack_aligned(rows.data) && rows.stride % kPackWidth<T> == 0;
  };
  return operands.width % kPackWidth<T> == 0 && is_pack_aligned(operands.x) &&
         operands.x_stride_bytes % kPackBytes == 0 && is_aligned(operands.y) &&
         is_aligned(operands.out);
}

// A tile of short rows is shared among blocks. Else the rows that the whole GPU is on would outgrow
// L2, and neighbouring tiles would each get the same rows of x from DRAM.
int part_bits_for(const Shape& shape, std::int64_t slab_bytes) {
  constexpr std::int64_t kMostPartBytes = 40'000;
  const std::uint64_t parts = ceil_div(shape.rows * slab_bytes / shape.tiles(), kMostPartBytes);
  return std::countr_zero(std::bit_ceil(parts));
}

template <class T, int kWidth>
void launch_spmm(const Operands<T>& operands, cudaStream_t stream) {
  const Shape& shape = operands.pattern.shape;
  const unsigned lanes = lanes_for(operands.width / kWidth);
  const SpmmGrid grid{std::countr_zero(lanes), part_bits_for(shape, lanes * kWidth * sizeof(T)),
                      static_cast<unsigned>(shape.tiles())};
  const std::int64_t slabs = ceil_div(operands.width, lanes * kWidth);
  runtime::launch_early(spmm_kernel<T, kWidth>, slabs * grid.tiles << grid.part_bits, kSpmmThreads,
                        stream, operands, grid);
}

template <class T>
void launch_scattered_spmv(const Operands<T>& operands, cudaStream_t stream) {
  // Fewer blocks than would fit, for the sake of L1.
  constexpr int kSharedPercent = sizeof(T) <= 4 ? 14 : 28;
  runtime::check(
      cudaFuncSetAttribute(scattered_spmv_kernel<T>, cudaFuncAttributePreferredSharedMemoryCarveout,
                           kSharedPercent),
      "set a kernel's share of L1");
  const std::int64_t tiles = operands.pattern.shape.tiles();
  const int block_tiles = tiles >= 32 * runtime::sm_count(stream) ? 2 : 1;
  runtime::launch_early(scattered_spmv_kernel<T>, ceil_div(tiles, block_tiles), kSpmvThreads,
                        stream, operands, tiles, block_tiles);
}

template <class T>
void launch(const Operands<T>& operands, Traits traits, cudaStream_t stream) {
  const std::int64_t tiles = operands.pattern.shape.tiles();
  if (operands.width == 1 && traits.is_scattered) {
    launch_scattered_spmv(operands, stream);
  } else if (operands.width == 1) {
    runtime::launch_early(spmv_kernel<T>, tiles, kSpmvThreads, stream, operands);
  } else if (moves_in_packs(operands)) {
    launch_spmm<T, kPackWidth<T>>(operands, stream);
  } else {
    launch_spmm<T, 1>(operands, stream);
  }
  if (!traits.has_split_rows) return;
  const int lanes = lanes_for(operands.width);
  const std::int64_t slabs = ceil_div(operands.width, lanes);
  runtime::launch_early(close_rows_kernel<T>, ceil_div(tiles, kClosingWarps) * slabs,
                        32 * kClosingWarps, stream, operands, lanes, slabs);
}

}  // namespace

std::size_t workspace_bytes(const Product& product) {
  if (!product.traits.has_split_rows) return 0;
  return 2 * product.pattern.shape.tiles() * product.width * product.type.of_sums().bytes();
}

void launch_product(const Product& product, void* workspace, cudaStream_t stream) {
  if (product.pattern.shape.rows == 0 || product.width == 0) return;
  require(product.x.stride * product.type.bytes() <= Product::kMaxXStrideBytes,
          "expected the rows of x to be less than 4 GiB apart");
  with_value_type(product.type, [&]<class T>(T) {
    launch(Operands<T>(product, workspace), product.traits, stream);
  });
}

}  // namespace torch_ops::sparse
