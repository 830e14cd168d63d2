// int8 and int4. A byte b in the low bits of a 16-bit float reads as b times the smallest
// subnormal. That holds for bfloat16's 7-bit mantissa too, since its first normal numbers have the
// same spacing. So one fma makes it an ordinary number and takes the zero point off, exactly.
#pragma once

#include "gemm/sm90/decoders/scales.cuh"

namespace torch_ops::sm90 {

template <class Element, int kBits>
struct IntegerValues {
  using Pair = ElementPair<Element>;
  static constexpr int kZeroPoint = 1 << (kBits - 1);
  static constexpr int kLargestExponent = Pair::kIsHalf ? 15 : 127;
  static constexpr int kExponent = kLargestExponent + (Pair::kIsHalf ? -24 : -133);

  // An int4 pair is left where it lies in its byte: row 1 has the high nibbles.
  static __device__ __forceinline__ Pair isolate(const Codes<kBits / 4>& codes, int step,
                                                 int pair) {
    if constexpr (kBits == 8) {
      return {__byte_perm(codes[pair % 2][step], 0, pair < 2 ? 0x4140 : 0x4342)};
    } else {
      return {codes[0][step] >> pair / 2 * 8 & 0x000F000FU << pair % 2 * 4};
    }
  }
  static __device__ __forceinline__ constexpr Pair multiplier(int row) {
    return Pair::power_of_two(kLargestExponent - (kBits == 4 ? 4 * row : 0));
  }

  static __device__ __forceinline__ auto prepare(const auto& group) {
    Pair addends = -Pair::power_of_two(kExponent + kBits - 1);
    if constexpr (requires { group.zero_points; }) {
      addends = Pair{__byte_perm(group.zero_points, 0, 0x4140)} * -multiplier(0);
    }
    return [=](const auto& codes, int step, int pair) {
      return fma(isolate(codes, step, pair), multiplier(pair % 2), addends.broadcast(pair % 2));
    };
  }

  using Float32Decoder =
      ScalingDecoder<IntegerValues, Float32Scales<Element, Pair::kIsHalf ? 14 : 0, kZeroPoint>>;
};

// Without zero points, and with bfloat16's range, the scale folds into that same fma.
class SymmetricInt4Decoder {
  using Values = IntegerValues<__nv_bfloat16, 4>;
  using Scales = ElementScales<__nv_bfloat16, false>;
  using Pair = Values::Pair;

 public:
  using Group = Scales::Group;

  __device__ __forceinline__ void begin(const Strip& strip, int lane) {
    scales_.begin(strip, lane, factors_.load(strip, lane));
  }

  __device__ __forceinline__ Group load_group(SharedAddress address) const {
    return scales_.load_group(address);
  }

  __device__ __forceinline__ void decode(const Codes<1>& codes, Group group, int half, int /*k*/,
                                         HalfTile& fragments) const {
    constexpr Pair kByRow{(Values::multiplier(0).bits & 0xFFFF) | Values::multiplier(1).bits << 16};
    const Pair multipliers = group.scales * kByRow;
    const Pair addends = group.scales * -Pair::power_of_two(Values::kExponent + 3);
#pragma unroll
    for (int i = 0; i < 4 * kHalfTileSteps; ++i) {
      const Pair pair = Values::isolate(codes, half * kHalfTileSteps + i / 4, i % 4);
      fragments[i / 4][i % 4] =
          fma(pair, multipliers.broadcast(i % 2), addends.broadcast(i % 2)).bits;
    }
  }

  __device__ __forceinline__ void finish(auto& sums) const { factors_.apply(sums); }

 private:
  Scales scales_;
  RowFactors<-Values::kExponent> factors_;
};

template <class Element>
struct DecodersOf<WeightEncoding::kInt8, Element> {
  using Values = IntegerValues<Element, 8>;

  static __device__ __forceinline__ void choose(WeightFormat format, auto run) {
    if (format.has_groups()) return run.template operator()<typename Values::Float32Decoder>();
    run.template operator()<ScalingDecoder<Values, RowScales>>();
  }
};

template <class Element>
struct DecodersOf<WeightEncoding::kInt4, Element> {
  using Values = IntegerValues<Element, 4>;
  using Symmetric = std::conditional_t<Values::Pair::kIsHalf,
                                       ScalingDecoder<Values, ElementScales<Element, false>>,
                                       SymmetricInt4Decoder>;

  static __device__ __forceinline__ void choose(WeightFormat format, auto run) {
    if (format.group_scale == GroupScale::kFloat32) {
      run.template operator()<typename Values::Float32Decoder>();
    } else if (format.has_zero_points) {
      run.template operator()<ScalingDecoder<Values, ElementScales<Element, true>>>();
    } else {
      run.template operator()<Symmetric>();
    }
  }
};

}  // namespace torch_ops::sm90
