// The packed operators on CUDA: the Hopper kernel where it takes them, and else slices.
//
// Each route() hands the parts of a call to a visitor, which runs them or answers for the first:
//
//   visitor.launch(launch)                   one launch of the Hopper kernel
//   visitor.slices(call, out, why)           a layer or a gated layer that it does not get
//   visitor.separately(gated call, out)      a gated layer that it takes only as two layers
#include "ops/gemm/packed/cuda.h"

#include <torch/library.h>

#include "ops/gemm/linear/launch_cuda.h"
#include "ops/gemm/packed/slices.h"
#include "torch_ops/core/gemm/sm90/segments.h"

namespace torch_ops::ops::linear {
namespace {

// An obstacle to the Hopper kernel that sm90::obstacle cannot see in a LinearProblem, or null.
const char* call_obstacle(const PackedCall& call) {
  return !call.quantize_x && is_too_wide(call.format, call.x.scalar_type()) ? kTooWideReason
                                                                            : nullptr;
}

const char* layer_obstacle(const PackedCall& call) {
  if (const char* why = call_obstacle(call)) return why;
  Launch launch(call);
  launch.add(call);
  return launch.sm90_obstacle();
}

bool can_share_launch(const PackedCall& first, const PackedCall& other) {
  const auto segments = [](const PackedCall& layer) {
    return layer.batch_invariant ? sm90::invariant_segments(layer.layout().n, layer.layout().k) : 1;
  };
  return first.layout().format == other.layout().format && segments(first) == segments(other) &&
         call_obstacle(first) == nullptr && call_obstacle(other) == nullptr;
}

// Lets add(launch) fill a launch, and hands that to the visitor if the Hopper kernel can run it.
bool try_launch(const auto& call, auto& visitor, auto add) {
  if (call.plan == kUnpackPlan) return false;
  Launch launch(call);
  add(launch);
  if (launch.sm90_obstacle() != nullptr) return false;
  visitor.launch(launch);
  return true;
}

// Why slices cannot be batch-invariant, or null. `why` is the Hopper kernel's obstacle, if any.
const char* invariance_obstacle(const auto& call, const char* why) {
  if (!call.batch_invariant || call.x.numel() == 0) return nullptr;
  if (why == nullptr) return "the plan 'unpack' would give other bits";
  const c10::cuda::CUDAGuard device(call.x.device());
  const bool widens = slice_dtype(call) != call.x.scalar_type();
  const char* dense_why = sm90::obstacle(to_dtype(slice_dtype(call)),
                                         describe_device(c10::cuda::getCurrentCUDAStream()));
  return widens ? why : dense_why;
}

void route_to_slices(const char* op, const auto& call, const Tensor* out, const char* why,
                     auto& visitor) {
  if (out != nullptr && out->numel() == 0) return;
  TORCH_CHECK(!call.plan || call.plan == kUnpackPlan, op, ": plan '", *call.plan,
              "' cannot run: ", why);
  const char* not_invariant = invariance_obstacle(call, why);
  TORCH_CHECK(not_invariant == nullptr, op, ": batch_invariant=True needs the Hopper kernel, but ",
              not_invariant);
  visitor.slices(call, out, call.plan ? "it was asked for" : why);
}

// Without `out`, the layers are planned for new, contiguous results.
void route(const PackedCall& call, const Tensor* out, auto& visitor,
           const char* op = PackedCall::kName) {
  if (call_obstacle(call) == nullptr &&
      try_launch(call, visitor, [&](Launch& launch) { launch.add(call, out); })) {
    return;
  }
  route_to_slices(op, call, out, layer_obstacle(call), visitor);
}

void route(const PackedGatedCall& call, const Tensor* out, auto& visitor) {
  if (can_share_launch(call.gate(), call.up()) &&
      try_launch(call, visitor, [&](Launch& launch) { launch.add(call, out); })) {
    return;
  }
  const char* why = layer_obstacle(call.gate());
  if (why == nullptr) why = layer_obstacle(call.up());
  if (why == nullptr && call.plan != kUnpackPlan) return visitor.separately(call, out);
  route_to_slices(PackedGatedCall::kName, call, out, why, visitor);
}

// Neighbours of one format share a launch.
void route(const PackedMultiCall& call, const Tensor* outs, auto& visitor) {
  const auto out = [&](std::size_t index) { return outs != nullptr ? outs + index : nullptr; };
  for (std::size_t begin = 0, end = 0; begin < call.weights.size(); begin = end) {
    const std::size_t last = std::min(begin + kMaxLayers, call.weights.size());
    end = begin + 1;
    while (end < last && can_share_launch(call.layer(begin), call.layer(end))) ++end;
    const auto add_all = [&](Launch& launch) {
      for (std::size_t i = begin; i < end; ++i) launch.add(call.layer(i), out(i));
    };
    if (end - begin > 1 && try_launch(call, visitor, add_all)) continue;
    for (std::size_t i = begin; i < end; ++i)
      route(call.layer(i), out(i), visitor, PackedMultiCall::kName);
  }
}

// The gate or up layer alone, for these rows of x and with an unrounded result.
PackedCall with_float32_sums(const PackedCall& layer, const Tensor& x) {
  return {x,         layer.weight, layer.format,          kNoTensor,  layer.activation,
          kNoTensor, at::kFloat,   layer.batch_invariant, layer.plan, layer.quantize_x};
}

// The visitor that computes the result.
struct Runner {
  static void launch(const Launch& launch) { launch.run(); }

