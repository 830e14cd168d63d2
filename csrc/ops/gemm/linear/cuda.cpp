// The linear operators on CUDA.
#include "ops/gemm/linear/cuda.h"

#include <torch/library.h>

#include "ops/gemm/linear/launch_cuda.h"
#include "torch_ops/core/gemm/sm90/segments.h"

namespace torch_ops::ops::linear {
namespace {

// Under batch invariance, layers may cut K into different segments. The only kernel that such
// layers can share reads row-major weights, so any other weight gets its own launch instead of a
// copy.
bool needs_own_launch(const MultiCall& call, const Tensor& first, const Tensor& weight) {
  const auto segments = [](const Tensor& each) {
    return sm90::invariant_segments(each.size(0), each.size(1));
  };
  return call.batch_invariant && weight.stride(1) != 1 && segments(weight) != segments(first);
}

// Adds as many layers as fit one launch, starting at `next`, and advances `next` past them.
void add_siblings(Launch& launch, const MultiCall& call, std::size_t& next, const Tensor* outs) {
  for (const std::size_t first = next;
       next < call.weights.size() && launch.layer_count() < kMaxLayers; ++next) {
    if (call.weights[next].size(0) == 0) continue;
    if (launch.layer_count() > 0 && needs_own_launch(call, call.weights[first], call.weights[next]))
      return;
    launch.add(call.layer(next), outs != nullptr ? outs + next : nullptr);
  }
}

template <class Call>
void add_first_launch(Launch& launch, const Call& call) {
  if constexpr (Siblings<Call>) {
    std::size_t next = 0;
    add_siblings(launch, call, next, nullptr);
    TORCH_CHECK(launch.layer_count() > 0, Call::kName, ": there is no layer to plan for");
  } else {
    launch.add(call);
  }
}

Tensor linear_cuda(const LinearCall& call) {
  call.check();
  return filled(call, empty_cuda_result(call));
}

// On cuBLASLt a gated layer stages both sums in the workspace. Large ones leave cuBLASLt too little
// of it, or have to go in panels. In float32 or float64, two plain layers and a multiplication are
// as accurate.
bool is_faster_separately(const Launch& gated, const Tensor& out) {
  constexpr std::size_t kMostStagedBytes = 4 << 20;
  return out.element_size() > 2 && out.nbytes() > kMostStagedBytes &&
         std::holds_alternative<CublasLtPlan>(gated.prepare()->choice.plan);
}

Tensor gated_cuda(const GatedCall& call) {
  call.check();
  Tensor out = empty_cuda_result(call.gate());
  Launch launch(call);
  launch.add(call, &out);
  if (!is_faster_separately(launch, out)) {
    launch.run();
    return out;
  }
  filled(call.gate(), out, GatedCall::kName);
  return out.mul_(filled(call.up(), empty_cuda_result(call.up()), GatedCall::kName));
}

std::vector<Tensor> slopes_cuda(const SlopesCall& call) {
  call.check();
  std::vector<Tensor> outs(call.is_gated() ? 3 : 2);
  for (Tensor& out : outs) out = empty_cuda_result(call.layer());
  Launch launch(call.layer(), call.is_gated() ? GatedCall::kName : LinearCall::kName);
  if (call.is_gated()) {
    launch.add(call.gated(), outs.data());
  } else {
    launch.add(call.layer(), outs.data());
  }
  launch.keep_slopes(at::TensorList(outs).slice(1));
  launch.run();
  return outs;
}

std::vector<Tensor> multi_cuda(const MultiCall& call) {
  call.check();
  std::vector<Tensor> outs = map_layers(call, empty_cuda_result<LinearCall>);
  for (std::size_t next = 0; next < outs.size();) {
    Launch launch(call);
    add_siblings(launch, call, next, outs.data());
    launch.run();
  }
  return outs;
}

}  // namespace

void linear_out_cuda(const LinearCall& call, const Tensor& out) {
  call.check(&out);
  if (can_write_directly(call, out)) {
    filled(call, out);
  } else {
    out.copy_(filled(call, empty_cuda_result(call)));
  }
}

Tensor try_summed_cuda(at::TensorList grads, at::TensorList weights) {
  const auto with_term = [&](std::size_t index, auto use) {
    const Tensor transposed = weights[index].t();
    const LinearCall term = LinearCall::product(grads[index], transposed);
    term.check();
    return use(term);
  };
  return with_term(0, [&](const LinearCall& first) {
    Tensor out = empty_cuda_result(first);
    Launch launch(first);
    for (std::size_t i = 0; i < grads.size(); ++i) {
      with_term(i, [&](const LinearCall& term) { launch.add_term(term, out); });
    }
    if (launch.sm90_obstacle() != nullptr) return Tensor();
    launch.run();
    return out;
  });
}

template <class Call>
std::vector<std::string> cuda_plan_names(const Call& call) {
  Launch launch(call);
  add_first_launch(launch, call);
  return launch.plan_names();
}

template <class Call>
LinearExplanation explain_cuda(const Call& call) {
  Launch launch(call);
  add_first_launch(launch, call);
  return launch.explain();
}

template std::vector<std::string> cuda_plan_names(const LinearCall&);
template std::vector<std::string> cuda_plan_names(const GatedCall&);
template std::vector<std::string> cuda_plan_names(const MultiCall&);
template LinearExplanation explain_cuda(const LinearCall&);
template LinearExplanation explain_cuda(const GatedCall&);
template LinearExplanation explain_cuda(const MultiCall&);

TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  implement<LinearCall, linear_cuda, linear_out_cuda>(library);
  implement<GatedCall, gated_cuda>(library);
  implement<MultiCall, multi_cuda>(library);
  implement<SlopesCall, slopes_cuda>(library);
}

}  // namespace torch_ops::ops::linear
