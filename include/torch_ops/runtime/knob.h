#pragma once
#include <cstdlib>
namespace torch_ops {
inline int knob(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : otherwise;
}
}  // namespace torch_ops
