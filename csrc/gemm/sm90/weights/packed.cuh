// Packed weights for a 16-bit x: each warp turns its strip of codes into the tensor cores' A
// operand, in registers. A format's own work is in decoders/.
#pragma once

#include "gemm/sm90/weights/packed_loader.cuh"
#include "torch_ops/device/mma.cuh"

namespace torch_ops::sm90 {

// The k-tiles of each stage that a consumer multiplies.
struct Turns {
  int first;
  int step;
};

// One warp's strips of one tile: one for each of its consumer's MMA tiles.
template <class Config, class Decoder>
class PackedMultiplier {
  using Element = typename Config::Element;
  using Accumulators = typename Config::Accumulators;
  static constexpr int kStrips = Config::kMmaTiles;
  static constexpr int kVectors = code_bits(Config::kEncoding) / 4;
  template <int kTokens>
  static constexpr bool kUsesWgmma = Config::uses_wgmma(kTokens);

 public:
  __device__ __forceinline__ PackedMultiplier(const PackedStage& stage, int first_k, Turns turns,
                                              auto own_strip)
      : stage_(stage), first_k_(first_k), turns_(turns) {
    const int lane = warp_lane();
    x_offset_ = swizzled_offset(lane % kFragmentTokens, lane / kFragmentTokens);
#pragma unroll
    for (int mma = 0; mma < kStrips; ++mma) {
      const Strip strip = own_strip(mma);
      const int weight = Config::weight_of(mma);
      code_offsets_[mma] = stage.codes_of(weight) +
                           strip.in_tile * kVectors * packed::kVectorBytes +
                           packed::lane_offset(Config::kEncoding, lane);
      group_offsets_[mma] = stage.groups_of(weight) + strip.in_tile * stage.group_bytes;
      decoders_[mma].begin(strip, lane);
    }
  }

  // wgmma reads its registers while it runs. So the halves of a k-tile take turns: one is decoded
  // while the other is multiplied. Nothing is in flight when the loop goes round, or ptxas would
  // reserve those registers throughout the kernel, and others for each copy of this loop.
  template <int kTokens>
  __device__ __forceinline__ void multiply_stage(Accumulators& sums, KTile k_tile, int first,
                                                 int end) {
    int k = first_k_ + first;
    const int last = first_k_ + end - 1;
    const SharedAddress codes = k_tile.start() - k * stage_.code_tile_bytes;
    const SharedAddress groups = k_tile.start() - stage_.group_offset(k);
    const auto load_k_tile = [&](int k) {
      load(codes + k * stage_.code_tile_bytes, groups + stage_.group_offset(k));
    };
    HalfTile halves[2][kStrips];
    if constexpr (Config::kCanShareK) {
      k += turns_.first;
      if (k > last) return;
      k_tile.advance(turns_.first);
    }
    load_k_tile(k);
#pragma unroll 1
    do {
      const auto x = load_x<kTokens>(k_tile);
      decode(k, 0, halves[0]);
      multiply<kTokens>(sums, x, 0, halves[0]);
      decode(k, 1, halves[1]);
      // After the last k-tile this loads it again, which is cheaper than a branch.
      load_k_tile(min(k + turns_.step, last));
      multiply<kTokens>(sums, x, 1, halves[1]);
      k_tile.advance(turns_.step);
      k += turns_.step;
      if constexpr (kUsesWgmma<kTokens>) wgmma::wait<0>();
    } while (k <= last);
  }

  __device__ __forceinline__ void finish(Accumulators& sums) const {
#pragma unroll
    for (int mma = 0; mma < kStrips; ++mma) decoders_[mma].finish(sums[mma]);
  }

 private:
  // mma.sync's B operands: two registers for each step.
  struct XFragment {
    std::uint32_t halves[2][2 * kHalfTileSteps];
  };

  __device__ __forceinline__ void load(SharedAddress codes, SharedAddress groups) {
#pragma unroll
    for (int mma = 0; mma < kStrips; ++mma) {
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        *reinterpret_cast<uint4*>(loaded_[mma].codes[vector]) =
            shared_at<uint4>(codes + code_offsets_[mma] + vector * packed::kVectorBytes);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        loaded_[mma].groups[half] = decoders_[mma].load_group(
            groups + (group_offsets_[mma] + half * stage_.second_half_offset));
      }
    }
  }

