// gemm on CUDA: a linear layer where it is one, and else a batch of products on cuBLASLt.
#include "ops/gemm/linear/cuda.h"

#include <ATen/OpMathType.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/add.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "ops/binding/launching_cuda.h"
#include "ops/binding/tensor_layout.h"
#include "ops/gemm/general/call.h"
#include "torch_ops/core/arithmetic.h"
#include "torch_ops/gemm.h"

namespace torch_ops::ops::gemm {
namespace {

// Whether a's batches are just more rows of one product.
bool is_one_product(const GemmCall& call, const Tensor& out) {
  return call.b.dim() == 2 && (call.a.dim() == 2 || matrix_layout(call.a, Transposed::kAllowed)) &&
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
  linear::linear_out_cuda({call.a, call.b.t(), bias, {}, residual, {}, false, {}}, out);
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

// A matrix that the whole batch shares is copied only once.
Tensor readable(const Tensor& batch) {
  if (batch_layout(batch, Transposed::kAllowed)) return batch;
  return batch.stride(0) == 0 ? batch[0].contiguous().expand_as(batch) : batch.contiguous();
}

// The operands must all be [batch, rows, columns], and c must have the strides of `out`.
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

// `addend` is the user's c. If call.c is another tensor, it first gets a copy of those values.
void launch(const GemmCall& call, const Tensor& out, const std::optional<Tensor>& addend = {}) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  const auto launcher = prepare_gemm(describe(call, out), stream);
  const at::DataPtr workspace = allocate_workspace(launcher->workspace_bytes());
  if (call.reads_c() && !call.c->is_same(*addend)) call.c->copy_(*addend);
  launcher->launch({.x = call.a.const_data_ptr(),
                    .weight = call.b.const_data_ptr(),
                    .residual = call.reads_c() ? call.c->const_data_ptr() : nullptr,
                    .out = out.mutable_data_ptr()},
                   {call.alpha.toDouble(), call.beta.toDouble()}, workspace.get(), stream);
}

// Calls multiply(part of the call, part of out) for parts of at most these sizes.
template <class Multiply>
void in_parts(const GemmCall& call, const Tensor& out, std::array<std::int64_t, 3> most,
              Multiply multiply) {
  int dim = 0;
  while (dim < 3 && out.size(dim) <= most.at(dim)) ++dim;
  if (dim == 3) return multiply(call, out);
  for (std::int64_t first = 0; first < out.size(dim); first += most.at(dim)) {
    const auto part = [&](const Tensor& whole) {
      return whole.slice(dim, first, first + most.at(dim));
    };
    in_parts({dim == 2 ? call.a : part(call.a), dim == 1 ? call.b : part(call.b),
              call.reads_c() ? part(*call.c) : Tensor(), call.alpha, call.beta},
             part(out), most, multiply);
  }
}

// PyTorch's copy is slow where it converts between padded rows and dense ones.
void round_into(const Tensor& out, const Tensor& sums) {
  const auto rows = LinearProblem::contiguous(out.size(0) * out.size(1), out.size(2), 0,
                                              to_dtype(out.scalar_type()));
  launch_separate_epilogue(rows, {.out = out.mutable_data_ptr()}, sums.const_data_ptr(), nullptr,
                           round_up(rows.n, 8), c10::cuda::getCurrentCUDAStream());
}

// A copy of b, padded with uninitialised columns. cuBLASLt's 16-bit kernels for an odd N are slow.
Tensor widened(const Tensor& b, std::int64_t columns) {
  const Tensor copy = b.stride(2) == 1 ? b.new_empty({b.size(0), b.size(1), columns})
                                       : b.new_empty({b.size(0), columns, b.size(1)}).mT();
  copy.narrow(2, 0, b.size(2)).copy_(b);
  return copy;
}

// Stores unrounded sums and finishes them in a second pass. It is for calls on which cuBLASLt would
// round twice, or that have nothing to multiply.
void multiply_staged(const GemmCall& call, const Tensor& out) {
  const auto options = out.options().dtype(at::toOpMathType(out.scalar_type()));
  const Tensor padded = at::empty({out.size(0), out.size(1), round_up(out.size(2), 8)}, options);
  const Tensor sums = padded.narrow(2, 0, out.size(2));
  const std::int64_t k = call.a.size(2);
  // With 2K <= M, the padded copy of b takes at most a quarter of the sums' memory.
  const bool widens =
      out.element_size() == 2 && padded.size(2) > out.size(2) && k % 8 == 0 && 2 * k <= out.size(1);
  if (call.reads_product() && k > 0) {
    const Tensor b = widens ? widened(call.b, padded.size(2)) : readable(call.b.mT()).mT();
    launch({readable(call.a), b, std::nullopt, call.alpha, 0}, widens ? padded : sums);
  } else {
    sums.zero_();
  }
  if (!call.reads_c() && out.is_contiguous()) return round_into(out, sums);
  Tensor result = out;
  call.reads_c() ? at::add_out(result, sums, *call.c, call.beta) : out.copy_(sums);
}

void multiply_in_one_call(const GemmCall& call, const Tensor& out) {
  const Tensor a = readable(call.a);
  const Tensor b = readable(call.b.mT()).mT();
  // A c whose strides are not those of `out` is copied into `out` first, which also broadcasts it.
  const bool moves_c = call.reads_c() && call.c->strides() != out.strides();
  const GemmCall direct{a, b, moves_c ? out : call.c, call.alpha, call.beta};
  if (call.reads_product() && can_run_gemm(describe(direct, out)))
    return launch(direct, out, call.c);

  constexpr std::int64_t kMostSums = 6 << 20;
  const std::int64_t columns = std::min(out.size(2), kMostSums / 256);
  const std::int64_t rows = std::min(out.size(1), kMostSums / round_up(columns, 8) / 256 * 256);
  in_parts({a, b, call.c, call.alpha, call.beta}, out,
           {kMostSums / (rows * round_up(columns, 8)), rows, columns}, multiply_staged);
}

// The operands are all [batch, rows, columns].
void multiply_batch(const GemmCall& call, const Tensor& out) {
  constexpr std::int64_t kMaxExtent = GemmProblem::kMaxExtent;
  // Rows that lie too far apart for cuBLASLt go one by one.
  in_parts(call, out,
           {GemmProblem::kMaxBatch, out.stride(1) > kMaxExtent ? 1 : kMaxExtent, kMaxExtent},
           multiply_in_one_call);
}

// Returns false, with nothing written, if no kernel can write to such strides.
bool try_multiply_matrices(const GemmCall& call, const Tensor& out) {
  if (out.numel() == 0) return true;
  check_k(GemmCall::kName, call.a.size(-1));
  const c10::cuda::CUDAGuard device(out.device());
  const bool folds = is_one_product(call, out);
  if (folds && call.alpha.toDouble() == 1 && (!call.reads_c() || call.beta.toDouble() == 1)) {
    multiply_as_layer(call, out);
    return true;
  }
  const auto with_rows = [&](const Tensor& matrices) {
    return folds ? matrices.flatten(0, -2).unsqueeze(0) : as_batch(matrices, out);
  };
  const Tensor outs = with_rows(out);
  const auto layout = batch_layout(outs, Transposed::kAllowed);
  if (!outs.is_alias_of(out) || !layout) return false;
  const Tensor a = with_rows(call.a);
  const Tensor b = folds ? call.b.unsqueeze(0) : as_batch(call.b, out);
  const Tensor c = call.reads_c() ? with_rows(call.c->expand(out.sizes())) : Tensor();
  naming_the_op(GemmCall::kName, [&] {
    if (layout->transposed) {
      multiply_batch({b.mT(), a.mT(), c.defined() ? c.mT() : c, call.alpha, call.beta}, outs.mT());
    } else {
      multiply_batch({a, b, c, call.alpha, call.beta}, outs);
    }
  });
  return true;
}

// The same, but either operand may be a vector.
bool try_multiply(const GemmCall& call, const Tensor& out) {
  const Tensor& a = call.a;
  const Tensor& b = call.b;
  const auto with_unit_dim = [&](const Tensor& left, const Tensor& right, std::int64_t dim) {
    const Tensor c = call.reads_c() ? call.c->expand(out.sizes()).unsqueeze(dim) : Tensor();
    return try_multiply({left, right, c, call.alpha, call.beta}, out.unsqueeze(dim));
  };
  // As b @ a.T, a matrix times a vector is a linear layer with one token, not with one output.
  if (b.dim() == 1 && a.dim() == 2) return with_unit_dim(b.unsqueeze(0), a.t(), -2);
  if (b.dim() == 1) return with_unit_dim(a, b.unsqueeze(1), -1);
  if (a.dim() == 1) return with_unit_dim(a.unsqueeze(0), b, -2);
  return try_multiply_matrices(call, out);
}

Tensor gemm_cuda(const GemmCall& call) {
  const at::SymDimVector shape = call.check();
  Tensor out = at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(shape), call.a.scalar_type(),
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
  implement<GemmCall, gemm_cuda, gemm_out_cuda>(library);
}

}  // namespace torch_ops::ops::gemm
