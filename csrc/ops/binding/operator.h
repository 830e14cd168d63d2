// From a call to its operator: defining it, implementing it, and reaching it through the
// dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <string>

#include "ops/binding/call.h"

namespace torch_ops::ops {

// The out= form of an operator is one of its own: `<name>_out(Tensor(a!) out, ...) -> ()`.
template <class Call, class... Out>
std::string operator_name() {
  return std::string(Call::kSchema.name) + (sizeof...(Out) > 0 ? "_out" : "");
}

// Also gives it the kernels that all our operators share: see boxed_kernels.h.
void define_operator(torch::Library& library, const Schema& schema);
c10::OperatorHandle find_operator(const std::string& name);

template <OperatorCall... Calls>
void define(torch::Library& library) {
  (define_operator(library, Calls::kSchema), ...);
}

template <OperatorCall Call>
void define_with_out(torch::Library& library) {
  define<Call>(library);
  define_operator(library, {operator_name<Call, Tensor>(),
                            "Tensor(a!) out, " + std::string(Call::kSchema.arguments), "()"});
}

// kFunction takes a call, and kOutFunction, if there is an out= form, a call and `out`.
template <OperatorCall Call, auto kFunction, auto... kOutFunction>
void implement(torch::Library& library) {
  library.impl(operator_name<Call>().c_str(),
               TORCH_FN(SignatureOf<Call>::template kernel<kFunction>));
  using WithOut = SignatureOf<Call, Tensor>;
  (library.impl(operator_name<Call, Tensor>().c_str(),
                TORCH_FN(WithOut::template kernel<kOutFunction>)),
   ...);
}

// The Meta implementation of calls that have check() and empty_result().
template <class Call>
auto checked_empty_result(const Call& call) {
  call.check();
  return call.empty_result();
}

template <OperatorCall... Calls>
void implement_by_empty_result(torch::Library& library) {
  (implement<Calls, checked_empty_result<Calls>>(library), ...);
}

// Calls the operator, or with `out` its out= form.
template <OperatorCall Call, class... Out>
auto dispatch(const Call& call, const Out&... out) {
  using Type = SignatureOf<Call, Out...>::Type;
  static const auto op = find_operator(operator_name<Call, Out...>()).template typed<Type>();
  return std::apply([&](const auto&... fields) { return op.call(out..., to_parameter(fields)...); },
                    fields_of(call));
}

}  // namespace torch_ops::ops
