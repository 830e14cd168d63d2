// How `tuning` asks a linear operator what it would do.
#pragma once

#include <cstddef>
#include <string>

#include "ops/binding/module.h"
#include "ops/gemm/linear/autocast.h"

namespace torch_ops::ops::linear {

struct LinearExplanation {
  std::string plan;
  std::string reason;
  std::size_t workspace_bytes = 0;
};

#ifdef TORCH_OPS_WITH_CUDA
inline constexpr bool kWithCuda = true;
#else
inline constexpr bool kWithCuda = false;
#endif

// Casts and checks the call as running it would, and returns on_cuda(call) or on_cpu(call).
template <class Call, class OnCuda, class OnCpu>
auto ask(const Call& call, [[maybe_unused]] OnCuda on_cuda, OnCpu on_cpu) {
  TORCH_CHECK(call.x.is_cpu() || (kWithCuda && call.x.is_cuda()), Call::kName,
              ": this build has no plans for x's device ", call.x.device());
  const auto answer = [&](const auto& cast) {
    cast.check();
    if constexpr (kWithCuda) {
      if (cast.x.is_cuda()) return on_cuda(cast);
    }
    return on_cpu(cast);
  };
  const c10::DeviceType device = call.x.device().type();
  return at::autocast::is_autocast_enabled(device) ? with_autocast(call, device, answer)
                                                   : answer(call);
}

// Binds kQuestion(call) as a function of the operator's arguments.
template <class Call, auto kQuestion>
void bind_question(py::module_& module, const char* name) {
  module.def(name,
             torch::wrap_pybind_function(&SignatureOf<Call>::template from_python<kQuestion>));
}

}  // namespace torch_ops::ops::linear