  static void slices(const auto& call, const Tensor* out, const char* /*why*/) {
    multiply_in_slices(call, *out);
  }

  static void separately(const PackedGatedCall& call, const Tensor* out) {
    const Tensor x = as_matrix(call.x);
    const Tensor results = as_matrix(*out);
    const std::int64_t token_bytes = 2 * results.size(1) * std::int64_t{sizeof(float)};
    for_each_piece(x.size(0), piece_within(kTemporaryBytes, token_bytes, x.size(0)),
                   [&](packed::Range tokens) {
                     const Tensor panel = part_of(x, 0, tokens);
                     const Tensor gate = launched(with_float32_sums(call.gate(), panel));
                     part_of(results, 0, tokens)
                         .copy_(gate.mul_(launched(with_float32_sums(call.up(), panel))));
                   });
  }

 private:
  static Tensor launched(const PackedCall& call) { return filled(call, empty_cuda_result(call)); }
};

// The visitor for `tuning`. It runs nothing, and keeps the answers for a call's first part.
struct Answers {
  bool wants_plan_names;
  std::optional<LinearExplanation> explanation = {};
  std::vector<std::string> plan_names = {};

  void launch(const Launch& launch) {
    if (explanation) return;
    explanation = launch.explain();
    if (wants_plan_names) plan_names = launch.plan_names();
  }

  void slices(const auto& call, const Tensor* /*out*/, const char* why) {
    if (!explanation) explanation = explain_slices(call, why);
  }

  void separately(const PackedGatedCall& call, const Tensor* /*out*/) {
    const PackedCall gate = with_float32_sums(call.gate(), call.x);
    Launch first(gate);
    first.add(gate);
    launch(first);
  }
};

template <class Call>
Answers answers_for(const Call& call, bool wants_plan_names) {
  Answers answers{wants_plan_names};
  route(call, nullptr, answers);
  TORCH_CHECK(answers.explanation, Call::kName, ": there is no layer to plan for");
  return answers;
}

template <class Call>
Tensor routed(const Call& call, Tensor out) {
  Runner runner;
  route(call, &out, runner);
  return out;
}

Tensor packed_cuda(const PackedCall& call) {
  call.check();
  return routed(call, empty_cuda_result(call));
}

void packed_out_cuda(const PackedCall& call, const Tensor& out) {
  call.check(&out);
  if (can_write_directly(call, out)) {
    routed(call, out);
  } else {
    out.copy_(routed(call, empty_cuda_result(call)));
  }
}

Tensor packed_gated_cuda(const PackedGatedCall& call) {
  call.check();
  return routed(call, empty_cuda_result(call.gate()));
}

std::vector<Tensor> packed_multi_cuda(const PackedMultiCall& call) {
  call.check();
  std::vector<Tensor> outs = map_layers(call, empty_cuda_result<PackedCall>);
  Runner runner;
  route(call, outs.data(), runner);
  return outs;
}

}  // namespace

template <class Call>
std::vector<std::string> packed_cuda_plan_names(const Call& call) {
  Call unforced = call;
  unforced.plan = std::nullopt;
  std::vector<std::string> names = answers_for(unforced, /*wants_plan_names=*/true).plan_names;
  if (names.empty() || !call.batch_invariant) names.emplace_back(kUnpackPlan);
  return names;
}

template <class Call>
LinearExplanation explain_packed_cuda(const Call& call) {
  return *answers_for(call, /*wants_plan_names=*/false).explanation;
}

template std::vector<std::string> packed_cuda_plan_names(const PackedCall&);
template std::vector<std::string> packed_cuda_plan_names(const PackedGatedCall&);
template std::vector<std::string> packed_cuda_plan_names(const PackedMultiCall&);
template LinearExplanation explain_packed_cuda(const PackedCall&);
template LinearExplanation explain_packed_cuda(const PackedGatedCall&);
template LinearExplanation explain_packed_cuda(const PackedMultiCall&);

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  implement<PackedCall, packed_cuda, packed_out_cuda>(library);
  implement<PackedGatedCall, packed_gated_cuda>(library);
  implement<PackedMultiCall, packed_multi_cuda>(library);
  implement<TransposedCall, transposed_product>(library);
}

}  // namespace torch_ops::ops::linear
