// One query's attention over a part of its context, and how such parts become the result.
#pragma once

#include <cfloat>

#include "attention/schedule.h"
#include "torch_ops/device/element_pair.cuh"

namespace torch_ops::attention {

// Scores are scaled by this, so that the softmax can use exp2.
inline constexpr float kLog2E = 1.44269504F;
// Not -inf, which would make NaN when it is subtracted from itself.
inline constexpr float kNoScore = -FLT_MAX;

// A token's weight is 2^(its score - reference).
struct alignas(16) Normalizer {
  float reference;
  float total_weight;
};

template <int kHeadSize>
struct Partial {
  static constexpr int kQuads = kHeadSize / 4;

  float4 weighted_values[kQuads];
  Normalizer normalizer;
};

// Four elements of a Partial: what one thread merges.
struct Quad {
  float4 weighted_values;
  Normalizer normalizer;

  // Merges partial(i) for i below `count`, in that order. A single one keeps its bits.
  static __device__ __forceinline__ Quad merged(int quad, int count, auto partial) {
    Quad parts[kMergeWidth];
    Quad sum{{}, {kNoScore, 0}};
#pragma unroll
    for (int i = 0; i < kMergeWidth; ++i) {
      parts[i] = {{}, {kNoScore, 0}};
      if (i < count) parts[i] = {partial(i).weighted_values[quad], partial(i).normalizer};
    }
    float& reference = sum.normalizer.reference;
    for (const Quad& part : parts) reference = fmaxf(reference, part.normalizer.reference);
    for (const Quad& part : parts) {
      const float factor = exp2f(part.normalizer.reference - reference);
      const auto add = [&](float& to, float value) { to = fmaf(factor, value, to); };
      add(sum.weighted_values.x, part.weighted_values.x);
      add(sum.weighted_values.y, part.weighted_values.y);
      add(sum.weighted_values.z, part.weighted_values.z);
      add(sum.weighted_values.w, part.weighted_values.w);
      add(sum.normalizer.total_weight, part.normalizer.total_weight);
    }
    return sum;
  }

  __device__ __forceinline__ void write_to(auto& partial, int quad) const {
    partial.weighted_values[quad] = weighted_values;
    if (quad == 0) partial.normalizer = normalizer;
  }

  // For the whole context. `query` counts through the batch.
  template <class Element, int kHeadSize>
  __device__ __forceinline__ void write_result(const DecodeAttention& attention, std::int64_t query,
                                               int head, int quad) const {
    float sink = -INFINITY;
    if (const void* sinks = attention.sinks) {
      sink = __fmul_rn(kLog2E, attention.sinks_are_float32
                                   ? static_cast<const float*>(sinks)[head]
                                   : static_cast<float>(static_cast<const Element*>(sinks)[head]));
    }
    const float total = normalizer.total_weight + exp2f(sink - normalizer.reference);
    const float inverse = total == 0 ? 0 : __fdividef(1, total);
    const auto [x, y, z, w] = weighted_values;
    static_cast<uint2*>(attention.out)[query * Partial<kHeadSize>::kQuads + quad] = {
        device::round_pair<Element>(x * inverse, y * inverse),
        device::round_pair<Element>(z * inverse, w * inverse)};
  }
};

}  // namespace torch_ops::attention
