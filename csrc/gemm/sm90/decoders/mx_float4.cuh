// e2m1 with a power of two for each 32. A code's bits go to the bottom of the exponent, where its
// subnormal lines up with the type's.
#pragma once

#include "gemm/sm90/decoders/scales.cuh"

namespace torch_ops::sm90 {

template <class Element>
struct MxFloat4Values {
  using Pair = ElementPair<Element>;
  static constexpr int kMagnitudeBit = Pair::kIsHalf ? 9 : 6;
  static constexpr int kExponent = Pair::kIsHalf ? -14 : -126;

  // In bfloat16 the first two pairs' signs and magnitudes move together, and share one mask.
  static __device__ __forceinline__ auto prepare(const auto& /*group*/) {
    return [](const Codes<1>& codes, int step, int pair) -> Pair {
      const std::uint32_t word = codes[0][step];
      const int distance = kMagnitudeBit - packed::mx_magnitude_bit(pair);
      const std::uint32_t magnitudes = distance >= 0 ? word << distance : word >> -distance;
      const std::uint32_t signs = word << (15 - packed::mx_sign_bit(pair));
      return {(magnitudes & 0x00070007U << kMagnitudeBit) | (signs & 0x80008000)};
    };
  }
};

// A row's largest exponent, 254, becomes the type's largest.
template <class Element>
struct ExponentScales {
  using Pair = ElementPair<Element>;
  static constexpr int kExponent = Pair::kIsHalf ? 15 : 127;
  using Group = std::uint32_t;

  int row;

  __device__ __forceinline__ void begin(const Strip& /*strip*/, int lane, float2 /*factors*/) {
    row = lane / 4;
  }
  __device__ __forceinline__ Group load_group(SharedAddress address) const {
    return load_two_bytes(address + 2 * row);
  }
  __device__ __forceinline__ auto prepare(Group exponents) const {
    Pair scales{__byte_perm(exponents, 0, 0x4140) << 7};
    if constexpr (Pair::kIsHalf) {
      const float2 wide = widen_pair<__nv_bfloat16>(scales.bits);
      scales = {round_pair<__half>(wide.x * 0x1p-112F, wide.y * 0x1p-112F)};
    }
    return [=](Pair pair, int row) { return pair * scales.broadcast(row); };
  }
};

template <class Element>
struct DecodersOf<WeightEncoding::kMxFloat4, Element> {
  static __device__ __forceinline__ void choose(WeightFormat /*format*/, auto run) {
    run.template operator()<ScalingDecoder<MxFloat4Values<Element>, ExponentScales<Element>>>();
  }
};

}  // namespace torch_ops::sm90
