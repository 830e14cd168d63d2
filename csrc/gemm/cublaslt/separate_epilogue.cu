#include <algorithm>

#include "torch_ops/device/element_type.cuh"
#include "torch_ops/gemm.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsAtOnce = 8;

template <class Sum, class Bias, class Out>
__global__ __launch_bounds__(kThreads) void separate_epilogue_kernel(LinearProblem problem,
                                                                     LinearPointers pointers,
                                                                     const Sum* sums,
                                                                     const Sum* factors,
                                                                     std::int64_t sums_stride) {
  const std::int64_t column = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (column >= problem.n) return;
  const Sum bias = pointers.bias ? Sum(static_cast<const Bias*>(pointers.bias)[column]) : Sum(0);
  const Out* residual = static_cast<const Out*>(pointers.residual);
  for (std::int64_t first = (blockIdx.y * blockDim.y + threadIdx.y) * kRowsAtOnce;
       first < problem.m; first += gridDim.y * blockDim.y * kRowsAtOnce) {
    Sum values[kRowsAtOnce];
    Sum scales[kRowsAtOnce];
    Sum addends[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const std::int64_t row = first + i;
      const bool inside = row < problem.m;
      values[i] = (inside && sums ? sums[row * sums_stride + column] : Sum(0)) + bias;
      scales[i] = inside && factors ? factors[row * sums_stride + column] : Sum(1);
      addends[i] =
          inside && residual ? Sum(residual[row * problem.residual.stride + column]) : Sum(0);
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if (first + i >= problem.m) break;
      static_cast<Out*>(pointers.out)[(first + i) * problem.out.stride + column] =
          Out(activate(problem.activation, values[i]) * scales[i] + addends[i]);
    }
  }
}

}  // namespace

void launch_separate_epilogue(const LinearProblem& problem, const LinearPointers& pointers,
                              const void* sums, const void* factors, std::int64_t sums_stride,
                              cudaStream_t stream) {
  const int across = std::min<std::int64_t>(round_up(problem.n, 32), kThreads);
  const int down = kThreads / across;
  const dim3 grid(ceil_div(problem.n, across),
                  std::min<std::int64_t>(ceil_div(problem.m, down * kRowsAtOnce), 65535));
  device::with_element_type(problem.dtype, [&]<class Element>(Element) {
    using Sum = device::SumOf<Element>;
    const auto kernel = problem.out_dtype == problem.dtype
                            ? separate_epilogue_kernel<Sum, Element, Element>
                            : separate_epilogue_kernel<Sum, Element, Sum>;
    kernel<<<grid, dim3(across, down), 0, stream>>>(problem, pointers,
                                                    static_cast<const Sum*>(sums),
                                                    static_cast<const Sum*>(factors), sums_stride);
  });
  runtime::check(cudaGetLastError(), "launch the epilogue kernel");
}

}  // namespace torch_ops
