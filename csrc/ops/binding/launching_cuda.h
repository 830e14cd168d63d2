// What the operators' CUDA implementations share.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <type_traits>

#include "torch_ops/core/error.h"

namespace torch_ops::ops {

inline bool allows_tf32(const at::Tensor& operand) {
  return operand.scalar_type() == at::kFloat &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

// Whether the current stream is capturing a CUDA graph.
inline bool is_capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

// Call it before copying any operand, which at such a size would take gigabytes.
inline void check_k(const char* op, std::int64_t k) {
  TORCH_CHECK(k < std::int64_t{1} << 31, op, ": expected K below 2^31, got ", k);
}

// It may be freed right after the launch: the allocator reuses memory only in stream order, and
// keeps what a capture allocated for as long as the graph lives.
inline at::DataPtr allocate_workspace(std::size_t bytes) {
  return bytes > 0 ? c10::cuda::CUDACachingAllocator::get()->allocate(bytes) : at::DataPtr();
}

// Puts the operator's name before the kernel library's errors.
template <class Function>
std::invoke_result_t<Function> naming_the_op(const char* op, Function function) {
  try {
    return function();
  } catch (const Error& error) {
    TORCH_CHECK(false, op, ": ", error.what());
  }
}

}  // namespace torch_ops::ops
