// out[entry] = left[row] . right[column]. A group of lanes takes an entry, side by side along it.
#include <algorithm>
#include <bit>

#include "sparse/value_type.cuh"
#include "torch_ops/device/reduction.cuh"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::sparse {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ __launch_bounds__(kThreads) void sampled_product_kernel(SampledProduct product,
                                                                   int lanes) {
  using Sum = ValueSum<T>;
  const Pattern& pattern = product.pattern;
  const Tile tile = pattern.tile(blockIdx.x);
  __shared__ int rows[kMaxTileEntries];
  __shared__ int columns[kMaxTileEntries];
  for (int entry = threadIdx.x; entry < tile.entries; entry += kThreads) {
    rows[entry] = pattern.row(tile, entry);
    columns[entry] = pattern.column(tile.start.entry + entry);
  }
  __syncthreads();

  const int lane = threadIdx.x % lanes;
  for (int first = 0; first < tile.entries; first += kThreads / lanes) {
    const int entry = first + threadIdx.x / lanes;
    Sum sum{};
    if (entry < tile.entries) {
      const T* left = static_cast<const T*>(product.left.data) + rows[entry] * product.left.stride;
      const T* right =
          static_cast<const T*>(product.right.data) + columns[entry] * product.right.stride;
#pragma unroll 4
      for (std::int64_t i = lane; i < product.width; i += lanes) {
        sum = multiply_add<Sum>(left[i], right[i], sum);
      }
    }
    sum = warp_sum(sum, lanes);
    if (lane == 0 && entry < tile.entries)
      static_cast<Sum*>(product.out)[tile.start.entry + entry] = sum;
  }
}

}  // namespace

void launch_sampled_product(const SampledProduct& product, cudaStream_t stream) {
  if (product.pattern.shape.entries == 0) return;
  const int lanes =
      std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(product.width / 4, 1, 32));
  with_value_type(product.type, [&]<class T>(T) {
    sampled_product_kernel<T>
        <<<product.pattern.shape.tiles(), kThreads, 0, stream>>>(product, lanes);
  });
  runtime::check(cudaGetLastError(), "launch the sampled product");
}

}  // namespace torch_ops::sparse
