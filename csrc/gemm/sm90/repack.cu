#include <cuda/std/array>
#include <cuda/std/bit>

#include "gemm/sm90/repack.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops {
namespace {

constexpr int kThreads = 256;

// A thread gathers 16 bytes from the widest pieces that the source's alignment allows. Lengths and
// strides count pieces.
template <class Piece>
__global__ __launch_bounds__(kThreads) void repack_kernel(const Piece* __restrict__ from,
                                                          std::int64_t stride, std::int64_t rows,
                                                          std::int64_t columns,
                                                          uint4* __restrict__ to,
                                                          std::int64_t to_vectors) {
  constexpr int kPieces = sizeof(uint4) / sizeof(Piece);
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= rows * to_vectors) return;
  const std::int64_t row = index / to_vectors;
  const std::int64_t vector = index - row * to_vectors;

  cuda::std::array<Piece, kPieces> pieces{};
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const std::int64_t column = vector * kPieces + i;
    if (column < columns) pieces[i] = from[row * stride + column];
  }
  to[index] = cuda::std::bit_cast<uint4>(pieces);
}

constexpr int kTileRows = 128;
constexpr int kTileVectors = 8;

// The same from a transposed source, at any alignment. A tile turns round in shared memory, so that
// both the reads and the writes are of whole lines.
__global__ __launch_bounds__(kThreads) void transposing_repack_kernel(
    const std::uint16_t* __restrict__ from, std::int64_t stride, std::int64_t rows,
    std::int64_t columns, uint4* __restrict__ to, std::int64_t to_vectors, unsigned row_tiles) {
  constexpr int kTurns = kTileRows * kTileVectors / kThreads;
  __shared__ uint4 tile[kTileRows][kTileVectors + 1];  // Padded against bank conflicts.
  const std::int64_t first_row = std::int64_t{blockIdx.x % row_tiles} * kTileRows;
  const std::int64_t first_vector = std::int64_t{blockIdx.x / row_tiles} * kTileVectors;

  const int own_row = threadIdx.x % kTileRows;
  const int own_vector = threadIdx.x / kTileRows * kTurns;
  const std::int64_t first_column = 8 * (first_vector + own_vector);
  const std::int64_t count = first_row + own_row < rows ? columns - first_column : 0;
  const std::uint16_t* source = from + first_column * stride + first_row + own_row;
  cuda::std::array<std::uint16_t, 8> vectors[kTurns];
#pragma unroll
  for (int i = 0; i < 8 * kTurns; ++i) vectors[i / 8][i % 8] = i < count ? source[i * stride] : 0;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    tile[own_row][own_vector + turn] = cuda::std::bit_cast<uint4>(vectors[turn]);
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int row = (turn * kThreads + threadIdx.x) / kTileVectors;
    const int vector = threadIdx.x % kTileVectors;
    if (first_row + row < rows && first_vector + vector < to_vectors) {
      to[(first_row + row) * to_vectors + first_vector + vector] = tile[row][vector];
    }
  }
}

}  // namespace

void repack_rows(const void* from, const MatrixLayout& layout, std::int64_t rows,
                 std::int64_t columns, void* to, std::int64_t to_stride, cudaStream_t stream) {
  const std::int64_t to_vectors = to_stride / 8;
  const auto launch = [&]<class Piece>(Piece) {
    constexpr int kElements = sizeof(Piece) / 2;
    repack_kernel<<<ceil_div(rows * to_vectors, kThreads), kThreads, 0, stream>>>(
        static_cast<const Piece*>(from), layout.stride / kElements, rows, columns / kElements,
        static_cast<uint4*>(to), to_vectors);
  };
  const auto fits = [&](int bytes) {
    return layout.alignment_bytes >= bytes && columns * 2 % bytes == 0;
  };
  if (layout.transposed) {
    const std::int64_t row_tiles = ceil_div(rows, kTileRows);
    const std::int64_t tiles = row_tiles * ceil_div(to_vectors, kTileVectors);
    transposing_repack_kernel<<<tiles, kThreads, 0, stream>>>(
        static_cast<const std::uint16_t*>(from), layout.stride, rows, columns,
        static_cast<uint4*>(to), to_vectors, row_tiles);
  } else if (fits(8)) {
    launch(std::uint64_t{});
  } else if (fits(4)) {
    launch(std::uint32_t{});
  } else {
    launch(std::uint16_t{});
  }
  runtime::check(cudaGetLastError(), "launch the repacking kernel");
}

}  // namespace torch_ops
