// How the threads that have a tile in an SpMV kernel go over its rows: a few lanes for each.
#pragma once

#include "sparse/operands.cuh"
#include "torch_ops/device/reduction.cuh"

namespace torch_ops::sparse {

inline constexpr int kSpmvThreads = 128;
inline constexpr int kSpmvGathers = kMaxTileEntries / kSpmvThreads;  // In flight for each thread.
inline constexpr int kMostLaneBits = 4;

// SlottedTile is a Tile with slots() and slots_of(piece).
template <class T, class SlottedTile>
class RowSums {
  using Sum = ValueSum<T>;

 public:
  __device__ __forceinline__ RowSums(const Operands<T>& operands, unsigned index,
                                     const SlottedTile& tile)
      : operands_(operands), index_(index), tile_(tile), lane_bits_(lane_bits_for(tile.pieces)) {}

  __device__ __forceinline__ int lane_bits() const { return lane_bits_; }
  __device__ __forceinline__ int lanes() const { return 1 << lane_bits_; }

  // share_of(slots) is this lane's part of a piece's sum. `lane_bits` may be the member as a
  // constant.
  template <class ShareOf>
  __device__ __forceinline__ void store_each(int lane_bits, ShareOf share_of) const {
#pragma unroll 1
    for (int thread = threadIdx.x; (thread & ~31) >> lane_bits < tile_.pieces;
         thread += kSpmvThreads) {
      const int piece = thread >> lane_bits;
      const Sum sum = warp_sum(share_of(tile_.slots_of(piece)), 1 << lane_bits);
      if (thread == piece << lane_bits && piece < tile_.pieces) {
        operands_.store_piece(index_, tile_, piece, 0, Pack<Sum, 1>{sum});
      }
    }
  }

  // Stores the rows' sums of `products`, which the threads have just written, slot by slot.
  //
  // A row far above the average would hold up its warp. If there is one, all threads first add up a
  // run of products each, and such rows take the runs that lie within them.
  template <class Sync>
  __device__ __forceinline__ void store_sums_of(const Sum* products, Sum (&run_sums)[kSpmvThreads],
                                                Sync sync) const {
    constexpr int kRun = kSpmvGathers;
    const int longest_plain = 64 * lanes();
    const int origin = tile_.slots().begin;
    sync();
    if (tile_.start.longest_piece > longest_plain) {
      if ((threadIdx.x + 1) * kRun <= tile_.entries) {
        const Sum* run = products + origin + threadIdx.x * kRun;
        Sum sum{};
        // Each starts at another place, which keeps them out of one another's banks.
#pragma unroll
        for (int i = 0; i < kRun; ++i) sum += run[(i + threadIdx.x / 4) % kRun];
        run_sums[threadIdx.x] = sum;
      }
      sync();
    }
    store_each(lane_bits_, [&](Slots slots) {
      Sum sum{};
      if (slots.size() > longest_plain) {
        const int first_run = ceil_div(slots.begin - origin, kRun);
        const int end_run = (slots.end - origin) / kRun;
        sum = add_up(products, slots.begin, origin + first_run * kRun, sum);
        sum = add_up(run_sums, first_run, end_run, sum);
        slots.begin = origin + end_run * kRun;
      }
      return add_up(products, slots.begin, slots.end, sum);
    });
  }

 private:
  // As many lanes for a row as still cover the tile in one pass.
  static __device__ __forceinline__ int lane_bits_for(int pieces) {
    return max(0, min(kMostLaneBits, __clz(pieces - 1) - __clz(kSpmvThreads - 1)));
  }

  __device__ __forceinline__ Sum add_up(const Sum* terms, int begin, int end, Sum sum) const {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = begin + (threadIdx.x & (lanes() - 1)); first < end;
         first += kAtOnce * lanes()) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * lanes() < end) sum += terms[first + i * lanes()];
      }
    }
    return sum;
  }

  const Operands<T>& operands_;
  unsigned index_;
  SlottedTile tile_;  // A reference to its owner's copy would put that owner in local memory.
  int lane_bits_;
};

}  // namespace torch_ops::sparse
