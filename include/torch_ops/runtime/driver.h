// The driver API, resolved at run time: linking libcuda would make loading us need a driver.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string_view>

#include "torch_ops/core/error.h"

// The member, the driver's name for it, and the version of its typedef. A later version may be a
// function with another signature.
#define TORCH_OPS_DRIVER_CALLS(CALL)                                               \
  CALL(init, cuInit, 2000)                                                         \
  CALL(get_error_string, cuGetErrorString, 6000)                                   \
  CALL(ctx_get_current, cuCtxGetCurrent, 4000)                                     \
  CALL(ctx_push_current, cuCtxPushCurrent, 4000)                                   \
  CALL(ctx_pop_current, cuCtxPopCurrent, 4000)                                     \
  CALL(device_primary_ctx_retain, cuDevicePrimaryCtxRetain, 7000)                  \
  CALL(tensor_map_encode_tiled, cuTensorMapEncodeTiled, 12000)                     \
  CALL(stream_get_green_ctx, cuStreamGetGreenCtx, 12040)                           \
  CALL(green_ctx_get_dev_resource, cuGreenCtxGetDevResource, 12040)                \
  CALL(library_load_data, cuLibraryLoadData, 12000)                                \
  CALL(library_get_kernel, cuLibraryGetKernel, 12000)                              \
  CALL(library_get_kernel_count, cuLibraryGetKernelCount, 12040)                   \
  CALL(library_enumerate_kernels, cuLibraryEnumerateKernels, 12040)                \
  CALL(module_load_data_ex, cuModuleLoadDataEx, 2010)                              \
  CALL(module_unload, cuModuleUnload, 2000)                                        \
  CALL(kernel_get_name, cuKernelGetName, 12030)                                    \
  CALL(kernel_get_function, cuKernelGetFunction, 12000)                            \
  CALL(kernel_get_attribute, cuKernelGetAttribute, 12000)                          \
  CALL(kernel_set_attribute, cuKernelSetAttribute, 12000)                          \
  CALL(kernel_get_param_info, cuKernelGetParamInfo, 12040)                         \
  CALL(launch_kernel_ex, cuLaunchKernelEx, 11060)                                  \
  CALL(occupancy_max_active_blocks_per_multiprocessor,                             \
       cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050)                          \
  CALL(occupancy_max_potential_block_size, cuOccupancyMaxPotentialBlockSize, 6050) \
  CALL(device_get_attribute, cuDeviceGetAttribute, 2000)                           \
  CALL(mem_get_allocation_granularity, cuMemGetAllocationGranularity, 10020)       \
  CALL(mem_address_reserve, cuMemAddressReserve, 10020)                            \
  CALL(mem_address_free, cuMemAddressFree, 10020)                                  \
  CALL(mem_create, cuMemCreate, 10020)                                             \
  CALL(mem_release, cuMemRelease, 10020)                                           \
  CALL(mem_map, cuMemMap, 10020)                                                   \
  CALL(mem_unmap, cuMemUnmap, 10020)                                               \
  CALL(mem_set_access, cuMemSetAccess, 10020)                                      \
  CALL(mem_export_to_shareable_handle, cuMemExportToShareableHandle, 10020)        \
  CALL(mem_import_from_shareable_handle, cuMemImportFromShareableHandle, 10020)    \
  CALL(multicast_get_granularity, cuMulticastGetGranularity, 12010)                \
  CALL(multicast_create, cuMulticastCreate, 12010)                                 \
  CALL(multicast_add_device, cuMulticastAddDevice, 12010)                          \
  CALL(multicast_bind_mem, cuMulticastBindMem, 12010)                              \
  CALL(multicast_unbind, cuMulticastUnbind, 12010)                                 \
  CALL(device_get_dev_resource, cuDeviceGetDevResource, 12040)                     \
  CALL(dev_sm_resource_split_by_count, cuDevSmResourceSplitByCount, 12040)         \
  CALL(dev_resource_generate_desc, cuDevResourceGenerateDesc, 12040)               \
  CALL(green_ctx_create, cuGreenCtxCreate, 12040)                                  \
  CALL(green_ctx_destroy, cuGreenCtxDestroy, 12040)                                \
  CALL(green_ctx_stream_create, cuGreenCtxStreamCreate, 12050)                     \
  CALL(stream_destroy, cuStreamDestroy, 4000)

namespace torch_ops::runtime {

// One that the driver lacks is an error only when it is called.
template <class Function>
struct DriverCall;

template <class... Parameters>
struct DriverCall<CUresult (*)(Parameters...)> {
  const char* name;
  CUresult (*function)(Parameters...) = nullptr;

  CUresult operator()(Parameters... arguments) const {
    if (function == nullptr) throw UnsupportedError(concat("the CUDA driver lacks ", name));
    return function(arguments...);
  }
};

struct Driver {
#define TORCH_OPS_DECLARE(member, name, version) \
  DriverCall<PFN_##name##_v##version> member{#name};  // NOLINT(bugprone-macro-parentheses)
  TORCH_OPS_DRIVER_CALLS(TORCH_OPS_DECLARE)
#undef TORCH_OPS_DECLARE

  [[nodiscard]] bool has(CUdevice_attribute feature, int device) const;

  // Throws the kind of Error that fits the status.
  void check(CUresult status, std::string_view action) const;
};

const Driver& driver();

inline void check(CUresult status, const char* action) {
  if (status != CUDA_SUCCESS) driver().check(status, action);
}

}  // namespace torch_ops::runtime
