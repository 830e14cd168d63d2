// A grouped product's x. Hopper's TMA cannot gather rows, and its boxes have a fixed height, so
// threads copy exactly the rows that a tile has, and lay them out as TMA would.
#pragma once

#include "gemm/sm90/parts.cuh"
#include "gemm/sm90/producer.cuh"

namespace torch_ops::sm90 {

struct GatheredX {
  const uint4* data;
  std::uint32_t stride_bytes;
  int pieces;  // Of 16 bytes, in a row.

  static GatheredX of(const Launch& launch) {
    const LinearProblem& layer = launch.group.first();
    return {static_cast<const uint4*>(launch.pointers.front().x),
            static_cast<std::uint32_t>(2 * layer.x.stride), static_cast<int>(layer.k / 8)};
  }
};

// Each warp takes a run of up to 64 of a tile's rows. Eight lanes copy one row of one k-tile. A
// warp has four such sets of eight, which take neighbouring k-tiles if the stage has several, and
// else neighbouring rows. One pass then fills a whole stage of few rows, which the tensor cores
// would otherwise multiply faster than it is copied.
//
// Rows beyond the tile's keep what they held, and their sums are never stored.
template <class Config, class Scheduler>
__device__ __forceinline__ void gather_x(const Block& block, const GatheredX& x,
                                         const Scheduler& scheduler, int warp) {
  constexpr int kRowPieces = kSwizzleRowBytes / sizeof(uint4);
  constexpr int kEights = kWarpThreads / kRowPieces;
  constexpr int kCopiesAtOnce = 4;
  const int k_shift = min(block.storage.layout().ring.k_tiles_per_stage - 1, 2);
  const int rows_at_once = kEights >> k_shift;

  Producer producer(block);
  scheduler.for_each_tile([&](WorkTile tile, bool /*is_last*/) __attribute__((always_inline)) {
    const int lane = warp_lane();
    const int piece = lane % kRowPieces;
    const int own_row = lane / kRowPieces >> k_shift;
    const int own_k = lane / kRowPieces - (own_row << k_shift);
    const int share = round_up(ceil_div(tile.tokens, Config::kGatherWarps), kFragmentTokens);
    const int rows = clipped_size(warp * share, share, tile.tokens);
    const auto token_of = [&](int row) {
      return row < rows ? scheduler.token_of(tile.first_token + warp * share + row) : 0;
    };
    const int tokens[] = {token_of(lane), token_of(kWarpThreads + lane)};
    wait_for_previous_kernel();

    producer.for_each_stage([&](KRange range) __attribute__((always_inline)) {
      producer.wait_until_empty();
#pragma unroll 1
      for (int done = 0; done < range.count; done += kEights) {
        const int k = done + own_k;
        const int own_rows = k < range.count ? rows : 0;
        const int column = (range.first + k) * kRowPieces + piece;
        const uint4* from = x.data + (column < x.pieces ? column : 0);
        const SharedAddress to = (producer.stage() + k).x() + warp * share * kSwizzleRowBytes;
#pragma unroll 1
        for (int first = 0; first < rows; first += kCopiesAtOnce * rows_at_once) {
          const int held = first < kWarpThreads ? tokens[0] : tokens[1];
#pragma unroll
          for (int i = 0; i < kCopiesAtOnce; ++i) {
            const int row = first + i * rows_at_once + own_row;
            const uint4* source = advanced(from, __shfl_sync(kAllLanes, held, row), x.stride_bytes);
            copy_async_if(row < own_rows, to + swizzled_offset(row, piece), source,
                          column < x.pieces);
          }
        }
      }
      mbarrier::arrive_after_async_copies(producer.full_barrier());
    });
  });
  wait_for_async_copies();
  // The block must not exit while its peers can still arrive on its barriers.
  if (block.grid.cluster.multicast_blocks() > 1) producer.drain();
}

}  // namespace torch_ops::sm90
