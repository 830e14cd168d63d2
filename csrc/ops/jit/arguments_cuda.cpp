#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>

#include "ops/binding/argument_checks.h"
#include "ops/binding/storage_check.h"
#include "ops/jit/arguments.h"
#include "torch_ops/core/arithmetic.h"
#include "torch_ops/core/error.h"

namespace torch_ops::ops::jit {
namespace {

using Kind = KernelParameter::Kind;

template <class Exception, class... Parts>
[[noreturn]] void refuse(const KernelParameter& parameter, const Parts&... expected_and_got) {
  throw Exception(concat(parameter.label, " expects ", expected_and_got...));
}

template <class Value>
void put(void* to, Value value) {
  std::memcpy(to, static_cast<const void*>(&value), sizeof(Value));
}

bool has_no_signature(Kind kind) { return kind == Kind::kWord || kind == Kind::kUntyped; }

// A narrower parameter reads the result's low bytes, which come first on a little-endian GPU.
std::uint64_t read_integer(const KernelParameter& parameter, py::handle object) {
  const py::object integer = as_integer(object);
  if (!integer) refuse<py::type_error>(parameter, "an integer, got ", describe_object(object));
  const std::size_t bits = parameter.kind == Kind::kBool ? 1 : 8 * parameter.bytes;
  const bool may_be_negative = parameter.kind == Kind::kSigned || has_no_signature(parameter.kind);
  const std::int64_t least = may_be_negative ? std::int64_t{-1} << (bits - 1) : 0;
  const std::uint64_t most =
      ~std::uint64_t{0} >> (64 - bits) >> (parameter.kind == Kind::kSigned ? 1 : 0);

  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  const bool fits = overflow == 0 ? value >= least && std::cmp_less_equal(value, most)
                                  : overflow > 0 && integer <= py::int_(most);
  if (!fits) {
    refuse<std::overflow_error>(parameter, "an integer from ", least, " to ", most, ", got ",
                                describe_object(object));
  }
  return overflow == 0 ? value : PyLong_AsUnsignedLongLong(integer.ptr());
}

// Rounding to odd keeps a second rounding, to 16 bits, from differing from a single one.
float rounded_to_odd(double value) {
  auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  if (std::abs(nearest) > std::abs(value)) nearest = std::nextafter(nearest, 0.0F);
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(nearest) | 1);
}

bool is_real_number(py::handle object) {
  if (PyFloat_Check(object.ptr()) || PyLong_Check(object.ptr())) return true;
  return py::isinstance(object, py::module_::import("numbers").attr("Real"));
}

void read_float(const KernelParameter& parameter, py::handle object, void* to) {
  if (!is_real_number(object))
    refuse<py::type_error>(parameter, "a number, got ", describe_object(object));
  const double value = PyFloat_AsDouble(object.ptr());
  const bool is_beyond_double = value == -1 && PyErr_Occurred() != nullptr;
  if (is_beyond_double) PyErr_Clear();
  const auto put_rounded = [&](auto rounded) {
    if (is_beyond_double || (std::isfinite(value) && std::isinf(static_cast<double>(rounded)))) {
      refuse<std::overflow_error>(parameter, "a number within its range, got ",
                                  describe_object(object));
    }
    put(to, rounded);
  };
  if (parameter.bytes == 8) return put_rounded(value);
  if (parameter.bytes == 4) return put_rounded(static_cast<float>(value));
  if (parameter.kind == Kind::kBFloat) return put_rounded(at::BFloat16(rounded_to_odd(value)));
  put_rounded(at::Half(rounded_to_odd(value)));
}

void read_bytes(const KernelParameter& parameter, py::handle object, void* to) {
  Py_buffer buffer;
  const bool has_buffer = PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_SIMPLE) == 0;
  const bool fits = has_buffer && std::cmp_equal(buffer.len, parameter.bytes);
  if (fits) std::memcpy(to, buffer.buf, parameter.bytes);
  has_buffer ? PyBuffer_Release(&buffer) : PyErr_Clear();
  if (fits) return;
  refuse<py::type_error>(parameter, "a buffer of ", parameter.bytes,
                         " bytes, such as struct.pack makes, got ", describe_object(object));
}

bool is_tensor_or_none(py::handle object) {
  return object.is_none() || THPVariable_Check(object.ptr()) ||
         py::hasattr(object, "strided_tensor");
}

}  // namespace

