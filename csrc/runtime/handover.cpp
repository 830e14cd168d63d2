#include "torch_ops/runtime/handover.h"

#include <utility>

namespace torch_ops::runtime {
namespace {

thread_local cudaStream_t latest_stream;
thread_local Handover latest;

}  // namespace

void leave_handover(cudaStream_t stream, Handover handover) {
  latest_stream = stream;
  latest = handover;
}

Handover take_handover(cudaStream_t stream) {
  return stream == latest_stream ? std::exchange(latest, {}) : Handover{};
}

}  // namespace torch_ops::runtime
