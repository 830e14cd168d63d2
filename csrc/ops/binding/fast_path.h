// From Python to the dispatcher without torch.ops' boxing, which costs as much as a launch.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

#include "ops/binding/module.h"
#include "ops/binding/operator.h"

namespace torch_ops::ops {

// Each read() converts an object of exactly the expected Python type. It returns false for any
// other, subclasses included.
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

inline bool read(py::handle object, std::int64_t& value) {
  if (!PyLong_CheckExact(object.ptr())) return false;
  int overflow = 0;
  value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  return overflow == 0;
}

inline bool read(py::handle object, at::Scalar& value) {
  if (PyFloat_CheckExact(object.ptr())) {
    value = PyFloat_AS_DOUBLE(object.ptr());
    return true;
  }
  std::int64_t integer = 0;
  if (!read(object, integer)) return false;
  value = integer;
  return true;
}

inline bool read(py::handle object, double& value) {
  at::Scalar number;
  if (!read(object, number)) return false;
  value = number.toDouble();
  return true;
}

inline bool read(py::handle object, c10::SymInt& value) {
  std::int64_t number = 0;
  if (!read(object, number)) return false;
  value = number;
  return true;
}

template <class Value>
bool read(py::handle object, std::optional<Value>& value) {
  return object.is_none() || read(object, value.emplace());
}

template <class Value>
bool read(py::handle object, std::vector<Value>& values) {
  if (!PyList_CheckExact(object.ptr()) && !PyTuple_CheckExact(object.ptr())) return false;
  const std::span items(PySequence_Fast_ITEMS(object.ptr()),
                        PySequence_Fast_GET_SIZE(object.ptr()));
  values.reserve(items.size());
  for (PyObject* item : items) {
    if (!read(item, values.emplace_back())) return false;
  }
  return true;
}

// Whether a __torch_function__ mode or TorchScript's tracer has to see the call.
inline bool is_observed() {
  return at::impl::torch_function_mode_enabled() ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

// None if the call is observed or an argument has another type: those are the cases for torch.ops.
// A function that writes its first argument gives that back.
template <class Result, class... Arguments>
py::object attempt(Result (*function)(Arguments...), std::span<PyObject* const> objects) {
  TORCH_CHECK_TYPE(objects.size() == sizeof...(Arguments), "expected ", sizeof...(Arguments),
                   " arguments, got ", objects.size());
  std::tuple<std::remove_cvref_t<Arguments>...> values;
  auto next = objects.begin();
  const auto read_all = [&](auto&... value) { return (read(*next++, value) && ...); };
  if (is_observed() || !std::apply(read_all, values)) return py::none();
  const auto call = [&] {
    const py::gil_scoped_release unlocked;
    return std::apply(function, values);
  };
  if constexpr (std::is_void_v<Result>) {
    call();
    return py::cast(std::get<0>(values));
  } else {
    return py::cast(call());
  }
}

template <auto... kOverloads>
PyObject* attempt_each(PyObject* /*module*/, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  py::object result = py::none();
  const auto if_declined = [&](auto overload) {
    if (result.is_none()) result = attempt(overload, std::span(objects, count));
  };
  (if_declined(kOverloads), ...);
  return result.release().ptr();
  END_HANDLE_TH_ERRORS
}

// Not through pybind11: its dispatcher would add to the host time of every call.
template <auto... kOverloads>
void bind_attempts(py::module_& module, const std::string& operator_name) {
  static const std::string name = "try_" + operator_name;
  const auto function =
      reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&attempt_each<kOverloads...>));
  static PyMethodDef methods[] = {{name.c_str(), function, METH_FASTCALL, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
}

template <class Call, class... Out>
inline constexpr auto kDispatchFromPython =
    &SignatureOf<Call, Out...>::template from_python<&dispatch<Call, Out...>>;

// Binds `try_<name>`, which takes all of the schema's arguments by position.
template <OperatorCall Call, OperatorCall... Overloads>
void bind_fast_path(py::module_& module) {
  bind_attempts<kDispatchFromPython<Call>, kDispatchFromPython<Overloads>...>(
      module, operator_name<Call>());
}

// And `try_<name>_out`.
template <OperatorCall Call>
void bind_fast_path_with_out(py::module_& module) {
  bind_fast_path<Call>(module);
  bind_attempts<kDispatchFromPython<Call, Tensor>>(module, operator_name<Call, Tensor>());
}

}  // namespace torch_ops::ops
