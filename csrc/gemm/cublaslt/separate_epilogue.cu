#include <algorithm>
#include <type_traits>

#include "torch_ops/device/activation.cuh"
#include "torch_ops/device/element_type.cuh"
#include "torch_ops/gemm.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsAtOnce = 8;

// One thread's elements of a matrix: a few rows of one column.
struct ColumnPart {
  std::int64_t first_row;
  std::int64_t column;
  int rows;

  // Calls visit(index, element). Nothing happens for a matrix that is not there.
  template <class Element, class Visit>
  __device__ __forceinline__ void for_each(Element* matrix, std::int64_t stride,
                                           Visit visit) const {
    if (matrix == nullptr) return;
    Element* element = matrix + first_row * stride + column;
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i, element += stride) {
      if (i < rows) visit(i, *element);
    }
  }
};

template <class Sum>
__device__ __forceinline__ void activate_all(Activation activation, Sum (&values)[kRowsAtOnce]) {
  const auto apply = [&](auto function) {
#pragma unroll
    for (Sum& value : values) value = function(value);
  };
  if constexpr (std::is_same_v<Sum, float>) {
    device::with_activation(activation, apply);
  } else {
    apply([&](Sum value) { return activate(activation, value); });
  }
}

template <class Sum, class Bias, class Out>
__global__ __launch_bounds__(kThreads) void separate_epilogue_kernel(LinearProblem problem,
                                                                     LinearPointers pointers,
                                                                     const Sum* sums,
                                                                     const Sum* factors,
                                                                     std::int64_t sums_stride) {
  const std::int64_t column = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (column >= problem.n) return;
  const Sum bias = pointers.bias ? Sum(static_cast<const Bias*>(pointers.bias)[column]) : Sum(0);
  for (std::int64_t first = (blockIdx.y * blockDim.y + threadIdx.y) * kRowsAtOnce;
       first < problem.m; first += gridDim.y * blockDim.y * kRowsAtOnce) {
    const ColumnPart part{first, column,
                          static_cast<int>(min(problem.m - first, std::int64_t{kRowsAtOnce}))};
    Sum values[kRowsAtOnce] = {};
    Sum scales[kRowsAtOnce] = {};
    Out addends[kRowsAtOnce] = {};
    part.for_each(sums, sums_stride, [&](int i, Sum sum) { values[i] = sum; });
    part.for_each(factors, sums_stride, [&](int i, Sum factor) { scales[i] = factor; });
    part.for_each(static_cast<const Out*>(pointers.residual), problem.residual.stride,
                  [&](int i, Out addend) { addends[i] = addend; });
#pragma unroll
    for (Sum& value : values) value += bias;
    activate_all(problem.activation, values);
    part.for_each(static_cast<Out*>(pointers.out), problem.out.stride, [&](int i, Out& out) {
      out = Out(values[i] * (factors ? scales[i] : Sum(1)) + Sum(addends[i]));
    });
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
