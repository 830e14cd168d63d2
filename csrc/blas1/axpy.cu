// out = a * x + y, at the speed of memory.
#include "blas1/prefetch.cuh"
#include "torch_ops/blas1.h"
#include "torch_ops/device/element_type.cuh"
#include "torch_ops/runtime/launch.h"

namespace torch_ops {
namespace blas1 {
namespace {

using namespace device;

// The fastest sizes where the gap between kernels shows, at 2^22 elements.
template <bool kHasY>
constexpr int kFlatThreads = kHasY ? 512 : 128;
constexpr int kStridedThreads = 256;
constexpr int kStridedSteps = 4;  // For each thread, since a step may be as small as two bytes.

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
__global__ __launch_bounds__(kFlatThreads<kHasY>) void flat_axpy_kernel(
    Operands<T, kHasY> operands, PackedRange range, Prefetchers<kFlatThreads<kHasY>> prefetchers) {
  let_next_kernel_start();
  prefetchers.prefetch(operands.x, range, blockIdx.x);
  if (kHasY) prefetchers.prefetch(operands.y, range, blockIdx.x);
  wait_for_previous_kernel();

  const auto update = [&](std::int64_t element, auto load) {
    const auto x = load(operands.x + element);
    const auto y = kHasY ? load(operands.y + element) : x;
    store_pack(operands.out + element, operands.combine(operands.factor(), x, y));
  };
  const std::int64_t pack = std::int64_t{blockIdx.x} * kFlatThreads<kHasY> + threadIdx.x;
  if (const std::int64_t first = range.origin + pack * kPackWidth<T>; range.holds_pack_at(first)) {
    update(first,
           [](const T* at) { return kInputsAligned ? load_pack(at) : load_misaligned_pack(at); });
  } else if (blockIdx.x == gridDim.x - 1 && threadIdx.x < range.edge_elements()) {
    update(range.edge_element(threadIdx.x), [](const T* at) { return load_pack<T, 1>(at); });
  }
}

template <class T, int kWidth>
__device__ __forceinline__ Pack<T, kWidth> load_run(const T* input, std::int64_t offset,
                                                    bool repeats) {
  if (!repeats) return load_pack<T, kWidth>(input + offset * kWidth);
  Pack<T, kWidth> run;
#pragma unroll
  for (T& value : run.values) value = input[offset];
  return run;
}

// The loop counts in packs of kWidth elements.
template <class T, bool kHasY, int kWidth>
__global__ __launch_bounds__(kStridedThreads) void strided_axpy_kernel(
    Operands<T, kHasY> operands, const __grid_constant__ ElementLoop loop) {
  let_next_kernel_start();
  const auto index = [](int step) {
    return (std::int64_t{blockIdx.x} * kStridedSteps + step) * kStridedThreads + threadIdx.x;
  };
  ElementOffsets at[kStridedSteps];
#pragma unroll
  for (int i = 0; i < kStridedSteps; ++i) at[i] = loop.offsets(index(i));
  wait_for_previous_kernel();

  Pack<T, kWidth> x[kStridedSteps]{};
  Pack<T, kWidth> y[kStridedSteps]{};
#pragma unroll
  for (int i = 0; i < kStridedSteps; ++i) {
    if (index(i) >= loop.count) continue;
    const ElementOffsets step = loop.dims[0].stride;
    x[i] = load_run<T, kWidth>(operands.x, at[i].x, kWidth > 1 && step.x == 0);
    if (kHasY) y[i] = load_run<T, kWidth>(operands.y, at[i].y, kWidth > 1 && step.y == 0);
  }
  const auto a = operands.factor();
#pragma unroll
  for (int i = 0; i < kStridedSteps; ++i) {
    if (index(i) >= loop.count) continue;
    store_pack(operands.out + at[i].out * kWidth, operands.combine(a, x[i], y[i]));
  }
}

template <class T, bool kHasY>
void launch_flat(const Operands<T, kHasY>& operands, std::int64_t count, cudaStream_t stream) {
  constexpr int kThreads = kFlatThreads<kHasY>;
  // Counting from the start of a line makes each warp write whole lines.
  const int lead = reinterpret_cast<std::uintptr_t>(operands.out) % kLineBytes / sizeof(T);
  const auto range = PackedRange::of(count, kPackWidth<T>, lead);
  const bool aligned =
      is_pack_aligned(operands.x - lead) && (!kHasY || is_pack_aligned(operands.y - lead));
  const std::int64_t blocks = ceil_div(range.end - range.origin, kThreads * kPackWidth<T>) + 1;
  runtime::launch_early(
      aligned ? flat_axpy_kernel<T, kHasY, true> : flat_axpy_kernel<T, kHasY, false>,
      {blocks, kThreads}, stream, operands, range, {blocks, 1 + kHasY, stream});
}

template <class T, bool kHasY>
void launch(const Axpy& axpy, const ElementLoop& loop, cudaStream_t stream) {
  const Operands<T, kHasY> operands{static_cast<const T*>(axpy.x), static_cast<const T*>(axpy.y),
                                    static_cast<T*>(axpy.out), axpy.a};
  const auto launch_strided = [&](auto kernel, const ElementLoop& steps) {
    runtime::launch_early(kernel,
                          {ceil_div(steps.count, kStridedThreads * kStridedSteps), kStridedThreads},
                          stream, operands, steps);
  };
  if (loop.is_flat()) {
    launch_flat(operands, loop.count, stream);
  } else if (loop.divides_into_packs_or_repeats(kPackWidth<T>) && is_pack_aligned(axpy.x) &&
             is_pack_aligned(axpy.y) && is_pack_aligned(axpy.out)) {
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
