// Grouped products on the CUDA cores, for all that the Hopper kernel does not take. Each sum goes
// through its terms in ascending order, so it does not depend on the groups' sizes.
#include <algorithm>

#include "torch_ops/core/error.h"
#include "torch_ops/core/gemm/packed_values.h"
#include "torch_ops/device/element_type.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/index_vector.cuh"
#include "torch_ops/experts.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops {
namespace {

using namespace device;
using packed::Range;

// A block computes left @ right.T for a tile of kRows by kColumns, kDepth terms at a time.
constexpr int kRows = 32;
constexpr int kColumns = 64;
constexpr int kDepth = 32;
constexpr int kSide = 16;  // Of the square of threads.
constexpr int kThreads = kSide * kSide;
constexpr int kMostRowBlocks = 8;  // That share one group's rows.

template <class Sum, int kHeight>
using Panel = Sum[kHeight][kDepth + 1];

template <class Element>
struct StridedMatrix {
  const Element* data;
  std::int64_t row_stride;
  std::int64_t depth_stride;

  // With zeros beyond the ranges.
  template <class Sum, int kHeight>
  __device__ void fill(Panel<Sum, kHeight>& panel, Range rows, Range depths) const {
    for (int i = static_cast<int>(threadIdx.x); i < kHeight * kDepth; i += kThreads) {
      const int row = depth_stride == 1 ? i / kDepth : i % kHeight;
      const int depth = depth_stride == 1 ? i % kDepth : i / kHeight;
      const bool exists = row < rows.size() && depth < depths.size();
      const std::int64_t at =
          (rows.begin + row) * row_stride + (depths.begin + depth) * depth_stride;
      panel[row][depth] = exists ? static_cast<Sum>(data[at]) : Sum{0};
    }
  }

  [[nodiscard]] __device__ StridedMatrix further(std::int64_t bytes) const {
    return {data + bytes / static_cast<int>(sizeof(Element)), row_stride, depth_stride};
  }
};

template <class Sum>
struct PackedMatrix {
  packed::Decoder<Sum> decoder;

  __device__ void fill(Panel<Sum, kColumns>& panel, Range rows, Range depths) const {
    using namespace packed;
    constexpr int kRowChunks = kDepth / kChunkColumns;
    static_assert(kColumns * kRowChunks == kThreads);
    const int row = static_cast<int>(threadIdx.x) / kRowChunks;
    const int depth = static_cast<int>(threadIdx.x) % kRowChunks * kChunkColumns;
    typename Decoder<Sum>::Chunk chunk{};
    if (row < rows.size() && depth < depths.size()) {
      chunk = decoder.chunk(rows.begin + row, depths.begin + depth);
    }
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      panel[row][depth + i] = depth + i < depths.size() ? chunk.values[i] : Sum{0};
    }
    if (decoder.escape_capacity() == 0) return;
    __syncthreads();  // An escape replaces what another thread wrote.
    constexpr int kStripThreads = kStripRows * kRowChunks;
    const Decoder<Sum> part = decoder.aimed_at(rows, depths, &panel[0][0], kDepth + 1);
    for (std::int64_t index = threadIdx.x % kStripThreads;
         index < decoder.escape_capacity() && row / kStripRows * kStripRows < rows.size();
         index += kStripThreads) {
      part.write_escape((rows.begin + row) / kStripRows, depths.begin / (kSpanTiles * kTileColumns),
                        index, depths);
    }
  }

  [[nodiscard]] __device__ PackedMatrix further(std::int64_t bytes) const {
    return {decoder.further(bytes)};
  }
};

__device__ Range piece_of(Range range, std::int64_t skipped, int size) {
  return {range.begin + skipped, min(range.begin + skipped + size, range.end)};
}

// Calls store(row, column, sum) for the tile's elements.
template <class Sum, class Left, class Right, class Store>
__device__ __forceinline__ void multiply_tile(const Left& left, Range rows, const Right& right,
                                              Range columns, Range depths, Store store) {
  __shared__ Panel<Sum, kRows> left_panel;
  __shared__ Panel<Sum, kColumns> right_panel;
  const int own_row = static_cast<int>(threadIdx.x) / kSide;
  const int own_column = static_cast<int>(threadIdx.x) % kSide;
  Sum sums[kRows / kSide][kColumns / kSide] = {};
  const auto for_each_sum = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kRows / kSide; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns / kSide; ++j) {
        visit(own_row + i * kSide, own_column + j * kSide, sums[i][j]);
      }
    }
  };
  for (std::int64_t done = 0; done < depths.size(); done += kDepth) {
    left.fill(left_panel, rows, piece_of(depths, done, kDepth));
    right.fill(right_panel, columns, piece_of(depths, done, kDepth));
    __syncthreads();
#pragma unroll 4
    for (int depth = 0; depth < kDepth && own_row < rows.size(); ++depth) {
      for_each_sum([&](int row, int column, Sum& sum) {
        sum = fma(left_panel[row][depth], right_panel[column][depth], sum);
      });
    }
    __syncthreads();
  }
  for_each_sum([&](int row, int column, Sum sum) {
    if (row < rows.size() && column < columns.size())
      store(rows.begin + row, columns.begin + column, sum);
  });
}

// Behind the last group comes one with the unclaimed rows. Each warp works this out for itself.
__device__ Range rows_of(int group, IndexVector offsets, int groups, std::int64_t rows) {
  std::int64_t begin = 0;
  for (int earlier = static_cast<int>(threadIdx.x) % 32; earlier < group; earlier += 32) {
    begin = max(begin, load_offset(offsets, earlier, rows));
  }
  for (int distance = 16; distance > 0; distance /= 2) {
    begin = max(begin, __shfl_xor_sync(kAllLanes, begin, distance));
  }
  return {begin, group < groups ? max(begin, load_offset(offsets, group, rows)) : rows};
}

