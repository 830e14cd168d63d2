#include "gemm/sm90/compiled_kernels.h"

#include <array>
#include <utility>

#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/launch.h"

namespace torch_ops::sm90 {
namespace {

constexpr int kBuiltRows = TORCH_OPS_SM90_KERNELS;
static_assert(kBuiltRows == 0 || kBuiltRows == kKernels.size());

template <int... kRow>
constexpr auto list_kernels(std::integer_sequence<int, kRow...> /*rows*/) {
  return std::array<CompiledKernel (*)(DType, WeightEncoding), sizeof...(kRow)>{
      &compiled_kernel<kRow>...};
}

constexpr auto kCompiled = list_kernels(std::make_integer_sequence<int, kBuiltRows>{});

}  // namespace

CompiledKernel load_kernel(int row, const LinearProblem& problem) {
  const runtime::SetUpDuringCapture set_up;
  const CompiledKernel kernel = kCompiled.at(row)(problem.dtype, problem.weight_format.encoding);
  runtime::allow_all_shared_memory_untyped(kernel.function);
  return kernel;
}

}  // namespace torch_ops::sm90
