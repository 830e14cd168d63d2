// Packed weights: TMA brings a stage's codes and scales as they lie in memory, and each warp turns
// its strip of them into wgmma's A operand in registers. A format's own work is in decoders/.
#pragma once

#include <bit>

#include "gemm/sm90/decoders/decoder.cuh"
#include "gemm/sm90/producer.cuh"

namespace torch_ops::sm90 {

// What the consumers need of the weights of one launch, all of which have one format.
struct PackedStage : PackedStageLayout {
  int k_tile_bytes;  // Of the codes of all strips.
  int group_bytes;   // Of one strip.
  // A k-tile k has the groups from (k >> group_shift) * groups_per_step on, and each such step has
  // step_bytes. Only groups of 32 come two to a step, one for each half.
  int group_shift;
  int groups_per_step;
  int step_bytes;
  int second_half_offset;

  static PackedStage of(const packed::Layout& weight, Extent tile, int k_tiles) {
    PackedStage stage{PackedStageLayout::of(weight, tile, k_tiles)};
    const unsigned size = weight.format.group_size;
    stage.k_tile_bytes = stage.strips * weight.k_tile_bytes();
    stage.group_bytes = weight.group_bytes();
    stage.group_shift = std::countr_zero(std::max(1U, size / kTileK));
    stage.groups_per_step = size < kTileK ? 2 : 1;
    stage.step_bytes = stage.groups_per_step * stage.strips * stage.group_bytes;
    stage.second_half_offset = size < kTileK ? stage.step_bytes / 2 : 0;
    return stage;
  }
};

// One warp's strips of one tile: one for each of its consumer's MMA tiles.
template <class Config, class Decoder>
class PackedMultiplier {
  using Accumulators = typename Config::Accumulators;
  static constexpr int kStrips = Config::kMmaTiles;
  static constexpr int kVectors = code_bits(Config::kEncoding) / 4;
  static constexpr int kVectorBytes = kWarpThreads * sizeof(uint4);

 public:
  static constexpr bool kCompletesStages = true;

  // find_strip(mma) returns a Strip.
  __device__ __forceinline__ PackedMultiplier(const PackedStage& stage, int first_k,
                                              auto find_strip)
      : stage_(stage), first_k_(first_k) {
#pragma unroll
    for (int mma = 0; mma < kStrips; ++mma) {
      const Strip strip = find_strip(mma);
      const int weight = stage.offset + Config::weight_of(mma) * stage.weight_bytes;
      const int lane = consumer_thread() % kWarpThreads;
      code_offsets_[mma] = weight + strip.in_tile * kVectors * kVectorBytes + lane * sizeof(uint4);
      group_offsets_[mma] = weight + stage.codes_bytes + strip.in_tile * stage.group_bytes;
      decoders_[mma].begin(strip, lane);
    }
  }

  template <int kTokens>
  __device__ __forceinline__ void begin(Accumulators& sums) const {
    clear<Config>(sums);
  }

