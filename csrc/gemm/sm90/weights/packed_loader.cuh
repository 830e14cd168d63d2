// What the paths for packed weights share: TMA brings a stage's codes and scales as they lie in
// memory, in one copy each.
#pragma once

#include <bit>

#include "gemm/sm90/decoders/decoder.cuh"
#include "gemm/sm90/producer.cuh"

namespace torch_ops::sm90 {

// What the consumers need of the weights of one launch, all of which have one format.
struct PackedStage : PackedStageLayout {
  int code_tile_bytes;  // Of 64 columns of all strips.
  int group_bytes;      // Of one strip.
  // The groups of scales change in steps along K. The k-th k-tile is in step k >> group_shift,
  // which takes step_bytes. A step is one group, except that groups of 32 come two to a step, one
  // for each half of the k-tile.
  int group_shift;
  int groups_per_step;
  int step_bytes;
  int second_half_offset;

  static PackedStage of(const packed::Layout& weight, Operands operands, Extent tile, int k_tiles) {
    PackedStage stage{PackedStageLayout::of(weight, operands, tile, k_tiles)};
    const unsigned size = weight.format.group_size;
    stage.code_tile_bytes = stage.strips * weight.k_tile_bytes();
    stage.group_bytes = weight.group_bytes();
    stage.group_shift = std::countr_zero(std::max(1U, size / k_tile_depth(operands)));
    stage.groups_per_step = size < kTileK ? 2 : 1;
    stage.step_bytes = stage.groups_per_step * stage.strips * stage.group_bytes;
    stage.second_half_offset = size < kTileK ? stage.step_bytes / 2 : 0;
    return stage;
  }

  // These count from the stage's start.
  __device__ __forceinline__ int codes_of(int weight) const {
    return offset + weight * weight_bytes;
  }
  __device__ __forceinline__ int groups_of(int weight) const {
    return codes_of(weight) + codes_bytes;
  }
  // Counts from the weight's first group, so subtract the value for the stage's first k-tile.
  __device__ __forceinline__ SharedAddress group_offset(int k) const {
    return static_cast<SharedAddress>(k >> group_shift) * step_bytes;
  }
};

template <class Config, class Scheduler>
class PackedLoader {
  static constexpr int kCodeTiles = k_tile_depth(Config::kOperands) / packed::kTileColumns;

 public:
  // A gated layer's up weight follows its gate's.
  static constexpr int kMatrices = Config::kIsGrouped ? 1 : Scheduler::kOutputs * Config::kWeights;

  struct Params {
    PackedStage stage;
    WeightFormat format;
    int prefetched_k_tiles;
    int lead_k_tiles;
    bool evict_first;
    PackedRows rows[kMatrices];
  };
  struct Maps {
    CUtensorMap codes[kMatrices];
    CUtensorMap groups[kMatrices];
  };

  static void describe(Launch& launch, Params& params, Maps& maps) {
    const int k_tiles = launch.shape.storage.ring.k_tiles_per_stage;
    const WeightStack& stack = launch.group.stack();
    params.format = launch.group.first().weight_format;
    params.prefetched_k_tiles = launch.prefetched_k_tiles();
    params.lead_k_tiles = launch.lead_k_tiles();
    params.evict_first = launch.evicts_weight_first();
    for (std::size_t i = 0; i < launch.pointers.size(); ++i) {
      const LinearProblem& layer = launch.group.layers()[i];
      const packed::Layout layout{params.format, launch.group.weight_rows(layer), layer.k};
      const char* data = static_cast<const char*>(launch.pointers[i].weight);
      params.stage = PackedStage::of(layout, Config::kOperands, launch.shape.grid.tile, k_tiles);
      params.rows[i] = {data + layout.rows_offset(), static_cast<int>(layout.strips()),
                        static_cast<int>(layout.spans()),
                        static_cast<int>(layout.escape_capacity(layer.weight.stride)),
                        stack.matrix_stride_bytes};
      maps.codes[i] = map_codes(data, layout, params.stage.strips, k_tiles * kCodeTiles, stack);
      if (!params.format.has_groups()) continue;
      maps.groups[i] = map_rows(data + layout.groups_offset(), layout.groups(),
                                layout.strips() * layout.group_bytes(), params.stage.groups,
                                params.stage.strips * layout.group_bytes(), stack);
    }
  }

  __device__ __forceinline__ PackedLoader(const Block& block, const Params& params,
                                          const Maps& maps)
      : block_(block), params_(params), maps_(maps) {}

  __device__ __forceinline__ int arrivals() const { return 1; }

  __device__ __forceinline__ void prefetch_descriptors(WorkTile tile) const {
    for_each_box(tile, 0, [](int /*offset*/, const CUtensorMap& map, auto /*at*/) {
      tma::prefetch_descriptor(map);
    });
  }

  // As for dense weights, nothing goes further than L2.
  __device__ __forceinline__ void prefetch_to_l2(WorkTile tile) const {
    if ((!Config::kIsGrouped && tile.first_token > 0) || tile.features == 0) return;
    const KRange range = block_.k_range;
    const int end = range.first + min(range.count, params_.prefetched_k_tiles);
    const CachePolicy policy = cache_policy(params_.evict_first);
    prefetch_rows(tile);
    if (elect_one_lane()) {
#pragma unroll 1
      for (int k = range.first; k < end; k += block_.storage.layout().ring.k_tiles_per_stage) {
        for_each_box(tile, k, [&](int /*offset*/, const CUtensorMap& map, auto at) {
          tma::prefetch_to_l2(map, at, policy);
        });
      }
    }
  }

