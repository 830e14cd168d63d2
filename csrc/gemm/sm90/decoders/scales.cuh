// The ways in which a lossy format's values get their scales, and the decoder that joins the two.
//
// A format's Values rebuild pairs of codes exactly, but times 2^kExponent: that lets them treat a
// code's bits as those of a subnormal number, which takes no instruction. A group's scale goes on
// those pairs, and the row's factor and the powers of two go on the fp32 sums.
//
// Scales<Element> have:
//   Group, begin(strip, lane, factors), load_group(address)
//   prepare(group)          returns a function(pair, row) that scales a pair of row 0 or 1
//   kExponent               a power of two by which that function scales too
#pragma once

#include "gemm/sm90/decoders/decoder.cuh"

namespace torch_ops::sm90 {

struct RowScales {
  static constexpr int kExponent = 0;
  struct Group {};

  __device__ __forceinline__ void begin(const Strip& /*strip*/, int /*lane*/, float2 /*factors*/) {}
  __device__ __forceinline__ Group load_group(SharedAddress /*address*/) const { return {}; }
  __device__ __forceinline__ auto prepare(Group /*group*/) const {
    return [](auto pair, int /*row*/) { return pair; };
  }
};

// Scales of x's own type.
template <class Element, bool kHasZeroPoints>
struct ElementScales {
  using Pair = ElementPair<Element>;
  static constexpr int kExponent = 0;
  struct Symmetric {
    Pair scales;
  };
  struct Asymmetric : Symmetric {
    std::uint32_t zero_points;
  };
  using Group = std::conditional_t<kHasZeroPoints, Asymmetric, Symmetric>;

  int row;

  __device__ __forceinline__ void begin(const Strip& /*strip*/, int lane, float2 /*factors*/) {
    row = lane / 4;
  }
  __device__ __forceinline__ Group load_group(SharedAddress address) const {
    Group group;
    group.scales = shared_at<Pair>(address + row * sizeof(Pair));
    if constexpr (kHasZeroPoints) {
      group.zero_points = load_two_bytes(address + packed::kStripRows * sizeof(Element) + 2 * row);
    }
    return group;
  }
  __device__ __forceinline__ auto prepare(Group group) const {
    return [=](Pair pair, int row) { return pair * group.scales.broadcast(row); };
  }
};

// An fp32 scale, as the sum of two 16-bit ones. The larger one's product is not rounded, so a
// weight is rounded as if it were computed in fp32, give or take a tie. kBoost brings the row's
// largest scale to where the products fill the type's range.
template <class Element, int kBoost, int kDefaultZeroPoint = -1>
struct Float32Scales {
  using Pair = ElementPair<Element>;
  static constexpr int kExponent = kBoost;
  struct Floats {
    float2 scales;
  };
  struct Integers : Floats {
    std::uint32_t zero_points;
  };
  using Group = std::conditional_t<(kDefaultZeroPoint < 0), Floats, Integers>;

  int row;
  bool has_zero_points;
  float2 inverse_factors;

  __device__ __forceinline__ void begin(const Strip& strip, int lane, float2 factors) {
    const auto invert = [](float power_of_two) {
      return __int_as_float((254 << 23) - __float_as_int(power_of_two));
    };
    row = lane / 4;
    has_zero_points = strip.has_zero_points;
    inverse_factors = {invert(factors.x), invert(factors.y)};
  }
  __device__ __forceinline__ Group load_group(SharedAddress address) const {
    const SharedPointer<float> scales{address};
    Group group;
    group.scales = {*(scales + row), *(scales + row + 8)};
    if constexpr (kDefaultZeroPoint >= 0) {
      group.zero_points = kDefaultZeroPoint * 0x101;
      if (has_zero_points)
        group.zero_points = load_two_bytes((scales + packed::kStripRows).address + 2 * row);
    }
    return group;
  }
  __device__ __forceinline__ auto prepare(Group group) const {
    const float boost = __int_as_float((127 + kBoost) << 23);
    const float2 scales{group.scales.x * inverse_factors.x * boost,
                        group.scales.y * inverse_factors.y * boost};
    const Pair high{round_pair<Element>(scales.x, scales.y)};
    const float2 rounded = widen_pair<Element>(high.bits);
    const Pair low{round_pair<Element>(scales.x - rounded.x, scales.y - rounded.y)};
    return [=](Pair pair, int row) {
      return fma(pair, high.broadcast(row), pair * low.broadcast(row));
    };
  }
};

// The rows' factors, which a lossy decoder's sums are multiplied by at the end, times 2^kExponent.
template <int kExponent>
class RowFactors {
 public:
  __device__ __forceinline__ float2 load(const Strip& strip, int lane) {
    const float* factors = strip.row_values<float>() + lane / 4;
    return factors_ = {factors[0], factors[8]};
  }

  // Never fused with the epilogue's additions: all kernels must round alike.
  template <int kSums>
  __device__ __forceinline__ void apply(float (&sums)[kSums]) const {
    const float power = __int_as_float((127 + kExponent) << 23);
    const float factors[] = {factors_.x * power, factors_.y * power};
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = __fmul_rn(sums[i], factors[i / 2 % 2]);
  }

 private:
  float2 factors_;
};

// Values::prepare(group) returns a function(codes, step, pair).
template <class Values, class Scales>
class ScalingDecoder {
 public:
  using Group = typename Scales::Group;

  __device__ __forceinline__ void begin(const Strip& strip, int lane) {
    scales_.begin(strip, lane, factors_.load(strip, lane));
  }

  __device__ __forceinline__ Group load_group(SharedAddress address) const {
    return scales_.load_group(address);
  }

  __device__ __forceinline__ void decode(const auto& codes, Group group, int half, int /*k*/,
                                         HalfTile& fragments) const {
    const auto value = Values::prepare(group);
    const auto scale = scales_.prepare(group);
#pragma unroll
    for (int i = 0; i < 4 * kHalfTileSteps; ++i) {
      const int step = i / 4;
      const int pair = i % 4;
      fragments[step][pair] =
          scale(value(codes, half * kHalfTileSteps + step, pair), pair % 2).bits;
    }
  }

  __device__ __forceinline__ void finish(auto& sums) const { factors_.apply(sums); }

 private:
  Scales scales_;
  RowFactors<-Values::kExponent - Scales::kExponent> factors_;
};

}  // namespace torch_ops::sm90