// Left to choose the blocks on an SM, ptxas spills for some GPUs to fit one more.
template <class Element, class Weights>
__global__ __launch_bounds__(kThreads, 2) void grouped_product_kernel(
    const __grid_constant__ LinearProblem layer, const __grid_constant__ WeightStack stack,
    const __grid_constant__ LinearPointers pointers, const __grid_constant__ Weights weights,
    unsigned row_blocks) {
  using Sum = SumOf<Element>;
  const auto column_tiles = static_cast<unsigned>(ceil_div(layer.n, kColumns));
  const int group = static_cast<int>(blockIdx.x / column_tiles / row_blocks);
  const bool is_claimed = group < stack.groups;
  const Range columns =
      piece_of({0, layer.n}, std::int64_t{blockIdx.x % column_tiles} * kColumns, kColumns);
  const StridedMatrix<Element> x{static_cast<const Element*>(pointers.x), layer.x.stride, 1};
  const auto* bias = static_cast<const Element*>(is_claimed ? pointers.bias : nullptr);
  wait_for_previous_kernel();
  const Range rows = rows_of(group, pointers.routing.offsets, stack.groups, layer.m);
  for (std::int64_t done = blockIdx.x / column_tiles % row_blocks * kRows; done < rows.size();
       done += row_blocks * kRows) {
    multiply_tile<Sum>(
        x, piece_of(rows, done, kRows), weights.further(group * stack.matrix_stride_bytes), columns,
        {0, is_claimed ? layer.k : 0}, [&](std::int64_t row, std::int64_t column, Sum sum) {
          if (bias != nullptr) sum += static_cast<Sum>(bias[group * stack.bias_stride + column]);
          static_cast<Element*>(pointers.out)[row * layer.out.stride + column] = Element(sum);
        });
  }
}

template <class Element>
__global__ __launch_bounds__(kThreads) void outer_product_kernel(
    const __grid_constant__ GroupedOuterProduct product) {
  const std::int64_t height = product.left_columns;
  const std::int64_t width = product.right_columns;
  const auto row_tiles = static_cast<unsigned>(ceil_div(height, kRows));
  const auto column_tiles = static_cast<unsigned>(ceil_div(width, kColumns));
  const int group = static_cast<int>(blockIdx.x / column_tiles / row_tiles);
  Element* out = static_cast<Element*>(product.out) + group * height * width;
  wait_for_previous_kernel();
  multiply_tile<SumOf<Element>>(
      StridedMatrix<Element>{static_cast<const Element*>(product.left), 1, height},
      piece_of({0, height}, std::int64_t{blockIdx.x / column_tiles % row_tiles} * kRows, kRows),
      StridedMatrix<Element>{static_cast<const Element*>(product.right), 1, width},
      piece_of({0, width}, std::int64_t{blockIdx.x % column_tiles} * kColumns, kColumns),
      rows_of(group, product.offsets, product.groups, product.rows),
      [&](std::int64_t row, std::int64_t column, auto sum) {
        out[row * width + column] = Element(sum);
      });
}

}  // namespace

void launch_portable_grouped(const LinearGroup& group, const LinearPointers& pointers,
                             cudaStream_t stream) {
  const LinearProblem& layer = group.first();
  require(group.is_grouped() && !group.is_gated() && !layer.x.transposed &&
              pointers.routing.offsets.data != nullptr,
          "the portable kernel takes a grouped product with offsets, a row-major x and no gate");
  if (layer.m == 0 || layer.n == 0) return;
  const std::int64_t row_blocks = std::min<std::int64_t>(ceil_div(layer.m, kRows), kMostRowBlocks);
  const runtime::Grid grid{
      (group.stack().groups + std::int64_t{1}) * row_blocks * ceil_div(layer.n, kColumns),
      dim3(kThreads)};
  with_element_type(layer.dtype, [&]<class Element>(Element /*type*/) {
    const auto launch = [&]<class Weights>(const Weights& weights) {
      runtime::launch_early(grouped_product_kernel<Element, Weights>, grid, stream, layer,
                            group.stack(), pointers, weights, static_cast<unsigned>(row_blocks));
    };
    const MatrixLayout& weight = layer.weight;
    if (layer.weight_format.is_dense()) {
      return launch(StridedMatrix<Element>{static_cast<const Element*>(pointers.weight),
                                           weight.transposed ? 1 : weight.stride,
                                           weight.transposed ? weight.stride : 1});
    }
    using Sum = SumOf<Element>;
    launch(PackedMatrix<Sum>{
        packed::Decoder<Sum>({.layout = {layer.weight_format, layer.n, layer.k},
                              .weight = pointers.weight,
                              .weight_bytes = weight.stride,
                              .dtype = sizeof(Sum) == 4 ? DType::kFloat32 : DType::kFloat64})});
  });
}

void launch_grouped_outer_product(const GroupedOuterProduct& product, cudaStream_t stream) {
  const std::int64_t blocks = product.groups * ceil_div(product.left_columns, kRows) *
                              ceil_div(product.right_columns, kColumns);
  if (blocks == 0) return;
  with_element_type(product.dtype, [&]<class Element>(Element /*type*/) {
    runtime::launch_early(outer_product_kernel<Element>, {blocks, dim3(kThreads)}, stream, product);
  });
}

}  // namespace torch_ops
