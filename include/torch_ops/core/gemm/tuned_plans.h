// Plans that won a measurement, and where they apply.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "torch_ops/core/device_description.h"
#include "torch_ops/core/gemm/linear_group.h"
#include "torch_ops/core/gemm/plan.h"

namespace torch_ops {

struct TunedPlan {
  std::string gpu;
  int sm_count = 0;
  DType dtype = DType::kFloat16;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t m_min = 0;  // Both ends are included.
  std::int64_t m_max = 0;
  Plan plan;
  WeightFormat weight_format{};
  bool is_gated = false;
  std::vector<std::int64_t> siblings{};  // The N of each layer after the first.
};

class TunedPlans {
 public:
  explicit TunedPlans(std::vector<TunedPlan> plans = {}) : plans_(std::move(plans)) {}

  // Null if nothing like this problem was measured on such a device.
  [[nodiscard]] const Plan* find(const LinearGroup& group, const DeviceDescription& device) const;
  [[nodiscard]] const Plan* find(const LinearProblem& layer,
                                 const DeviceDescription& device) const {
    return find(LinearGroup(layer), device);
  }

  [[nodiscard]] bool is_only_for_others(const DeviceDescription& device) const;

 private:
  std::vector<TunedPlan> plans_;
};

}  // namespace torch_ops
