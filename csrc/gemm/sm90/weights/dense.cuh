// 16-bit weights: TMA swizzles them into a stage, and wgmma reads them from there.
#pragma once

#include "gemm/sm90/parts.cuh"
#include "gemm/sm90/producer.cuh"

namespace torch_ops::sm90 {

// An Order says how an operand lies in memory. This one is [N, K], so one box holds a k-tile of all
// of a tile's features. transposed.cuh has the other.
struct RowMajor {
  using Maps = OperandMaps;

  static Maps map(Launch& launch, const void* weight, const LinearProblem& layer) {
    const runtime::TmaMatrix matrix =
        launch.dense_operand(weight, layer.weight, launch.group.weight_rows(layer));
    return OperandMaps::of(launch.stacked(matrix), {launch.shape.grid.tile.features, kTileK},
                           layer.n);
  }
  static __device__ __forceinline__ const CUtensorMap& choose(const Maps& maps, bool is_edge) {
    return maps.choose(is_edge);
  }

  static __device__ __forceinline__ int loaded_features(WorkTile tile) { return tile.features; }

  // Calls visit(offset in shared memory, column, row) for each box of the k-th k-tile.
  static __device__ __forceinline__ void for_each_box(WorkTile tile, int k, auto visit) {
    visit(0, k * kTileK, tile.first_feature);
  }

  // What the k-tile's `step`-th wgmma reads of an MMA tile.
  static __device__ __forceinline__ auto operand(wgmma::Descriptor mma_tile, int step) {
    return mma_tile.plus_bytes(step * kMmaKBytes);
  }
};

template <class Config, class Order = RowMajor, class XOrder = RowMajor>
struct DenseMultiplier {
  int consumer;
  bool threads_wrote_stages = false;

  // wgmma reads through the async proxy, which sees what threads copied only after a fence.
  __device__ __forceinline__ void acquire_stage() const {
    if (threads_wrote_stages) tma::publish_shared_writes();
  }

  // An MMA tile that is not full also multiplies whatever lies behind it. Those sums are never
  // stored.
  template <int kTokens>
  __device__ __forceinline__ void issue_k_tile(typename Config::Accumulators& sums, KTile k_tile,
                                               int k) const {
    const auto weights = [&](int mma) {
      return k_tile.weight_operand(Config::weight_of(mma))
          .plus_bytes(Config::first_feature_of(consumer, mma) * kSwizzleRowBytes);
    };
    wgmma::begin_group();
#pragma unroll
    for (int step = 0; step < kSwizzleRowBytes / kMmaKBytes; ++step) {
#pragma unroll
      for (int mma = 0; mma < Config::kMmaTiles; ++mma) {
        wgmma::multiply<typename Config::Element, kTokens>(
            sums[mma], Order::operand(weights(mma), step),
            XOrder::operand(k_tile.x_operand(), step), /*accumulate=*/k > 0 || step > 0);
      }
    }
    wgmma::commit_group();
  }

  __device__ __forceinline__ void finish(typename Config::Accumulators& /*sums*/) const {}
};

template <class Config, class Scheduler, class Order = RowMajor, class XOrder = RowMajor>
class DenseWeights {
 public:
  // A gated layer's up weight follows its gate's.
  static constexpr int kMatrices =
      Config::kIsGrouped ? 1 : Scheduler::kOutputs * Scheduler::kTerms * Config::kWeights;

  struct Params {
    int prefetched_k_tiles;
    bool evict_first;
  };
  struct Maps {
    typename Order::Maps weights[kMatrices];
  };

  static void describe(Launch& launch, Params& params, Maps& maps) {
    params = {launch.prefetched_k_tiles(), launch.evicts_weight_first()};
    for (std::size_t i = 0; i < launch.pointers.size(); ++i) {
      maps.weights[i] = Order::map(launch, launch.pointers[i].weight, launch.group.layers()[i]);
    }
  }

  __device__ __forceinline__ DenseWeights(const Block& block, const Params& params,
                                          const Maps& maps)
      : block_(block), params_(params), maps_(maps) {}

  __device__ __forceinline__ int arrivals() const { return 1; }

  __device__ __forceinline__ void prefetch_descriptors(WorkTile tile) const {
    for (int w = 0; w < Config::kWeights; ++w) tma::prefetch_descriptor(map(tile, w));
  }

  // Keeps DRAM busy while the previous kernel ends. That kernel may be writing this very weight,
  // so nothing goes further than L2.
  __device__ __forceinline__ void prefetch_to_l2(WorkTile tile) const {
    const KRange range = block_.k_range;
    const bool is_first_reader = (Config::kIsGrouped || tile.first_token == 0) && tile.features > 0;
    const int end =
        range.first + (is_first_reader ? min(range.count, params_.prefetched_k_tiles) : 0);
    const CachePolicy policy = cache_policy(params_.evict_first);
    if (elect_one_lane()) {
#pragma unroll 1
      for (int k = range.first; k < end; ++k) {
        for (int w = 0; w < Config::kWeights; ++w) {
          for_each_box(tile, w, k, [&](int /*offset*/, auto... at) {
            tma::prefetch_to_l2(map(tile, w), at..., policy);
          });
        }
      }
    }
  }

  __device__ __forceinline__ void produce(const Scheduler& scheduler, int warp) const {
    if (warp > 0) return;
    with_tma_producer(block_, block_.weight_peer_bit(), params_.evict_first, [&](auto producer) {
      scheduler.for_each_tile([&](WorkTile tile, bool /*is_last*/) {
        make_features_uniform<Scheduler>(tile);
        const int bytes = Config::kWeights * Order::loaded_features(tile) * kSwizzleRowBytes;
        producer.load_tile(bytes, [&](KTile k_tile, int k, auto copy) {
          const Term term = scheduler.term_at(k);
          for (int w = 0; w < Config::kWeights; ++w) {
            for_each_box(tile, w, term.k, [&](int offset, auto... at) {
              copy(k_tile.weight(w) + offset, map(tile, w + term.index), at...);
            });
          }
        });
      });
    });
    let_next_kernel_start();
  }

  __device__ __forceinline__ void with_multiplier(WorkTile /*tile*/, int consumer, auto run) const {
    run(DenseMultiplier<Config, Order, XOrder>{consumer});
  }

 private:
  // Calls visit(offset in shared memory, coordinates...).
  __device__ __forceinline__ void for_each_box(WorkTile tile, int weight, int k, auto visit) const {
    const WorkTile rows = Config::weight_rows(block_.grid, tile, weight);
    Order::for_each_box(rows, k, [&](int offset, int column, int row) {
      if constexpr (Config::kIsGrouped) {
        visit(offset, int3{column, row, tile.group});
      } else {
        visit(offset, column, row);
      }
    });
  }

  __device__ __forceinline__ const CUtensorMap& map(WorkTile tile, int weight) const {
    return Order::choose(maps_.weights[Config::matrix_of(tile, weight)],
                         tile.features < block_.grid.tile.features);
  }

  const Block& block_;
  const Params& params_;
  const Maps& maps_;
};

template <>
struct WeightPathOf<kDenseWeights> {
  template <class Config, class Scheduler>
  using Type = DenseWeights<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