 protected:
  static constexpr int kWordBytes = 8;  // The element of the tensor maps.

  static CUtensorMap map_rows(const void* data, std::int64_t rows, std::int64_t row_bytes,
                              int box_rows, int box_bytes, const WeightStack& stack = {}) {
    const runtime::TmaDimension matrices{std::max(stack.groups, 1), 1,
                                         stack.groups > 0 ? stack.matrix_stride_bytes : row_bytes};
    return runtime::tensor_map(data, {{{row_bytes / kWordBytes, box_bytes / kWordBytes},
                                       matrices,
                                       {rows, box_rows, row_bytes}}});
  }

  // load_more(tile, stage, k, copy) brings `more_bytes` into each stage of a tile that has
  // features. Boxes are always whole. What lies beyond a matrix arrives as zeros.
  __device__ __forceinline__ void fill_stages(const Scheduler& scheduler, int more_bytes,
                                              auto load_more) const {
    const PackedStage& layout = params_.stage;
    const int bytes = Config::kWeights * (layout.codes_bytes + layout.groups_bytes) + more_bytes;
    const int end_k = block_.k_range.first + block_.k_range.count;
    bool is_first = true;
    with_tma_producer(block_, block_.weight_peer_bit(), params_.evict_first, [&](auto producer) {
      scheduler.for_each_tile([&](WorkTile tile, bool is_last) {
        make_features_uniform<Scheduler>(tile);
        if (!is_first) prefetch_rows(tile);
        is_first = false;
        producer.load_tile_by_stages(
            tile.features > 0 ? bytes : 0, [&](SharedAddress stage, int k, auto copy) {
              for_each_box(tile, k, [&](int offset, const CUtensorMap& map, auto at) {
                copy(stage + offset, map, at);
              });
              load_more(tile, stage, k, copy);
              if (is_last && k + params_.lead_k_tiles >= end_k) let_next_kernel_start();
            });
      });
    });
    let_next_kernel_start();
  }

  // A warp beyond the tile's features repeats the last strip. Its sums are never stored.
  __device__ __forceinline__ Strip strip_of(WorkTile tile, int weight, int index) const {
    const PackedRows& rows = params_.rows[Config::matrix_of(tile, weight)];
    const int in_tile = min(index, params_.stage.strips - 1);
    const int in_weight = min(first_strip(tile, weight) + in_tile, rows.strips - 1);
    return {rows,
            Config::kIsGrouped ? tile.group : 0,
            in_tile,
            in_weight,
            block_.k_range.first,
            params_.format.has_zero_points};
  }

  // This warp's strip in one of its consumer's MMA tiles.
  __device__ __forceinline__ Strip own_strip(WorkTile tile, int consumer, int mma) const {
    const int first = Config::first_feature_of(consumer, mma) / packed::kStripRows;
    return strip_of(tile, Config::weight_of(mma),
                    first + warp_uniform(warpgroup_thread() / kWarpThreads));
  }

  const Block& block_;
  const Params& params_;

 private:
  static CUtensorMap map_codes(const char* data, const packed::Layout& layout, int strips,
                               int code_tiles, const WeightStack& stack) {
    const int bytes = layout.k_tile_bytes();
    const std::array<runtime::TmaDimension, 3> matrix{
        {{bytes / kWordBytes, bytes / kWordBytes},
         {layout.strips(), strips, layout.k_tiles() * bytes},
         {layout.k_tiles(), code_tiles, bytes}}};
    if (stack.groups == 0) return runtime::tensor_map(data, matrix);
    return runtime::stacked_tensor_map(data, matrix, {stack.groups, 1, stack.matrix_stride_bytes});
  }

  __device__ __forceinline__ int first_strip(WorkTile tile, int weight) const {
    const unsigned row = Config::weight_rows(block_.grid, tile, weight).first_feature;
    return row / packed::kStripRows;
  }

  // Prefetches what the consumers read from global memory when they begin a tile. Each lane takes a
  // strip.
  __device__ __forceinline__ void prefetch_rows(WorkTile tile) const {
    const int strip = warp_lane();
    if (strip * packed::kStripRows < tile.features) {
      for (int w = 0; w < Config::kWeights; ++w) {
        strip_of(tile, w, strip).prefetch_to_l2(Config::kEncoding);
      }
    }
    __syncwarp();
  }

  // Calls visit(offset in the stage, map, coordinates) for the stage that starts at k-tile k.
  __device__ __forceinline__ void for_each_box(WorkTile tile, int k, auto visit) const {
    const PackedStage& stage = params_.stage;
    for (int w = 0; w < Config::kWeights; ++w) {
      const int matrix = Config::matrix_of(tile, w);
      const int strip = first_strip(tile, w);
      if constexpr (Config::kIsGrouped) {
        visit(stage.codes_of(w), maps_.codes[matrix], int4{0, strip, k * kCodeTiles, tile.group});
      } else {
        visit(stage.codes_of(w), maps_.codes[matrix], int3{0, strip, k * kCodeTiles});
      }
      if (stage.groups == 0) continue;
      visit(stage.groups_of(w), maps_.groups[matrix],
            int3{strip * (stage.group_bytes / kWordBytes), Config::kIsGrouped ? tile.group : 0,
                 (k >> stage.group_shift) * stage.groups_per_step});
    }
  }

  const Maps& maps_;
};

}  // namespace torch_ops::sm90
