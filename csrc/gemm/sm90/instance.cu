// Compiled once for each row of kKernels, so that the rows build in parallel.
#include "gemm/sm90/all_parts.cuh"  // The build lists weights/, schedulers/ and epilogues/ there.
#include "gemm/sm90/compiled_kernels.h"
#include "gemm/sm90/grouped_kernel.cuh"
#include "gemm/sm90/kernel.cuh"
#include "torch_ops/core/error.h"

namespace torch_ops::sm90 {

template <class Params, auto kKernel>
void launch_kernel(Launch& launch) {
  auto params = Params::of(launch);
  launch.run(reinterpret_cast<const void*>(kKernel), &params);
}

template <class RowConfig, class... Parts>
CompiledKernel kernel_of() {
  if constexpr (RowConfig::kIsGrouped) {
    return {
        reinterpret_cast<const void*>(&grouped_kernel<RowConfig, Parts...>),
        &launch_kernel<GroupedParams<RowConfig, Parts...>, &grouped_kernel<RowConfig, Parts...>>};
  } else {
    return {reinterpret_cast<const void*>(&linear_kernel<RowConfig, Parts...>),
            &launch_kernel<KernelParams<RowConfig, Parts...>, &linear_kernel<RowConfig, Parts...>>};
  }
}

template <class Element, int kRow, WeightEncoding kEncoding>
CompiledKernel assemble() {
  using RowConfig = Config<Element, kRow, kEncoding>;
  using Scheduler = typename SchedulerOf<kKernels[kRow].scheduler>::Type;
  using WeightPath =
      typename WeightPathOf<kKernels[kRow].weights>::template Type<RowConfig, Scheduler>;
  using Epilogue =
      typename EpilogueOf<kKernels[kRow].epilogue>::template Type<RowConfig, Scheduler>;
  return kernel_of<RowConfig, WeightPath, Scheduler, Epilogue>();
}

template <int kRow, WeightEncoding kEncoding>
CompiledKernel assemble(DType dtype) {
  if constexpr (WeightFormat{kEncoding}.decodes_to(DType::kFloat16)) {
    if (dtype == DType::kFloat16) return assemble<__half, kRow, kEncoding>();
  }
  if (dtype == DType::kBFloat16) return assemble<__nv_bfloat16, kRow, kEncoding>();
  throw Error("the Hopper kernel is not compiled for this dtype");
}

template <int kRow, std::size_t kIndex = 0>
CompiledKernel assemble_packed(DType dtype, WeightEncoding encoding) {
  if constexpr (kIndex < kPackedEncodings.size()) {
    return encoding == kPackedEncodings[kIndex]
               ? assemble<kRow, kPackedEncodings[kIndex]>(dtype)
               : assemble_packed<kRow, kIndex + 1>(dtype, encoding);
  }
  throw Error("the Hopper kernel is not compiled for this weight format");
}

template <int kRow>
CompiledKernel compiled_kernel(DType dtype, [[maybe_unused]] WeightEncoding encoding) {
  if constexpr (kKernels[kRow].weights.operands == Operands::kDecoded) {
    return assemble_packed<kRow>(dtype, encoding);
  } else if constexpr (kKernels[kRow].weights.operands == Operands::kFloat8) {
    return assemble<kRow, WeightEncoding::kFloat8>(dtype);
  } else {
    return assemble<kRow, WeightEncoding::kDense>(dtype);
  }
}

template CompiledKernel compiled_kernel<TORCH_OPS_SM90_ROW>(DType, WeightEncoding);

}  // namespace torch_ops::sm90
