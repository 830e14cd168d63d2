// Launches attention for one new token of each sequence, on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "torch_ops/core/dtype.h"

namespace torch_ops {

// [batch, heads, head size], with strides in elements. A head is contiguous, at any alignment.
struct Heads {
  const void* data;
  std::int64_t batch_stride;
  std::int64_t head_stride;
};

// [batch, heads, capacity, head size]. A token's head is contiguous.
struct KvCache {
  void* data;
  std::int64_t batch_stride;
  std::int64_t head_stride;
  std::int64_t token_stride;
};

// The work that precedes attention. Each head of q and `key` is normalised as by RmsNorm, rotated,
// and rounded once. Then `key` and `value` are written to the caches as each sequence's last token.
struct NewToken {
  Heads key;  // If its data is null, there is no such work and the caches are only read.
  Heads value;
  // [batch, rotated_pairs] of (cos, sin), contiguous. Pair i is elements i and i + rotated_pairs.
  const float* rotation;
  int rotated_pairs;
  const void* q_weight;  // [head size], or null for no norm.
  const void* key_weight;
  float weight_offset;
  float eps;
};

// out = softmax(scale * q @ keys.T) @ values, over the last `window` of each sequence's tokens.
// Query head h reads cache head h / (q_heads / kv_heads). A sequence without tokens gives zeros.
struct DecodeAttention {
  DType dtype;
  std::int64_t batch;
  std::int64_t q_heads;
  std::int64_t kv_heads;
  std::int64_t head_size;
  std::int64_t capacity;
  Heads q;
  KvCache keys;
  KvCache values;
  const void* lengths;     // [batch], contiguous. Each is clamped to [0, capacity].
  bool lengths_are_int64;  // Otherwise int32.
  float scale;
  std::int64_t window;     // At least 1.
  const void* sinks;       // [q_heads] or null: one more logit in each softmax, with no value.
  bool sinks_are_float32;  // Otherwise of `dtype`.
  // A sequence's bits then depend on neither the batch, nor the capacity, nor the GPU's size.
  bool batch_invariant;
  NewToken new_token;
  void* out;  // [batch, q_heads, head size], contiguous and aligned to 16 bytes.
};

// Why the kernel cannot take it, or null. It takes float16 and bfloat16, head sizes 64, 96, 128 and
// 256, caches whose tokens are aligned to 16 bytes, and compute capability 8.0 or later.
const char* decode_attention_obstacle(const DecodeAttention& attention);

std::size_t decode_attention_workspace_bytes(const DecodeAttention& attention, cudaStream_t stream);

void launch_decode_attention(const DecodeAttention& attention, void* workspace,
                             cudaStream_t stream);

}  // namespace torch_ops
