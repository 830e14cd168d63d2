// The base of torch_ops.jit.Kernel: a launch, from Python's arguments to the driver.
#include <ATen/Context.h>
#include <c10/cuda/CUDAGuard.h>
#include <pybind11/stl.h>

#include <array>
#include <atomic>
#include <functional>
#include <limits>
#include <string_view>

#include "ops/binding/module.h"
#include "ops/jit/arguments.h"
#include "torch_ops/jit.h"

namespace torch_ops::ops::jit {

// So that `jit::` also finds the kernel library's names from in here.
using namespace torch_ops::jit;

namespace {

struct LaunchOptions {
  jit::Launch launch;
  bool has_grid = false;
  bool has_block = false;
  std::optional<std::int64_t> threads;
};

class CheckedKernel {
 public:
  CheckedKernel(std::string name, jit::Library& library, std::string symbol,
                const py::sequence& parameters)
      : name_(std::move(name)),
        parameters_(read_parameters(parameters)),
        kernel_(library, std::move(symbol), parameter_bytes()) {}

  void launch(const py::tuple& objects, const py::dict& keywords) {
    check_count(objects);
    LaunchOptions options = read_options(keywords);
    KernelArguments arguments(parameters_, objects);
    on_device(arguments.device(), [&](cudaStream_t stream) {
      jit::Launch& launch = options.launch;
      if (!options.has_block) launch.block = best_block(launch.shared_bytes, stream);
      if (options.threads) launch.grid = kernel_.grid_for(*options.threads, launch);
      kernel_.launch(launch, arguments.addresses(), stream);
    });
    arguments.mark_tensors_as_written();
  }

  py::list pack(const py::args& objects) const {
    check_count(objects);
    KernelArguments arguments(parameters_, objects);
    py::list values;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      values.append(
          py::bytes(static_cast<const char*>(arguments.addresses()[i]), parameters_[i].bytes));
    }
    return values;
  }

  std::array<int, 7> occupancy(std::optional<int> block, std::int64_t shared_bytes) {
    jit::Occupancy of{};
    on_device({},
              [&](cudaStream_t stream) { of = kernel_.occupancy(block, shared_bytes, stream); });
    return {of.block,     of.blocks_per_sm,       of.resident_blocks, of.best_block,
            of.registers, of.static_shared_bytes, of.local_bytes};
  }

 private:
  [[nodiscard]] std::vector<KernelParameter> read_parameters(const py::sequence& given) const {
    std::vector<KernelParameter> parameters;
    for (const py::handle parameter : given) {
      const std::string label = concat(name_, ": argument ", parameters.size() + 1, " (",
                                       std::string(py::str(parameter)), ")");
      parameters.push_back(KernelParameter::from_python(label, parameter));
    }
    return parameters;
  }

  [[nodiscard]] std::vector<std::size_t> parameter_bytes() const {
    std::vector<std::size_t> sizes;
    sizes.reserve(parameters_.size());
    for (const KernelParameter& parameter : parameters_) sizes.push_back(parameter.bytes);
    return sizes;
  }

  template <class Function>
  void on_device(std::optional<at::DeviceIndex> device, Function function) const {
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::OptionalCUDAGuard guard;
    if (device && *device != c10::cuda::current_device()) guard.set_index(*device);
    const auto attempt = [&] {
      const py::gil_scoped_release unlocked;
      function(c10::cuda::getCurrentCUDAStream());
    };
    try {
      attempt();
    } catch (const OutOfMemoryError&) {
      retry_making_room(attempt);
    } catch (const UnsupportedError& error) {
      raise_native("UnsupportedError", concat(name_, ": ", error.what()));
    } catch (const Error& error) {
      throw std::runtime_error(concat(name_, ": ", error.what()));
    }
  }

  // The driver needs memory for a kernel's code, variables and stacks, which PyTorch's cache may be
  // holding. A launch that failed for lack of it has run nothing, so it is safe to repeat.
  void retry_making_room(const std::function<void()>& attempt) const {
    const py::cpp_function from_python([&] {
      try {
        attempt();
      } catch (const OutOfMemoryError& error) {
        raise_native("OutOfMemoryError", error.what());
      } catch (const UnsupportedError& error) {
        raise_native("UnsupportedError", error.what());
      }
    });
    py::module_::import("torch_ops._allocation").attr("making_room")(name_, from_python);
  }

  [[noreturn]] static void raise_native(const char* type, const std::string& message) {
    py::set_error(py::module_::import("torch_ops._C").attr(type), message.c_str());
    throw py::error_already_set();
  }

  // The search takes longer than a launch, so the last answer is cached in one atomic word: the
  // block size in its low 16 bits, and the shared bytes and device that it is for above them.
  unsigned best_block(std::int64_t shared_bytes, cudaStream_t stream) {
    const std::int64_t question = shared_bytes << 8 | c10::cuda::current_device();
    std::int64_t known = best_block_.load(std::memory_order_relaxed);
    if (known >> 16 != question) {
      known = question << 16 | kernel_.occupancy({}, shared_bytes, stream).best_block;
      best_block_.store(known, std::memory_order_relaxed);
    }
    return known & 0xffff;
  }

