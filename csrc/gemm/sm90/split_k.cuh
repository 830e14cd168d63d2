// Split-K through distributed shared memory: no workspace, no counters, one order of summation.
#pragma once

#include "gemm/sm90/block.cuh"

namespace torch_ops::sm90 {

// An inbox that lies over the ring is free once its block has finished reading that. Cluster
// barriers count every thread, so the producers' warps call this too.
__device__ __forceinline__ void wait_until_inboxes_are_free(const Block& block) {
  if (block.params.shared.inbox_offset == 0) cluster::meet();
}

// The blocks that hold partial sums of one tile divide its tokens. Each sends the others theirs,
// in register layout, and adds up its own in the order of K. Returns the part of the tile that
// `sums` now holds, from its first token group on.
template <class V>
__device__ __forceinline__ Tile reduce_across_splits(const Block& block, int warp, Tile tile,
                                                     Accumulator<V>& sums) {
  const ClusterShape shape = block.params.tiles.cluster;
  const int split = block.place().split;
  const int thread = consumer_thread();
  const int consumer = warp / 4;
  const int groups = ceil_div(tile.tokens, kTokenGroup);
  const int share = block.params.split_share;

  // An inbox is [slab][sender][token group][thread] float4.
  const auto inbox = [&](int slab, int sender) {
    const int index = ((consumer * V::kSlabs + slab) * shape.split_k + sender) * share;
    return block.shared + block.params.shared.inbox_offset + index * kPartialBytes + thread * 16;
  };
  const auto warp_has_rows = [&](int slab) {
    return first_row_of_slab<V>(consumer, slab) + warp % 4 * 16 < tile.rows;
  };

  const int skipped_tokens = split * share * kTokenGroup;
  const int own_tokens = clipped_size(skipped_tokens, share * kTokenGroup, tile.tokens);
  if (warp == 0 && elect_one_lane()) {
    const int messages =
        V::kWeights * ceil_div(tile.rows, 16) * ceil_div(own_tokens, kTokenGroup) * shape.split_k;
    mbarrier::arrive_expecting_bytes(block.inbox_barrier(), messages * kWarpThreads * 16);
  }
  __syncwarp();
  wait_until_inboxes_are_free(block);
#pragma unroll
  for (int slab = 0; slab < V::kSlabs; ++slab) {
    if (!warp_has_rows(slab)) continue;
    int owner = cluster::rank() - block.group_rank();
    int position = 0;
#pragma unroll
    for (int group = 0; group < V::kTokenGroups; ++group) {
      if (group >= groups) break;
      cluster::send(cluster::in_block(inbox(slab, split) + position * kPartialBytes, owner),
                    &sums[slab][4 * group], cluster::in_block(block.inbox_barrier(), owner));
      if (++position == share) {
        position = 0;
        owner += shape.group_blocks();
      }
    }
  }
  mbarrier::wait(block.inbox_barrier(), 0);

  tile.first_token += skipped_tokens;
  tile.tokens = own_tokens;
#pragma unroll
  for (int slab = 0; slab < V::kSlabs; ++slab) {
#pragma unroll
    for (float& sum : sums[slab]) sum = 0;
    if (!warp_has_rows(slab)) continue;
#pragma unroll 1
    for (int sender = 0; sender < shape.split_k; ++sender) {
#pragma unroll
      for (int group = 0; group < V::kTokenGroups / 2; ++group) {
        if (group * kTokenGroup >= tile.tokens) break;
        const float4 partial = shared_at<float4>(inbox(slab, sender) + group * kPartialBytes);
        float* four = &sums[slab][4 * group];
        four[0] += partial.x;
        four[1] += partial.y;
        four[2] += partial.z;
        four[3] += partial.w;
      }
    }
  }
  return tile;
}

}  // namespace torch_ops::sm90
