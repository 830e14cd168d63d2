// From CSR to a Pattern and back, as core/sparse/pattern.cpp does it on the CPU.
#include <cuda/atomic>

#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/sparse.h"

namespace torch_ops::sparse {
namespace {

constexpr int kThreads = 128;
constexpr int kThreadRows = 4;
constexpr int kNearColumns = 16;  // About a line of x.

using Atomic = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_device>;

__device__ void report(std::uint64_t& first, std::int64_t position) {
  Atomic(first).fetch_min(position, cuda::memory_order_relaxed);
}

__global__ void clear_kernel(Findings* findings) { *findings = {}; }

// The first blocks find the tiles' bounds, as that binary search takes longest. The rest check
// rows.
__global__ __launch_bounds__(kThreads) void analyse_rows_kernel(Csr csr, Pattern pattern,
                                                                Findings* findings,
                                                                int cutting_blocks) {
  if (blockIdx.x < cutting_blocks) {
    const std::int64_t tile = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
    if (tile > csr.shape.tiles()) return;
    const TileStart start = pattern.tile_starts[tile] = csr.cut(tile);
    if (start.tiles_into_row == 1) report(findings->first_split_row, start.row);
    return;
  }
  const std::int64_t first = std::int64_t{blockIdx.x - cutting_blocks} * kThreads * kThreadRows;
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    const std::int64_t row = first + i * kThreads + threadIdx.x;
    if (row > csr.shape.rows) return;
    if (!csr.has_good_start(row)) report(findings->first_bad_row_start, row);
    pattern.row_starts[row] = static_cast<std::uint16_t>(csr.row_starts[row]);
  }
}

__global__ __launch_bounds__(kThreads) void analyse_tile_kernel(Csr csr, Pattern pattern,
                                                                Findings* findings) {
  if (findings->first_bad_row_start != Findings::kNowhere) return;  // The cuts mean nothing then.
  const Tile tile = pattern.tile(blockIdx.x);

  std::int64_t columns[kMaxTileEntries / kThreads];
#pragma unroll
  for (int i = 0; i < kMaxTileEntries / kThreads; ++i) {
    const int entry = i * kThreads + threadIdx.x;
    columns[i] = entry < tile.entries ? csr.columns[tile.start.entry + entry] : 0;
  }
  int lowest = kMaxSide;
  int highest = 0;
#pragma unroll
  for (int i = 0; i < kMaxTileEntries / kThreads; ++i) {
    const int entry = i * kThreads + threadIdx.x;
    if (entry >= tile.entries) break;
    if (!csr.is_column(columns[i])) report(findings->first_bad_column, tile.start.entry + entry);
    pattern.set_column(tile.start.entry + entry, columns[i]);
    lowest = min(lowest, static_cast<int>(columns[i]));
    highest = max(highest, static_cast<int>(columns[i]));
  }
  int jumps = 0;  // Of the whole warp.
#pragma unroll
  for (int i = 0; i < kMaxTileEntries / kThreads; ++i) {
    const int column = columns[i];
    const bool is_near = column / kNearColumns == __shfl_up_sync(~0U, column, 1) / kNearColumns;
    jumps += __popc(__ballot_sync(~0U, !is_near));
  }
  int longest = 0;
  const std::uint16_t* row_starts = pattern.row_starts + tile.start.row;
  for (int piece = threadIdx.x; piece < tile.pieces; piece += kThreads) {
    longest =
        max(longest, tile.first_entry(piece + 1, row_starts) - tile.first_entry(piece, row_starts));
  }

  __shared__ struct {
    int lowest, highest, longest, jumps;
  } all;
  if (threadIdx.x == 0) all = {kMaxSide, 0, 0, 0};
  __syncthreads();
  atomicMin(&all.lowest, lowest);
  atomicMax(&all.highest, highest);
  atomicMax(&all.longest, longest);
  if (threadIdx.x % 32 == 0) atomicAdd(&all.jumps, jumps);
  __syncthreads();
  if (threadIdx.x != 0) return;
  TileStart& start = pattern.tile_starts[blockIdx.x];
  start.lowest_column = Csr::column_base(all.lowest, all.highest);
  start.longest_piece = all.longest;
  if (start.lowest_column == kWideColumns)
    Atomic(findings->jumps).fetch_add(all.jumps, cuda::memory_order_relaxed);
}

__global__ __launch_bounds__(kThreads) void decode_kernel(Pattern pattern, std::int32_t* rows,
                                                          std::int32_t* columns) {
  const Tile tile = pattern.tile(blockIdx.x);
  for (int entry = threadIdx.x; entry < tile.entries; entry += kThreads) {
    columns[tile.start.entry + entry] = pattern.column(tile.start.entry + entry);
    rows[tile.start.entry + entry] = pattern.row(tile, entry);
  }
}

}  // namespace

void launch_analysis(const Csr& csr, const Pattern& pattern, Findings* findings,
                     cudaStream_t stream) {
  clear_kernel<<<1, 1, 0, stream>>>(findings);
  const std::int64_t tiles = csr.shape.tiles();
  const int cutting_blocks = ceil_div(tiles + 1, kThreads);
  const int blocks = cutting_blocks + ceil_div(csr.shape.rows + 1, kThreads * kThreadRows);
  analyse_rows_kernel<<<blocks, kThreads, 0, stream>>>(csr, pattern, findings, cutting_blocks);
  if (tiles > 0) analyse_tile_kernel<<<tiles, kThreads, 0, stream>>>(csr, pattern, findings);
  runtime::check(cudaGetLastError(), "launch the analysis");
}

void launch_decode(const Pattern& pattern, std::int32_t* rows, std::int32_t* columns,
                   cudaStream_t stream) {
  if (pattern.shape.entries == 0) return;
  decode_kernel<<<pattern.shape.tiles(), kThreads, 0, stream>>>(pattern, rows, columns);
  runtime::check(cudaGetLastError(), "launch the pattern's decoding");
}

}  // namespace torch_ops::sparse
