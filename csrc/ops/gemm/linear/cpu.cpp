// The linear operators on the CPU: the same results, with no claim to speed.
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

#include <array>
#include <numeric>

#include "ops/binding/parallel.h"
#include "ops/gemm/linear/activation.h"
#include "ops/gemm/linear/call.h"

namespace torch_ops::ops::linear {
namespace {

template <class Real>
Real fixed_order_dot(const Real* a, const Real* b, std::int64_t length) {
  constexpr int kLanes = 16;  // Independent sums, which the compiler can vectorise.
  std::array<Real, kLanes> lanes{};
  std::int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < length; ++i) lanes[0] += a[i] * b[i];
  return std::accumulate(lanes.begin(), lanes.end(), Real{0});
}

// BLAS picks its order of summation by the batch size.
template <class Real>
Tensor batch_invariant_product(const Tensor& x, const Tensor& weight, at::IntArrayRef shape) {
  Tensor sums = at::empty(shape, x.options());
  const std::int64_t n = weight.size(0);
  const std::int64_t k = weight.size(1);
  const Real* x_data = x.const_data_ptr<Real>();
  const Real* weight_data = weight.const_data_ptr<Real>();
  Real* data = sums.mutable_data_ptr<Real>();
  for_each_range_in_parallel(sums.numel(), 64, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      data[i] = fixed_order_dot(x_data + i / n * k, weight_data + i % n * k, k);
    }
  });
  return sums;
}

Tensor biased_sums(const LinearCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType wide = at::toOpMathType(call.x.scalar_type());
  const Tensor x = call.x.to(wide).contiguous();
  const Tensor weight = call.weight.to(wide);
  Tensor sums;
  AT_DISPATCH_FLOATING_TYPES(wide, "linear", [&] {
    sums = call.batch_invariant
               ? batch_invariant_product<scalar_t>(x, weight.contiguous(),
                                                   C10_AS_INTARRAYREF_SLOW(call.result_shape()))
               : at::linear(x, weight).contiguous();
  });
  if (call.has_bias()) sums.add_(*call.bias);
  return sums;
}

Tensor finished_in_place(const LinearCall& call, Tensor sums) {
  activate_in_place(call.parsed_activation(), sums);
  if (call.has_residual()) sums.add_(*call.residual);
  return sums;
}

Tensor unrounded_result(const LinearCall& call) {
  return finished_in_place(call, biased_sums(call));
}

Tensor linear_cpu(const LinearCall& call) {
  call.check();
  return unrounded_result(call).to(call.result_dtype());
}

void linear_out_cpu(const LinearCall& call, const Tensor& out) {
  call.check(&out);
  out.copy_(unrounded_result(call));
}

Tensor gated_cpu(const GatedCall& call) {
  call.check();
  return unrounded_result(call.gate()).mul_(unrounded_result(call.up())).to(call.x.scalar_type());
}

std::vector<Tensor> multi_cpu(const MultiCall& call) {
  call.check();
  return map_layers(call, linear_cpu);
}

std::vector<Tensor> slopes_cpu(const SlopesCall& call) {
  call.check();
  const at::ScalarType dtype = call.x.scalar_type();
  const Tensor sums = biased_sums(call.layer());
  const Tensor factor = call.is_gated() ? biased_sums(call.gated().up()) : at::ones_like(sums);
  const Tensor slope = through_activation(call.layer().parsed_activation(), factor, sums).to(dtype);
  const Tensor activated = finished_in_place(call.layer(), sums);
  if (!call.is_gated()) return {activated.to(dtype), slope};
  return {activated.mul(factor).to(dtype), slope, activated.to(dtype)};
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  implement<LinearCall, linear_cpu, linear_out_cpu>(library);
  implement<GatedCall, gated_cpu>(library);
  implement<MultiCall, multi_cpu>(library);
  implement<SlopesCall, slopes_cpu>(library);
}

}  // namespace torch_ops::ops::linear
