// For bench/fit_cost_model.py: prices measured plans under trial values of the model's constants.
#include <pybind11/stl.h>

#include <bit>
#include <tuple>
#include <utility>
#include <vector>

#include "python/bindings.h"
#include "python/group_of.h"
#include "torch_ops/core/error.h"
#include "torch_ops/core/gemm/sm90/cost_model.h"

namespace torch_ops {
namespace {

// A CostModel's fields, in their order.
using Constants = std::array<double, sizeof(sm90::CostModel) / sizeof(double)>;

struct Workload {
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  std::optional<WeightFormat> format;
  bool quantize_x;
  bool is_gated;
  std::vector<std::int64_t> siblings;
  bool is_transposed;
  bool activates;
  bool adds_residual;
  bool batch_invariant;

  [[nodiscard]] LinearGroup group() const {
    LinearProblem problem = LinearProblem::contiguous(m, n, k, DType::kBFloat16);
    if (format) {
      problem.weight_format = *format;
      problem.weight = {packed::Layout{*format, n, k}.total_bytes(),
                        MatrixLayout::kMaxAlignmentBytes};
    }
    if (is_transposed) problem.weight = MatrixLayout::of(nullptr, n, problem.dtype, true);
    if (activates) problem.activation = Activation::kSilu;
    if (adds_residual) problem.residual = problem.out;
    problem.quantize_x = quantize_x;
    problem.batch_invariant = batch_invariant;
    return group_of(problem, is_gated, siblings);
  }
};

using Trial = std::pair<Workload, std::string>;  // With a plan's name.

class CostModelFit {
 public:
  CostModelFit(const decltype(DeviceDescription::resident_clusters)& resident_clusters,
               std::pair<double, double> rates, const std::vector<Trial>& trials)
      : device_{"", 90, resident_clusters[1], resident_clusters, ""} {
    std::tie(device_.rates.dram_bytes_per_us, device_.rates.flop_per_sm_us) = rates;
    for (const auto& [workload, name] : trials) {
      const LinearGroup group = workload.group();
      const Sm90Plan plan = std::get<Sm90Plan>(parse_plan(name));
      if (const char* why = sm90::lay_out(group, device_, plan, shapes_.emplace_back())) {
        fail(name, ": ", why);
      }
    }
  }

  [[nodiscard]] std::vector<double> estimates_us(const Constants& constants) const {
    const auto model = std::bit_cast<sm90::CostModel>(constants);
    std::vector<double> estimates;
    estimates.reserve(shapes_.size());
    for (const sm90::LaunchShape& shape : shapes_) {
      estimates.push_back(model.estimate_us(device_, shape));
    }
    return estimates;
  }

 private:
  DeviceDescription device_;
  std::vector<sm90::LaunchShape> shapes_;
};

}  // namespace

void bind_cost_model_fit(pybind11::module_& module) {
  pybind11::class_<Workload>(module, "Workload")
      .def(pybind11::init<std::int64_t, std::int64_t, std::int64_t, std::optional<WeightFormat>,
                          bool, bool, std::vector<std::int64_t>, bool, bool, bool, bool>());
  pybind11::class_<CostModelFit>(module, "CostModelFit")
      .def(pybind11::init<decltype(DeviceDescription::resident_clusters), std::pair<double, double>,
                          std::vector<Trial>>())
      .def("estimates_us", &CostModelFit::estimates_us);
}

}  // namespace torch_ops
