// e4m3. There is an instruction that makes float16 of it. For bfloat16 its bits go to the bottom of
// the exponent, where the subnormals of the two types line up.
#pragma once

#include "gemm/sm90/decoders/scales.cuh"

namespace torch_ops::sm90 {

// With kLeavesTiny, bfloat16 pairs stay 2^120 too small, which the group's scale makes up for.
// Otherwise the pairs are the codes' own values.
template <class Element, bool kLeavesTiny>
struct Float8Values {
  using Pair = ElementPair<Element>;
  static constexpr int kBiasDifference = Pair::kIsHalf ? 0 : 127 - 7;
  static constexpr int kExponent = kLeavesTiny ? -kBiasDifference : 0;

  static __device__ __forceinline__ auto prepare(const auto& /*group*/) {
    return [](const Codes<2>& codes, int step, int pair) -> Pair {
      const std::uint32_t word = codes[pair % 2][step];
      if constexpr (Pair::kIsHalf) {
        return widen_e4m3_pair(word >> pair / 2 * 16);
      } else {
        const std::uint32_t sign_extended = permute_bytes(word, 0, pair < 2 ? 0x9180 : 0xB3A2);
        const Pair tiny{sign_extended << 4 & 0x87F087F0};
        return kLeavesTiny ? tiny : tiny * Pair::power_of_two(kBiasDifference);
      }
    };
  }
};

template <class Element>
struct DecodersOf<WeightEncoding::kFloat8, Element> {
  // Scales are boosted to below 2^7 for float16, so that e4m3's largest, 448, times one still fits.
  using Scales = Float32Scales<Element, ElementPair<Element>::kIsHalf ? 6 : 112>;

  static __device__ __forceinline__ void choose(WeightFormat format, auto run) {
    if (format.has_groups()) {
      run.template operator()<ScalingDecoder<Float8Values<Element, true>, Scales>>();
    } else {
      run.template operator()<ScalingDecoder<Float8Values<Element, false>, RowScales>>();
    }
  }
};

}  // namespace torch_ops::sm90
