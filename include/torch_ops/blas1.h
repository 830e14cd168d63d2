// Level-1 kernels without PyTorch. Everything here is thread-safe, acts on the current device, does
// not synchronise, and may be called while the stream is being captured.
//
//   launch_axpy({.dtype = DType::kFloat32, .a = {2.5}, .x = x, .y = y, .out = y},
//               ElementLoop::flat(count), stream);
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "torch_ops/core/blas1/host_vectors.h"
#include "torch_ops/core/dtype.h"
#include "torch_ops/core/element_loop.h"

namespace torch_ops {

// A number, or where the kernel finds one when it runs.
struct Factor {
  double value = 1;
  const void* address = nullptr;
  DType dtype = DType::kFloat32;  // Of what is at the address.
};

// out = a * x + y, or a * x without a y: in fp32 or fp64, and rounded once.
struct Axpy {
  DType dtype = DType::kFloat32;
  Factor a;
  const void* x = nullptr;
  const void* y = nullptr;
  void* out = nullptr;  // It may be x or y, element for element, and overlaps nothing else.
};

void launch_axpy(const Axpy& axpy, const ElementLoop& loop, cudaStream_t stream);

// The order of summation depends on the count and the dtype alone.
struct Dot {
  DType dtype = DType::kFloat32;
  DType out_dtype = DType::kFloat32;  // dtype or its accumulator's.
  std::int64_t count = 0;
  const void* x = nullptr;
  const void* y = nullptr;
  std::int64_t x_stride = 1;
  std::int64_t y_stride = 1;
  void* out = nullptr;
};

inline constexpr std::size_t kMaxDotWorkspaceBytes = 64 << 10;

std::size_t dot_workspace_bytes(const Dot& dot);

// The workspace is aligned to 16 bytes and need not be initialised.
void launch_dot(const Dot& dot, void* workspace, cudaStream_t stream);

// axpy_on_cpu and dot_on_cpu, on the GPU. Unlike the above they return when they are done. The
// vectors pass through in chunks, on streams and in buffers that are kept for the next call.
void axpy_through_gpu(const HostVectors& vectors, double a, void* out);
double dot_through_gpu(const HostVectors& vectors);

}  // namespace torch_ops
