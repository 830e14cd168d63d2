// A group of threads takes a row, which it reads once unless the row is too long for its registers.
// Which thread adds which element depends only on the row's length, and so do a row's bits.
#include <algorithm>
#include <bit>
#include <cuda/std/array>

#include "torch_ops/device/element_type.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/pack.cuh"
#include "torch_ops/device/reduction.cuh"
#include "torch_ops/norm.h"
#include "torch_ops/runtime/handover.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops {
namespace normalization {
namespace {

using namespace device;

constexpr int kMostThreads = 512;
constexpr int kLeastThreads = 128;  // Short rows share a block.
constexpr int kHeldPacks = 2;       // In each thread.

// One row of an operand, which may be absent. What lies beyond it reads as zeros.
template <class T, bool kIsAligned>
struct RowView {
  T* data;
  std::int64_t columns;

  using Element = std::remove_const_t<T>;

  __device__ __forceinline__ RowView(T* matrix, std::int64_t offset, std::int64_t columns)
      : data(matrix + offset), columns(matrix != nullptr ? columns : 0) {}

  // As words, or each 16-bit element would be held in a register of its own.
  __device__ __forceinline__ uint4 load(std::int64_t column) const {
    if constexpr (kIsAligned) {
      return column < columns ? *reinterpret_cast<const uint4*>(data + column) : uint4{};
    } else {
      Pack<Element> pack{};
#pragma unroll
      for (int i = 0; i < kPackWidth<Element>; ++i) {
        if (column + i < columns) pack.values[i] = data[column + i];
      }
      uint4 words;
      memcpy(&words, &pack, kPackBytes);
      return words;
    }
  }

  __device__ __forceinline__ void store(std::int64_t column, const Pack<Element>& pack) const {
    if constexpr (kIsAligned) {
      if (column < columns) store_pack(data + column, pack);
    } else {
#pragma unroll
      for (int i = 0; i < kPackWidth<Element>; ++i) {
        if (column + i < columns) data[column + i] = pack.values[i];
      }
    }
  }
};

template <class T>
__device__ __forceinline__ auto widened(uint4 words) {
  Pack<T> pack;
  memcpy(&pack, &words, kPackBytes);
  cuda::std::array<float, kPackWidth<T>> values;
#pragma unroll
  for (int i = 0; i < kPackWidth<T>; ++i) values[i] = pack.values[i];
  return values;
}

// Over the blockDim.x threads of a row. The whole block calls it.
__device__ __forceinline__ float row_sum(float value) {
  __shared__ float of_warps[kMostThreads / 32];
  value = warp_sum(value, min(blockDim.x, 32));
  if (blockDim.x <= 32) return value;
  const int warps = blockDim.x / 32;
  float* of_row = of_warps + threadIdx.y * warps;
  if (threadIdx.x % 32 == 0) of_row[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(of_row[threadIdx.x & (warps - 1)], warps);
}

template <class T, bool kIsAligned>
__global__ __launch_bounds__(kMostThreads, 1) void rms_norm_kernel(const RmsNorm norm) {
  constexpr int kWidth = kPackWidth<T>;
  struct Operands {
    uint4 x, weight, residual;
  };
  const std::int64_t row = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const std::int64_t columns = row < norm.rows ? norm.columns : 0;
  const auto input = [&](const void* matrix, std::int64_t stride) {
    return RowView<const T, kIsAligned>(static_cast<const T*>(matrix), row * stride, columns);
  };
  const auto x = input(norm.x, norm.x_stride);
  const auto weight = input(norm.weight, 0);
  const auto residual = input(norm.residual, norm.residual_stride);
  const RowView<T, kIsAligned> out(static_cast<T*>(norm.out), row * columns, columns);
  const auto load = [&](std::int64_t column) {
    return Operands{x.load(column), weight.load(column), residual.load(column)};
  };
  const int first = threadIdx.x * kWidth;
  const int step = blockDim.x * kWidth;
  const auto for_each_other_column = [&](auto visit) {
#pragma unroll 1
    for (std::int64_t column = first + kHeldPacks * step; column < columns; column += step)
      visit(column);
  };

  // The next kernel can then set itself up and prefetch as soon as there is room for it.
  let_next_kernel_start();
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i) {
    if (row == 0 && first + i * step < weight.columns)
      prefetch_to_l2(weight.data + first + i * step);
  }
  wait_for_previous_kernel();

  Operands held[kHeldPacks];
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i) held[i] = load(first + i * step);
  float squares = 0;
  const auto add_squares = [&](uint4 words) {
    const auto values = widened<T>(words);
    for (const float value : values) squares = fmaf(value, value, squares);
  };
  for (const Operands& each : held) add_squares(each.x);
  for_each_other_column([&](std::int64_t column) { add_squares(x.load(column)); });
  const float mean = __fdividef(row_sum(squares), static_cast<float>(norm.columns));
  const float inverse_rms = rsqrtf(__fadd_rn(mean, norm.eps));

  const float offset = norm.weight != nullptr ? norm.weight_offset : 1;
  const auto write = [&](std::int64_t column, const Operands& operands) {
    const auto values = widened<T>(operands.x);
    const auto weights = widened<T>(operands.weight);
    const auto addends = widened<T>(operands.residual);
    Pack<T> result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      // Adding -0 changes nothing, not even the sign of a zero.
      result.values[i] = fmaf(values[i] * inverse_rms, weights[i] + offset,
                              norm.residual != nullptr ? addends[i] : -0.0F);
    }
    out.store(column, result);
  };
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i) write(first + i * step, held[i]);
  for_each_other_column([&](std::int64_t column) { write(column, load(column)); });
}

template <class T>
void launch(const RmsNorm& norm, cudaStream_t stream) {
  const auto has_aligned_rows = [&](const void* matrix, std::int64_t stride) {
    return matrix == nullptr ||
           (is_pack_aligned(matrix) && (norm.rows == 1 || stride % kPackWidth<T> == 0));
  };
  const bool is_aligned = norm.columns % kPackWidth<T> == 0 &&
                          has_aligned_rows(norm.x, norm.x_stride) &&
                          has_aligned_rows(norm.residual, norm.residual_stride) &&
                          is_pack_aligned(norm.weight) && is_pack_aligned(norm.out);
  const auto row_threads = std::bit_ceil(static_cast<unsigned>(
      std::min<std::int64_t>(ceil_div(norm.columns, kHeldPacks * kPackWidth<T>), kMostThreads)));
  const dim3 threads(row_threads, ceil_div(kLeastThreads, row_threads));
  const std::int64_t blocks = ceil_div(norm.rows, threads.y);
  // A long run gains more from its L1 than from overlapping its neighbours.
  const bool is_short = blocks <= 256;
  runtime::launch_early(is_aligned ? rms_norm_kernel<T, true> : rms_norm_kernel<T, false>,
                        {.blocks = blocks,
                         .threads = threads,
                         .shared_percent = is_short ? runtime::kSharedPercentForOverlap
                                                    : runtime::kDefaultSharedPercent},
                        stream, norm);
  if (is_short) runtime::leave_handover(stream, {.frees_sms_unevenly = true, .idle_dram_us = 2.5});
}

}  // namespace
}  // namespace normalization

void launch_rms_norm(const RmsNorm& norm, cudaStream_t stream) {
  if (norm.rows == 0 || norm.columns == 0) return;
  device::with_element_type(norm.dtype, [&]<class T>(T /*type*/) {
    if constexpr (std::is_same_v<T, double>) {
      fail("the norm kernel does not take float64");
    } else {
      normalization::launch<T>(norm, stream);
    }
  });
}

}  // namespace torch_ops
