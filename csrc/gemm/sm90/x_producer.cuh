// x has a warp of its own, since issuing a load takes a warp about as long as a small k-tile takes
// the tensor cores.
#pragma once

#include "gemm/sm90/parts.cuh"
#include "gemm/sm90/producer.cuh"

namespace torch_ops::sm90 {

struct XParams {
  bool evict_first;
  bool by_stage;  // See LaunchShape::loads_x_by_stage.
};

// x lies as [K, M], and comes in square boxes as a transposed weight does.
__device__ __forceinline__ void load_transposed_x(auto& producer, const CUtensorMap& map,
                                                  WorkTile tile) {
  const int bytes = round_up(tile.tokens, kTransposedBoxRows) * kSwizzleRowBytes;
  producer.load_tile(bytes, [&](KTile k_tile, int k, auto copy) {
#pragma unroll 1
    for (int token = 0; token < tile.tokens; token += kTransposedBoxRows) {
      copy(k_tile.x() + token * kSwizzleRowBytes, map, tile.first_token + token, k * kTileK);
    }
  });
}

template <class Config, class Scheduler, class Epilogue>
__device__ __forceinline__ void produce_x(const Block& block,
                                          const OperandMaps (&maps)[Scheduler::kTerms],
                                          XParams params, const Scheduler& scheduler,
                                          const Epilogue& epilogue) {
  with_tma_producer(block, block.x_peer_bit(), params.evict_first, [&](auto producer) {
    scheduler.for_each_tile([&](WorkTile tile, bool /*is_last*/) {
      tile.first_token = warp_uniform(tile.first_token);
      tile.tokens = warp_uniform(tile.tokens);
      const bool is_edge = tile.tokens < block.grid.tile.tokens;
      const CUtensorMap& map = maps[0].choose(is_edge);
      if constexpr (Config::kHasTransposedX) {
        load_transposed_x(producer, map, tile);
      } else if (code_bits(Config::kEncoding) == 4 && params.by_stage) {
        const RingLayout& ring = block.storage.layout().ring;
        producer.load_tile_by_stages(ring.k_tiles_per_stage * ring.k_tile_bytes,
                                     [&](SharedAddress stage, int k, auto copy) {
                                       copy(stage, map, int3{0, tile.first_token, k});
                                     });
      } else {
        producer.load_tile(tile.tokens * kSwizzleRowBytes, [&](KTile k_tile, int k, auto copy) {
          const Term term = scheduler.term_at(k);
          copy(k_tile.x(), term.index == 0 ? map : maps[term.index].choose(is_edge),
               term.k * kTileK, tile.first_token);
        });
      }
      epilogue.prefetch_after_loads(tile);
    });
    // The block must not exit while its peers can still arrive on its barriers.
    if (block.grid.cluster.multicast_blocks() > 1) producer.drain();
  });
}

}  // namespace torch_ops::sm90
