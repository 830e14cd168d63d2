// Tensors become one grouped product of the kernel library.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include "ops/binding/launching_cuda.h"
#include "ops/binding/tensor_layout.h"
#include "ops/gemm/grouped/call.h"
#include "ops/gemm/linear/questions.h"
#include "torch_ops/core/gemm/sm90/launch_shape.h"
#include "torch_ops/experts.h"
#include "torch_ops/gemm.h"

namespace torch_ops::ops::grouped {

// The tensor must be contiguous.
inline IndexVector index_vector(const Tensor& indices) {
  return {indices.const_data_ptr(), indices.scalar_type() == at::kLong};
}

// The matrix, or a copy of it, with contiguous rows that start on 16-byte boundaries if its width
// allows that.
inline Tensor with_aligned_rows(const Tensor& matrix) {
  const std::optional<MatrixLayout> layout = matrix_layout(matrix, Transposed::kRefused);
  const bool will_do = layout && (layout->has_aligned_rows() || matrix.size(1) % 8 != 0);
  return will_do ? matrix : matrix.clone(at::MemoryFormat::Contiguous);
}

// The constructor makes whatever copies the weights and the bias need, and launches nothing else.
class Product {
 public:
  struct Options {
    const char* op;
    std::int64_t rows;
    at::ScalarType dtype;
    bool batch_invariant;
    std::optional<std::string_view> plan;
  };

  Product(const Options& options, Stack weights, const std::optional<Tensor>& bias)
      : options_(options),
        layer_(LinearProblem::contiguous(options.rows, weights.rows().expect_int(),
                                         weights.columns().expect_int(), to_dtype(options.dtype))),
        is_too_wide_(weights.is_packed() && linear::is_too_wide(weights.format, options.dtype)) {
    check_k(options.op, layer_.k);
    TORCH_CHECK(weights.groups() < std::numeric_limits<int>::max(), options.op,
                ": expected fewer than 2^31 groups, got ", weights.groups());
    layer_.batch_invariant = options.batch_invariant;
    stack_.groups = static_cast<int>(weights.data.size(0));
    if (weights.is_packed()) {
      lower_packed(weights);
    } else {
      lower_dense(weights.data);
    }
    if (!is_given(bias)) return;
    bias_ = bias->stride(1) == 1 ? *bias : bias->contiguous();
    layer_.bias = MatrixLayout::of(bias_.const_data_ptr(), bias_.stride(0), layer_.dtype);
    stack_.bias_stride = bias_.stride(0);
  }

  void add_gate(const ExpertsCall& call) {
    layer_.n /= 2;
    layer_.out = MatrixLayout::of(nullptr, layer_.n, layer_.dtype);
    layer_.activation = call.parsed_activation();
    stack_.gate_rows = call.interleaved ? GateRows::kEven : GateRows::kFirstHalf;
    stack_.gate_limit = call.is_clamped() ? static_cast<float>(call.limit) : 0;
  }

  // Takes x's layout. Unless this is called, x is taken to be contiguous.
  void read(const Tensor& aligned_x) {
    layer_.x = matrix_layout(aligned_x, Transposed::kRefused).value();
  }

  // Why the portable kernel gets it, or null.
  [[nodiscard]] const char* why_portable() const {
    if (options_.plan == kPortablePlan) return "it was asked for";
    if (stack_.groups == 0) return "there are no groups";
    if (is_too_wide_) return linear::kTooWideReason;
    return sm90::obstacle(group(), describe_device(stream_));
  }

  // `out` is contiguous and aligned.
  void run(const void* x, void* out, const Routing& routing) const {
    const LinearPointers pointers{.x = x,
                                  .weight = weights_.const_data_ptr(),
                                  .bias = bias_.defined() ? bias_.const_data_ptr() : nullptr,
                                  .out = out,
                                  .routing = routing};
    naming_the_op(options_.op, [&] {
      if (why_portable_as_planned() == nullptr)
        return prepare()->launcher->launch(pointers, nullptr, stream_);
      launch_portable_grouped(group(), pointers, stream_);
    });
  }

  // Raises if it has a plan that cannot run.
  [[nodiscard]] linear::LinearExplanation explain() const {
    return naming_the_op(options_.op, [&]() -> linear::LinearExplanation {
      if (const char* why = why_portable_as_planned()) return {std::string(kPortablePlan), why};
      const auto prepared = prepare();
      return {plan_name(prepared->choice.plan), prepared->choice.reason};
    });
  }

  [[nodiscard]] std::vector<std::string> plan_names() const {
    std::vector<std::string> names;
    if (why_portable() == nullptr) {
      for (const Plan& plan : linear_plans(group(), stream_)) names.push_back(plan_name(plan));
    }
    if (names.empty() || !options_.batch_invariant) names.emplace_back(kPortablePlan);
    return names;
  }

 private:
  // why_portable(), but it raises if the caller forced a plan that then cannot run.
  [[nodiscard]] const char* why_portable_as_planned() const {
    const char* why = why_portable();
    if (why != nullptr && options_.plan) {
      require(options_.plan == kPortablePlan, "plan '", *options_.plan, "' cannot run: ", why);
    }
    return why;
  }

  [[nodiscard]] LinearGroup group() const { return LinearGroup::grouped(layer_, stack_); }

  [[nodiscard]] std::shared_ptr<const PreparedLinear> prepare() const {
    return prepare_linear(group(), stream_,
                          options_.plan ? std::optional(parse_plan(*options_.plan)) : std::nullopt);
  }

  void lower_dense(const Tensor& weights) {
    const bool is_row_major = weights.stride(2) == 1 && weights.stride(1) >= layer_.k;
    const bool is_transposed =
        !is_row_major && weights.stride(1) == 1 && weights.stride(2) >= layer_.n;
    const bool will_do = (is_row_major || is_transposed) && weights.stride(0) > 0;
    weights_ = will_do ? weights : weights.clone(at::MemoryFormat::Contiguous);
    const bool transposed = will_do && is_transposed;
    layer_.weight = MatrixLayout::of(weights_.const_data_ptr(), weights_.stride(transposed ? 2 : 1),
                                     layer_.dtype, transposed);
    stack_.matrix_stride_bytes = weights_.stride(0) * weights_.element_size();
  }

  void lower_packed(Stack weights) {
    const Tensor& bytes = weights_ = weights.data;
    const std::int64_t size = bytes.size(1);
    layer_.weight = MatrixLayout::of(bytes.const_data_ptr(), 0, layer_.dtype);
    if (bytes.stride(1) != 1 || bytes.stride(0) < size || bytes.stride(0) % 16 != 0 ||
        !layer_.weight.has_aligned_rows()) {
      weights_ =
          bytes.new_empty({bytes.size(0), round_up(size, 16)}).narrow(1, 0, size).copy_(bytes);
      layer_.weight.alignment_bytes = 16;
    }
    layer_.weight.stride = size;
    layer_.weight_format = linear::layout_of(weights.format).format;
    stack_.matrix_stride_bytes = weights_.stride(0);
  }

  Options options_;
  cudaStream_t stream_ = c10::cuda::getCurrentCUDAStream();
  LinearProblem layer_;
  WeightStack stack_;
  bool is_too_wide_;
  Tensor weights_;
  Tensor bias_;
};

}  // namespace torch_ops::ops::grouped
