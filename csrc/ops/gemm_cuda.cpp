// gemm on CUDA: a linear layer where it is one, and else a batch of products on cuBLASLt.
#include <ATen/OpMathType.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "ops/gemm.h"
#include "ops/launching_cuda.h"
#include "ops/linear_cuda.h"
#include "ops/tensor_layout.h"
#include "torch_ops/core/arithmetic.h"
#include "torch_ops/gemm.h"

namespace torch_ops::ops {
namespace {

bool is_linear_layer(const GemmCall& call, const Tensor& out) {
  return call.b.dim() == 2 && call.alpha.toDouble() == 1 &&
         (!call.reads_c() || call.beta.toDouble() == 1) &&
         (call.a.dim() == 2 || matrix_layout(call.a, Transposed::kAllowed)) &&
         matrix_layout(out, Transposed::kRefused);
}

void multiply_as_layer(const GemmCall& call, const Tensor& out) {
  std::optional<Tensor> bias;
  std::optional<Tensor> residual;
  if (call.reads_c() && call.c->sizes() == out.sizes().slice(out.dim() - 1)) {
    bias = call.c;
  } else if (call.reads_c()) {
    residual = call.c->expand(out.sizes());
  }
  linear_out_cuda({call.a, call.b.t(), bias, {}, residual, {}, false, {}}, out);
}

// As [batch, rows, columns]: a view if the batch dimensions merge.
Tensor as_batch(const Tensor& matrices, const Tensor& result) {
  at::DimVector shape(result.sizes().slice(0, result.dim() - 2));
  const std::int64_t count = c10::multiply_integers(shape);
  shape.append({matrices.size(-2), matrices.size(-1)});
  return matrices.expand(shape).reshape({count, matrices.size(-2), matrices.size(-1)});
}

std::optional<MatrixLayout> batch_layout(const Tensor& batch, Transposed transposed) {
  auto layout = matrix_layout(batch[0], transposed);
  if (layout && batch.size(0) > 1) {
    const auto step = MatrixLayout::of(nullptr, batch.stride(0), to_dtype(batch.scalar_type()));
    layout->alignment_bytes = std::min(layout->alignment_bytes, step.alignment_bytes);
  }
  return layout;
}

Tensor readable(const Tensor& batch) {
  return batch_layout(batch, Transposed::kAllowed) ? batch : batch.contiguous();
}

// Of a call whose operands are all [batch, rows, columns], and whose c lies as `out` does.
GemmProblem describe(const GemmCall& call, const Tensor& out) {
  GemmProblem problem;
  LinearProblem& product = problem.product;
  product.m = out.size(1);
  product.n = out.size(2);
  product.k = call.a.size(2);
  product.dtype = to_dtype(call.a.scalar_type());
  product.out_dtype = to_dtype(out.scalar_type());
  product.allow_tf32 = allows_tf32(call.a);
  product.x = batch_layout(call.a, Transposed::kAllowed).value();
  product.weight = batch_layout(call.b.mT(), Transposed::kAllowed).value();
  product.out = batch_layout(out, Transposed::kRefused).value();
  if (call.reads_c()) product.residual = batch_layout(*call.c, Transposed::kRefused).value();
  problem.is_scaled = call.alpha.toDouble() != 1;
  if (out.size(0) > 1) {
    problem.batch = {out.size(0), call.a.stride(0), call.b.stride(0), out.stride(0)};
  }
  return problem;
}

void launch(const GemmProblem& problem, const GemmCall& call, const Tensor& out) {
  naming_the_op(GemmCall::kName, [&] {
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    const auto launcher = prepare_gemm(problem, stream);
    const at::DataPtr workspace = allocate_workspace(launcher->workspace_bytes());
    launcher->launch({.x = call.a.const_data_ptr(),
                      .weight = call.b.const_data_ptr(),
                      .residual = call.reads_c() ? call.c->const_data_ptr() : nullptr,
                      .out = out.mutable_data_ptr()},
                     {call.alpha.toDouble(), call.beta.toDouble()}, workspace.get(), stream);
  });
}

// For the cases in which cuBLASLt would round twice, or has nothing to multiply.
Tensor unrounded_sums(const Tensor& a, const Tensor& b) {
  const auto options = a.options().dtype(at::toOpMathType(a.scalar_type()));
  Tensor sums =
      at::empty({a.size(0), a.size(1), round_up(b.size(2), 8)}, options).narrow(2, 0, b.size(2));
  if (a.size(2) == 0) return sums.zero_();
  const GemmCall plain{a, b, kNoTensor, 1, 0};
  launch(describe(plain, sums), plain, sums);
  return sums;
}

// The operands are all [batch, rows, columns].
void multiply_batch(const GemmCall& call, const Tensor& out) {
  // What is too large for one call is cut. Rows that lie too far apart go one by one.
  const std::array limits{GemmProblem::kMaxBatch,
                          out.stride(1) > GemmProblem::kMaxExtent ? 1 : GemmProblem::kMaxExtent,
                          GemmProblem::kMaxExtent};
  for (int dim = 0; dim < 3; ++dim) {
    const std::int64_t most = limits.at(dim);
    if (out.size(dim) <= most) continue;
    for (std::int64_t first = 0; first < out.size(dim); first += most) {
      const auto part = [&](const Tensor& whole) { return whole.slice(dim, first, first + most); };
      multiply_batch({dim == 2 ? call.a : part(call.a), dim == 1 ? call.b : part(call.b),
                      call.reads_c() ? part(*call.c) : Tensor(), call.alpha, call.beta},
                     part(out));
    }
    return;
  }

  const Tensor a = readable(call.a);
  const Tensor b = readable(call.b.mT()).mT();
  // A c that lies otherwise is first copied into `out`, which also broadcasts it.
  const bool moves_c = call.reads_c() && call.c->strides() != out.strides();
  const std::optional<Tensor> c = moves_c ? out : call.c;
  const GemmCall direct{a, b, c, call.alpha, call.beta};
  const GemmProblem problem = describe(direct, out);
  if (!can_run_gemm(problem)) {
    out.copy_(call.scaled_and_added(unrounded_sums(a, b)));
    return;
  }
  if (moves_c) out.copy_(*call.c);
  launch(problem, direct, out);
}

// Returns false, with nothing written, if no kernel can write to such strides.
bool try_multiply(const GemmCall& call, const Tensor& out) {
  if (out.numel() == 0) return true;
  const c10::cuda::CUDAGuard device(out.device());
  if (is_linear_layer(call, out)) {
    multiply_as_layer(call, out);
    return true;
  }
  const Tensor outs = as_batch(out, out);
  const auto layout = batch_layout(outs, Transposed::kAllowed);
  if (!outs.is_alias_of(out) || !layout) return false;
  const Tensor a = as_batch(call.a, out);
  const Tensor b = as_batch(call.b, out);
  const Tensor c = call.reads_c() ? as_batch(call.c->expand(out.sizes()), out) : Tensor();
  if (layout->transposed) {
    multiply_batch({b.mT(), a.mT(), c.defined() ? c.mT() : c, call.alpha, call.beta}, outs.mT());
  } else {
    multiply_batch({a, b, c, call.alpha, call.beta}, outs);
  }
  return true;
}

Tensor gemm_cuda(const GemmCall& call) {
  Tensor out = at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(call.check()), call.a.scalar_type(),
                                      call.a.device(), std::nullopt);
  const bool is_filled = try_multiply(call, out);
  TORCH_INTERNAL_ASSERT(is_filled);
  return out;
}

void gemm_out_cuda(const GemmCall& call, const Tensor& out) {
  call.check(&out);
  const bool clobbers_input = may_overlap(out, call.a) || may_overlap(out, call.b) ||
                              (call.reads_c() && overlaps_partly(*call.c, out));
  if (clobbers_input || !try_multiply(call, out)) out.copy_(gemm_cuda(call));
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  library.impl("gemm", &with_gemm_signature<gemm_cuda>);
  library.impl("gemm_out", &with_gemm_out_signature<gemm_out_cuda>);
}

}  // namespace torch_ops::ops
