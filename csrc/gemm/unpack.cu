// Writes a part of a packed weight as a dense matrix, on any GPU.
#include <limits>

#include "torch_ops/device/element_type.cuh"
#include "torch_ops/device/pack.cuh"
#include "torch_ops/gemm.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops {
namespace {

using namespace packed;

// A block writes one strip by a quarter of a span. Each thread takes a chunk, so that half a warp
// stores one run of a row. L1 gathers the codes, which all of a k-tile's threads read from the same
// few lines.
constexpr int kRowThreads = 16;
constexpr int kThreads = kStripRows * kRowThreads;
constexpr int kBlocksPerSpan = 4;
constexpr int kBlockColumns = kSpanTiles * kTileColumns / kBlocksPerSpan;

template <class Element>
__device__ __forceinline__ void store_chunk(const typename Decoder<Element>::Chunk& chunk,
                                            Element* to, std::int64_t columns_left) {
  constexpr int kWidth = device::kPackWidth<Element>;
  if (columns_left >= kChunkColumns && reinterpret_cast<std::uintptr_t>(to) % kPackBytes == 0) {
#pragma unroll
    for (int i = 0; i < kChunkColumns; i += kWidth) {
      uint4 words;
      memcpy(&words, chunk.values + i, kPackBytes);
      __stwb(reinterpret_cast<uint4*>(to + i), words);  // nvcc would split a plain store here.
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunkColumns; ++i) {
    if (i < columns_left) to[i] = chunk.values[i];
  }
}

template <class Element>
__global__ __launch_bounds__(kThreads) void unpack_kernel(
    const __grid_constant__ Decoder<Element> decoder, unsigned blocks_per_strip) {
  const Unpacking& job = decoder.job();
  const std::int64_t strip = job.rows.begin / kStripRows + blockIdx.x / blocks_per_strip;
  const std::int64_t block = job.columns.begin / kBlockColumns + blockIdx.x % blocks_per_strip;
  const Range columns{max(block * kBlockColumns, job.columns.begin),
                      min((block + 1) * kBlockColumns, job.columns.end)};

  const std::int64_t row = strip * kStripRows + threadIdx.x / kRowThreads;
  if (job.rows.contains(row)) {
#pragma unroll 1
    for (std::int64_t column = columns.begin + threadIdx.x % kRowThreads * kChunkColumns;
         column < columns.end; column += kRowThreads * kChunkColumns) {
      store_chunk(decoder.chunk(row, column), decoder.destination(row, column),
                  columns.end - column);
    }
  }

  if (decoder.escape_capacity() == 0) return;
  __syncthreads();  // An escape replaces what another thread wrote.
#pragma unroll 1
  for (std::int64_t index = threadIdx.x; index < decoder.escape_capacity(); index += kThreads) {
    decoder.write_escape(strip, block / kBlocksPerSpan, index, columns);
  }
}

std::int64_t pieces_touched(Range range, int piece_size) {
  return ceil_div(range.end, piece_size) - range.begin / piece_size;
}

}  // namespace

void launch_unpack(const Unpacking& job, cudaStream_t stream) {
  if (job.rows.size() == 0 || job.columns.size() == 0) return;
  const std::int64_t blocks_per_strip = pieces_touched(job.columns, kBlockColumns);
  const std::int64_t blocks = pieces_touched(job.rows, kStripRows) * blocks_per_strip;
  require(blocks <= std::numeric_limits<int>::max(), "too many values to unpack at once");
  device::with_element_type(job.dtype, [&]<class Element>(Element) {
    unpack_kernel<<<blocks, kThreads, 0, stream>>>(Decoder<Element>(job), blocks_per_strip);
  });
  runtime::check(cudaGetLastError(), "launch the unpacking kernel");
}

}  // namespace torch_ops
