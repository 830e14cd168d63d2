// The level-1 operators on CUDA.
#include <ATen/OpMathType.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/binding/launching_cuda.h"
#include "ops/binding/tensor_layout.h"
#include "ops/blas1/call.h"
#include "torch_ops/blas1.h"

namespace torch_ops::ops::blas1 {
namespace {

// `copy` keeps alive what the factor may point to.
Factor lower_factor(const AxpyCall& call, const Tensor& out, Tensor& copy) {
  const Tensor* a = call.a_tensor();
  if (a == nullptr) return {.value = std::get<at::Scalar>(call.a).toDouble()};
  if (a->is_cpu()) return {.value = a->item<double>()};
  if (!is_supported(a->scalar_type()) || may_overlap(*a, out)) {
    copy = a->to(at::toOpMathType(out.scalar_type()), /*non_blocking=*/false, /*copy=*/true);
    a = &copy;
  }
  return {.address = a->const_data_ptr(), .dtype = to_dtype(a->scalar_type())};
}

void fill(const char* op, const AxpyCall& call, const Tensor& out) {
  const c10::cuda::CUDAGuard device(out.device());
  Tensor factor_copy;
  const Tensor x = overlaps_partly(call.x, out) ? call.x.clone() : call.x;
  const Axpy axpy{.dtype = to_dtype(x.scalar_type()),
                  .a = lower_factor(call, out, factor_copy),
                  .x = x.const_data_ptr(),
                  .y = call.y != nullptr ? call.y->const_data_ptr() : nullptr,
                  .out = out.mutable_data_ptr()};
  naming_the_op(op, [&] {
    const auto loop =
        ElementLoop::over(out.sizes(), out.strides(), x.strides(), call.target().strides());
    launch_axpy(axpy, loop, c10::cuda::getCurrentCUDAStream());
  });
}

Tensor axpy_cuda(const AxpyCall& call) {
  call.check(/*in_place=*/false);
  Tensor out = call.empty_result();
  fill(call.name(/*in_place=*/false), call, out);
  return out;
}

void axpy_in_place_cuda(const AxpyCall& call) {
  call.check(/*in_place=*/true);
  fill(call.name(/*in_place=*/true), call, call.target());
}

Tensor dot_cuda(const DotCall& call) {
  call.check();
  const c10::cuda::CUDAGuard device(call.x.device());
  Tensor out = at::detail::empty_cuda({}, call.result_dtype(), call.x.device(), std::nullopt);
  const Dot dot{.dtype = to_dtype(call.x.scalar_type()),
                .out_dtype = to_dtype(call.result_dtype()),
                .count = call.x.size(0),
                .x = call.x.const_data_ptr(),
                .y = call.y.const_data_ptr(),
                .x_stride = call.x.stride(0),
                .y_stride = call.y.stride(0),
                .out = out.mutable_data_ptr()};
  const at::DataPtr workspace = allocate_workspace(dot_workspace_bytes(dot));
  naming_the_op("dot",
                [&] { launch_dot(dot, workspace.get(), c10::cuda::getCurrentCUDAStream()); });
  return out;
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  implement_all<axpy_cuda, axpy_in_place_cuda, dot_cuda>(library);
}

}  // namespace torch_ops::ops::blas1