py::object as_integer(py::handle object) {
  if (PyLong_Check(object.ptr())) return py::reinterpret_borrow<py::object>(object);
  if (THPVariable_Check(object.ptr())) return {};
  if (std::string_view(Py_TYPE(object.ptr())->tp_name).starts_with("numpy.bool")) {
    return py::bool_(py::reinterpret_borrow<py::object>(object));
  }
  auto integer = py::reinterpret_steal<py::object>(PyNumber_Index(object.ptr()));
  if (!integer) PyErr_Clear();
  return integer;
}

std::string describe_object(py::handle object) {
  if (THPVariable_Check(object.ptr())) return "a tensor";
  const auto brief = py::module_::import("reprlib").attr("repr")(object).cast<std::string>();
  return concat(brief, " (", Py_TYPE(object.ptr())->tp_name, ")");
}

KernelParameter KernelParameter::from_python(const std::string& label, py::handle parameter) {
  const std::map<std::string, Kind> kinds{
      {"pointer", Kind::kPointer},   {"bool", Kind::kBool},       {"signed", Kind::kSigned},
      {"unsigned", Kind::kUnsigned}, {"float", Kind::kFloat},     {"bfloat", Kind::kBFloat},
      {"texture", Kind::kTexture},   {"surface", Kind::kSurface}, {"vector", Kind::kVector},
      {"bytes", Kind::kBytes},       {"word", Kind::kWord},       {"untyped", Kind::kUntyped}};
  std::vector<at::ScalarType> dtypes;
  for (const py::handle dtype : parameter.attr("dtypes")) {
    TORCH_CHECK_TYPE(THPDtype_Check(dtype.ptr()), "expected a dtype, got ", describe_object(dtype));
    dtypes.push_back(reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type);
  }
  std::vector<KernelParameter> elements;
  for (const py::handle element : parameter.attr("elements"))
    elements.push_back(from_python(label, element));
  return {label,
          kinds.at(parameter.attr("kind").cast<std::string>()),
          parameter.attr("size").cast<std::size_t>(),
          dtypes,
          parameter.attr("alignment").cast<std::size_t>(),
          parameter.attr("is_written").cast<bool>(),
          elements};
}

KernelArguments::KernelArguments(const std::vector<KernelParameter>& parameters,
                                 const py::tuple& objects) {
  std::size_t words = 0;
  for (const KernelParameter& parameter : parameters) words += ceil_div(parameter.bytes, 8);
  values_.resize(words);
  std::uint64_t* value = values_.data();
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    read(parameters[i], PyTuple_GET_ITEM(objects.ptr(), i), value);
    addresses_.push_back(value);
    value += ceil_div(parameters[i].bytes, 8);
  }
}

void KernelArguments::read(const KernelParameter& parameter, py::handle object, void* value) {
  switch (parameter.kind) {
    case Kind::kPointer:
      return put(value, address_of(parameter, object));
    case Kind::kFloat:
    case Kind::kBFloat:
      return read_float(parameter, object, value);
    case Kind::kVector:
      return read_vector(parameter, object, value);
    case Kind::kBytes:
      return read_bytes(parameter, object, value);
    case Kind::kTexture:
    case Kind::kSurface:
      return put(value, handle_of(parameter, object));
    default:
      break;
  }
  if (!PyLong_Check(object.ptr())) {
    const bool is_wide = parameter.bytes == 8;
    if (is_wide && has_no_signature(parameter.kind) && is_tensor_or_none(object)) {
      return put(value, address_of(parameter, object));
    }
    // A texture or surface may be declared as an 8-byte integer, or through a typedef.
    if (is_wide && parameter.kind != Kind::kSigned && py::hasattr(object, "_kernel_argument")) {
      return put(value, handle_of(parameter, object));
    }
    if (parameter.kind == Kind::kUntyped && !as_integer(object)) {
      const bool is_float = parameter.bytes >= 4 && is_real_number(object);
      return is_float ? read_float(parameter, object, value) : read_bytes(parameter, object, value);
    }
  }
  put(value, read_integer(parameter, object));
}

