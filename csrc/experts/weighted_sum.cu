// A thread sums 16 bytes of one token's rows, in the order of its pairs.
#include "torch_ops/core/error.h"
#include "torch_ops/device/element_type.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/pack.cuh"
#include "torch_ops/experts.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops {
namespace {

using namespace device;

constexpr int kThreads = 128;
constexpr int kPairsAtOnce = 8;

template <class Element>
__global__ __launch_bounds__(kThreads,
                             4) void weighted_sum_kernel(const __grid_constant__ WeightedSum sum,
                                                         unsigned blocks_per_token) {
  constexpr int kWidth = kPackWidth<Element>;
  const std::int64_t token = blockIdx.x / blocks_per_token;
  const std::int64_t column =
      std::int64_t{blockIdx.x % blocks_per_token * kThreads + threadIdx.x} * kWidth;
  let_next_kernel_start();
  if (column >= sum.columns) return;

  float totals[kWidth] = {};
  Pack<Element> residual{};
  for (int first = 0; first < sum.pairs_per_token; first += kPairsAtOnce) {
    int rows[kPairsAtOnce];
    float weights[kPairsAtOnce];
#pragma unroll
    for (int i = 0; i < kPairsAtOnce; ++i) {
      const std::int64_t pair =
          token * sum.pairs_per_token + min(first + i, sum.pairs_per_token - 1);
      rows[i] = first + i < sum.pairs_per_token ? __ldcg(sum.pair_rows + pair) : -1;
      weights[i] =
          sum.has_float32_weights
              ? __ldcg(static_cast<const float*>(sum.weights) + pair)
              : static_cast<float>(__ldcg(static_cast<const Element*>(sum.weights) + pair));
    }
    wait_for_previous_kernel();
    if (first == 0 && sum.residual != nullptr) {
      residual =
          load_pack(static_cast<const Element*>(sum.residual) + token * sum.columns + column);
    }
    Pack<Element> packs[kPairsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kPairsAtOnce; ++i) {
      const Element* row = static_cast<const Element*>(sum.rows) + rows[i] * sum.columns;
      if (rows[i] >= 0) packs[i] = load_pack(row + column);
    }
#pragma unroll
    for (int i = 0; i < kPairsAtOnce; ++i) {
      if (rows[i] < 0) continue;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        totals[j] = fmaf(weights[i], static_cast<float>(packs[i].values[j]), totals[j]);
      }
    }
  }
  Pack<Element> result;
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    result.values[j] = Element(totals[j] + static_cast<float>(residual.values[j]));
  }
  store_pack(static_cast<Element*>(sum.out) + token * sum.columns + column, result);
}

}  // namespace

void launch_weighted_sum(const WeightedSum& sum, cudaStream_t stream) {
  require(size_bytes(sum.dtype) == 2 && sum.pairs_per_token > 0,
          "the weighted sum takes 16-bit rows, at least one for each token");
  const std::int64_t blocks_per_token = ceil_div(sum.columns, kThreads * kPackWidth<__half>);
  const std::int64_t blocks = sum.tokens * blocks_per_token;
  if (blocks == 0) return;
  // A long run gains more from its L1 than from overlapping its neighbours.
  const bool is_short = blocks <= 256;
  runtime::launch_early(sum.dtype == DType::kFloat16 ? weighted_sum_kernel<__half>
                                                     : weighted_sum_kernel<__nv_bfloat16>,
                        {.blocks = blocks,
                         .threads = dim3(kThreads),
                         .shared_percent = is_short ? runtime::kSharedPercentForOverlap
                                                    : runtime::kDefaultSharedPercent},
                        stream, sum, static_cast<unsigned>(blocks_per_token));
}

}  // namespace torch_ops
