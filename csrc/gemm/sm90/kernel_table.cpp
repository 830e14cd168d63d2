#include "gemm/sm90/kernel_table.h"

#include <array>
#include <utility>

#include "gemm/sm90/params.h"
#include "torch_ops/core/sm90_config.h"
#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/cuda_check.h"

namespace torch_ops::sm90 {
namespace {

constexpr int kBuiltConfigs = TORCH_OPS_SM90_CONFIGS;
static_assert(kBuiltConfigs == 0 || kBuiltConfigs == kKernelConfigs.size());

template <int... kConfig>
constexpr auto list_kernels(std::integer_sequence<int, kConfig...> /*rows*/) {
  return std::array<const void* (*)(DType, bool), sizeof...(kConfig)>{&kernel_for<kConfig>...};
}

constexpr auto kKernels = list_kernels(std::make_integer_sequence<int, kBuiltConfigs>{});

}  // namespace

bool kernels_built() { return kBuiltConfigs > 0; }

const void* load_kernel(int config, DType dtype, bool has_siblings) {
  const runtime::SetUpDuringCapture set_up;
  const void* kernel = kKernels.at(config)(dtype, has_siblings);
  runtime::check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kFullSmSharedBytes),
      "load the Hopper kernel");
  return kernel;
}

}  // namespace torch_ops::sm90
