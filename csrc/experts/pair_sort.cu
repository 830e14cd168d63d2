// A block for each expert. It reads all pairs twice: to count those of earlier experts and its own,
// and to place its own. So blocks need nothing from each other, and the order is always the same.
#include <cub/block/block_scan.cuh>

#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/index_vector.cuh"
#include "torch_ops/experts.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops {
namespace {

// Calls visit(pair, its expert or -1) for this thread's pairs, with many loads in flight.
template <int kThreads, class Visit>
__device__ __forceinline__ void for_each_pair(const PairSort& sort, Visit visit) {
  constexpr int kBatch = 8;
  for (int first = static_cast<int>(threadIdx.x); first < sort.pairs; first += kBatch * kThreads) {
    std::int64_t experts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = first + i * kThreads;
      experts[i] = pair < sort.pairs ? device::load_index(sort.pair_experts, pair) : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = first + i * kThreads;
      if (pair < sort.pairs) visit(pair, device::valid_group(experts[i], sort.experts));
    }
  }
}

template <int kThreads>
__global__ __launch_bounds__(kThreads) void pair_sort_kernel(
    const __grid_constant__ PairSort sort) {
  // Both counts in one word: the earlier experts' pairs in the high half.
  using Scan = cub::BlockScan<std::uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  const int own_expert = static_cast<int>(blockIdx.x);
  device::let_next_kernel_start();
  device::wait_for_previous_kernel();

  std::uint32_t earlier = 0;
  std::uint32_t own = 0;
  int last_own_pair = 0;
  for_each_pair<kThreads>(sort, [&](int pair, int expert) {
    earlier += 0 <= expert && expert < own_expert ? 1 : 0;
    if (expert == own_expert) {
      ++own;
      last_own_pair = pair;
    }
    if (expert < 0 && own_expert == 0) sort.pair_rows[pair] = -1;
  });
  std::uint64_t before = 0;
  std::uint64_t total = 0;
  Scan(scan_storage).ExclusiveSum(std::uint64_t{earlier} << 32 | own, before, total);
  const auto row_after = [&](std::uint64_t counts) {
    return static_cast<int>((total >> 32) + static_cast<std::uint32_t>(counts));
  };
  if (threadIdx.x == 0) sort.offsets[own_expert] = row_after(total);

  int row = row_after(before);
  const auto place = [&](int pair, int expert) {
    if (expert != own_expert) return;
    sort.row_tokens[row] = pair / sort.pairs_per_token;
    sort.pair_rows[pair] = row++;
  };
  if (own == 1) place(last_own_pair, own_expert);
  if (own > 1) for_each_pair<kThreads>(sort, place);
}

}  // namespace

void launch_pair_sort(const PairSort& sort, cudaStream_t stream) {
  const bool is_short = sort.pairs <= 1024;
  runtime::launch_early(is_short ? pair_sort_kernel<128> : pair_sort_kernel<1024>,
                        {.blocks = sort.experts,
                         .threads = dim3(is_short ? 128 : 1024),
                         .shared_percent = runtime::kSharedPercentForOverlap},
                        stream, sort);
}

}  // namespace torch_ops
