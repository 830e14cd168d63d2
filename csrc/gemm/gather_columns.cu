// A block stages a row in shared memory, and each thread picks 16 bytes of the result from there.
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/pack.cuh"
#include "torch_ops/gemm.h"
#include "torch_ops/runtime/handover.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops {
namespace {

using namespace device;

constexpr int kThreads = 512;
constexpr int kWidth = kPackWidth<std::uint16_t>;

__global__ __launch_bounds__(kThreads) void gather_columns_kernel(const ColumnGather gather,
                                                                  int blocks_per_row) {
  extern __shared__ uint4 staged[];
  const int packs = gather.columns / kWidth;
  const std::int64_t row_start = std::int64_t{blockIdx.x / blocks_per_row} * packs;
  const int own = blockIdx.x % blocks_per_row * kThreads + threadIdx.x;
  const auto* order = reinterpret_cast<const uint4*>(gather.order) + 2 * min(own, packs - 1);

  let_next_kernel_start();
  prefetch_to_l2(order);
  wait_for_previous_kernel();

  const uint4 low = order[0];
  const uint4 high = order[1];
#pragma unroll 4
  for (int pack = threadIdx.x; pack < packs; pack += kThreads) {
    staged[pack] = static_cast<const uint4*>(gather.x)[row_start + pack];
  }
  __syncthreads();
  if (own >= packs) return;
  const auto pair = [&](unsigned first, unsigned second) -> unsigned {
    const auto* row = reinterpret_cast<const std::uint16_t*>(staged);
    const unsigned last = gather.columns - 1;
    return __byte_perm(row[min(first, last)], row[min(second, last)], 0x5410);
  };
  static_cast<uint4*>(gather.out)[row_start + own] = {pair(low.x, low.y), pair(low.z, low.w),
                                                      pair(high.x, high.y), pair(high.z, high.w)};
}

}  // namespace

void launch_column_gather(const ColumnGather& gather, cudaStream_t stream) {
  require(ColumnGather::takes(gather.columns), "cannot gather rows of ", gather.columns);
  if (gather.rows == 0) return;
  const int blocks_per_row = ceil_div(gather.columns, kThreads * kWidth);
  const std::int64_t blocks = gather.rows * blocks_per_row;
  runtime::allow_all_shared_memory(gather_columns_kernel);
  runtime::launch_early(gather_columns_kernel,
                        {.blocks = blocks,
                         .threads = dim3(kThreads),
                         .shared_bytes = gather.columns * sizeof(std::uint16_t),
                         .shared_percent = runtime::kSharedPercentForOverlap},
                        stream, gather, blocks_per_row);
  if (blocks <= 256) {
    runtime::leave_handover(stream, {.frees_sms_unevenly = true, .idle_dram_us = 2.5});
  }
}

}  // namespace torch_ops
