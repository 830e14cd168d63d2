#include <cuda/std/array>
#include <cuda/std/bit>

#include "gemm/sm90/repack.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops {
namespace {

constexpr int kThreads = 256;

// A thread gathers 16 bytes from the widest pieces that the source's alignment allows. Lengths and
// strides count pieces. Neighbouring threads follow the source's unit stride.
template <class Piece>
__global__ __launch_bounds__(kThreads) void repack_kernel(
    const Piece* __restrict__ from, std::int64_t row_stride, std::int64_t column_stride,
    std::int64_t rows, std::int64_t columns, uint4* __restrict__ to, std::int64_t to_vectors) {
  constexpr int kPieces = sizeof(uint4) / sizeof(Piece);
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= rows * to_vectors) return;
  const std::int64_t inner = column_stride == 1 ? to_vectors : rows;
  const std::int64_t slow = index / inner;
  const std::int64_t fast = index - slow * inner;
  const std::int64_t row = column_stride == 1 ? slow : fast;
  const std::int64_t vector = column_stride == 1 ? fast : slow;

  cuda::std::array<Piece, kPieces> pieces{};
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const std::int64_t column = vector * kPieces + i;
    if (column < columns) pieces[i] = from[row * row_stride + column * column_stride];
  }
  to[row * to_vectors + vector] = cuda::std::bit_cast<uint4>(pieces);
}

}  // namespace

void repack_rows(const void* from, const MatrixLayout& layout, std::int64_t rows,
                 std::int64_t columns, void* to, std::int64_t to_stride, cudaStream_t stream) {
  const auto launch = [&]<class Piece>(Piece) {
    constexpr int kElements = sizeof(Piece) / 2;
    const std::int64_t to_vectors = to_stride / 8;
    repack_kernel<<<ceil_div(rows * to_vectors, kThreads), kThreads, 0, stream>>>(
        static_cast<const Piece*>(from), layout.transposed ? 1 : layout.stride / kElements,
        layout.transposed ? layout.stride : 1, rows, columns / kElements, static_cast<uint4*>(to),
        to_vectors);
  };
  const auto fits = [&](int bytes) {
    return !layout.transposed && layout.alignment_bytes >= bytes && columns * 2 % bytes == 0;
  };
  if (fits(8)) {
    launch(std::uint64_t{});
  } else if (fits(4)) {
    launch(std::uint32_t{});
  } else {
    launch(std::uint16_t{});
  }
  runtime::check(cudaGetLastError(), "launch the repacking kernel");
}

}  // namespace torch_ops
