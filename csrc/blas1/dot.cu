// x . y in two steps: each block sums a run of tiles, and then one block sums those sums.
//
// Finishing in the last block to arrive would take a counter, which somebody has to zero or keep.
// The second kernel is launched early instead, and is already waiting when the first one ends.
#include "blas1/prefetch.cuh"
#include "torch_ops/blas1.h"
#include "torch_ops/device/element_type.cuh"
#include "torch_ops/device/reduction.cuh"
#include "torch_ops/runtime/launch.h"

namespace torch_ops {
namespace blas1 {
namespace {

using namespace device;

constexpr int kThreads = 256;
constexpr int kMaxBlocks = 4096;
static_assert(kMaxBlocks * sizeof(double) <= kMaxDotWorkspaceBytes);

// Who adds what. Neither the addresses nor the GPU have a say, so they cannot change the bits.
struct Partition {
  PackedRange range;
  std::int64_t block_tiles;
  int blocks;

  explicit Partition(const Dot& dot)
      : range(PackedRange::of(dot.count, kPackBytes / size_bytes(dot.dtype))) {
    const std::int64_t bytes = std::max<std::int64_t>(range.end * size_bytes(dot.dtype), 1);
    const std::int64_t tiles = ceil_div(bytes, kThreads * kPackBytes);
    block_tiles = ceil_div(tiles, kMaxBlocks);
    blocks = ceil_div(tiles, block_tiles);
  }
};

enum class Access { kAligned, kMisaligned, kStrided };

template <Access kAccess, class T>
__device__ __forceinline__ Pack<T> load(const T* data, std::int64_t stride, std::int64_t element) {
  if constexpr (kAccess == Access::kAligned) return load_pack(data + element);
  if constexpr (kAccess == Access::kMisaligned) return load_misaligned_pack(data + element);
  return gather_pack(data + element * stride, stride);
}

template <class T>
__device__ __forceinline__ void store_result(const Dot& dot, SumOf<T> sum) {
  if (dot.out_dtype == dot.dtype) {
    *static_cast<T*>(dot.out) = sum;
  } else {
    *static_cast<SumOf<T>*>(dot.out) = sum;
  }
}

template <class T, Access kAccess>
__global__ __launch_bounds__(kThreads) void partial_dot_kernel(Dot dot, Partition partition,
                                                               SumOf<T>* partials,
                                                               Prefetchers<kThreads> prefetchers) {
  using Sum = SumOf<T>;
  const T* x = static_cast<const T*>(dot.x);
  const T* y = static_cast<const T*>(dot.y);
  const PackedRange& range = partition.range;
  const std::int64_t first_tile = blockIdx.x * partition.block_tiles;

  let_next_kernel_start();
  if (kAccess != Access::kStrided) {
    prefetchers.prefetch(x, range, first_tile);
    prefetchers.prefetch(y, range, first_tile);
  }
  wait_for_previous_kernel();

  // Loaded first and used last, so that their latency hides behind the body's.
  T x_edge{};
  T y_edge{};
  if (blockIdx.x == 0 && threadIdx.x < range.edge_elements()) {
    x_edge = x[range.edge_element(threadIdx.x) * dot.x_stride];
    y_edge = y[range.edge_element(threadIdx.x) * dot.y_stride];
  }

  Sum sum = 0;
#pragma unroll 1
  for (std::int64_t tile = first_tile; tile < first_tile + partition.block_tiles; ++tile) {
    const std::int64_t first = (tile * kThreads + threadIdx.x) * kPackWidth<T>;
    if (!range.holds_pack_at(first)) continue;
    const Pack<T> xs = load<kAccess>(x, dot.x_stride, first);
    const Pack<T> ys = load<kAccess>(y, dot.y_stride, first);
    Sum of_pack = 0;  // A sum of short sums loses less than one long one.
#pragma unroll
    for (int i = 0; i < kPackWidth<T>; ++i)
      of_pack = fma(Sum(xs.values[i]), Sum(ys.values[i]), of_pack);
    sum += of_pack;
  }

  sum = block_sum<kThreads>(fma(Sum(x_edge), Sum(y_edge), sum));
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    store_result<T>(dot, sum);
  } else {
    partials[blockIdx.x] = sum;
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void finish_dot_kernel(Dot dot, const SumOf<T>* partials,
                                                              int count) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  SumOf<T> sum = 0;
#pragma unroll
  for (int first = 0; first < kMaxBlocks; first += kThreads) {
    sum += first + threadIdx.x < count ? partials[first + threadIdx.x] : 0;
  }
  sum = block_sum<kThreads>(sum);
  if (threadIdx.x == 0) store_result<T>(dot, sum);
}

template <class T>
void launch(const Dot& dot, SumOf<T>* partials, cudaStream_t stream) {
  auto kernel = partial_dot_kernel<T, Access::kStrided>;
  if (dot.x_stride == 1 && dot.y_stride == 1) {
    kernel = is_pack_aligned(dot.x) && is_pack_aligned(dot.y)
                 ? partial_dot_kernel<T, Access::kAligned>
                 : partial_dot_kernel<T, Access::kMisaligned>;
  }
  const Partition partition(dot);
  runtime::launch_early(kernel, {partition.blocks, kThreads}, stream, dot, partition, partials,
                        {partition.blocks, 2, stream});
  if (partition.blocks == 1) return;
  runtime::launch_early(finish_dot_kernel<T>, {1, kThreads}, stream, dot, partials,
                        partition.blocks);
}

}  // namespace
}  // namespace blas1

std::size_t dot_workspace_bytes(const Dot& dot) {
  const int blocks = blas1::Partition(dot).blocks;
  return blocks == 1 ? 0 : blocks * size_bytes(accumulator_dtype(dot.dtype));
}

void launch_dot(const Dot& dot, void* workspace, cudaStream_t stream) {
  device::with_element_type(dot.dtype, [&]<class T>(T) {
    blas1::launch<T>(dot, static_cast<device::SumOf<T>*>(workspace), stream);
  });
}

}  // namespace torch_ops
