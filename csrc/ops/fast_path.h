// From Python to the dispatcher without torch.ops' boxing, which costs as much as a launch.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

namespace torch_ops::ops {

namespace py = pybind11;

// Each read() takes the plain type and declines anything else.
inline bool read(py::handle object, at::Tensor& value) {
  if (!THPVariable_CheckExact(object.ptr())) return false;
  value = THPVariable_Unpack(object.ptr());
  return true;
}

inline bool read(py::handle object, bool& value) {
  value = object.ptr() == Py_True;
  return PyBool_Check(object.ptr());
}

inline bool read(py::handle object, std::string_view& value) {
  if (!PyUnicode_CheckExact(object.ptr())) return false;
  value = object.cast<std::string_view>();
  return true;
}

inline bool read(py::handle object, at::ScalarType& value) {
  if (!THPDtype_Check(object.ptr())) return false;
  value = reinterpret_cast<THPDtype*>(object.ptr())->scalar_type;
  return true;
}

inline bool read(py::handle object, at::Scalar& value) {
  if (PyFloat_CheckExact(object.ptr())) {
    value = PyFloat_AS_DOUBLE(object.ptr());
    return true;
  }
  if (!PyLong_CheckExact(object.ptr())) return false;
  int overflow = 0;
  value = static_cast<std::int64_t>(PyLong_AsLongLongAndOverflow(object.ptr(), &overflow));
  return overflow == 0;
}

inline bool read(py::handle object, std::int64_t& value) {
  at::Scalar number;
  if (!PyLong_CheckExact(object.ptr()) || !read(object, number)) return false;
  value = number.toLong();
  return true;
}

inline bool read(py::handle object, c10::SymInt& value) {
  std::int64_t number = 0;
  if (!read(object, number)) return false;
  value = number;
  return true;
}

template <class... Values>
bool read(py::handle object, std::variant<Values...>& value) {
  return (read(object, value.template emplace<Values>()) || ...);
}

template <class Value>
bool read(py::handle object, std::optional<Value>& value) {
  return object.is_none() || read(object, value.emplace());
}

template <class Value>
bool read(py::handle object, std::vector<Value>& values) {
  if (!PyList_CheckExact(object.ptr()) && !PyTuple_CheckExact(object.ptr())) return false;
  for (const py::handle item : object) {
    if (!read(item, values.emplace_back())) return false;
  }
  return true;
}

template <class>
using HandleFor = py::handle;

// Binds `function` so that it returns None where __torch_function__ may have a say or an argument
// has the wrong type: those are torch.ops' cases.
template <class Result, class... Arguments>
void define_fast_path(py::module_& module, const char* name, Result (*function)(Arguments...)) {
  const auto attempt = [function](HandleFor<Arguments>... objects) -> py::object {
    std::tuple<std::remove_cvref_t<Arguments>...> values;
    const auto read_all = [&](auto&... value) { return (read(objects, value) && ...); };
    if (at::impl::torch_function_mode_enabled() || !std::apply(read_all, values)) return py::none();
    Result result;
    {
      const py::gil_scoped_release unlocked;
      result = std::apply(function, values);
    }
    return py::cast(std::move(result));
  };
  module.def(name, torch::wrap_pybind_function(attempt));
}

}  // namespace torch_ops::ops
