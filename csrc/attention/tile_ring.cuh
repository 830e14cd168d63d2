// A warp's way through the caches. Each warp has a ring of its own, so the loop has no barrier.
#pragma once

#include "attention/tile.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/mbarrier.cuh"
#include "torch_ops/device/tma.cuh"

namespace torch_ops::attention {

// The tokens of one sequence that a block attends to.
struct Split {
  int first;
  int end;
  int length;  // Of the sequence.

  static __device__ __forceinline__ Split of(const DecodeAttention& attention, int sequence,
                                             int split, int splits) {
    // Bypasses L1, where the early guess in set_up() could otherwise leave a stale length.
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
  const KvCache& cache;
  const CUtensorMap& map;  // [batch][head][panel][token][column], from Hopper on.
  int sequence;
  int head;

  __device__ __forceinline__ Element* token(int index) const {
    return static_cast<Element*>(cache.data) + sequence * cache.batch_stride +
           head * cache.head_stride + index * cache.token_stride;
  }
};

// Tiles of keys and of values alternate in the ring. The warps take the split's tiles in turns.
//
// TMA brings the whole tiles, which gets more out of DRAM. A ragged one comes by cp.async, which
// can leave out single tokens, and so do all before Hopper.
template <class Element, int kHeadSize>
class TileRing {
  using Tile = attention::Tile<kHeadSize>;

 public:
  // About 16 KB a warp, which keeps DRAM busy with one block on each SM.
  static constexpr int kSlots = 512 / kHeadSize / 2 * 2;
  using Barriers = std::uint64_t[kSlots];

  __device__ __forceinline__ TileRing(SharedAddress slots, Barriers& barriers,
                                      CacheHead<Element> keys, CacheHead<Element> values)
      : slots_(slots), barriers_(shared_address(barriers)), keys_(keys), values_(values) {
#if __CUDA_ARCH__ >= 900
    if (elect_one_lane()) {
      tma::prefetch_descriptor(keys.map);
      tma::prefetch_descriptor(values.map);
      for (std::uint64_t& barrier : barriers) mbarrier::initialize(shared_address(&barrier), 1);
      mbarrier::publish_initialization();
    }
#endif
  }

  // Tokens from `stored_end` on are not read, and arrive as zeros.
  __device__ __forceinline__ void start(int first_token, int stored_end) {
    next_load_ = first_token;
    stored_end_ = stored_end;
#pragma unroll 1
    for (int i = 0; i < kSlots / 2; ++i) {
      refill_with_keys();
      refill_with_values();
    }
  }

  static __device__ __forceinline__ int token_step() { return blockDim.x / 32 * kTileTokens; }
  __device__ __forceinline__ bool has_requested_all() const { return next_load_ >= stored_end_; }

  // The oldest tile, which starts at that token. Refilling its slot moves on to the next.
  // No whole tile follows a ragged one, so the barriers skip no phase, and TMA never overwrites
  // what the lanes wrote.
  __device__ __forceinline__ Tile wait_for_front([[maybe_unused]] int token) const {
    wait_for_async_copy_groups<kSlots - 1>();
#if __CUDA_ARCH__ >= 900
    if (is_whole(token)) mbarrier::wait(barrier(), (fills_ / kSlots + 1) % 2);
#endif
    __syncwarp();
    return front();
  }

  __device__ __forceinline__ void refill_with_keys() { refill(keys_); }
  __device__ __forceinline__ void refill_with_values() {
    refill(values_);
    next_load_ += token_step();
  }

 private:
  __device__ __forceinline__ bool is_whole(int token) const {
    return token + kTileTokens <= stored_end_;
  }
  __device__ __forceinline__ Tile front() const {
    return {slots_ + fills_ % kSlots * Tile::kBytes};
  }
  __device__ __forceinline__ SharedAddress barrier() const {
    return barriers_ + fills_ % kSlots * 8;
  }

  __device__ __forceinline__ void refill(const CacheHead<Element>& cache) {
    __syncwarp();
    // A tile that starts at the end may yet get the new token, and then needs zeros behind that.
    if (!load_by_tma(cache) && next_load_ <= stored_end_) copy_by_lanes(cache);
    commit_async_copy_group();
    ++fills_;
  }

  __device__ __forceinline__ bool load_by_tma(
      [[maybe_unused]] const CacheHead<Element>& cache) const {
#if __CUDA_ARCH__ >= 900
    if (is_whole(next_load_) && elect_one_lane()) {
      mbarrier::arrive_expecting_bytes(barrier(), Tile::kBytes);
      tma::load(front().start, cache.map, {0, next_load_, 0, cache.head, cache.sequence}, barrier(),
                cache_policy(/*evict_first=*/true));
    }
    return is_whole(next_load_);
#else
    return false;
#endif
  }

  __device__ __forceinline__ void copy_by_lanes(const CacheHead<Element>& cache) const {
    const int piece = threadIdx.x % Tile::kPanelPieces;
#pragma unroll
    for (int first = 0; first < kTileTokens; first += 32 / Tile::kPanelPieces) {
      const int row = first + threadIdx.x % 32 / Tile::kPanelPieces;
      const Element* from = cache.token(next_load_ + row) + piece * kPiece;
#pragma unroll
      for (int column = 0; column < kHeadSize; column += Tile::kPanelColumns) {
        copy_async<16>(front().address(row, piece, column / kPiece), from + column,
                       next_load_ + row < stored_end_);
      }
    }
  }

  SharedAddress slots_;
  SharedAddress barriers_;
  CacheHead<Element> keys_;
  CacheHead<Element> values_;
  int stored_end_;
  int next_load_;
  unsigned fills_ = 0;
};

}  // namespace torch_ops::attention
