// Compiled once for each row of kKernels, so that the rows build in parallel.
#include "gemm/sm90/all_parts.cuh"  // The build lists weights/, schedulers/ and epilogues/ there.
#include "gemm/sm90/compiled_kernels.h"
#include "gemm/sm90/kernel.cuh"
#include "torch_ops/core/error.h"

namespace torch_ops::sm90 {

template <class... Parts>
void launch_kernel(Launch& launch) {
  auto params = KernelParams<Parts...>::of(launch);
  launch.run(reinterpret_cast<const void*>(&linear_kernel<Parts...>), &params);
}

template <class Element, int kRow>
CompiledKernel assemble() {
  using RowConfig = Config<Element, kRow>;
  using Scheduler = typename SchedulerOf<kKernels[kRow].scheduler>::Type;
  using WeightPath =
      typename WeightPathOf<kKernels[kRow].weights>::template Type<RowConfig, Scheduler>;
  using Epilogue =
      typename EpilogueOf<kKernels[kRow].epilogue>::template Type<RowConfig, Scheduler>;
  return {reinterpret_cast<const void*>(&linear_kernel<RowConfig, WeightPath, Scheduler, Epilogue>),
          &launch_kernel<RowConfig, WeightPath, Scheduler, Epilogue>};
}

template <int kRow>
CompiledKernel compiled_kernel(DType dtype) {
  if (dtype == DType::kFloat16) return assemble<__half, kRow>();
  if (dtype == DType::kBFloat16) return assemble<__nv_bfloat16, kRow>();
  throw Error("the Hopper kernel is not compiled for this dtype");
}

template CompiledKernel compiled_kernel<TORCH_OPS_SM90_ROW>(DType);

}  // namespace torch_ops::sm90
