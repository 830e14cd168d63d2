// Finds the popular columns: each place of their table goes to the column that a sample of the
// entries reads most among those that hash to it. The choice steers only where x is read from, so
// it cannot change a result.
#include <cuda/atomic>

#include "torch_ops/core/error.h"
#include "torch_ops/runtime/cuda_check.h"
#include "torch_ops/sparse.h"

namespace torch_ops::sparse {
namespace {

constexpr int kThreads = 256;
constexpr int kSamples = 1 << 21;
constexpr int kThreadEntries = 16;

struct Ballot {
  std::uint64_t winners[kMaxPopularColumns];  // votes << 32 | column
  std::uint32_t votes[kSamples];              // By a hash, so rare columns share a counter.

  __device__ std::uint32_t& votes_for(std::uint32_t column) {
    return votes[popular_place(column ^ column >> 11, kSamples)];
  }
};
static_assert(sizeof(Ballot) <= kPopularityWorkspaceBytes);

using Atomic = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_device>;

// The table and an SpMV block's products together fit 164 KiB, which leaves L1 what it needs.
constexpr int places_for(int value_bytes) {
  if (value_bytes > 8) return 0;
  return value_bytes == 8 ? 11 << 10 : kMaxPopularColumns;
}

// A warp takes neighbouring entries, and the warps are spread evenly.
__device__ std::uint32_t sampled_column(const Pattern& pattern) {
  const std::int64_t sample = blockIdx.x * kThreads + threadIdx.x;
  return pattern.column(sample / 32 * (pattern.shape.entries / (kSamples / 32)) + sample % 32);
}

__global__ __launch_bounds__(kThreads) void vote_kernel(Pattern pattern, Ballot* ballot) {
  atomicAdd(&ballot->votes_for(sampled_column(pattern)), 1U);
}

__global__ __launch_bounds__(kThreads) void elect_kernel(Pattern pattern, Ballot* ballot,
                                                         int places) {
  const std::uint32_t column = sampled_column(pattern);
  const std::uint64_t candidate = std::uint64_t{ballot->votes_for(column)} << 32 | column;
  const Atomic winner(ballot->winners[popular_place(column, places)]);
  if (winner.load(cuda::memory_order_relaxed) < candidate) {
    winner.fetch_max(candidate, cuda::memory_order_relaxed);
  }
}

__global__ __launch_bounds__(kThreads) void list_kernel(Pattern pattern, const Ballot* ballot,
                                                        int places, Findings* findings) {
  const int place = blockIdx.x * kThreads + threadIdx.x;
  if (place < places) pattern.popular_columns[place] = ballot->winners[place];
  if (place == 0) findings->popular_places = places;
}

__global__ __launch_bounds__(kThreads) void mark_kernel(Pattern pattern, int places,
                                                        Findings* findings) {
  const std::int64_t first = std::int64_t{blockIdx.x} * kThreads * kThreadEntries + threadIdx.x;
  std::int32_t columns[kThreadEntries];
#pragma unroll
  for (int i = 0; i < kThreadEntries; ++i) {
    const std::int64_t entry = first + i * kThreads;
    columns[i] = entry < pattern.shape.entries ? pattern.column(entry) : -1;
  }
  bool is_popular[kThreadEntries];
#pragma unroll
  for (int i = 0; i < kThreadEntries; ++i) {
    is_popular[i] = pattern.popular_columns[popular_place(columns[i], places)] == columns[i];
  }
  int marked = 0;
#pragma unroll
  for (int i = 0; i < kThreadEntries; ++i) {
    if (is_popular[i]) pattern.column_highs[first + i * kThreads] = columns[i] >> 16 | kPopularMark;
    marked += __syncthreads_count(is_popular[i]);
  }
  if (threadIdx.x == 0)
    Atomic(findings->popular_entries).fetch_add(marked, cuda::memory_order_relaxed);
}

}  // namespace

void launch_popularity_analysis(const Pattern& pattern, int value_bytes, Findings* findings,
                                void* workspace, cudaStream_t stream) {
  require(pattern.shape.may_have_popular_columns(), "a pattern of ", pattern.shape.entries,
          " entries has no room for popular columns");
  const int places = places_for(value_bytes);
  if (places == 0) return;
  auto* ballot = static_cast<Ballot*>(workspace);
  runtime::check(cudaMemsetAsync(ballot, 0, sizeof(Ballot), stream), "clear a workspace");
  vote_kernel<<<kSamples / kThreads, kThreads, 0, stream>>>(pattern, ballot);
  elect_kernel<<<kSamples / kThreads, kThreads, 0, stream>>>(pattern, ballot, places);
  list_kernel<<<ceil_div(places, kThreads), kThreads, 0, stream>>>(pattern, ballot, places,
                                                                   findings);
  mark_kernel<<<ceil_div(pattern.shape.entries, kThreads * kThreadEntries), kThreads, 0, stream>>>(
      pattern, places, findings);
  runtime::check(cudaGetLastError(), "launch the search for popular columns");
}

}  // namespace torch_ops::sparse
