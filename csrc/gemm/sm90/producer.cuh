// The producers: one warp brings the weight and another x, since issuing a load takes a warp about
// as long as a small box takes the tensor cores.
#pragma once

#include "gemm/sm90/block.cuh"
#include "torch_ops/device/tma.cuh"

namespace torch_ops::sm90 {

// The map of the tile's weight, or with `partner` = 1 of the one that it gates.
__device__ __forceinline__ const CUtensorMap& weight_map(const Block& block, Tile tile,
                                                         int partner) {
  const bool is_edge = tile.rows < block.params.tiles.tile_rows;
  return block.layers[tile.layer + partner].weight.map_for(is_edge);
}

template <class V>
__device__ __forceinline__ void prefetch_descriptors(const Block& block) {
  const Settings& params = block.params;
  const Tile tile = block.tile(cluster::index());
  if (tile.rows > 0 && tile.tokens > 0 && elect_one_lane()) {
    if (params.weight_piece_bytes == 0) {
      for (int w = 0; w < V::kWeights; ++w) tma::prefetch_descriptor(weight_map(block, tile, w));
    }
    tma::prefetch_descriptor(block.x.map_for(tile.tokens < params.tiles.tile_tokens));
  }
}

// Keeps DRAM busy while the previous kernel drains. That kernel may be writing this very weight,
// so nothing goes further than L2.
template <class V>
__device__ __forceinline__ void prefetch_first_weights(const Block& block) {
  const Settings& params = block.params;
  const Tile tile = block.tile(cluster::index());
  const BoxRange boxes = block.boxes();
  const int end =
      boxes.first +
      (tile.first_token == 0 && tile.rows > 0 ? min(boxes.count, params.prefetch_boxes) : 0);
  const CachePolicy policy = cache_policy(params.evict_weight_first);
  if (elect_one_lane()) {
#pragma unroll 1
    for (int box = boxes.first; box < end; ++box) {
      for (int w = 0; w < V::kWeights; ++w) {
        tma::prefetch_to_l2(weight_map(block, tile, w), box * kBoxK, tile.first_row, policy);
      }
    }
  }
}

// After a tile's last load, so a ring's worth of time before the epilogue needs it. Any earlier,
// and the operands would push it out of L2 again.
__device__ __forceinline__ void prefetch_residual(const EpilogueParams& params, Tile tile) {
  constexpr int kSectorBytes = 32;
  const int element_bytes = params.fp32_out ? 4 : 2;
  const int lane = thread_index_afresh() % kWarpThreads;
#pragma unroll 1
  for (int token = lane / 4; token < tile.tokens; token += kWarpThreads / 4) {
    const char* row =
        static_cast<const char*>(params.residual) +
        ((tile.first_token + token) * params.residual_stride + tile.first_row) * element_bytes;
#pragma unroll 1
    for (int byte = lane % 4 * kSectorBytes; byte < tile.rows * element_bytes;
         byte += 4 * kSectorBytes) {
      prefetch_to_l2(row + byte);
    }
  }
  __syncwarp();
}

// With kShared, this block and the one whose rank differs in `peer_bit` need the same boxes, and
// take turns to fetch them for both. The whole warp runs the loop, in uniform registers.
template <class V, bool kShared>
__device__ __forceinline__ void fill_ring(const Block& block, bool is_weight, int peer_bit) {
  const Settings& params = block.params;
  const SharedLayout layout = params.shared;
  const BarrierRing ring = block.ring();
  const CachePolicy policy =
      cache_policy(is_weight ? params.evict_weight_first : params.evict_x_first);
  const std::uint16_t both_blocks = (1 << cluster::rank()) | (1 << (cluster::rank() ^ peer_bit));
  const int turn = (cluster::rank() & peer_bit) != 0;
  const int first_box = warp_uniform(block.boxes().first);
  const int end_box = warp_uniform(first_box + block.boxes().count);
  const int full_rows = is_weight ? params.tiles.tile_rows : params.tiles.tile_tokens;
  const bool with_partner = V::kIsGated && is_weight;
  const int offset = is_weight ? 0 : layout.x_offset;

  RingCursor cursor;
  for (int patch = cluster::index(); patch < params.tiles.patches(); patch += cluster::count()) {
    const Tile tile = block.tile(patch);
    const int row = warp_uniform(is_weight ? tile.first_row : tile.first_token);
    const int rows = warp_uniform(is_weight ? tile.rows : tile.tokens);
    const int layer = V::kHasSiblings ? warp_uniform(tile.layer) : 0;
    const Operand& operand = is_weight ? block.layers[layer].weight : block.x;
    const CUtensorMap& map = operand.map_for(rows < full_rows);
    const CUtensorMap& partner_map = block.layers[V::kWeights - 1].weight.map_for(rows < full_rows);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int box = first_box; box < end_box; box += layout.stage_boxes) {
      const int count = rows == 0 ? 0 : min(layout.stage_boxes, end_box - box);
      const SharedAddress barrier = ring.full(cursor.slot);
      const SharedAddress stage = block.stage(cursor.slot) + offset;
      ring.wait_until_empty(cursor);
      if (elect_one_lane()) {
        mbarrier::arrive_expecting_bytes(barrier,
                                         (with_partner ? 2 : 1) * count * rows * kBoxRowBytes);
#pragma unroll 1
        for (int i = kShared ? (box ^ turn) & 1 : 0; i < count; i += kShared ? 2 : 1) {
          const auto load = [&](SharedAddress to, const CUtensorMap& from) {
            if constexpr (kShared) {
              tma::multicast(to, from, (box + i) * kBoxK, row, barrier, policy, both_blocks);
            } else {
              tma::load(to, from, (box + i) * kBoxK, row, barrier, policy);
            }
          };
          const SharedAddress to = stage + i * layout.box_pair_bytes;
          load(to, map);
          if (with_partner) load(to + block.partner_offset(), partner_map);
        }
      }
      __syncwarp();
      cursor.advance(layout.stages);
    }
    if (V::kIsLone && !is_weight && params.epilogue.residual != nullptr) {
      prefetch_residual(params.epilogue, block.tile(patch));
    }
  }
  if (is_weight) let_next_kernel_start();

  // A block must outlive the signals that its peers send it, so it collects the last lap's too.
  if (params.tiles.cluster.group_blocks() > 1) {
#pragma unroll 1
    for (int slot = 0; slot < layout.stages; ++slot, cursor.advance(layout.stages)) {
      ring.wait_until_empty(cursor);
    }
  }
}

template <class V>
__device__ __forceinline__ void run_producer(const Block& block, bool is_weight) {
  const ClusterShape shape = block.params.tiles.cluster;
  if ((is_weight ? shape.along_tokens : shape.along_rows) > 1) {
    fill_ring<V, true>(block, is_weight, is_weight ? shape.along_rows : 1);
  } else {
    fill_ring<V, false>(block, is_weight, 0);
  }
}

}  // namespace torch_ops::sm90
