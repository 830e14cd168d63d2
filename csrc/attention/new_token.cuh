// Brings the new token's heads to shared memory, through their norms and the rotation.
#pragma once

#include "attention/tile.cuh"
#include "torch_ops/device/reduction.cuh"

namespace torch_ops::attention {

template <class Element, int kHeadSize>
struct NewHeads {
  using Row = attention::Row<Element, kHeadSize>;
  static constexpr int kLanesPerRow = 16;
  static constexpr int kPairsPerLane = kHeadSize / 2 / kLanesPerRow;

  enum { kKey, kValue, kFirstQuery };

  Row rows[kFirstQuery + kBlockQueries];

  // The whole block calls it, and must then sync.
  __device__ __forceinline__ void prepare(const DecodeAttention& attention, int sequence,
                                          int kv_head, int first_query, int query_count) {
    const NewToken& token = attention.new_token;
    const int first_row = token.key.data != nullptr ? kKey : kFirstQuery;
    const int end_row = kFirstQuery + query_count;
#pragma unroll 1
    for (int round = first_row; round < end_row; round += blockDim.x / kLanesPerRow) {
      // The spare lanes repeat the last row, since the whole warp has to take part in a sum.
      const int wanted = round + threadIdx.x / kLanesPerRow;
      const int row = min(wanted, end_row - 1);
      const Heads& heads = row == kKey ? token.key : row == kValue ? token.value : attention.q;
      const int head = row < kFirstQuery ? kv_head : first_query + row - kFirstQuery;
      const auto* from = static_cast<const Element*>(heads.data) + sequence * heads.batch_stride +
                         head * heads.head_stride;
      const bool is_plain = row == kValue || token.key.data == nullptr;
      const void* weight = row == kKey ? token.key_weight : token.q_weight;
      prepare_row(token, sequence, from, is_plain ? nullptr : static_cast<const Element*>(weight),
                  is_plain ? 0 : token.rotated_pairs, wanted == row ? rows + row : nullptr);
    }
  }

  __device__ __forceinline__ void clear_spare_queries(int query_count) {
    auto* spare = reinterpret_cast<uint4*>(rows + kFirstQuery + query_count);
    const int count = (kBlockQueries - query_count) * sizeof(Row) / sizeof(uint4);
    for (int i = threadIdx.x; i < count; i += blockDim.x) spare[i] = {};
  }

 private:
  static __device__ __forceinline__ void prepare_row(const NewToken& token, std::int64_t sequence,
                                                     const Element* from, const Element* weight,
                                                     int rotated, Row* to) {
    const float2* rotation = reinterpret_cast<const float2*>(token.rotation) + sequence * rotated;
    // The elements that are not rotated pair up with their neighbours.
    const auto pair_at = [&](int i) {
      return i * kLanesPerRow + static_cast<int>(threadIdx.x % kLanesPerRow);
    };
    const auto columns_of = [&](int pair) {
      return pair < rotated ? int2{pair, pair + rotated} : int2{2 * pair, 2 * pair + 1};
    };
    Element pairs[kPairsPerLane][2];
    Element weights[kPairsPerLane][2] = {};
    float2 turns[kPairsPerLane] = {};
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      const auto [first, second] = columns_of(pair_at(i));
      pairs[i][0] = from[first];
      pairs[i][1] = from[second];
      if (pair_at(i) < rotated) turns[i] = rotation[pair_at(i)];
      if (weight != nullptr) {
        weights[i][0] = weight[first];
        weights[i][1] = weight[second];
      }
    }
    float squares = 0;
    for (const auto& pair : pairs) {
      for (const float each : pair) squares = fmaf(each, each, squares);
    }
    const float inverse_rms =
        rsqrtf(warp_sum(squares, kLanesPerRow) * (1.0F / kHeadSize) + token.eps);
    if (to == nullptr) return;
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      float2 pair{pairs[i][0], pairs[i][1]};
      if (weight != nullptr) {
        pair.x = pair.x * inverse_rms * (static_cast<float>(weights[i][0]) + token.weight_offset);
        pair.y = pair.y * inverse_rms * (static_cast<float>(weights[i][1]) + token.weight_offset);
      }
      if (const auto [cos, sin] = turns[i]; pair_at(i) < rotated) {
        pair = {fmaf(pair.x, cos, -pair.y * sin), fmaf(pair.y, cos, pair.x * sin)};
      }
      const auto [first, second] = columns_of(pair_at(i));
      to->values[first] = pair.x;
      to->values[second] = pair.y;
    }
  }
};

}  // namespace torch_ops::attention
