// From a consumer's sums to the output: bias, activation and residual in fp32, then one rounding.
//
// The sums are transposed (a thread holds tokens of one weight row, the output wants weight rows
// of one token), so they pass through shared memory.
#pragma once

#include "gemm/sm90/block.cuh"
#include "torch_ops/device/element_pair.cuh"
#include "torch_ops/device/tma.cuh"

namespace torch_ops::sm90 {

template <class V>
class Epilogue {
  using Element = typename V::Element;
  using SlabSums = float[4 * V::kTokenGroups];

 public:
  __device__ __forceinline__ Epilogue(const Block& block, int warp)
      : block_(block), params_(block.params.epilogue), consumer_(warp / 4), issues_stores_(warp % 4 == 0) {}

  // Asks for the bias and the residual, which then arrive during the mainloop.
  __device__ __forceinline__ void prepare(Tile tile) {
#pragma unroll
    for (int slab = 0; slab < V::kSlabs; ++slab) {
      const Tile part = slab_of(tile, slab);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row_of(thread()) + 8 * half;
        bias_[slab][half] = params_.bias != nullptr && row < part.rows
                                ? static_cast<const Element*>(params_.bias)[part.first_row + row]
                                : Element{};
      }
      if (params_.residual == nullptr || params_.fp32_out || part.rows == 0) continue;
#pragma unroll 1
      for (int token = thread(); token < part.tokens; token += kWarpgroupThreads) {
        prefetch_line_to_l2(residual_at<Element>(part, token, 0));
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ void store(Tile tile, Accumulator<V>& sums, int last_slot) const {
    if (params_.bias != nullptr) {
#pragma unroll
      for (int slab = 0; slab < V::kSlabs; ++slab) {
        const float bias[2] = {bias_[slab][0], bias_[slab][1]};
#pragma unroll
        for (int i = 0; i < 4 * V::kTokenGroups; ++i) sums[slab][i] += bias[i / 2 % 2];
      }
    }
    // The buffers must be clear of the previous tile's output and of the other consumers' input.
    finish();
    sync_all_consumers<V>();
    if (params_.packed) {
      store_packed(tile, sums, block_.stage(last_slot));
      return;
    }
#pragma unroll
    for (int slab = 0; slab < V::kSlabs; ++slab) store_elementwise(slab_of(tile, slab), sums[slab]);
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void finish() const { tma::wait_for_store_reads<0>(); }

 private:
  // A slab's output in 16-bit form, a swizzled 128-byte row for each token, in two places.
  struct PackedBuffer {
    SharedAddress borrowed;
    SharedAddress staged;
    int borrowed_tokens;

    __device__ __forceinline__ SharedAddress row(int token) const {
      return (token < borrowed_tokens ? borrowed : staged - borrowed_tokens * kBoxRowBytes) + token * kBoxRowBytes;
    }
  };

  // Rounds in registers and transposes with stmatrix. The whole tile is staged at once: an SM
  // writes only 32 bytes a cycle, and the tensor cores should not wait for that.
  __device__ __forceinline__ void store_packed(Tile tile, const Accumulator<V>& sums,
                                               SharedAddress last_stage) const {
    const SharedLayout& layout = block_.params.shared;
    const auto buffer_of = [&](int slab) {
      const int bytes_per_token = (consumer_ * V::kSlabs + slab) * kBoxRowBytes;
      return PackedBuffer{last_stage + layout.borrowed_tokens * bytes_per_token,
                          staging() + layout.staging_tokens * bytes_per_token, layout.borrowed_tokens};
    };
    if (params_.residual != nullptr) {
      for_each_piece(tile, buffer_of, [&](Tile part, int token, int row, SharedAddress piece) {
        copy_16_bytes_async(piece, residual_at<Element>(part, token, row));
      });
      wait_for_async_copies();
      sync_consumer(consumer_);
      round_tile<true>(tile.tokens, sums, buffer_of);
    } else {
      round_tile<false>(tile.tokens, sums, buffer_of);
    }
    if (params_.tma_store || layout.borrowed_tokens > 0) tma::publish_shared_writes();
    sync_consumer(consumer_);

    if (!params_.tma_store) {
      for_each_piece(tile, buffer_of, [&](Tile part, int token, int row, SharedAddress piece) {
        *reinterpret_cast<uint4*>(out_at<Element>(part, token, row)) = shared_at<uint4>(piece);
      });
    } else if (issues_stores_ && elect_one_lane()) {
#pragma unroll
      for (int place = 0; place < 2; ++place) {
        const int first = place == 0 ? 0 : layout.borrowed_tokens;
        const int end = place == 0 ? layout.borrowed_tokens : tile.tokens;
#pragma unroll
        for (int slab = 0; slab < V::kSlabs; ++slab) {
          const Tile part = slab_of(tile, slab);
          if (part.rows == 0 || first >= min(end, tile.tokens)) continue;
          tma::store(block_.params.out_maps[place], part.first_row, part.first_token + first,
                     buffer_of(slab).row(first));
        }
        tma::commit_stores();
      }
    }
  }

  template <bool kResidual, class BufferOf>
  static __device__ __forceinline__ void round_tile(int tokens, const Accumulator<V>& sums, BufferOf buffer_of) {
    // Four matrices: rows 0-7 and 8-15 of this warp, for two token groups.
    const int lane = thread() % kWarpThreads;
    const int lane_offset = swizzled_offset(lane / 16 * 8 + lane % 8, thread() / kWarpThreads * 2 + lane / 8 % 2);
#pragma unroll
    for (int token = 0; token < V::kTokenGroups * kTokenGroup; token += 16) {
      if (token >= tokens) break;
#pragma unroll
      for (int slab = 0; slab < V::kSlabs; ++slab) {
        const SharedAddress lane_row = buffer_of(slab).row(token) + lane_offset;
        std::uint32_t pairs[4];
        if constexpr (kResidual) load_matrices_transposed(lane_row, pairs);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float2 pair{sums[slab][token / 2 + 2 * i], sums[slab][token / 2 + 2 * i + 1]};
          if constexpr (kResidual) {
            const float2 residual = widen_pair<Element>(pairs[i]);
            pair = {pair.x + residual.x, pair.y + residual.y};
          }
          pairs[i] = round_pair<Element>(pair.x, pair.y);
        }
        store_matrices_transposed(lane_row, pairs);
      }
    }
  }

  // Calls visit(slab's part of the tile, token, row, address) for this thread's 16-byte pieces.
  template <class BufferOf, class Visit>
  __device__ __forceinline__ void for_each_piece(Tile tile, BufferOf buffer_of, Visit visit) const {
    const int row = thread() % 8 * 8;
    const int own_token = thread() / 8;
    const int offset = swizzled_offset(own_token, row / 8);
#pragma unroll
    for (int slab = 0; slab < V::kSlabs; ++slab) {
      const Tile part = slab_of(tile, slab);
      const int tokens = row < part.rows ? tile.tokens : 0;
#pragma unroll 2
      for (int first = 0; first < tile.tokens; first += 16) {
        if (first + own_token < tokens) visit(part, first + own_token, row, buffer_of(slab).row(first) + offset);
      }
    }
  }

  // Transposes in fp32 and finishes in a loop, so there is one copy of the activations' code.
  // Takes any alignment.
  __device__ __forceinline__ void store_elementwise(Tile part, const SlabSums& sums) const {
    constexpr int kChunkGroups = kElementwiseTokens / kTokenGroup;
#pragma unroll 1
    for (int first = 0; first < part.tokens; first += kElementwiseTokens) {
      const Tile chunk = chunk_of(part, first, kElementwiseTokens);
      const SharedAddress mine =
          fp32_buffer() + thread() % 4 * 2 * kElementwiseRowBytes + first_row_of(thread()) * 4;
      sync_consumer(consumer_);
      // Registers take only constant indices, so every chunk has its code and one of them runs.
#pragma unroll
      for (int first_group = 0; first_group < V::kTokenGroups; first_group += kChunkGroups) {
        if (first_group * kTokenGroup != first) continue;
#pragma unroll
        for (int i = 0; i < 4 * kChunkGroups; ++i) {
          if (i / 4 * kTokenGroup >= chunk.tokens) break;
          const int token = i / 4 * kTokenGroup + i % 2;
          const int half = i / 2 % 2;
          shared_at<float>(mine + token * kElementwiseRowBytes + half * 8 * 4) =
              sums[4 * first_group + i];
        }
      }
      sync_consumer(consumer_);
      if (params_.fp32_out) {
        finish_chunk<float>(chunk);
      } else {
        finish_chunk<Element>(chunk);
      }
    }
  }

  // A warp covers 32 neighbouring outputs of one token, and a thread several tokens at once.
  template <class Out>
  __device__ __forceinline__ void finish_chunk(Tile chunk) const {
    constexpr int kBatch = kTokenGroup * kSlabRows / kWarpgroupThreads;
    const int row = thread() % kSlabRows;
    const int tokens = row < chunk.rows ? chunk.tokens : 0;
#pragma unroll 1
    for (int group = 0; group < chunk.tokens; group += kTokenGroup) {
      const int first = group + thread() / kSlabRows * kBatch;
      float values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        values[i] = shared_at<float>(fp32_buffer() + (first + i) * kElementwiseRowBytes + row * 4);
      }
      activate(params_.activation, values);
      if (params_.residual != nullptr) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i >= tokens) continue;
          // Never fused into the activation's last product: all variants must round alike.
          values[i] = __fadd_rn(values[i], *residual_at<Out>(chunk, first + i, row));
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < tokens) *out_at<Out>(chunk, first + i, row) = Out(values[i]);
      }
    }
  }

  template <class Out>
  __device__ __forceinline__ Out* out_at(Tile tile, int token, int row) const {
    return static_cast<Out*>(params_.out) + (tile.first_token + token) * params_.out_stride +
           (tile.first_row + row);
  }

  template <class Out>
  __device__ __forceinline__ const Out* residual_at(Tile tile, int token, int row) const {
    return static_cast<const Out*>(params_.residual) +
           (tile.first_token + token) * params_.residual_stride + (tile.first_row + row);
  }

  __device__ __forceinline__ Tile slab_of(Tile tile, int slab) const {
    const int row = (consumer_ * V::kSlabs + slab) * kSlabRows;
    return {tile.first_row + row, clipped_size(row, kSlabRows, tile.rows), tile.first_token,
            tile.tokens};
  }

  static __device__ __forceinline__ Tile chunk_of(Tile tile, int first, int tokens) {
    return {tile.first_row, tile.rows, tile.first_token + first, min(tokens, tile.tokens - first)};
  }

  static __device__ __forceinline__ int thread() {
    return static_cast<unsigned>(thread_index_afresh()) % kWarpgroupThreads;
  }
  static __device__ __forceinline__ int first_row_of(int thread) {
    return thread / kWarpThreads * 16 + thread % kWarpThreads / 4;
  }
  __device__ __forceinline__ SharedAddress staging() const {
    return block_.shared + block_.params.shared.staging_offset;
  }
  __device__ __forceinline__ SharedAddress fp32_buffer() const {
    return staging() + consumer_ * block_.params.shared.staging_tokens * kElementwiseRowBytes;
  }

  const Block& block_;
  const EpilogueParams& params_;
  int consumer_;
  bool issues_stores_;
  Element bias_[V::kSlabs][2];
};

}  // namespace torch_ops::sm90
