// A 16-bit output on its way through shared memory.
//
// The sums are transposed: a thread holds tokens of one feature, and the output wants features of
// one token. stmatrix turns them round into the output buffer. That takes the whole tile at once,
// since an SM writes only 32 bytes a cycle and the tensor cores should not wait for that. With
// ping-pong they do not wait, so the tile goes through a small buffer in several passes.
#pragma once

#include "gemm/sm90/epilogues/elementwise.cuh"
#include "gemm/sm90/epilogues/outputs.cuh"
#include "gemm/sm90/parts.cuh"
#include "torch_ops/device/element_pair.cuh"
#include "torch_ops/device/tma.cuh"

namespace torch_ops::sm90 {

// One consumer's share of one pass: a swizzled row for each MMA tile and token.
template <class Config, int kOutputs>
class OutputBuffer {
  using Element = typename Config::Element;
  using Accumulators = typename Config::Accumulators;
  // How many elements of an unaligned matrix each thread has in flight. Ping-pong has few registers
  // to spare.
  static constexpr int kBatchElements = Config::kIsPingPong ? 4 : 8;

 public:
  // Stores a tile to the output of its layer. fill(buffer) calls one of the fill functions.
  template <class Fill>
  static __device__ __forceinline__ void store(const Block& block,
                                               const OutputParams<kOutputs>& params,
                                               const OutputMaps<kOutputs>* maps, int warp,
                                               WorkTile tile, int last_slot, Fill fill) {
    int first = 0;
#pragma unroll 1
    do {
      const OutputBuffer buffer(block, params, warp, tile, last_slot, first);
      fill(buffer);
      buffer.write_out(maps);
      first += buffer.layout().tokens;
    } while (Config::kIsPingPong && first < tile.tokens);
  }

  // Fills the buffer with value_of(MMA tile, index of the sum).
  template <class ValueOf>
  __device__ __forceinline__ void fill_with(ValueOf value_of) const {
    fill_pairs</*kAddsResidual=*/false>(value_of);
  }

  __device__ __forceinline__ void fill(const Accumulators& sums) const {
    fill_with([&](int mma, int index) { return sums[mma][index]; });
  }

  // The residual goes into the buffer first, so ldmatrix hands it over transposed like the sums.
  __device__ __forceinline__ void fill_adding(GlobalMatrix<const void> residual,
                                              const Accumulators& sums) const {
    if (params_.is_aligned) {
      for_each_piece<uint4, const Element>(
          residual, [](SharedAddress to, auto* from) { copy_async<16>(to, from); });
      wait_for_async_copies();
    } else {
      copy_elements<const Element>(
          residual, [](SharedAddress /*to*/, auto* from) { return *from; },
          [](SharedAddress to, auto* /*from*/, Element value) { shared_at<Element>(to) = value; });
    }
    sync_consumer(team_ + consumer());
    fill_pairs</*kAddsResidual=*/true>([&](int mma, int index) { return sums[mma][index]; });
  }

 private:
  // Waits until the buffer is clear of the previous output, and of operands that the other
  // consumers are still multiplying.
  __device__ __forceinline__ OutputBuffer(const Block& block, const OutputParams<kOutputs>& params,
                                          int warp, WorkTile tile, int last_slot,
                                          int skipped_tokens)
      : storage_(block.storage),
        params_(params),
        team_(block.team),
        warp_(warp),
        tile_(tile),
        last_slot_(last_slot),
        skipped_tokens_(skipped_tokens) {
    if constexpr (Config::kIsPingPong) {
      tile_.first_token += skipped_tokens;
      tile_.tokens = min(tile.tokens - skipped_tokens, layout().tokens);
    } else {
      tma::wait_for_store_reads<0>();
    }
    sync_team<Config>(team_);
    lane_offset_ = matrix_row_offset();
  }

