// What a launch tells the next one on its stream, which starts while it still runs. It changes how
// that one starts and never its result, so it does no harm if foreign kernels come between them.
#pragma once

#include <cuda_runtime_api.h>

namespace torch_ops::runtime {

struct Handover {
  // Some SMs fall idle well before others. They would get more than their share of the next blocks.
  bool frees_sms_unevenly = false;
  // Time in which the next kernel can prefetch, beyond the usual gap between two kernels.
  double idle_dram_us = 0;
};

// Each thread has its own.
void leave_handover(cudaStream_t stream, Handover handover);
Handover take_handover(cudaStream_t stream);

}  // namespace torch_ops::runtime
