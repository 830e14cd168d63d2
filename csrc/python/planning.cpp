// The linear layer's planner and its inputs, for the tuner, the tests and the benchmarks.
#include <pybind11/stl.h>

#include "python/bindings.h"
#include "python/group_of.h"
#include "torch_ops/core/device_description.h"
#include "torch_ops/core/gemm/planner.h"
#include "torch_ops/core/gemm/sm90/kernel_table.h"
#include "torch_ops/core/gemm/sm90/segments.h"
#include "torch_ops/core/gemm/tuned_plans.h"
#ifdef TORCH_OPS_WITH_CUDA
#include "torch_ops/gemm.h"
#endif

namespace torch_ops {
namespace {

namespace py = pybind11;

void bind_kernel_table(py::module_& module) {
  using sm90::KernelRow;
  py::class_<KernelRow>(module, "KernelRow")
      .def_property_readonly(
          "is_packed",
          [](const KernelRow& row) { return row.weights.operands != sm90::Operands::kDense; })
      .def_property_readonly(
          "quantizes_x",
          [](const KernelRow& row) { return row.weights.operands == sm90::Operands::kFloat8; })
      .def_property_readonly("is_transposed",
                             [](const KernelRow& row) { return row.weights.is_transposed; })
      .def_property_readonly("has_transposed_x",
                             [](const KernelRow& row) { return row.weights.has_transposed_x; })
      .def_property_readonly("sums_segments",
                             [](const KernelRow& row) { return row.weights.sums_segments; })
      .def_property_readonly(
          "is_summed",
          [](const KernelRow& row) { return row.scheduler == sm90::SchedulerKind::kSummed; })
      .def_property_readonly("is_grouped", &KernelRow::is_grouped)
      .def_property_readonly("keeps_slopes", &KernelRow::keeps_slopes)
      .def_property_readonly("is_ping_pong", &KernelRow::is_ping_pong)
      .def_property_readonly("max_features", &KernelRow::max_features)
      .def_property_readonly("max_tokens",
                             [](const KernelRow& row) { return row.budget.max_tokens; })
      .def_property_readonly("blocks_per_sm",
                             [](const KernelRow& row) { return row.budget.blocks_per_sm; })
      .def_property_readonly("is_gated", &KernelRow::is_gated)
      .def_property_readonly("has_siblings", [](const KernelRow& row) {
        return row.scheduler == sm90::SchedulerKind::kSiblings;
      });
  module.attr("KERNELS") = py::cast(sm90::kKernels, py::return_value_policy::copy);
}

void bind_device_description(py::module_& module) {
  py::class_<DeviceRates>(module, "DeviceRates")
      .def_readonly("dram_bytes_per_us", &DeviceRates::dram_bytes_per_us)
      .def_readonly("flop_per_sm_us", &DeviceRates::flop_per_sm_us);

  py::class_<DeviceDescription>(module, "DeviceDescription")
      .def_readonly("rates", &DeviceDescription::rates)
      .def_readonly("name", &DeviceDescription::name)
      .def_readonly("sm_count", &DeviceDescription::sm_count)
      .def_readonly("resident_clusters", &DeviceDescription::resident_clusters)
      .def_readonly("sm90_obstacle", &DeviceDescription::sm90_obstacle);
}

void bind_formats(py::module_& module) {
  py::enum_<DType>(module, "DType")
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float32", DType::kFloat32)
      .value("float64", DType::kFloat64);

  py::enum_<WeightEncoding>(module, "WeightEncoding")
      .value("dense", WeightEncoding::kDense)
      .value("lossless", WeightEncoding::kLossless)
      .value("fp8", WeightEncoding::kFloat8)
      .value("int8", WeightEncoding::kInt8)
      .value("int4", WeightEncoding::kInt4)
      .value("mxfp4", WeightEncoding::kMxFloat4);

  py::enum_<GroupScale>(module, "GroupScale")
      .value("none", GroupScale::kNone)
      .value("exponent", GroupScale::kExponent)
      .value("float16", GroupScale::kFloat16)
      .value("bfloat16", GroupScale::kBFloat16)
      .value("float32", GroupScale::kFloat32);

  py::class_<WeightFormat>(module, "WeightFormat")
      .def(py::init<>())
      .def(py::init<WeightEncoding, GroupScale, bool, int>())
      .def("is_packed", &WeightFormat::is_packed);
}

}  // namespace

void bind_planning(py::module_& module) {
  bind_kernel_table(module);
  bind_device_description(module);
  bind_formats(module);

  py::class_<TunedPlan>(module, "TunedPlan")
      .def(py::init([](std::string gpu, int sm_count, DType dtype, std::int64_t n, std::int64_t k,
                       std::int64_t m_min, std::int64_t m_max, std::string_view plan,
                       WeightFormat weight_format, bool is_gated,
                       std::vector<std::int64_t> siblings) {
        return TunedPlan{std::move(gpu),
                         sm_count,
                         dtype,
                         n,
                         k,
                         m_min,
                         m_max,
                         parse_plan(plan),
                         weight_format,
                         is_gated,
                         std::move(siblings)};
      }));

  module.attr("MAX_LAYERS") = kMaxLayers;
  module.def("invariant_segments", sm90::invariant_segments);
  module.def(
      "choose_plan",
      [](std::int64_t m, std::int64_t n, std::int64_t k, DType dtype,
         const DeviceDescription& device, bool is_gated,
         const std::vector<std::int64_t>& siblings) {
        const LinearProblem first = LinearProblem::contiguous(m, n, k, dtype);
        return plan_name(choose_plan(group_of(first, is_gated, siblings), device).plan);
      },
      py::arg("m"), py::arg("n"), py::arg("k"), py::arg("dtype"), py::arg("device"),
      py::arg("is_gated") = false, py::arg("siblings") = py::tuple());

#ifdef TORCH_OPS_WITH_CUDA
  module.def("use_tuned_plans", use_tuned_plans);
  module.def("cublaslt_version", cublaslt_version);
  module.def("describe_device", [](std::uintptr_t stream) {
    return describe_device(reinterpret_cast<cudaStream_t>(stream));
  });
#endif
}

}  // namespace torch_ops