  __device__ __forceinline__ void write_out(const OutputMaps<kOutputs>* maps) const {
    const bool uses_tma = !Config::kIsPingPong && !Config::kIsGrouped && params_.uses_tma;
    // TMA reads the buffer next, or refills the borrowed stage.
    if (uses_tma || borrowed_tokens() > 0) tma::publish_shared_writes();
    sync_consumer(team_ + consumer());
    const GlobalMatrix<void>& out = params_.layers[tile_.layer];
    if (uses_tma) {
      if (warp_ % 4 == 0 && elect_one_lane()) issue_tma_stores(maps->layers[tile_.layer]);
    } else if (params_.is_aligned) {
      for_each_piece<uint4, Element>(out, [](SharedAddress from, auto* to) {
        *reinterpret_cast<uint4*>(to) = shared_at<uint4>(from);
      });
    } else {
      copy_elements<Element>(
          out, [](SharedAddress from, auto* /*to*/) { return shared_at<Element>(from); },
          [](SharedAddress /*from*/, auto* to, Element value) { *to = value; });
    }
  }

  template <bool kAddsResidual, class ValueOf>
  __device__ __forceinline__ void fill_pairs(ValueOf value_of) const {
    const int skipped = Config::kIsPingPong ? skipped_tokens_ : 0;
    for_each_pair<Config>({.tokens = skipped + tile_.tokens}, [&](int mma, int token, int first) {
      if (token < skipped) return;
      fill_pair<kAddsResidual>(mma, token - skipped,
                               [&](int i) { return value_of(mma, first + i); });
    });
  }

  // Rounds this thread's eight values. The whole warp takes part.
  template <bool kAddsResidual, class Value>
  __device__ __forceinline__ void fill_pair(int mma, int first_token, Value value) const {
    const SharedAddress lane_row = row(mma, first_token).address + lane_offset_;
    std::uint32_t packed[4];
    if constexpr (kAddsResidual) load_matrices_transposed(lane_row, packed);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2 two{value(2 * i), value(2 * i + 1)};
      if constexpr (kAddsResidual) {
        // Never fused into an activation's last product: all kernels must round alike.
        const float2 residual = widen_pair<Element>(packed[i]);
        two = {__fadd_rn(two.x, residual.x), __fadd_rn(two.y, residual.y)};
      }
      packed[i] = round_pair<Element>(two.x, two.y);
    }
    store_matrices_transposed(lane_row, packed);
  }