void KernelArguments::read_vector(const KernelParameter& parameter, py::handle object,
                                  void* value) {
  const bool is_sequence = PyTuple_Check(object.ptr()) || PyList_Check(object.ptr());
  if (!is_sequence || py::len(object) != parameter.elements.size()) {
    refuse<py::type_error>(parameter, "a tuple of ", parameter.elements.size(), " numbers, got ",
                           describe_object(object));
  }
  for (std::size_t i = 0; i < parameter.elements.size(); ++i) {
    const KernelParameter& element = parameter.elements[i];
    std::uint64_t word = 0;
    read(element, py::object(object[py::int_(i)]), &word);
    std::memcpy(static_cast<std::byte*>(value) + i * element.bytes, &word, element.bytes);
  }
}

void* KernelArguments::address_of(const KernelParameter& parameter, py::handle object) {
  if (object.is_none()) return nullptr;
  const bool is_plain = THPVariable_Check(object.ptr());
  const py::object unwrapped =
      is_plain ? py::object() : py::getattr(object, "strided_tensor", py::none());
  if (!is_plain && !THPVariable_Check(unwrapped.ptr())) {
    refuse<py::type_error>(parameter, "a tensor or None, got ", describe_object(object));
  }
  const at::Tensor& tensor = THPVariable_Unpack(is_plain ? object.ptr() : unwrapped.ptr());

  if (!parameter.dtypes.empty() &&
      std::ranges::count(parameter.dtypes, tensor.scalar_type()) == 0) {
    refuse<py::type_error>(parameter, "a tensor of ", name_of(parameter.dtypes.front()), ", got ",
                           name_of(tensor.scalar_type()));
  }
  if (!tensor.has_storage() || tensor.is_nested() || tensor._is_zerotensor() || tensor.is_conj() ||
      tensor.is_neg() ||
      tensor.key_set().has_any(
          c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::Functionalize}))) {
    refuse<py::type_error>(
        parameter,
        "a tensor whose memory holds its values, got a sparse, lazily conjugated or wrapped one");
  }
  check_storage(parameter.label, "the tensor", tensor);
  if (is_plain && !tensor.is_contiguous()) {
    refuse<py::value_error>(parameter, "a contiguous tensor, got shape ", tensor.sizes(),
                            " with strides ", tensor.strides(),
                            ". If the kernel minds the strides, pass jit.strided(tensor).");
  }
  void* address =
      parameter.is_written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  if (const auto offset = reinterpret_cast<std::uintptr_t>(address) % parameter.alignment;
      offset != 0) {
    refuse<py::value_error>(parameter, "a tensor aligned to ", parameter.alignment,
                            " bytes, got one ", offset, " bytes off");
  }
  if (parameter.is_written) {
    if (tensor.requires_grad() && at::GradMode::is_enabled()) {
      refuse<py::value_error>(parameter,
                              "a tensor that it may write, got one that requires grad. Make the "
                              "pointer const, or launch under torch.no_grad().");
    }
    if (!tensor.is_inference()) written_.push_back(tensor);
  }
  check_device(parameter, tensor.device());
  return address;
}

std::uint64_t KernelArguments::handle_of(const KernelParameter& parameter, py::handle object) {
  const py::object describe = py::getattr(object, "_kernel_argument", py::none());
  const py::tuple answer = describe.is_none() ? py::make_tuple("", 0, 0) : py::tuple(describe());
  const auto kind = answer[0].cast<std::string>();
  if (parameter.kind == Kind::kTexture && kind != "texture") {
    refuse<py::type_error>(parameter, "a cuda.Texture, got ", describe_object(object));
  }
  if (parameter.kind == Kind::kSurface && kind != "surface") {
    refuse<py::type_error>(parameter, "a cuda.Surface, got ", describe_object(object));
  }
  check_device(parameter, {at::kCUDA, answer[2].cast<at::DeviceIndex>()});
  return answer[1].cast<std::uint64_t>();
}

void KernelArguments::check_device(const KernelParameter& parameter, at::Device device) {
  if (!device.is_cuda())
    refuse<py::value_error>(parameter, "a tensor on a CUDA device, got ", device);
  if (device_ && *device_ != device.index()) {
    refuse<py::value_error>(parameter, "the earlier arguments' device, ",
                            at::Device(at::kCUDA, *device_), ", got ", device);
  }
  device_ = device.index();
}

void KernelArguments::mark_tensors_as_written() const {
  for (const at::Tensor& tensor : written_) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace torch_ops::ops::jit