  // wgmma reads its registers while it runs. So the halves of a k-tile take turns: one is decoded
  // while the other is multiplied. Nothing is in flight when the loop goes round, or ptxas would
  // reserve those registers throughout the kernel, and others for each copy of this loop.
  template <int kTokens>
  __device__ __forceinline__ void multiply_stage(Accumulators& sums, KTile k_tile, int first,
                                                 int end, auto release_earlier_stage) {
    int k = first_k_ + first;
    SharedAddress codes = k_tile.x();
    const SharedAddress groups = k_tile.x() - group_offset(k);
    HalfTile halves[2][kStrips];
    load(codes, k_tile.x());
#if V == 3
    HalfTile others[2][kStrips];
    const auto step = [&](auto& halves) {
      decode(k, 0, halves[0]);
      decode(k, 1, halves[1]);
      const bool has_next = ++k < first_k_ + end;
      codes += has_next ? stage_.k_tile_bytes : 0;
      load(codes, groups + group_offset(has_next ? k : k - 1));
      wgmma::begin_group();
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int mma = 0; mma < kStrips; ++mma)
          wgmma::multiply<typename Config::Element, kTokens>(sums[mma], halves[i/2][mma][i%2], k_tile.x_operand().plus_bytes(i*32), true);
      wgmma::commit_group();
      k_tile.advance();
      wgmma::wait<1>();
      return has_next;
    };
#pragma unroll 1
    while (step(halves) && step(others)) {}
#else
#pragma unroll 1
    do {
      decode(k, 0, halves[0]);
#if V == 2
      decode(k, 1, halves[1]);
      const bool has_next = ++k < first_k_ + end;
      codes += has_next ? stage_.k_tile_bytes : 0;
      wgmma::begin_group();
#pragma unroll
      for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int mma = 0; mma < kStrips; ++mma)
          wgmma::multiply<typename Config::Element, kTokens>(sums[mma], halves[i/2][mma][i%2], k_tile.x_operand().plus_bytes(i*32), true);
      wgmma::commit_group();
      load(codes, groups + group_offset(has_next ? k : k - 1));
#else
      multiply<kTokens>(sums, k_tile, 0, halves[0]);
#if V == 1
      wgmma::wait<1>();
#endif
      decode(k, 1, halves[1]);
      // Loading the last k-tile again is cheaper than a branch.
      const bool has_next = ++k < first_k_ + end;
      codes += has_next ? stage_.k_tile_bytes : 0;
      load(codes, groups + group_offset(has_next ? k : k - 1));
      multiply<kTokens>(sums, k_tile, 1, halves[1]);
#endif
      k_tile.advance();
      wgmma::wait<V == 1>();
    } while (k < first_k_ + end);
#endif
    release_earlier_stage(first);
    wgmma::wait<0>();
  }

  __device__ __forceinline__ void finish(Accumulators& sums) const {
#pragma unroll
    for (int mma = 0; mma < kStrips; ++mma) decoders_[mma].finish(sums[mma]);
  }

 private:
  __device__ __forceinline__ SharedAddress group_offset(int k) const {
    return static_cast<SharedAddress>(k >> stage_.group_shift) * stage_.step_bytes;
  }

  __device__ __forceinline__ void decode(int k, int half, HalfTile (&weights)[kStrips]) {
#pragma unroll
    for (int mma = 0; mma < kStrips; ++mma) {
      decoders_[mma].decode(loaded_[mma].codes, loaded_[mma].groups[half], half, k, weights[mma]);
      for (wgmma::Fragment& fragment : weights[mma]) wgmma::order_writes(fragment);
    }
  }

  template <int kTokens>
  static __device__ __forceinline__ void multiply(Accumulators& sums, KTile k_tile, int half,
                                                  const HalfTile (&weights)[kStrips]) {
    wgmma::begin_group();
#pragma unroll
    for (int step = 0; step < kHalfTileSteps; ++step) {
      const auto x = k_tile.x_operand().plus_bytes((half * kHalfTileSteps + step) * kMmaKBytes);
#pragma unroll
      for (int mma = 0; mma < kStrips; ++mma) {
        wgmma::multiply<typename Config::Element, kTokens>(sums[mma], weights[mma][step], x,
                                                           /*accumulate=*/true);
      }
    }
    wgmma::commit_group();
  }

  __device__ __forceinline__ void load(SharedAddress codes, SharedAddress groups) {
#pragma unroll
    for (int mma = 0; mma < kStrips; ++mma) {
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        *reinterpret_cast<uint4*>(loaded_[mma].codes[vector]) =
            shared_at<uint4>(codes + code_offsets_[mma] + vector * kVectorBytes);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        loaded_[mma].groups[half] =
            decoders_[mma].load_group(groups + (group_offsets_[mma] + half * stage_.second_half_offset));
      }
    }
  }

  const PackedStage& stage_;
  int first_k_;
  Decoder decoders_[kStrips];
  int code_offsets_[kStrips];
  int group_offsets_[kStrips];
  struct {
    alignas(16) Codes<kVectors> codes;
    typename Decoder::Group groups[2];
  } loaded_[kStrips];
};