  // The borrowed tokens go first, in a commit of their own: the producers wait for that stage.
  __device__ __forceinline__ void issue_tma_stores(const CUtensorMap (&maps)[2]) const {
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      const int first = box == 0 ? 0 : borrowed_tokens();
      const int end = box == 0 ? min(borrowed_tokens(), tile_.tokens) : tile_.tokens;
#pragma unroll
      for (int mma = 0; mma < Config::kOutputTiles; ++mma) {
        const WorkTile mma_tile = Config::mma_tile_of(tile_, consumer(), mma);
        if (mma_tile.features == 0 || first >= end) continue;
        tma::store(maps[box], mma_tile.first_feature, mma_tile.first_token + first,
                   row(mma, first).address);
      }
      tma::commit_stores();
    }
  }

  // Calls visit(address in the buffer, pointer into `matrix`), with adjacent threads side by side.
  template <class Piece, class Value, class Data, class Visit>
  __device__ __forceinline__ void for_each_piece(GlobalMatrix<Data> matrix, Visit visit) const {
    for_each_batch<Piece, Value>(matrix, [&](auto for_each_in_batch) {
      for_each_in_batch([&](int /*index*/, SharedAddress at, Value* global) { visit(at, global); });
    });
  }

  // A batch's reads all come before its writes. The compiler cannot tell that the two never
  // overlap, and would wait for each element in turn.
  template <class Value, class Data>
  __device__ __forceinline__ void copy_elements(GlobalMatrix<Data> matrix, auto read,
                                                auto write) const {
    for_each_batch<Element, Value>(matrix, [&](auto for_each_in_batch) {
      Element values[kBatchElements] = {};
      for_each_in_batch(
          [&](int i, SharedAddress at, Value* global) { values[i] = read(at, global); });
      for_each_in_batch(
          [&](int i, SharedAddress at, Value* global) { write(at, global, values[i]); });
    });
  }

  // Calls visit(for_each_in_batch) for each batch of this thread's pieces. That function in turn
  // calls its argument with (index in the batch, address in the buffer, pointer into `matrix`).
  template <class Piece, class Value, class Data, class Visit>
  __device__ __forceinline__ void for_each_batch(GlobalMatrix<Data> matrix, Visit visit) const {
    constexpr int kFeatures = sizeof(Piece) / sizeof(Element);
    constexpr int kTokensAtOnce = kWarpgroupThreads * kFeatures / kMmaFeatures;
    constexpr int kBatch = kFeatures == 1 ? kBatchElements : 1;
    const int own_feature = warpgroup_thread() * kFeatures % kMmaFeatures;
    const int own_token = warpgroup_thread() * kFeatures / kMmaFeatures;
#pragma unroll 1
    for (int mma = 0; mma < Config::kOutputTiles; ++mma) {
      const WorkTile mma_tile = Config::mma_tile_of(tile_, consumer(), mma);
      const int tokens = own_feature < mma_tile.features ? mma_tile.tokens : 0;
      Value* global = static_cast<Value*>(matrix.data) +
                      (mma_tile.first_token + own_token) * matrix.stride +
                      (mma_tile.first_feature + own_feature);
#pragma unroll(kFeatures == 1 ? 1 : 2)
      for (int first = 0; first < mma_tile.tokens; first += kPairTokens) {
#pragma unroll
        for (int batch = 0; batch < kPairTokens; batch += kBatch * kTokensAtOnce) {
          visit([&](auto visit_piece) {
            Value* piece = global;
#pragma unroll
            for (int i = 0; i < kBatch; ++i) {
              const int token = own_token + batch + i * kTokensAtOnce;
              const int offset =
                  swizzled_offset(token, own_feature / 8) + own_feature % 8 * sizeof(Element);
              if (first + token < tokens) visit_piece(i, row(mma, first).address + offset, piece);
              piece += kTokensAtOnce * matrix.stride;
            }
          });
          global += kBatch * kTokensAtOnce * matrix.stride;
        }
      }
    }
  }

  __device__ __forceinline__ SharedPointer<SwizzledRow> row(int mma, int token) const {
    const int index = (team_ + consumer()) * Config::kOutputTiles + mma;
    if constexpr (Config::kIsPingPong) {
      return storage_.output_buffer() + (index * layout().tokens + token);
    }
    const int borrowed_tokens = this->borrowed_tokens();
    const auto borrowed = storage_.borrowed_output_buffer(last_slot_) + index * borrowed_tokens;
    const auto own = storage_.output_buffer() + (index * layout().tokens - borrowed_tokens);
    return SharedPointer<SwizzledRow>{token < borrowed_tokens ? borrowed.address : own.address} +
           token;
  }

  // Each lane addresses one row of four 8 x 8 matrices: this warp's 16 features by 16 tokens.
  static __device__ __forceinline__ int matrix_row_offset() {
    const int thread = warpgroup_thread();
    const int lane = thread % kWarpThreads;
    return swizzled_offset(lane / 16 * 8 + lane % 8, thread / kWarpThreads * 2 + lane / 8 % 2);
  }

  __device__ __forceinline__ const OutputBufferLayout& layout() const {
    return storage_.layout().output_buffer;
  }
  __device__ __forceinline__ int borrowed_tokens() const {
    return Config::kIsPingPong ? 0 : layout().borrowed_tokens;
  }
  __device__ __forceinline__ int consumer() const { return Config::consumer_of(warp_); }

  const SharedStorage& storage_;
  const OutputParams<kOutputs>& params_;
  int team_;
  int warp_;
  WorkTile tile_;  // This pass's part.
  int last_slot_;
  int skipped_tokens_;  // Those that earlier passes stored.
  int lane_offset_;
};

}  // namespace torch_ops::sm90
