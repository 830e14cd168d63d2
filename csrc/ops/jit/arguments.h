// Python objects as a run-time kernel's arguments, checked against its parameters.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace torch_ops::ops::jit {

namespace py = pybind11;

struct KernelParameter {
  // torch_ops.jit.Parameter says what each takes.
  enum class Kind : std::uint8_t {
    kPointer,
    kBool,
    kSigned,
    kUnsigned,
    kFloat,
    kBFloat,
    kTexture,
    kSurface,
    kVector,
    kBytes,
    kWord,
    kUntyped,
  };

  std::string label;  // "add: argument 2 (const float* b)"
  Kind kind;
  std::size_t bytes;
  std::vector<at::ScalarType> dtypes;  // Empty if any will do.
  std::size_t alignment;               // Of what it points to.
  bool is_written;
  std::vector<KernelParameter> elements;  // Of a vector type.

  static KernelParameter from_python(const std::string& label, py::handle parameter);
};

class KernelArguments {
 public:
  // `objects` has one for each parameter, and keeps the tensors alive.
  KernelArguments(const std::vector<KernelParameter>& parameters, const py::tuple& objects);
  KernelArguments(const KernelArguments&) = delete;
  KernelArguments& operator=(const KernelArguments&) = delete;

  void** addresses() { return addresses_.data(); }
  // Of the tensors and textures, if there are any.
  [[nodiscard]] std::optional<at::DeviceIndex> device() const { return device_; }
  // Bumps the written tensors' versions, so that autograd notices if it has saved one of them.
  void mark_tensors_as_written() const;

 private:
  void read(const KernelParameter& parameter, py::handle object, void* value);
  void read_vector(const KernelParameter& parameter, py::handle object, void* value);
  void* address_of(const KernelParameter& parameter, py::handle object);
  std::uint64_t handle_of(const KernelParameter& parameter, py::handle object);
  void check_device(const KernelParameter& parameter, at::Device device);

  c10::SmallVector<std::uint64_t, 32> values_;
  c10::SmallVector<void*, 16> addresses_;
  c10::SmallVector<at::Tensor, 4> written_;
  std::optional<at::DeviceIndex> device_;
};

// The object as a Python int, if it is one, is a NumPy bool or has __index__. A null object for
// anything else, and for tensors.
py::object as_integer(py::handle object);

// For an error: "2.5 (float)".
std::string describe_object(py::handle object);

}  // namespace torch_ops::ops::jit