template <class Config, class Scheduler>
class PackedWeights {
  static constexpr bool kIsRowMajor = packed::Layout{{Config::kEncoding}}.is_row_major();
  static constexpr int kWordBytes = 8;  // The element of the tensor maps.

 public:
  // A gated layer's up weight follows its gate's.
  static constexpr int kMatrices = Scheduler::kOutputs * Config::kWeights;

  struct Params {
    PackedStage stage;
    WeightFormat format;
    int prefetched_k_tiles;
    bool evict_first;
    PackedRows rows[kMatrices];
  };
  struct Maps {
    CUtensorMap codes[kMatrices];
    CUtensorMap groups[kMatrices];
  };

  static void describe(Launch& launch, Params& params, Maps& maps) {
    const int k_tiles = launch.shape.storage.ring.k_tiles_per_stage;
    params.format = launch.group.first().weight_format;
    params.prefetched_k_tiles = launch.prefetched_k_tiles();
    params.evict_first = launch.evicts_weight_first();
    for (std::size_t i = 0; i < launch.pointers.size(); ++i) {
      const LinearProblem& layer = launch.group.layers()[i];
      const packed::Layout layout{params.format, layer.n, layer.k};
      const char* data = static_cast<const char*>(launch.pointers[i].weight);
      params.stage = PackedStage::of(layout, launch.shape.grid.tile, k_tiles);
      params.rows[i] = {data + layout.rows_offset(), static_cast<int>(layout.strips()), static_cast<int>(layout.spans()),
                        static_cast<int>(layout.escape_capacity(layer.weight.stride))};
      maps.codes[i] = map_codes(data, layout, params.stage.strips, k_tiles);
      if (params.format.has_groups()) maps.groups[i] = map_groups(data, layout, params.stage);
    }
  }

  __device__ __forceinline__ PackedWeights(const Block& block, const Params& params,
                                           const Maps& maps)
      : block_(block), params_(params), maps_(maps) {}

  __device__ __forceinline__ int arrivals() const { return 1; }

  __device__ __forceinline__ void prefetch_descriptors(WorkTile tile) const {
    for_each_box(tile, 0, [](int /*offset*/, const CUtensorMap& map, int3 /*at*/) {
      tma::prefetch_descriptor(map);
    });
  }

  // As for dense weights, nothing goes further than L2.
  __device__ __forceinline__ void prefetch_to_l2(WorkTile tile) const {
    if (tile.first_token > 0 || tile.features == 0) return;
    const KRange range = block_.k_range;
    const int end = range.first + min(range.count, params_.prefetched_k_tiles);
    const CachePolicy policy = cache_policy(params_.evict_first);
    prefetch_rows(tile);
    if (elect_one_lane()) {
#pragma unroll 1
      for (int k = range.first; k < end; k += block_.storage.layout().ring.k_tiles_per_stage) {
        for_each_box(tile, k, [&](int /*offset*/, const CUtensorMap& map, int3 at) {
          tma::prefetch_to_l2(map, at, policy);
        });
      }
    }
  }

