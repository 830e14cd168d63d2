// Calling our operators from C++.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torch_ops::ops {

template <class Signature>
auto find_operator(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<Signature>();
}

}  // namespace torch_ops::ops
