// 16-bit weights of any alignment. Where TMA cannot address the rows, as with K = 4100, copier
// warps bring them with cp.async. All other launches take the dense path of the same kernel, since
// a kernel for each would take two thirds longer to compile.
#pragma once

#include "gemm/sm90/weights/dense.cuh"

namespace torch_ops::sm90 {

template <class Config, class Scheduler>
class UnalignedWeights : public DenseWeights<Config, Scheduler> {
  using Dense = DenseWeights<Config, Scheduler>;
  static constexpr int kCopierWarps = kUnalignedWeights.copier_warps;
  static_assert(!Config::kMovesRegisters, "the copiers need their registers");

 public:
  struct Params : Dense::Params {
    int piece_bytes;  // 4 or 8 if the copiers bring the weights; 0 if TMA does.
    std::int64_t row_bytes;
    const char* data[Dense::kMatrices];
    std::int64_t stride_bytes[Dense::kMatrices];
  };
  using Maps = typename Dense::Maps;

  static void describe(Launch& launch, Params& params, Maps& maps) {
    params.piece_bytes = launch.shape.weight_piece_bytes;
    if (params.piece_bytes == 0) return Dense::describe(launch, params, maps);
    params.prefetched_k_tiles = 0;
    params.row_bytes = 2 * launch.group.first().k;
    for (std::size_t i = 0; i < launch.pointers.size(); ++i) {
      params.data[i] = static_cast<const char*>(launch.pointers[i].weight);
      params.stride_bytes[i] = 2 * launch.group.layers()[i].weight.stride;
    }
  }

  __device__ __forceinline__ UnalignedWeights(const Block& block, const Params& params,
                                              const Maps& maps)
      : Dense(block, params, maps), block_(block), params_(params) {}

  // Every lane of a copier reports its own copies.
  __device__ __forceinline__ int arrivals() const {
    return is_copying() ? kWarpThreads : Dense::arrivals();
  }

  __device__ __forceinline__ void prefetch_descriptors(WorkTile tile) const {
    if (!is_copying()) Dense::prefetch_descriptors(tile);
  }

  __device__ __forceinline__ void produce(const Scheduler& scheduler, int warp) const {
    if (!is_copying()) return Dense::produce(scheduler, warp);
    Producer producer(block_);
    scheduler.for_each_tile([&](WorkTile tile, bool /*is_last*/) {
      wait_for_previous_kernel();
      producer.for_each_stage([&](KRange range) {
        // One warp cannot issue copies as fast as DRAM delivers, so the stages are dealt out.
        if (producer.slot() % kCopierWarps != warp) return;
        producer.wait_until_empty();
#pragma unroll 1
        for (int w = 0; w < Config::kWeights; ++w) {
          if (params_.piece_bytes == 8) {
            copy_stage<8>(producer.stage(), tile, w, range);
          } else {
            copy_stage<4>(producer.stage(), tile, w, range);
          }
        }
        mbarrier::arrive_after_async_copies(producer.full_barrier());
      });
    });
    let_next_kernel_start();
    wait_for_async_copies();
  }

  __device__ __forceinline__ void with_multiplier(WorkTile /*tile*/, int consumer, auto run) const {
    run(DenseMultiplier<Config>{consumer, /*threads_wrote_stages=*/is_copying()});
  }

 private:
  __device__ __forceinline__ bool is_copying() const { return params_.piece_bytes > 0; }

  // Lays the k-tiles out as TMA would have, with zeros beyond K. Lanes lie side by side along K.
  template <int kPieceBytes>
  __device__ __forceinline__ void copy_stage(KTile stage, WorkTile tile, int weight,
                                             KRange range) const {
    const std::int64_t stride_bytes = params_.stride_bytes[tile.layer + weight];
    const int stage_row_bytes = range.count * kSwizzleRowBytes;
#pragma unroll 1
    for (int done = 0; done < stage_row_bytes; done += kWarpThreads * kPieceBytes) {
      const int byte = done + threadIdx.x % kWarpThreads * kPieceBytes;
      const std::int64_t column_byte = std::int64_t{range.first} * kSwizzleRowBytes + byte;
      const bool is_inside = column_byte < params_.row_bytes;
      const char* from = params_.data[tile.layer + weight] + tile.first_feature * stride_bytes +
                         (is_inside ? column_byte : 0);
      const SharedAddress k_tile = (stage + byte / kSwizzleRowBytes).weight(weight);
      const int features = byte < stage_row_bytes ? tile.features : 0;
#pragma unroll 1
      for (int first = 0; first < tile.features; first += 8) {
#pragma unroll
        for (int row = 0; row < 8; ++row, from += stride_bytes) {
          const SharedAddress to =
              k_tile + first * kSwizzleRowBytes + swizzled_offset(row, byte / 16 % 8) + byte % 16;
          if (first + row < features) copy_async<kPieceBytes>(to, from, is_inside);
        }
      }
    }
  }

  const Block& block_;
  const Params& params_;
};

template <>
struct WeightPathOf<kUnalignedWeights> {
  template <class Config, class Scheduler>
  using Type = UnalignedWeights<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
