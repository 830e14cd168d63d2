// The driver API, resolved at run time: linking libcuda would make loading us need a driver.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

namespace torch_ops::runtime {

struct Driver {
  PFN_cuInit_v2000 init;
  PFN_cuGetErrorString_v6000 get_error_string;
  PFN_cuCtxGetCurrent_v4000 ctx_get_current;
  PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encode_tiled;
  PFN_cuStreamGetGreenCtx_v12040 stream_get_green_ctx;
  PFN_cuGreenCtxGetDevResource_v12040 green_ctx_get_dev_resource;
};

const Driver& driver();

void check(CUresult status, const char* action);

}  // namespace torch_ops::runtime
