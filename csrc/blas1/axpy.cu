// out = a * x + y, at the speed of memory.
#include "blas1/tile.cuh"
#include "torch_ops/blas1.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops {
namespace blas1 {
namespace {

using Tile = TileShape<256, 2>;

template <class T, bool kHasY>
struct Operands {
  using Sum = SumOf<T>;

  const T* x;
  const T* y;
  T* out;
  Factor a;

  __device__ __forceinline__ Sum factor() const {
    if (a.address == nullptr) return static_cast<Sum>(a.value);
    return with_element_type(a.dtype, [&]<class Stored>(Stored) {
      return static_cast<Sum>(static_cast<SumOf<Stored>>(*static_cast<const Stored*>(a.address)));
    });
  }

  // Without a y nothing is added, not even 0, which would turn -0 into +0.
  template <int kWidth>
  static __device__ __forceinline__ Pack<T, kWidth> combine(Sum a, Pack<T, kWidth> x,
                                                            Pack<T, kWidth> y) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Sum value = x.values[i];
      x.values[i] = kHasY ? fma(a, value, static_cast<Sum>(y.values[i])) : a * value;
    }
    return x;
  }
};

// Packs follow the output's alignment. The grid's last block does the edges.
template <class T, bool kHasY, bool kInputsAligned>
__global__ __launch_bounds__(Tile::kThreads) void flat_axpy_kernel(Operands<T, kHasY> operands,
                                                                   PackedRange range,
                                                                   int prefetching_blocks) {
  let_next_kernel_start();
  if (blockIdx.x < prefetching_blocks) {
    Tile::prefetch(operands.x, range, blockIdx.x);
    if (kHasY) Tile::prefetch(operands.y, range, blockIdx.x);
  }
  wait_for_previous_kernel();

  if (blockIdx.x == gridDim.x - 1) {
    if (threadIdx.x >= range.edge_elements()) return;
    const std::int64_t at = range.edge_element(threadIdx.x);
    const auto x = load_pack<T, 1>(operands.x + at);
    const auto y = kHasY ? load_pack<T, 1>(operands.y + at) : x;
    store_pack(operands.out + at, operands.combine(operands.factor(), x, y));
    return;
  }

  const auto element = [&](int i) {
    return range.origin + Tile::pack(blockIdx.x, i) * kPackWidth<T>;
  };
  const auto load = [](const T* address) {
    return kInputsAligned ? load_pack(address) : load_misaligned_pack(address);
  };
  Pack<T> x[Tile::kThreadPacks]{};
  Pack<T> y[Tile::kThreadPacks]{};
#pragma unroll
  for (int i = 0; i < Tile::kThreadPacks; ++i) {
    if (!range.holds_pack_at(element(i))) continue;
    x[i] = load(operands.x + element(i));
    if (kHasY) y[i] = load(operands.y + element(i));
  }
  const auto a = operands.factor();
#pragma unroll
  for (int i = 0; i < Tile::kThreadPacks; ++i) {
    if (!range.holds_pack_at(element(i))) continue;
    store_pack(operands.out + element(i), operands.combine(a, x[i], y[i]));
  }
}

using StridedTile = TileShape<256, 4>;

// The loop counts in packs of kWidth elements.
template <class T, bool kHasY, int kWidth>
__global__ __launch_bounds__(StridedTile::kThreads) void strided_axpy_kernel(
    Operands<T, kHasY> operands, const __grid_constant__ ElementLoop loop) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  Pack<T, kWidth> x[StridedTile::kThreadPacks]{};
  Pack<T, kWidth> y[StridedTile::kThreadPacks]{};
  ElementOffsets at[StridedTile::kThreadPacks];
  const auto is_inside = [&](int i) { return StridedTile::pack(blockIdx.x, i) < loop.count; };
#pragma unroll
  for (int i = 0; i < StridedTile::kThreadPacks; ++i) {
    at[i] = loop.offsets(StridedTile::pack(blockIdx.x, i));
  }
#pragma unroll
  for (int i = 0; i < StridedTile::kThreadPacks; ++i) {
    if (!is_inside(i)) continue;
    x[i] = load_pack<T, kWidth>(operands.x + at[i].x * kWidth);
    if (kHasY) y[i] = load_pack<T, kWidth>(operands.y + at[i].y * kWidth);
  }
  const auto a = operands.factor();
#pragma unroll
  for (int i = 0; i < StridedTile::kThreadPacks; ++i) {
    if (is_inside(i))
      store_pack(operands.out + at[i].out * kWidth, operands.combine(a, x[i], y[i]));
  }
}

template <class T, bool kHasY>
void launch_flat(const Operands<T, kHasY>& operands, std::int64_t count, cudaStream_t stream) {
  // Counting from the start of a line makes each warp write whole lines.
  const int lead = reinterpret_cast<std::uintptr_t>(operands.out) % kLineBytes / sizeof(T);
  const auto range = PackedRange::of(count, kPackWidth<T>, lead);
  const bool aligned = is_aligned(operands.x - lead) && (!kHasY || is_aligned(operands.y - lead));
  const std::int64_t tiles = ceil_div(range.end - range.origin, Tile::kPacks * kPackWidth<T>);
  runtime::launch_early(
      aligned ? flat_axpy_kernel<T, kHasY, true> : flat_axpy_kernel<T, kHasY, false>, tiles + 1,
      Tile::kThreads, stream, operands, range, Tile::prefetching_blocks(1 + kHasY, stream));
}

template <class T, bool kHasY>
void launch(const Axpy& axpy, const ElementLoop& loop, cudaStream_t stream) {
  const Operands<T, kHasY> operands{static_cast<const T*>(axpy.x), static_cast<const T*>(axpy.y),
                                    static_cast<T*>(axpy.out), axpy.a};
  const auto launch_strided = [&](auto kernel, const ElementLoop& steps) {
    runtime::launch_early(kernel, ceil_div(steps.count, StridedTile::kPacks), StridedTile::kThreads,
                          stream, operands, steps);
  };
  if (loop.is_flat()) {
    launch_flat(operands, loop.count, stream);
  } else if (loop.divides_into_packs(kPackWidth<T>) && is_aligned(axpy.x) && is_aligned(axpy.y) &&
             is_aligned(axpy.out)) {
    launch_strided(strided_axpy_kernel<T, kHasY, kPackWidth<T>>, loop.in_packs(kPackWidth<T>));
  } else {
    launch_strided(strided_axpy_kernel<T, kHasY, 1>, loop);
  }
}

}  // namespace
}  // namespace blas1

void launch_axpy(const Axpy& axpy, const ElementLoop& loop, cudaStream_t stream) {
  if (loop.count == 0) return;
  device::with_element_type(axpy.dtype, [&]<class T>(T) {
    (axpy.y != nullptr ? blas1::launch<T, true> : blas1::launch<T, false>)(axpy, loop, stream);
  });
}

}  // namespace torch_ops
