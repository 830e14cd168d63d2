// A block for each token, and a thread for each expert, which counts those that beat it.
#include <cmath>

#include "torch_ops/core/error.h"
#include "torch_ops/device/element_type.cuh"
#include "torch_ops/device/execution.cuh"
#include "torch_ops/device/reduction.cuh"
#include "torch_ops/experts.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops {
namespace {

template <class Element>
__global__ __launch_bounds__(TopExperts::kMostExperts) void top_experts_kernel(
    const __grid_constant__ TopExperts choice) {
  __shared__ __align__(16) float logits[TopExperts::kMostExperts];
  __shared__ float ranked[TopExperts::kMostExperts];
  const int expert = static_cast<int>(threadIdx.x);
  const std::int64_t token = blockIdx.x;
  device::let_next_kernel_start();
  device::wait_for_previous_kernel();

  float logit = -INFINITY;
  if (expert < choice.experts) {
    logit = static_cast<const Element*>(choice.logits)[token * choice.experts + expert];
  }
  // A NaN comes first, as in torch.topk, and makes the weights NaN as infinity does.
  logits[expert] = logit = isnan(logit) ? INFINITY : logit;
  __syncthreads();
  int rank = 0;
  for (int first = 0; first < static_cast<int>(blockDim.x); first += 32) {
#pragma unroll
    for (int other = first; other < first + 32; ++other) {
      rank += logits[other] > logit || (logits[other] == logit && other < expert) ? 1 : 0;
    }
  }
  ranked[rank] = logit;
  __syncthreads();

  float sum = 0;
  const int terms = choice.normalizes ? choice.experts_per_token : choice.experts;
  for (int term = expert % 32; term < terms; term += 32) sum += expf(ranked[term] - ranked[0]);
  const float weight = expf(logit - ranked[0]) / device::warp_sum(sum);
  if (rank >= choice.experts_per_token) return;
  const std::int64_t pair = token * choice.experts_per_token + rank;
  choice.indices[pair] = expert;
  if (choice.has_float32_weights) {
    static_cast<float*>(choice.weights)[pair] = weight;
  } else {
    static_cast<Element*>(choice.weights)[pair] = Element(weight);
  }
}

}  // namespace

void launch_top_experts(const TopExperts& choice, cudaStream_t stream) {
  require(choice.experts_per_token <= choice.experts && choice.experts <= TopExperts::kMostExperts,
          "cannot choose ", choice.experts_per_token, " of ", choice.experts, " experts");
  if (choice.tokens == 0 || choice.experts_per_token == 0) return;
  device::with_element_type(choice.dtype, [&]<class Element>(Element /*type*/) {
    if constexpr (std::is_same_v<Element, double>) {
      fail("the routing kernel does not take float64");
    } else {
      runtime::launch_early(top_experts_kernel<Element>,
                            {.blocks = choice.tokens,
                             .threads = dim3(round_up(choice.experts, 32)),
                             .shared_percent = runtime::kSharedPercentForOverlap},
                            stream, choice);
    }
  });
}

}  // namespace torch_ops
