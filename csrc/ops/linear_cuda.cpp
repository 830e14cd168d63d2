// linear on CUDA: tensors become a LinearProblem and pointers, and the kernel library does the
// rest.
#include "ops/linear_cuda.h"

#include <ATen/Context.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "ops/tensor_layout.h"
#include "torch_ops/core/error.h"
#include "torch_ops/gemm.h"

namespace torch_ops::ops {
namespace {

// A call as the kernel library takes it. An input whose strides it cannot take is copied.
class LoweredCall {
 public:
  // Without `out`, the problem is for a new, contiguous result.
  LoweredCall(const LinearCall& call, const Tensor* out)
      : device_(call.x.device()), stream_(c10::cuda::getCurrentCUDAStream(call.x.get_device())) {
    const at::IntArrayRef sizes = call.x.sizes();
    problem_.m = c10::multiply_integers(sizes.begin(), sizes.end() - 1);
    problem_.n = call.weight.size(0);
    problem_.k = sizes.back();
    problem_.dtype = to_dtype(call.x.scalar_type());
    problem_.out_dtype = to_dtype(call.result_dtype());
    problem_.activation = call.parsed_activation();
    problem_.batch_invariant = call.batch_invariant;
    problem_.allow_tf32 =
        problem_.dtype == DType::kFloat32 &&
        at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
            at::Float32Precision::TF32;
    pointers_.x = lower(call.x, Transposed::kAllowed, problem_.x);
    pointers_.weight = lower(call.weight, Transposed::kAllowed, problem_.weight);
    if (call.has_bias()) pointers_.bias = lower(*call.bias, Transposed::kRefused, problem_.bias);
    if (call.has_residual()) {
      pointers_.residual = lower(*call.residual, Transposed::kRefused, problem_.residual);
    }
    problem_.out = MatrixLayout::of(nullptr, problem_.n, problem_.out_dtype);
    if (out != nullptr) {
      problem_.out = matrix_layout(*out, Transposed::kRefused).value();
      pointers_.out = out->mutable_data_ptr();
    }
    if (call.plan) plan_ = parse_plan(*call.plan);
  }

  [[nodiscard]] auto prepare() const {
    auto prepared = prepare_linear(problem_, stream_, plan_);
    if (prepared->tuned_only_for_other_gpus) {
      TORCH_WARN_ONCE("torch_ops: the tuning cache is for another GPU than this ",
                      describe_device(stream_).name, ", so the default plans are used.");
    }
    return prepared;
  }

  [[nodiscard]] auto plans() const { return linear_plans(problem_, stream_); }

  void launch() const {
    if (problem_.m == 0 || problem_.n == 0) return;
    const auto prepared = prepare();
    // The allocator hands this memory on only in stream order, and keeps it for a graph's lifetime.
    at::DataPtr workspace;
    if (const std::size_t bytes = prepared->launcher->workspace_bytes(); bytes > 0) {
      workspace = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
    }
    prepared->launcher->launch(pointers_, workspace.get(), stream_);
  }

 private:
  const void* lower(const Tensor& tensor, Transposed transposed, MatrixLayout& layout) {
    if (const auto as_it_is = matrix_layout(tensor, transposed)) {
      layout = *as_it_is;
      return tensor.const_data_ptr();
    }
    const Tensor& copy = copies_.emplace_back(tensor.contiguous());
    layout = matrix_layout(copy, transposed).value();
    return copy.const_data_ptr();
  }

  c10::cuda::CUDAGuard device_;
  cudaStream_t stream_;
  LinearProblem problem_;
  LinearPointers pointers_;
  std::optional<Plan> plan_;
  std::vector<Tensor> copies_;
};

template <class Function>
auto naming_the_op(Function function) {
  try {
    return function();
  } catch (const Error& error) {
    TORCH_CHECK(false, "linear: ", error.what());
  }
}

void launch(const LinearCall& call, const Tensor& out) {
  naming_the_op([&] { LoweredCall(call, &out).launch(); });
}

Tensor launch_into_new(const LinearCall& call) {
  Tensor out = at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(call.result_shape()),
                                      call.result_dtype(), call.x.device(), std::nullopt);
  launch(call, out);
  return out;
}

bool can_write_directly(const LinearCall& call, const Tensor& out) {
  if (!matrix_layout(out, Transposed::kRefused) || may_overlap(out, call.x) ||
      may_overlap(out, call.weight) || (call.has_bias() && may_overlap(out, *call.bias))) {
    return false;
  }
  // Every plan reads an element of the residual before it writes that element.
  return !call.has_residual() || !may_overlap(out, *call.residual) ||
         (out.const_data_ptr() == call.residual->const_data_ptr() &&
          out.strides() == call.residual->strides());
}

Tensor linear_cuda(const LinearCall& call) {
  call.check();
  return launch_into_new(call);
}

void linear_out_cuda(const LinearCall& call, const Tensor& out) {
  call.check(&out);
  if (can_write_directly(call, out)) {
    launch(call, out);
  } else {
    out.copy_(launch_into_new(call));
  }
}

}  // namespace

std::vector<std::string> cuda_plan_names(const LinearCall& call) {
  return naming_the_op([&] {
    std::vector<std::string> names;
    for (const Plan& plan : LoweredCall(call, nullptr).plans()) names.push_back(plan_name(plan));
    return names;
  });
}

LinearExplanation explain_cuda(const LinearCall& call) {
  return naming_the_op([&] {
    const auto prepared = LoweredCall(call, nullptr).prepare();
    return LinearExplanation{plan_name(prepared->choice.plan), prepared->choice.reason,
                             prepared->launcher->workspace_bytes()};
  });
}

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  library.impl("linear", TORCH_FN(with_linear_signature<linear_cuda>));
  library.impl("linear_out", TORCH_FN(with_linear_out_signature<linear_out_cuda>));
}

}  // namespace torch_ops::ops
