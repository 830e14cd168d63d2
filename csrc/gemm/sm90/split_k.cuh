// Split-K through distributed shared memory: no workspace, no counters, one order of summation.
#pragma once

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/config.cuh"

namespace torch_ops::sm90 {

// Partial sums that overlay a block's ring have to wait until that block has read its last stage.
// A cluster barrier counts every thread, so the producer warps call this too.
__device__ __forceinline__ void wait_for_room_for_partials(const Block& block) {
  if (block.storage.layout().partials.overlays_ring) cluster::sync();
}

// A reduce-scatter. Each block that holds partial sums of a tile owns some of its fragments. It
// sends every peer the fragments that the peer owns, in register layout, and adds up its own in the
// order of K. Returns the share of the tile that `sums` now holds, from its first fragment on.
template <class Config>
__device__ __forceinline__ WorkTile reduce_across_splits(const Block& block, int warp,
                                                         WorkTile tile,
                                                         typename Config::Accumulators& sums) {
  constexpr int kWarpFeatures = 16;
  const ClusterShape shape = block.grid.cluster;
  const SharedAddress barrier = block.storage.partials_barrier();
  const int split = block.coord().split;
  const int thread = warpgroup_thread();
  const int consumer = warp / 4;
  const int fragments = ceil_div(tile.tokens, kFragmentTokens);
  const int share = block.storage.layout().partials.fragments;
  // When two consumers share K, each block sends two partial sums, and only consumer 0 receives.
  const int senders = shape.split_k * Config::consumers_along_k(block.storage.layout());
  const int receiver = Config::consumers_along_k(block.storage.layout()) > 1 ? 0 : consumer;

  // This thread's four sums, in an array of [MMA tile][sender][fragment].
  const auto partial = [&](int mma, int sender, int fragment) {
    const int first = ((consumer * Config::kMmaTiles + mma) * shape.split_k + sender) * share;
    return (block.storage.partials() + first + fragment).template as<float4>() + thread;
  };
  const auto has_features = [&](int consumer, int mma) {
    return Config::first_feature_of(consumer, mma) + warp % 4 * kWarpFeatures < tile.features;
  };

  const int skipped_tokens = split * share * kFragmentTokens;
  const int own_tokens = clipped_size(skipped_tokens, share * kFragmentTokens, tile.tokens);
  if (warp == 0 && elect_one_lane()) {
    const int warps = Config::kWeights * ceil_div(tile.features, kWarpFeatures) * (senders - 1);
    const int messages = warps * kWarpThreads * ceil_div(own_tokens, kFragmentTokens);
    mbarrier::arrive_expecting_bytes(barrier, messages * sizeof(float4));
  }
  __syncwarp();
  wait_for_room_for_partials(block);
#pragma unroll
  for (int mma = 0; mma < Config::kMmaTiles; ++mma) {
    if (!has_features(receiver, mma)) continue;
    int owner = cluster::rank() - block.first_multicast_rank();
    int position = 0;
#pragma unroll
    for (int fragment = 0; fragment < Config::kFragments; ++fragment) {
      if (fragment >= fragments) break;
      const float* four = &sums[mma][4 * fragment];
      const auto place = partial(mma, split, position);
      if (owner == cluster::rank() && receiver == consumer) {  // This very thread reads it back.
        *place = {four[0], four[1], four[2], four[3]};
      } else {
        cluster::send(cluster::in_block(place.address, owner), four,
                      cluster::in_block(barrier, owner));
      }
      if (++position == share) {
        position = 0;
        owner += shape.multicast_blocks();
      }
    }
  }
  mbarrier::wait(barrier, 0);

  tile.first_token += skipped_tokens;
  tile.tokens = own_tokens;
#pragma unroll
  for (int mma = 0; mma < Config::kMmaTiles; ++mma) {
#pragma unroll
    for (float& sum : sums[mma]) sum = 0;
    if (!has_features(consumer, mma)) continue;
#pragma unroll 1
    for (int sender = 0; sender < senders; ++sender) {
#pragma unroll
      for (int fragment = 0; fragment < Config::kFragments / 2; ++fragment) {  // split_k >= 2.
        if (fragment * kFragmentTokens >= tile.tokens) break;
        const float4 received = *partial(mma, sender, fragment);
        float* four = &sums[mma][4 * fragment];
        four[0] += received.x;
        four[1] += received.y;
        four[2] += received.z;
        four[3] += received.w;
      }
    }
  }
  return tile;
}

}  // namespace torch_ops::sm90