  void check_count(const py::tuple& objects) const {
    if (objects.size() == parameters_.size()) return;
    const std::string missing = objects.size() < parameters_.size()
                                    ? concat(". ", parameters_[objects.size()].label, " is missing")
                                    : "";
    throw py::type_error(concat(name_, ": expected ", parameters_.size(), " arguments, got ",
                                objects.size(), missing));
  }

  [[nodiscard]] std::int64_t read_count(std::string_view keyword, py::handle object,
                                        std::int64_t most) const {
    const py::object integer = as_integer(object);
    if (!integer) {
      throw py::type_error(
          concat(name_, ": expected integers for `", keyword, "`, got ", describe_object(object)));
    }
    int overflow = 0;
    const std::int64_t count = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
    if (count >= 0 && count <= most) return count;
    throw py::value_error(concat(name_, ": expected `", keyword, "` from 0 to ", most, ", got ",
                                 describe_object(object)));
  }

  [[nodiscard]] dim3 read_dims(std::string_view keyword, py::handle object) const {
    const auto read_side = [&](py::handle side) {
      return static_cast<unsigned>(read_count(keyword, side, std::numeric_limits<int>::max()));
    };
    if (!PyTuple_Check(object.ptr()) && !PyList_Check(object.ptr())) return read_side(object);
    const py::tuple given = py::reinterpret_borrow<py::object>(object);
    if (given.empty() || given.size() > 3) {
      throw py::value_error(
          concat(name_, ": expected 1 to 3 sizes for `", keyword, "`, got ", given.size()));
    }
    std::array sides{1U, 1U, 1U};
    for (std::size_t i = 0; i < given.size(); ++i) sides[i] = read_side(given[i]);
    return {sides[0], sides[1], sides[2]};
  }

  [[nodiscard]] LaunchOptions read_options(const py::dict& keywords) const {
    LaunchOptions options;
    jit::Launch& launch = options.launch;
    for (const auto& [key, value] : keywords) {
      const auto keyword = key.cast<std::string_view>();
      const bool is_given = !value.is_none();
      if (keyword == "grid") {
        options.has_grid = is_given;
        if (is_given) launch.grid = read_dims(keyword, value);
      } else if (keyword == "block") {
        options.has_block = is_given;
        if (is_given) launch.block = read_dims(keyword, value);
      } else if (keyword == "threads") {
        if (is_given)
          options.threads = read_count(keyword, value, std::numeric_limits<std::int64_t>::max());
      } else if (keyword == "cluster") {
        if (is_given) launch.cluster = read_dims(keyword, value);
      } else if (keyword == "shared_bytes") {
        launch.shared_bytes = read_count(keyword, value, std::numeric_limits<int>::max());
      } else if (keyword == "cooperative") {
        launch.cooperative = py::bool_(py::reinterpret_borrow<py::object>(value));
      } else if (keyword == "pdl") {
        launch.starts_early = py::bool_(py::reinterpret_borrow<py::object>(value));
      } else {
        throw py::type_error(concat(name_,
                                    ": expected grid, block, threads, cluster, shared_bytes, "
                                    "cooperative or pdl as a keyword, got ",
                                    keyword));
      }
    }
    if (options.threads ? options.has_grid : !options.has_grid || !options.has_block) {
      throw py::type_error(concat(name_, ": expected either `grid` and `block`, or `threads`"));
    }
    return options;
  }

  std::string name_;
  std::vector<KernelParameter> parameters_;
  jit::Kernel kernel_;
  std::atomic<std::int64_t> best_block_ = -1;
};

// The type's own call slot: a method bound by pybind11 would add a microsecond to each launch.
PyObject* call(PyObject* self, PyObject* objects, PyObject* keywords) {
  try {
    py::handle(self).cast<CheckedKernel&>().launch(
        py::reinterpret_borrow<py::tuple>(objects),
        keywords != nullptr ? py::reinterpret_borrow<py::dict>(keywords) : py::dict());
    Py_RETURN_NONE;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::overflow_error& error) {
    py::set_error(PyExc_OverflowError, error.what());
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

}  // namespace

TORCH_OPS_BINDINGS(module) {
  // Looking a library up hashes all its code, so Python does it once for all of a module's kernels.
  const py::class_<jit::Library> library_type(module, "KernelLibrary");
  module.def("kernel_library", &jit::Library::of, py::return_value_policy::reference);
  py::class_<CheckedKernel>(
      module, "CheckedKernel",
      py::custom_type_setup([](PyHeapTypeObject* type) { type->ht_type.tp_call = call; }))
      .def(py::init<std::string, jit::Library&, std::string, const py::sequence&>())
      .def("_pack", &CheckedKernel::pack)
      .def("_occupancy", &CheckedKernel::occupancy);
}

}  // namespace torch_ops::ops::jit
