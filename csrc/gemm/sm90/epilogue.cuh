// From a consumer's sums to the output: bias, activation and residual, or the gating, in fp32, then
// one rounding.
#pragma once

#include "gemm/sm90/block.cuh"
#include "gemm/sm90/output_buffer.cuh"
#include "torch_ops/device/activation.cuh"

namespace torch_ops::sm90 {

template <class V>
class Epilogue {
  using Element = typename V::Element;

 public:
  __device__ __forceinline__ Epilogue(const Block& block, int warp)
      : block_(block), params_(block.params.epilogue), warp_(warp) {}

  // Asks for the bias, which then arrives during the mainloop.
  __device__ __forceinline__ void prepare(Tile tile) const {
    if (bias(tile) == nullptr) return;
#pragma unroll
    for (int slab = 0; slab < V::kOutputSlabs; ++slab) {
      const Tile part = slab_of<V>(tile, consumer(), slab);
      if (own_row() < part.rows) prefetch_to_l1(bias(tile) + part.first_row + own_row());
      __syncwarp();
    }
  }

  __device__ __forceinline__ void store(Tile tile, Accumulator<V>& sums, int last_slot) const {
    if (!V::kIsGated && bias(tile) != nullptr) add_bias(tile, sums);
    if constexpr (!V::kHasSiblings) activate_in_place(tile, sums);
    if constexpr (V::kIsGated) multiply_by_partner(tile, sums);
    if (V::kIsLone && params_.fp32_out) {
      store_fp32(tile, sums);
      return;
    }
    // The buffer must be clear of the previous tile's output and of the other consumers' input.
    finish();
    sync_all_consumers<V>();
    const OutputBuffer<V> buffer(block_, consumer(), tile, last_slot);
    if (V::kIsLone && params_.residual != nullptr) {
      buffer.load_residual();
      for_each_step(tile, [&](int slab, int token) {
        buffer.put(slab, token, &sums[slab][token / 2], true);
      });
    } else {
      for_each_step(tile, [&](int slab, int token) {
        buffer.put(slab, token, &sums[slab][token / 2], false);
      });
    }
    buffer.write_out(warp_ % 4 == 0);
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void finish() const { tma::wait_for_store_reads<0>(); }

 private:
  // A step is one slab by 16 tokens: eight sums a thread.
  static constexpr int kSlabSteps = V::kTokenGroups / 2;

  template <class Visit>
  static __device__ __forceinline__ void for_each_step(Tile tile, Visit visit) {
#pragma unroll
    for (int token = 0; token < 16 * kSlabSteps; token += 16) {
      if (token >= tile.tokens) break;
#pragma unroll
      for (int slab = 0; slab < V::kOutputSlabs; ++slab) visit(slab, token);
    }
  }

  __device__ __forceinline__ void add_bias(Tile tile, Accumulator<V>& sums) const {
    float addends[V::kOutputSlabs][2];
#pragma unroll
    for (int i = 0; i < 2 * V::kOutputSlabs; ++i) {
      const Tile part = slab_of<V>(tile, consumer(), i / 2);
      const int row = own_row() + i % 2 * 8;
      addends[i / 2][i % 2] = row < part.rows ? bias(tile)[part.first_row + row] : Element{};
    }
    for_each_step(tile, [&](int slab, int token) {
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[slab][token / 2 + i] += addends[slab][i / 2 % 2];
    });
  }

  __device__ __forceinline__ void activate_in_place(Tile tile, Accumulator<V>& sums) const {
    with_activation(params_.activation, [&](auto function) {
      for_each_step(tile, [&](int slab, int token) {
#pragma unroll
        for (int i = token / 2; i < token / 2 + 8; ++i) sums[slab][i] = function(sums[slab][i]);
      });
    });
  }

  static __device__ __forceinline__ void multiply_by_partner(Tile tile, Accumulator<V>& sums) {
    for_each_step(tile, [&](int /*slab*/, int token) {
#pragma unroll
      for (int i = token / 2; i < token / 2 + 8; ++i) sums[0][i] *= sums[1][i];
    });
  }

  // A loop, since the addresses and bounds of every step would be much of the kernel's code.
  __device__ __forceinline__ void store_fp32(Tile tile, const Accumulator<V>& sums) const {
#pragma unroll 1
    for (int index = 0; index < ceil_div(tile.tokens, 16) * V::kOutputSlabs; ++index) {
      float values[8];
      pick_step(sums, index, values);
      store_fp32_step(slab_of<V>(tile, consumer(), index % V::kOutputSlabs),
                      index / V::kOutputSlabs * 16, values);
    }
  }

  // Registers take only constant indices, so this is a binary search in code.
  template <int kFirst = 0, int kEnd = kSlabSteps * V::kOutputSlabs>
  static __device__ __forceinline__ void pick_step(const Accumulator<V>& sums, int index,
                                                   float (&values)[8]) {
    if constexpr (kFirst + 1 == kEnd) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = opaque(sums[kFirst % V::kOutputSlabs][kFirst / V::kOutputSlabs * 8 + i]);
    } else if (constexpr int kMiddle = (kFirst + kEnd) / 2; index < kMiddle) {
      pick_step<kFirst, kMiddle>(sums, index, values);
    } else {
      pick_step<kMiddle, kEnd>(sums, index, values);
    }
  }

  // No transposition is needed: a warp's eight rows of a token already fill a 32-byte sector.
  __device__ __forceinline__ void store_fp32_step(Tile part, int first_token,
                                                  float (&values)[8]) const {
    const int row = own_row();
    const int token = first_token + consumer_thread() % 4 * 2;
    const auto for_each_value = [&](auto* matrix, std::int64_t stride, auto visit) {
      matrix += (part.first_token + token) * stride + (part.first_row + row);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int down = i / 4 * kTokenGroup + i % 2;
        const int along = i / 2 % 2 * 8;
        if (token + down < part.tokens && row + along < part.rows)
          visit(values[i], matrix[down * stride + along]);
      }
    };
    if (params_.residual != nullptr) {
      for_each_value(
          static_cast<const float*>(params_.residual), params_.residual_stride,
          [](float& value, const float& residual) { value = __fadd_rn(value, residual); });
    }
    const LayerOutput& output = params_.outputs[part.layer];
    for_each_value(static_cast<float*>(output.data), output.stride,
                   [](float value, float& out) { out = value; });
  }

  __device__ __forceinline__ const Element* bias(Tile tile) const {
    return static_cast<const Element*>(params_.outputs[tile.layer].bias);
  }
  __device__ __forceinline__ int consumer() const { return warp_ / 4; }

  // The first of this thread's two rows in a slab; the other is 8 further.
  static __device__ __forceinline__ int own_row() {
    const int thread = consumer_thread();
    return thread / kWarpThreads * 16 + thread % kWarpThreads / 4;
  }

  const Block& block_;
  const EpilogueParams& params_;
  int warp_;
};

}  // namespace torch_ops::sm90
