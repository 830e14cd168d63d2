// A matrix whose columns jump about, times a vector. There the limit is how often a load of x
// goes to L2, so this kernel stages no entries and spends the SM's memory on x:
//
//   A block is several teams on neighbouring tiles, which have some of their x in common in L1.
//   The popular columns' elements, if there are such, wait in shared memory.
#pragma once

#include "sparse/row_sums.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/shared_memory.cuh"

namespace torch_ops::sparse {

// An entry's slot is its number in the tile.
struct UnstagedTile : Tile {
  const std::uint16_t* row_starts;

  __device__ __forceinline__ UnstagedTile(const Pattern& pattern, unsigned index)
      : Tile(pattern.tile(index)), row_starts(pattern.row_starts + start.row) {}

  __device__ __forceinline__ Slots slots() const { return {0, entries}; }
  __device__ __forceinline__ Slots slots_of(int piece) const {
    return {first_entry(piece, row_starts), first_entry(piece + 1, row_starts)};
  }
};

template <class T>
struct PopularX {
  T* elements;  // By their places. Aligned to 16 bytes, and a multiple of that long.
  unsigned places;
};

template <class T>
struct alignas(kPackBytes) TeamStorage {
  ValueSum<T> products[kMaxTileEntries];
  ValueSum<T> run_sums[kSpmvThreads];
};

template <class T>
inline constexpr int kMaxTeams = sizeof(T) <= 8 ? 8 : 4;

template <class T>
__global__ void gather_popular_kernel(const __grid_constant__ Operands<T> operands,
                                      PopularX<T> popular) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const unsigned place = blockIdx.x * blockDim.x + threadIdx.x;
  if (place >= popular.places) return;
  popular.elements[place] =
      *advanced(operands.x, operands.pattern.popular_columns[place], operands.x_stride_bytes);
}

template <class T>
__device__ __forceinline__ void copy_to_shared(PopularX<T> from, T* to) {
  constexpr int kAtOnce = 8;
  const unsigned step = blockDim.y * kSpmvThreads * kPackWidth<T>;
  const unsigned last = from.places - kPackWidth<T>;
#pragma unroll 1
  for (unsigned first = (threadIdx.y * kSpmvThreads + threadIdx.x) * kPackWidth<T>; first <= last;
       first += kAtOnce * step) {
    Pack<T> packs[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      packs[i] = load_pack(from.elements + min(first + i * step, last));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * step <= last) store_pack(to + first + i * step, packs[i]);
    }
  }
  __syncthreads();
}

template <bool kHasPopular, class T>
__device__ __forceinline__ void multiply_unstaged(const Operands<T>& operands, const Tile& tile,
                                                  PopularX<T> popular, ValueSum<T>* products) {
  constexpr std::uint32_t kMark = std::uint32_t{kPopularMark} << 16;
  const std::uint16_t* lows = operands.pattern.column_lows + tile.start.entry;
  const std::uint16_t* highs = operands.pattern.column_highs + tile.start.entry;
  const T* values = operands.values + tile.start.entry;
  std::uint32_t columns[kSpmvGathers];
  T factors[kSpmvGathers];
  T xs[kSpmvGathers];
  // Beyond the end, the last entry again: without predicates, all loads go out together.
#pragma unroll
  for (int i = 0; i < kSpmvGathers; ++i) {
    const unsigned entry = min(i * kSpmvThreads + threadIdx.x, tile.entries - 1U);
    columns[i] = load_once(highs + entry) << 16 | load_once(lows + entry);
    factors[i] = load_once(values + entry);
  }
  __syncwarp();  // Else ptxas holds some of those loads back, for another trip to DRAM.
#pragma unroll
  for (int i = 0; i < kSpmvGathers; ++i) {
    const T* x = advanced(operands.x, columns[i] & ~kMark, operands.x_stride_bytes);
    xs[i] = kHasPopular && (columns[i] & kMark) != 0 ? T{} : *x;
  }
#pragma unroll
  for (int i = 0; i < kSpmvGathers; ++i) {
    if (kHasPopular && (columns[i] & kMark) != 0) {
      xs[i] = popular.elements[popular_place(columns[i] & ~kMark, popular.places)];
    }
    products[i * kSpmvThreads + threadIdx.x] = operands.as_factor(factors[i]) * ValueSum<T>(xs[i]);
  }
}

// threadIdx.y is the team. A block takes runs of `run_tiles` neighbours.
template <class T>
__global__ __launch_bounds__(kMaxTeams<T>* kSpmvThreads, 1) void scattered_spmv_kernel(
    const __grid_constant__ Operands<T> operands, PopularX<T> gathered, unsigned tiles,
    unsigned run_tiles) {
  extern __shared__ uint4 scattered_storage[];
  auto* teams = reinterpret_cast<TeamStorage<T>*>(scattered_storage);
  TeamStorage<T>& storage = teams[threadIdx.y];
  const PopularX<T> popular{reinterpret_cast<T*>(teams + blockDim.y), gathered.places};
  const auto sync_team = [] { sync_threads(1 + threadIdx.y, kSpmvThreads); };
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (popular.places > 0) copy_to_shared(gathered, popular.elements);

  for (unsigned first = blockIdx.x * run_tiles; first < tiles; first += gridDim.x * run_tiles) {
#pragma unroll 1
    for (unsigned index = first + threadIdx.y; index < min(first + run_tiles, tiles);
         index += blockDim.y) {
      const UnstagedTile tile(operands.pattern, index);
      if (threadIdx.x < tile.pieces) prefetch_to_l1(tile.row_starts + threadIdx.x);
      const unsigned next = index + (run_tiles > blockDim.y ? blockDim.y : gridDim.x * run_tiles);
      if (threadIdx.x == 32 && next < tiles) prefetch_to_l1(operands.pattern.tile_starts + next);
      sync_team();  // The previous tile's products have all been read.
      if (tile.entries > 0 && popular.places > 0) {
        multiply_unstaged<true>(operands, tile, popular, storage.products);
      } else if (tile.entries > 0) {
        multiply_unstaged<false>(operands, tile, popular, storage.products);
      }
      RowSums(operands, index, tile).store_sums_of(storage.products, storage.run_sums, sync_team);
    }
  }
}

}  // namespace torch_ops::sparse
