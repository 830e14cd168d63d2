// Brings a weight whose rows TMA cannot address, such as those of K = 4100, with cp.async.
#pragma once

#include "gemm/sm90/block.cuh"

namespace torch_ops::sm90 {

// Lays the boxes out as TMA would have, with zeros beyond K.
template <int kPieceBytes>
__device__ __forceinline__ void copy_stage(const Block& block, Tile tile, BoxRange boxes,
                                           SharedAddress stage) {
  const UnalignedWeights& weights = block.params.unaligned_weights;
  const std::int64_t stride_bytes = weights.stride_bytes[tile.layer];
  const int stage_row_bytes = boxes.count * kBoxRowBytes;
#pragma unroll 1
  for (int done = 0; done < stage_row_bytes; done += kWarpThreads * kPieceBytes) {
    const int byte = done + threadIdx.x % kWarpThreads * kPieceBytes;
    const std::int64_t column_byte = std::int64_t{boxes.first} * kBoxRowBytes + byte;
    const bool inside = column_byte < weights.row_bytes;
    const char* from =
        weights.data[tile.layer] + tile.first_row * stride_bytes + (inside ? column_byte : 0);
    const SharedAddress box = stage + byte / kBoxRowBytes * block.params.shared.box_pair_bytes;
    const int rows = byte < stage_row_bytes ? tile.rows : 0;
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += 8) {
#pragma unroll
      for (int row = 0; row < 8; ++row, from += stride_bytes) {
        const SharedAddress to =
            box + first * kBoxRowBytes + swizzled_offset(row, byte / 16 % 8) + byte % 16;
        if (first + row < rows) copy_async<kPieceBytes>(to, from, inside);
      }
    }
  }
}

// One warp cannot issue copies as fast as DRAM delivers, so several share the slots among them.
template <class V>
__device__ __forceinline__ void run_unaligned_producer(const Block& block, int copier) {
  const Settings& params = block.params;
  const BoxRange all = block.boxes();
  RingCursor cursor;
  wait_for_previous_kernel();
  for (int patch = cluster::index(); patch < params.tiles.patches(); patch += cluster::count()) {
    const Tile tile = block.tile(patch);
#pragma unroll 1
    for (int done = 0; done < all.count; done += params.shared.stage_boxes) {
      if (cursor.slot % kCopierWarps == copier) {
        const BoxRange boxes{all.first + done, min(params.shared.stage_boxes, all.count - done)};
        block.ring().wait_until_empty(cursor);
        Tile source = tile;
#pragma unroll 1
        for (int w = 0; w < V::kWeights; ++w, ++source.layer) {
          const SharedAddress stage = block.stage(cursor.slot) + w * block.partner_offset();
          if (params.weight_piece_bytes == 8) {
            copy_stage<8>(block, source, boxes, stage);
          } else {
            copy_stage<4>(block, source, boxes, stage);
          }
        }
        mbarrier::arrive_after_async_copies(block.ring().full(cursor.slot));
        __syncwarp();
      }
      cursor.advance(params.shared.stages);
    }
  }
  let_next_kernel_start();
  wait_for_async_copies();
}

}  // namespace torch_ops::sm90