  // x's k-tile: a descriptor for wgmma, or the fragments themselves for mma.sync.
  template <int kTokens>
  __device__ __forceinline__ auto load_x(KTile k_tile) const {
    if constexpr (kUsesWgmma<kTokens>) {
      return k_tile.start_operand();
    } else {
      XFragment x;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_matrices(k_tile.start() + (x_offset_ ^ half * kHalfTileSteps * kMmaKBytes),
                      x.halves[half]);
      }
      return x;
    }
  }

  __device__ __forceinline__ void decode(int k, int half, HalfTile (&weights)[kStrips]) {
#pragma unroll
    for (int mma = 0; mma < kStrips; ++mma) {
      decoders_[mma].decode(loaded_[mma].codes, loaded_[mma].groups[half], half, k, weights[mma]);
    }
  }

  template <int kTokens>
  static __device__ __forceinline__ void multiply(Accumulators& sums, const XFragment& x, int half,
                                                  HalfTile (&weights)[kStrips]) {
#pragma unroll
    for (int step = 0; step < kHalfTileSteps; ++step) {
#pragma unroll
      for (int mma = 0; mma < kStrips; ++mma) {
        multiply_in_warp<Element>(sums[mma], weights[mma][step], &x.halves[half][2 * step]);
      }
    }
  }

  template <int kTokens>
  static __device__ __forceinline__ void multiply(Accumulators& sums, wgmma::Descriptor x, int half,
                                                  HalfTile (&weights)[kStrips]) {
#pragma unroll
    for (HalfTile& strip : weights) {
      for (wgmma::Fragment& fragment : strip) wgmma::order_writes(fragment);
    }
    wgmma::begin_group();
#pragma unroll
    for (int step = 0; step < kHalfTileSteps; ++step) {
#pragma unroll
      for (int mma = 0; mma < kStrips; ++mma) {
        wgmma::multiply<Element, kTokens>(sums[mma], weights[mma][step],
                                          x.plus_bytes((half * kHalfTileSteps + step) * kMmaKBytes),
                                          /*accumulate=*/true);
      }
    }
    wgmma::commit_group();
  }

  const PackedStage& stage_;
  int first_k_;
  Turns turns_;
  int x_offset_;  // Of the row that this lane names to ldmatrix.
  Decoder decoders_[kStrips];
  int code_offsets_[kStrips];
  int group_offsets_[kStrips];
  struct {
    alignas(16) Codes<kVectors> codes;
    typename Decoder::Group groups[2];
  } loaded_[kStrips];
};

template <class Config, class Scheduler>
class PackedWeights : public PackedLoader<Config, Scheduler> {
 public:
  using PackedLoader<Config, Scheduler>::PackedLoader;

  __device__ __forceinline__ void produce(const Scheduler& scheduler, int warp) const {
    if (warp == 0) this->fill_stages(scheduler, 0, [](const auto&... /*nothing_more*/) {});
  }

  __device__ __forceinline__ void with_multiplier(WorkTile tile, int consumer, auto run) const {
    using Decoders = DecodersOf<Config::kEncoding, typename Config::Element>;
    const int first_k = warp_uniform(this->block_.k_range.first);
    Turns turns{0, Config::consumers_along_k(this->block_.storage.layout())};
    if (turns.step > 1) {
      turns.first = consumer;
      consumer = 0;
    } else if (Config::first_feature_of(consumer, 0) >= tile.features) {
      turns.first = kMostStageK / kTileK;  // It has no features, and so no turns.
    }
    const auto own_strip = [&](int mma) { return this->own_strip(tile, consumer, mma); };
    Decoders::choose(this->params_.format, [&]<class Decoder>() __attribute__((always_inline)) {
      run(PackedMultiplier<Config, Decoder>(this->params_.stage, first_k, turns, own_strip));
    });
  }
};

template <>
struct WeightPathOf<kPackedWeights> {
  template <class Config, class Scheduler>
  using Type = PackedWeights<Config, Scheduler>;
};

}  // namespace torch_ops::sm90
