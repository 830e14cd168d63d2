// A tile times a panel of a dense matrix's columns.
//
// A group of lanes lies along the panel and walks a row. The block's groups are on neighbouring
// rows at the same time, so the rows of x that those share are still in L1. A long row takes all
// the groups.
#pragma once

#include "sparse/staged_tile.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/reduction.cuh"

namespace torch_ops::sparse {

inline constexpr int kSpmmThreads = 256;

// A block takes one part of one tile's rows, in one panel.
struct SpmmGrid {
  int lane_bits;  // A panel is 2^lane_bits lanes wide.
  int part_bits;
  unsigned tiles;
};

// Each lane holds kPacks packs of kWidth adjacent columns. The lanes' first packs lie side by side,
// and then their second ones.
template <class T, int kWidth, int kPacks>
class Spmm {
  using Sum = ValueSum<T>;
  struct Sums {
    Pack<Sum, kWidth> packs[kPacks];

    __device__ __forceinline__ Sum& operator[](int index) {
      return packs[index / kWidth].values[index % kWidth];
    }
  };
  static constexpr int kSums = kPacks * kWidth;
  static constexpr int kWarps = kSpmmThreads / 32;
  static constexpr int kGathers = std::is_same_v<T, float> ? 6 : 4;  // In flight for each thread.

 public:
  struct Storage {
    TileStorage<T> tile;
    Sums of_warps[kWarps][32];
    int long_pieces[kMaxTileEntries / kShortRowEntries];
    int long_count;
  };

  // All tiles of one panel come before the next panel's, so L2 has to hold only that much of x.
  __device__ __forceinline__ Spmm(const Operands<T>& operands, SpmmGrid grid, Storage& storage,
                                  const TileCopies& copies)
      : operands_(operands),
        storage_(storage),
        index_((blockIdx.x >> grid.part_bits) % grid.tiles),
        tile_(operands, index_, storage.tile, copies),
        lane_bits_(grid.lane_bits),
        part_bits_(grid.part_bits),
        column_((std::int64_t{(blockIdx.x >> grid.part_bits) / grid.tiles} * kPacks * lanes() +
                 lane()) *
                kWidth) {}

  __device__ __forceinline__ void run() const {
    tile_.with_rows_of_x(column_, [&](auto x_at) {
      multiply_short_rows(x_at);
      if (tile_.start.longest_piece > kShortRowEntries) multiply_long_rows(x_at);
    });
  }

 private:
  __device__ __forceinline__ int lanes() const { return 1 << lane_bits_; }
  __device__ __forceinline__ int lane() const { return threadIdx.x & (lanes() - 1); }
  __device__ __forceinline__ int group() const { return threadIdx.x >> lane_bits_; }
  __device__ __forceinline__ int groups() const { return kSpmmThreads >> lane_bits_; }

  // Of one of this lane's packs, from its first column.
  __device__ __forceinline__ int offset_of(int pack) const { return pack * kWidth << lane_bits_; }
  __device__ __forceinline__ bool has(int pack) const {
    return column_ + offset_of(pack) < operands_.width;
  }

  template <class XAt>
  __device__ __forceinline__ void multiply_short_rows(XAt x_at) const {
    // The parts are whole rounds of the groups.
    const int part_pieces = round_up(((tile_.pieces - 1) >> part_bits_) + 1, groups());
    const int first = (blockIdx.x & ((1 << part_bits_) - 1)) * part_pieces;
    const int end = min(first + part_pieces, tile_.pieces);
#pragma unroll 1
    for (int piece = first + group(); piece < end; piece += groups()) {
      const Slots slots = tile_.slots_of(piece);
      if (slots.size() <= kShortRowEntries) {
        store(piece, walk(x_at, slots.begin, 1, slots.end));
      } else if (lane() == 0) {
        // Their order in the list has no effect on any sum.
        storage_.long_pieces[atomicAdd(&storage_.long_count, 1)] = piece;
      }
    }
  }

  template <class XAt>
  __device__ __forceinline__ void multiply_long_rows(XAt x_at) const {
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < storage_.long_count; ++i) {
      const int piece = storage_.long_pieces[i];
      const Slots slots = tile_.slots_of(piece);
      Sums sums = walk(x_at, slots.begin + group(), groups(), slots.end);
#pragma unroll
      for (int j = 0; j < kSums; ++j) sums[j] = warp_sum(sums[j], 32, lanes());
      storage_.of_warps[threadIdx.x / 32][threadIdx.x % 32] = sums;
      __syncthreads();
      if (group() == 0) {
#pragma unroll 1
        for (int warp = 1; warp < kWarps; ++warp) {
#pragma unroll
          for (int j = 0; j < kSums; ++j) sums[j] += storage_.of_warps[warp][threadIdx.x][j];
        }
        store(piece, sums);
      }
      __syncthreads();
    }
  }

  template <class XAt>
  __device__ __forceinline__ Sums walk(XAt x_at, int first, int step, int end) const {
    Sums sums{};
    if (column_ >= operands_.width) return sums;
#pragma unroll 1
    for (; first < end; first += kGathers * step) {
      const int left = end - first;
      Pack<T, kWidth> xs[kGathers][kPacks];
#pragma unroll
      for (int i = 0; i < kGathers; ++i) {
        if (i * step >= left) continue;
        const T* x = x_at(first + i * step);
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) {
          xs[i][pack] = load_pack<T, kWidth>(x + (has(pack) ? offset_of(pack) : 0));
        }
      }
#pragma unroll
      for (int i = 0; i < kGathers; ++i) {
        if (i * step >= left) continue;
        const Sum value = tile_.value(first + i * step);
#pragma unroll
        for (int j = 0; j < kSums; ++j) {
          sums[j] = multiply_add<Sum>(value, xs[i][j / kWidth].values[j % kWidth], sums[j]);
        }
      }
    }
    return sums;
  }

  __device__ __forceinline__ void store(int piece, const Sums& sums) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (has(pack))
        operands_.store_piece(index_, tile_, piece, column_ + offset_of(pack), sums.packs[pack]);
    }
  }

  const Operands<T>& operands_;
  Storage& storage_;
  unsigned index_;
  StagedTile<T> tile_;
  int lane_bits_;
  int part_bits_;
  std::int64_t column_;
};

template <class T, int kWidth, int kPacks>
__global__ __launch_bounds__(kSpmmThreads, std::is_floating_point_v<T> ? 4 : 2) void spmm_kernel(
    const __grid_constant__ Operands<T> operands, SpmmGrid grid) {
  __shared__ typename Spmm<T, kWidth, kPacks>::Storage storage;
  if (threadIdx.x == 0) storage.long_count = 0;
  const TileCopies copies(storage.tile.barrier);
  wait_for_previous_kernel();
  let_next_kernel_start();
  Spmm<T, kWidth, kPacks>(operands, grid, storage, copies).run();
}

}  // namespace torch_ops::sparse
