#include "gemm/cublaslt/untile.h"
#include "torch_ops/core/gemm/packed_layout.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops {
namespace {

using namespace packed;

constexpr int kRowPieces = kTileColumns / kLaneBytes;
constexpr int kTilePieces = kStripRows * kRowPieces;
constexpr int kBlockTiles = 8;

// A thread moves 16 bytes.
__global__ __launch_bounds__(kBlockTiles* kTilePieces) void untile_kernel(const uint4* tiles,
                                                                          unsigned tile_count,
                                                                          unsigned k_tiles,
                                                                          uint4* matrix) {
  const unsigned tile = blockIdx.x * kBlockTiles + threadIdx.y;
  if (tile >= tile_count) return;
  const int piece = threadIdx.x;
  const int stored =
      piece / 32 * 32 + lane_offset(WeightEncoding::kFloat8, piece % 32) / kLaneBytes;
  const std::int64_t row = std::int64_t{tile / k_tiles} * kStripRows + piece / kRowPieces;
  matrix[(row * k_tiles + tile % k_tiles) * kRowPieces + piece % kRowPieces] =
      __ldcs(tiles + std::int64_t{tile} * kTilePieces + stored);
}

}  // namespace

void launch_untile(const void* strips, std::int64_t strip_count, std::int64_t k_tiles, void* matrix,
                   cudaStream_t stream) {
  const std::int64_t tiles = strip_count * k_tiles;
  untile_kernel<<<ceil_div(tiles, kBlockTiles), dim3(kTilePieces, kBlockTiles), 0, stream>>>(
      static_cast<const uint4*>(strips), tiles, k_tiles, static_cast<uint4*>(matrix));
  runtime::check(cudaGetLastError(), "launch the untiling kernel");
}

}  // namespace torch_ops
