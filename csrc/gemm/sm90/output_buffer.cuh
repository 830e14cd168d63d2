// A consumer's 16-bit output on its way through shared memory.
//
// The sums are transposed: a thread holds tokens of one weight row, and the output wants weight
// rows of one token. stmatrix turns them round into this buffer. It takes the whole tile at once,
// since an SM writes only 32 bytes a cycle and the tensor cores should not wait for that.
#pragma once

#include "gemm/sm90/block.cuh"
#include "torch_ops/device/element_pair.cuh"
#include "torch_ops/device/tma.cuh"

namespace torch_ops::sm90 {

// For each slab and token, one swizzled 128-byte row. See SharedLayout for the two places.
template <class V>
class OutputBuffer {
  using Element = typename V::Element;

 public:
  __device__ __forceinline__ OutputBuffer(const Block& block, int consumer, Tile tile,
                                          int last_slot)
      : block_(block), consumer_(consumer), tile_(tile), last_slot_(last_slot) {}

  // The residual takes the output's place first, and so reaches the registers the same way round.
  __device__ __forceinline__ void load_residual() const {
    const EpilogueParams& params = block_.params.epilogue;
    const auto* residual = static_cast<const Element*>(params.residual);
    if (params.aligned) {
      for_each_piece<uint4>(residual, params.residual_stride,
                            [](SharedAddress to, auto* from) { copy_async<16>(to, from); });
      wait_for_async_copies();
    } else {
      for_each_piece<Element>(residual, params.residual_stride,
                              [](SharedAddress to, auto* from) { shared_at<Element>(to) = *from; });
    }
    sync_consumer(consumer_);
  }

  // Rounds this thread's eight sums of 16 tokens. The whole warp takes part.
  __device__ __forceinline__ void put(int slab, int first_token, const float* sums,
                                      bool add_residual) const {
    const SharedAddress lane_row = row(slab, first_token) + lane_offset_;
    std::uint32_t pairs[4];
    if (add_residual) load_matrices_transposed(lane_row, pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2 pair{sums[2 * i], sums[2 * i + 1]};
      if (add_residual) {
        // Never fused into an activation's last product: all variants must round alike.
        const float2 residual = widen_pair<Element>(pairs[i]);
        pair = {__fadd_rn(pair.x, residual.x), __fadd_rn(pair.y, residual.y)};
      }
      pairs[i] = round_pair<Element>(pair.x, pair.y);
    }
    store_matrices_transposed(lane_row, pairs);
  }

  __device__ __forceinline__ void write_out(bool issues_tma) const {
    const EpilogueParams& params = block_.params.epilogue;
    if (params.tma_store || block_.params.shared.borrowed_tokens > 0) tma::publish_shared_writes();
    sync_consumer(consumer_);
    const LayerOutput& output = params.outputs[tile_.layer];
    auto* out = static_cast<Element*>(output.data);
    if (params.tma_store) {
      if (issues_tma && elect_one_lane()) issue_tma_stores();
    } else if (params.aligned) {
      for_each_piece<uint4>(out, output.stride, [](SharedAddress from, auto* to) {
        *reinterpret_cast<uint4*>(to) = shared_at<uint4>(from);
      });
    } else {
      for_each_piece<Element>(out, output.stride,
                              [](SharedAddress from, auto* to) { *to = shared_at<Element>(from); });
    }
  }

 private:
  // The borrowed tokens go first, in a commit of their own: the ring is waiting for that slot.
  __device__ __forceinline__ void issue_tma_stores() const {
    const int borrowed_tokens = block_.params.shared.borrowed_tokens;
#pragma unroll
    for (int place = 0; place < 2; ++place) {
      const int first = place == 0 ? 0 : borrowed_tokens;
      const int end = place == 0 ? min(borrowed_tokens, tile_.tokens) : tile_.tokens;
#pragma unroll
      for (int slab = 0; slab < V::kOutputSlabs; ++slab) {
        const Tile part = slab_of<V>(tile_, consumer_, slab);
        if (part.rows == 0 || first >= end) continue;
        tma::store(block_.layers[tile_.layer].out[place], part.first_row, part.first_token + first,
                   row(slab, first));
      }
      tma::commit_stores();
    }
  }

  // Calls visit(place in the buffer, place in `matrix`), with neighbouring threads side by side.
  template <class Piece, class Pointer, class Visit>
  __device__ __forceinline__ void for_each_piece(Pointer matrix, std::int64_t stride,
                                                 Visit visit) const {
    constexpr int kRows = sizeof(Piece) / sizeof(Element);
    constexpr int kTokensAtOnce = kWarpgroupThreads * kRows / kSlabRows;
    const int own_row = consumer_thread() * kRows % kSlabRows;
    const int own_token = consumer_thread() * kRows / kSlabRows;
#pragma unroll 1
    for (int slab = 0; slab < V::kOutputSlabs; ++slab) {
      const Tile part = slab_of<V>(tile_, consumer_, slab);
      const int tokens = own_row < part.rows ? part.tokens : 0;
      Pointer place = matrix + (part.first_token + own_token) * stride + (part.first_row + own_row);
#pragma unroll(kRows == 1 ? 1 : 2)
      for (int first = 0; first < part.tokens; first += 16) {
#pragma unroll
        for (int step = 0; step < 16; step += kTokensAtOnce, place += kTokensAtOnce * stride) {
          const int token = own_token + step;
          const int offset = swizzled_offset(token, own_row / 8) + own_row % 8 * sizeof(Element);
          if (first + token < tokens) visit(row(slab, first) + offset, place);
        }
      }
    }
  }

  __device__ __forceinline__ SharedAddress row(int slab, int token) const {
    const SharedLayout& layout = block_.params.shared;
    const int index = consumer_ * V::kOutputSlabs + slab;
    const SharedAddress borrowed =
        block_.stage(last_slot_) + index * layout.borrowed_tokens * kBoxRowBytes;
    const SharedAddress staged =
        block_.shared + layout.staging_offset +
        (index * layout.staging_tokens - layout.borrowed_tokens) * kBoxRowBytes;
    return (token < layout.borrowed_tokens ? borrowed : staged) + token * kBoxRowBytes;
  }

  // Lanes address the rows of four matrices: this warp's two times 8 rows, for two token groups.
  static __device__ __forceinline__ int matrix_row_offset() {
    const int thread = consumer_thread();
    const int lane = thread % kWarpThreads;
    return swizzled_offset(lane / 16 * 8 + lane % 8, thread / kWarpThreads * 2 + lane / 8 % 2);
  }

  const Block& block_;
  int consumer_;
  Tile tile_;
  int last_slot_;
  int lane_offset_ = matrix_row_offset();
};

}  // namespace torch_ops::sm90
