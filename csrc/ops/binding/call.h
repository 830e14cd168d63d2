// A call is a struct whose fields are an operator's arguments, in order, with a Schema beside them:
//
//   struct DotCall {
//     static constexpr Schema kSchema{"dot", "Tensor x, Tensor y", "Tensor"};
//     const Tensor& x;
//     const Tensor& y;
//   };
//
// All signatures for the dispatcher and for Python are derived from those fields. PyTorch checks
// their types, but not their names, against the schema when the library loads.
#pragma once

#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

namespace torch_ops::ops {

using at::Tensor;

// No argument is keyword-only: PyTorch's vmap and DTensor rules cannot take such tensors.
struct Schema {
  std::string_view name;  // With the overload, if there is one: "scale.Tensor".
  std::string_view arguments;
  // "Tensor", "Tensor[]", "(Tensor, Tensor, ...)", or "()" if it only writes its first argument.
  std::string_view result;

  [[nodiscard]] constexpr bool writes() const {
    return arguments.find('!') != std::string_view::npos;
  }
  [[nodiscard]] constexpr int argument_count() const {
    int count = 1;
    int depth = 0;  // A default such as [1, 1] has commas too.
    for (const char each : arguments) {
      if (each == '[') ++depth;
      if (each == ']') --depth;
      if (each == ',' && depth == 0) ++count;
    }
    return count;
  }
};

template <class Call>
concept OperatorCall = std::is_same_v<decltype(Call::kSchema), const Schema>;

// References to all fields. C++20 can unpack a struct only into a list of names of the right
// length.
template <OperatorCall Call>
auto fields_of(const Call& call) {
  constexpr auto kCount = Call::kSchema.argument_count();
  static_assert(kCount <= 16);
  // clang-format off
#define TORCH_OPS_UNPACK(count, ...) \
  if constexpr (kCount == (count)) { const auto& [__VA_ARGS__] = call; return std::tie(__VA_ARGS__); }
  TORCH_OPS_UNPACK(1, a)
  TORCH_OPS_UNPACK(2, a, b)
  TORCH_OPS_UNPACK(3, a, b, c)
  TORCH_OPS_UNPACK(4, a, b, c, d)
  TORCH_OPS_UNPACK(5, a, b, c, d, e)
  TORCH_OPS_UNPACK(6, a, b, c, d, e, f)
  TORCH_OPS_UNPACK(7, a, b, c, d, e, f, g)
  TORCH_OPS_UNPACK(8, a, b, c, d, e, f, g, h)
  TORCH_OPS_UNPACK(9, a, b, c, d, e, f, g, h, i)
  TORCH_OPS_UNPACK(10, a, b, c, d, e, f, g, h, i, j)
  TORCH_OPS_UNPACK(11, a, b, c, d, e, f, g, h, i, j, k)
  TORCH_OPS_UNPACK(12, a, b, c, d, e, f, g, h, i, j, k, l)
  TORCH_OPS_UNPACK(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  TORCH_OPS_UNPACK(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  TORCH_OPS_UNPACK(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  TORCH_OPS_UNPACK(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
#undef TORCH_OPS_UNPACK
  // clang-format on
}

using OptionalTensors = c10::ArrayRef<std::optional<Tensor>>;

// How a field's value travels: as a parameter of the dispatcher's, and as a value read from Python.
template <class Field>
struct Passing {
  using Parameter =
      std::conditional_t<std::is_trivially_copyable_v<Field> || std::is_same_v<Field, c10::SymInt>,
                         Field, const Field&>;
  using Value = Field;
};
template <>
struct Passing<at::TensorList> {
  using Parameter = at::TensorList;
  using Value = std::vector<Tensor>;
};
template <>
struct Passing<at::IntArrayRef> {
  using Parameter = at::IntArrayRef;
  using Value = std::vector<std::int64_t>;
};
template <>
struct Passing<OptionalTensors> {
  using Parameter = const c10::List<std::optional<Tensor>>&;
  using Value = std::vector<std::optional<Tensor>>;
};

// Only a list of optional tensors has to be converted on the way.
// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): they are used within one expression.
const auto& to_field(const auto& parameter) { return parameter; }
const auto& to_parameter(const auto& field) { return field; }
// NOLINTEND(bugprone-return-const-ref-from-parameter)
inline auto to_field(const c10::List<std::optional<Tensor>>& list) { return list.vec(); }
inline auto to_parameter(OptionalTensors field) {
  using List = c10::List<std::optional<Tensor>>;
  // Making a list takes an allocation and a locked look-up of its type, so all calls share one
  // empty list.
  static const List* const none = new List;
  return field.empty() ? *none : List(field);
}

// Never called: its return type is the C++ type of the schema's result.
template <class Call>
auto declare_result() {
  constexpr std::string_view kResult = Call::kSchema.result;
  if constexpr (kResult == "Tensor") {
    return Tensor();
  } else if constexpr (kResult == "Tensor[]") {
    return std::vector<Tensor>();
  } else if constexpr (kResult != "()") {
    return std::tuple_cat(std::array<Tensor, std::ranges::count(kResult, ',') + 1>());
  }
}

// `Out` is nothing, or the Tensor that comes first in the out= form.
template <class Call, class Fields, class... Out>
struct FlatSignature;

template <class Call, class... Fields, class... Out>
struct FlatSignature<Call, std::tuple<const Fields&...>, Out...> {
  using Result = std::conditional_t<sizeof...(Out) == 0, decltype(declare_result<Call>()), void>;
  using Type = Result(const Out&..., typename Passing<Fields>::Parameter...);

  // kFunction(call, out...), as the dispatcher calls it and as Python does.
  template <auto kFunction>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes a SymInt by value.
  static Result kernel(const Out&... out, Passing<Fields>::Parameter... arguments) {
    return kFunction(Call{to_field(arguments)...}, out...);
  }
  template <auto kFunction>
  static auto from_python(const Out&... out, const Passing<Fields>::Value&... arguments) {
    return kFunction(Call{arguments...}, out...);
  }
};

template <class Call, class... Out>
using SignatureOf = FlatSignature<Call, decltype(fields_of(std::declval<Call>())), Out...>;

}  // namespace torch_ops::ops