  // Boxes are always whole. What lies beyond the matrix arrives as zeros.
  __device__ __forceinline__ void produce(const Scheduler& scheduler, int warp) const {
    if (warp > 0) return;
    const int bytes = Config::kWeights * (params_.stage.codes_bytes + params_.stage.groups_bytes);
    bool is_first = true;
    with_tma_producer(block_, block_.weight_peer_bit(), params_.evict_first, [&](auto producer) {
      scheduler.for_each_tile([&](WorkTile tile, bool /*is_last*/) {
        tile.first_feature = warp_uniform(tile.first_feature);
        tile.features = warp_uniform(tile.features);
        if constexpr (Scheduler::kOutputs > 1) tile.layer = warp_uniform(tile.layer);
        if (!is_first) prefetch_rows(tile);
        is_first = false;
        producer.load_tile_by_stages(tile.features > 0 ? bytes : 0, [&](KTile stage, int k, auto copy) {
          for_each_box(tile, k, [&](int offset, const CUtensorMap& map, int3 at) {
            copy(stage.x() + offset, map, at);
          });
        });
      });
    });
    let_next_kernel_start();
  }

  __device__ __forceinline__ void with_multiplier(WorkTile tile, int consumer, auto run) const {
    using Decoders = DecodersOf<Config::kEncoding, typename Config::Element>;
    const int warp = warp_uniform(consumer_thread() / kWarpThreads);
    const auto find_strip = [&](int mma) {
      const int first = Config::first_feature_of(consumer, mma) / packed::kStripRows;
      return strip_of(tile, Config::weight_of(mma), first + warp);
    };
    Decoders::choose(params_.format, [&]<class Decoder>() __attribute__((always_inline)) {
      run(PackedMultiplier<Config, Decoder>(params_.stage, warp_uniform(block_.k_range.first),
                                            find_strip));
    });
  }

 private:
  static CUtensorMap map_codes(const char* data, const packed::Layout& layout, int strips,
                               int k_tiles) {
    constexpr int kUnits = kIsRowMajor ? packed::kStripRows : 1;  // Rows, or whole strips.
    const int bytes = layout.k_tile_bytes() / kUnits;
    return runtime::tensor_map(data, {{{bytes / kWordBytes, bytes / kWordBytes},
                                       {layout.strips() * kUnits, strips * kUnits, layout.k_tiles() * bytes},
                                       {layout.k_tiles(), k_tiles, bytes}}});
  }

  static CUtensorMap map_groups(const char* data, const packed::Layout& layout,
                                const PackedStage& stage) {
    const std::int64_t bytes = layout.strips() * stage.group_bytes;
    return runtime::tensor_map(data + layout.groups_offset(),
                               {{{bytes / kWordBytes, stage.strips * stage.group_bytes / kWordBytes},
                                 {1, 1, bytes},
                                 {layout.groups(), stage.groups, bytes}}});
  }

  // What the consumers read from global memory when they begin a tile. A lane takes a strip.
  __device__ __forceinline__ void prefetch_rows(WorkTile tile) const {
    const int strip = consumer_thread() % kWarpThreads;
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
    const int strip = static_cast<unsigned>(tile.first_feature) / packed::kStripRows;
    for (int w = 0; w < Config::kWeights; ++w) {
      const int offset = stage.offset + w * stage.weight_bytes;
      visit(offset, maps_.codes[tile.layer + w], {0, kIsRowMajor ? tile.first_feature : strip, k});
      if (stage.groups == 0) continue;
      visit(offset + stage.codes_bytes, maps_.groups[tile.layer + w],
            {strip * (stage.group_bytes / kWordBytes), 0, (k >> stage.group_shift) * stage.groups_per_step});
    }
  }

  // A warp beyond the tile's features repeats the last strip. Its sums are never stored.
  __device__ __forceinline__ Strip strip_of(WorkTile tile, int weight, int index) const {
    const PackedRows& rows = params_.rows[tile.layer + weight];
    const int in_tile = min(index, params_.stage.strips - 1);
    const int in_weight = min(tile.first_feature / packed::kStripRows + in_tile, rows.strips - 1);
    return {rows, in_tile, in_weight, block_.k_range,
            params_.format.has_zero_points};
  }

  const Block& block_;
  const Params& params_;
  const Maps& maps_;
};

template <>
struct WeightPathOf<kPackedWeights> {
  template <class Config, class Scheduler>
  using Type = PackedWeights<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
