// A tile times a vector, in one of two ways that its longest row decides between.
//
//   Even rows: a few lanes walk each row. Neighbouring lanes are on neighbouring rows, which in a
//   mesh read neighbouring elements of x.
//   Uneven rows: every thread first multiplies an equal share of the entries, so that all of x's
//   latencies overlap, and the rows then only add up products in shared memory.
#pragma once

#include "sparse/row_sums.cuh"
#include "sparse/staged_tile.cuh"
#include "torch_ops/device/execution.cuh"

namespace torch_ops::sparse {

template <class T>
class Spmv {
  using Sum = ValueSum<T>;
  static constexpr bool kMultipliesInPlace = std::is_same_v<T, Sum>;

 public:
  struct Storage {
    TileStorage<T> tile;
    Sum products[kMultipliesInPlace ? 1 : kSlots];
    Sum run_sums[kSpmvThreads];
  };

  __device__ __forceinline__ Spmv(const Operands<T>& operands, Storage& storage,
                                  const TileCopies& copies)
      : storage_(storage),
        tile_(operands, blockIdx.x, storage.tile, copies),
        rows_(operands, blockIdx.x, tile_) {}

  __device__ __forceinline__ void run() const {
    // Even rows take a thread at most two rounds of gathers.
    const int passes = ceil_div(tile_.pieces, kSpmvThreads);
    if (passes * tile_.start.longest_piece <= 2 * kSpmvGathers * rows_.lanes()) {
      tile_.with_rows_of_x(0, [&](auto x_at) { walk_rows(x_at); });
    } else {
      tile_.with_rows_of_x(0, [&](auto x_at) { multiply_entries(x_at); });
      rows_.store_sums_of(products(), storage_.run_sums, [] { __syncthreads(); });
    }
  }

 private:
  __device__ __forceinline__ Sum* products() const {
    if constexpr (kMultipliesInPlace) return storage_.tile.values;
    return storage_.products;
  }

  // Calls use(slot, its element of x) for up to kSpmvGathers slots, once all are asked for. Beyond
  // the end it loads the last one again: with a predicate for each load, ptxas would run out of
  // them, and wait between the loads.
  template <int kStep, class XAt, class Use>
  static __device__ __forceinline__ void gather(XAt x_at, int first, int end, Use use) {
    const int left = end - first;
    T xs[kSpmvGathers];
#pragma unroll
    for (int i = 0; i < kSpmvGathers; ++i) xs[i] = *x_at(min(first + i * kStep, end - 1));
#pragma unroll
    for (int i = 0; i < kSpmvGathers; ++i) {
      if (i * kStep < left) use(first + i * kStep, Sum(xs[i]));
    }
  }

  // With the lanes a constant, so are the offsets in shared memory, which halves the instructions.
  template <int kLaneBits = 0, class XAt>
  __device__ __forceinline__ void walk_rows(XAt x_at) const {
    if constexpr (kLaneBits < kMostLaneBits) {
      if (rows_.lane_bits() > kLaneBits) return walk_rows<kLaneBits + 1>(x_at);
    }
    constexpr int kLanes = 1 << kLaneBits;
    rows_.store_each(kLaneBits, [&](Slots slots) {
      Sum sum{};
      const auto add = [&](int slot, Sum x) { sum = multiply_add(tile_.value(slot), x, sum); };
#pragma unroll 1
      for (int first = slots.begin + threadIdx.x % kLanes; first < slots.end;
           first += kSpmvGathers * kLanes) {
        gather<kLanes>(x_at, first, slots.end, add);
      }
      return sum;
    });
  }

  template <class XAt>
  __device__ __forceinline__ void multiply_entries(XAt x_at) const {
    if (tile_.entries == 0) return;
    gather<kSpmvThreads>(x_at, tile_.slots().begin + threadIdx.x, tile_.slots().end,
                         [&](int slot, Sum x) { products()[slot] = tile_.value(slot) * x; });
  }

  Storage& storage_;
  StagedTile<T> tile_;
  RowSums<T, StagedTile<T>> rows_;
};

// For each SM. More would take shared memory out of the L1 that x needs.
#if __CUDA_ARCH__ >= 800
template <class T>
inline constexpr int kSpmvBlocks = sizeof(T) <= 4   ? 12
                                   : sizeof(T) == 8 ? 9
                                                    : 1;
#else  // Turing's SM has 1024 threads and 64 KiB.
template <class T>
inline constexpr int kSpmvBlocks = sizeof(T) <= 8 ? 4 : 1;
#endif

template <class T>
__global__ __launch_bounds__(kSpmvThreads, kSpmvBlocks<T>) void spmv_kernel(
    const __grid_constant__ Operands<T> operands) {
  __shared__ typename Spmv<T>::Storage storage;
  const TileCopies copies(storage.tile.barrier);
  wait_for_previous_kernel();
  // Any earlier, and a chain of small products fills the SMs with blocks that only wait.
  let_next_kernel_start();
  // A block can do nothing without its tile's bounds, so prefetch those of one two waves later.
  if (const unsigned later = blockIdx.x + 3000; later < gridDim.x && threadIdx.x == 32) {
    prefetch_to_l2(operands.pattern.tile_starts + later);
  }
  Spmv<T>(operands, storage, copies).run();
}

}  // namespace torch_ops::sparse
