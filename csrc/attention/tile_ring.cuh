// A warp's way through the caches. Each warp has a ring of its own, so the loop has no barrier.
#pragma once

#include "attention/online_softmax.cuh"

namespace torch_ops::attention {

// The tokens of one sequence that a block attends to.
struct Split {
  int first;
  int end;
  int length;  // Of the sequence.

  static __device__ __forceinline__ Split of(const DecodeAttention& attention, int sequence,
                                             int split, int splits) {
    // Past L1, where an early guess could otherwise leave an old value.
    const std::int64_t given =
        attention.lengths_are_int64
            ? __ldcg(static_cast<const std::int64_t*>(attention.lengths) + sequence)
            : __ldcg(static_cast<const std::int32_t*>(attention.lengths) + sequence);
    const int length = max(std::int64_t{0}, min(given, attention.capacity));
    const int tokens = min(std::int64_t{length}, attention.window);
    const int share = round_up(ceil_div(tokens, splits), kTileTokens);
    const int first = length - tokens + split * share;
    return {first, min(first + share, length), length};
  }
};

// One head of one sequence.
template <class Element>
struct CacheHead {
  Element* data;
  std::int64_t token_stride;

  __device__ __forceinline__ CacheHead(const KvCache& cache, int sequence, int head)
      : data(static_cast<Element*>(cache.data) + sequence * cache.batch_stride +
             head * cache.head_stride),
        token_stride(cache.token_stride) {}

  __device__ __forceinline__ Element* token(int index) const { return data + index * token_stride; }
};

// Tiles of keys and of values alternate in the ring. The warps take the split's tiles in turns.
template <class Element, int kHeadSize>
class TileRing {
  using Row = attention::Row<Element, kHeadSize>;
  static constexpr int kPiece = 16 / sizeof(Element);  // What a lane copies at once.

 public:
  // About 16 KB a warp, which keeps DRAM busy with one block on each SM.
  static constexpr int kSlots = 512 / kHeadSize / 2 * 2;
  using Slots = Row[kSlots][kTileTokens];

  // Tokens from `stored_end` on are not read, and arrive as zeros.
  __device__ __forceinline__ TileRing(Slots& slots, CacheHead<Element> keys,
                                      CacheHead<Element> values, int first, int stored_end)
      : slots_(slots),
        keys_(keys),
        values_(values),
        stored_end_(stored_end),
        next_load_(first + warp_uniform(threadIdx.x / 32) * kTileTokens),
        first_token_(next_load_) {
#pragma unroll 1
    for (int i = 0; i < kSlots / 2; ++i) {
      refill_with_keys();
      refill_with_values();
    }
  }

  __device__ __forceinline__ int first_token() const { return first_token_; }
  static __device__ __forceinline__ int token_step() { return blockDim.x / 32 * kTileTokens; }
  __device__ __forceinline__ bool has_requested_all() const { return next_load_ >= stored_end_; }

  // The oldest tile, once it has arrived. Refilling its slot moves on to the next.
  __device__ __forceinline__ Row* front() const {
    wait_for_async_copy_groups<kSlots - 1>();
    __syncwarp();
    return slots_[slot_];
  }

  __device__ __forceinline__ void refill_with_keys() { refill(keys_); }
  __device__ __forceinline__ void refill_with_values() {
    refill(values_);
    next_load_ += token_step();
  }

 private:
  __device__ __forceinline__ void refill(const CacheHead<Element>& cache) {
    constexpr int kRowLanes =
        kHeadSize % 64 == 0 ? 8 : 4;  // A line of L2, where rows are whole ones.
    const int lane = threadIdx.x % 32;
    __syncwarp();
    // A tile that starts at the end may yet get the new token, and then needs zeros behind that.
    if (next_load_ <= stored_end_) {
#pragma unroll
      for (int i = 0; i < kTileTokens; i += 32 / kRowLanes) {
        const int row = i + lane / kRowLanes;
        const int column = lane % kRowLanes * kPiece;
        const SharedAddress to = shared_address(&slots_[slot_][row].values[column]);
        const Element* from = cache.token(next_load_ + row) + column;
#pragma unroll
        for (int at = 0; at < kHeadSize; at += kRowLanes * kPiece) {
          copy_async<16>(to + at * sizeof(Element), from + at, next_load_ + row < stored_end_);
        }
      }
    }
    commit_async_copy_group();
    slot_ = (slot_ + 1) % kSlots;
  }

  Slots& slots_;
  CacheHead<Element> keys_;
  CacheHead<Element> values_;
  int stored_end_;
  int next_load_;
  int first_token_;
  unsigned slot_ = 0;
};

}  // namespace torch_ops::attention
