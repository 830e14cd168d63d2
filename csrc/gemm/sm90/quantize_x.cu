// A block takes a row of x, which it reads once unless the row is too long for its registers.
#include <cuda_fp8.h>

#include <algorithm>

#include "gemm/sm90/quantize_x.h"
#include "torch_ops/core/gemm/sm90/quantized_x.h"
#include "torch_ops/device/element_pair.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/runtime/launch.h"

namespace torch_ops::sm90 {
namespace {

using namespace device;

constexpr int kMostThreads = 512;
constexpr int kChunkColumns = 16;
constexpr int kHeldChunks = 4;  // In each thread.

struct Job {
  const std::uint16_t* x;
  MatrixLayout layout;
  int k;
  QuantizedX quantized;
  char* to;
};

struct Chunk {
  alignas(16) std::uint32_t pairs[kChunkColumns / 2];
};

__device__ __forceinline__ Chunk load(const Job& job, int index) {
  const MatrixLayout layout = job.layout;
  const std::int64_t column = std::int64_t{index} * kChunkColumns;
  const std::int64_t step = layout.transposed ? layout.stride : 1;
  const std::uint16_t* first =
      job.x + blockIdx.x * (layout.transposed ? 1 : layout.stride) + column * step;
  if (!layout.transposed && layout.alignment_bytes >= 16 && column + kChunkColumns <= job.k) {
    return *reinterpret_cast<const Chunk*>(first);
  }
  Chunk chunk{};
#pragma unroll 1
  for (int i = kChunkColumns - 1; i >= 0 && column < job.k; --i) {
#pragma unroll
    for (int pair = kChunkColumns / 2 - 1; pair > 0; --pair) {
      chunk.pairs[pair] = __funnelshift_l(chunk.pairs[pair - 1], chunk.pairs[pair], 16);
    }
    chunk.pairs[0] = chunk.pairs[0] << 16 | (column + i < job.k ? first[i * step] : 0);
  }
  return chunk;
}

// Returns the magnitude's bits. As integers, those sort like the values, with NaN above all.
__device__ __forceinline__ std::uint32_t largest_magnitude(const Chunk& chunk) {
  std::uint32_t largest = 0;
  for (const std::uint32_t pair : chunk.pairs) largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
  return max(largest & 0xFFFF, largest >> 16);
}

// Only Hopper runs this file's kernel, but it is compiled for every GPU of the build.
__device__ __forceinline__ std::uint32_t largest_in_block(std::uint32_t own) {
#if __CUDA_ARCH__ < 800
  __trap();
  return own;
#else
  __shared__ std::uint32_t of_warps[kMostThreads / kWarpThreads];
  const unsigned lane = threadIdx.x % kWarpThreads;
  const std::uint32_t of_warp = __reduce_max_sync(kAllLanes, own);
  if (lane == 0) of_warps[threadIdx.x / kWarpThreads] = of_warp;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane < blockDim.x / kWarpThreads ? of_warps[lane] : 0);
#endif
}

// Transposes a 4 x 4 matrix of words, of which four neighbouring lanes hold a row each.
__device__ __forceinline__ void transpose(std::uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = (threadIdx.x & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const std::uint32_t received =
          __shfl_xor_sync(kAllLanes, is_upper ? words[low] : words[low + bit], bit);
      words[low] = is_upper ? received : words[low];
      words[low + bit] = is_upper ? words[low + bit] : received;
    }
  }
}

// Quantizes a chunk and stores it in the weight's column order. The whole warp takes part.
template <class Element>
__device__ __forceinline__ void store(const Job& job, int index, const Chunk& chunk,
                                      std::uint32_t largest_in_row) {
  constexpr int kBlockChunks = kFloat8TileK / kChunkColumns;
  const QuantizedX& quantized = job.quantized;
  std::uint32_t largest = largest_in_row;
  if (quantized.has_blocks) {
    largest = largest_magnitude(chunk);
    for (int bit = 1; bit < kBlockChunks; bit *= 2) {
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, bit));
    }
  }
  const float ratio = widen_pair<Element>(largest).x / 448;
  const float scale = ratio < 0x1p-126F ? 0x1p-126F : ratio;  // Unlike fmaxf, this keeps a NaN.
  const float inverse = 1 / scale;
  const auto codes = [&](int pair) -> std::uint32_t {
    const float2 values = widen_pair<Element>(chunk.pairs[pair]);
    return __nv_cvt_float2_to_fp8x2({values.x * inverse, values.y * inverse}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  std::uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = codes(i) | codes(i + 4) << 16;
  transpose(words);

  if (index >= quantized.row_bytes / kChunkColumns) return;
  char* row = job.to + quantized.codes_offset + blockIdx.x * quantized.row_bytes;
  reinterpret_cast<uint4*>(row)[index] = {words[0], words[1], words[2], words[3]};
  if (const int block = index / kBlockChunks;
      index % kBlockChunks == 0 && block < quantized.blocks) {
    reinterpret_cast<float*>(job.to)[block * quantized.scale_stride + blockIdx.x] = scale;
  }
}

template <class Element>
__global__ __launch_bounds__(kMostThreads) void quantize_x_kernel(const Job job) {
  const int threads = blockDim.x;
  const auto chunks = static_cast<int>(job.quantized.row_bytes / kChunkColumns);
  const auto for_each_other_chunk = [&](auto visit) {
#pragma unroll 1
    for (int first = kHeldChunks * threads; first < chunks; first += threads) {
      visit(first + threadIdx.x, load(job, first + threadIdx.x));
    }
  };
  // The product can set itself up and prefetch its weights while both earlier kernels run.
  let_next_kernel_start();
  wait_for_previous_kernel();

  Chunk held[kHeldChunks];
#pragma unroll
  for (int i = 0; i < kHeldChunks; ++i) held[i] = load(job, i * threads + threadIdx.x);
  std::uint32_t largest = 0;
  if (!job.quantized.has_blocks) {
    const auto include = [&](int /*index*/, const Chunk& chunk) {
      largest = max(largest, largest_magnitude(chunk));
    };
    for (const Chunk& chunk : held) include(0, chunk);
    for_each_other_chunk(include);
    largest = largest_in_block(largest);
  }
  const auto write = [&](int index, const Chunk& chunk) {
    store<Element>(job, index, chunk, largest);
  };
#pragma unroll
  for (int i = 0; i < kHeldChunks; ++i) write(i * threads + threadIdx.x, held[i]);
  for_each_other_chunk(write);
}

}  // namespace

void quantize_x(const void* x, const LinearProblem& problem, char* to, cudaStream_t stream) {
  const Job job{static_cast<const std::uint16_t*>(x), problem.x, static_cast<int>(problem.k),
                QuantizedX(problem), to};
  const int threads = round_up(ceil_div(job.k, kHeldChunks * kChunkColumns), kWarpThreads);
  runtime::launch_early(problem.dtype == DType::kFloat16 ? quantize_x_kernel<__half>
                                                         : quantize_x_kernel<__nv_bfloat16>,
                        {.blocks = problem.m,
                         .threads = dim3(std::min(threads, kMostThreads)),
                         .shared_percent = runtime::kSharedPercentForOverlap},
                        stream, job);
}

}  // namespace torch_ops::sm90
