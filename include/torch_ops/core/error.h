#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace torch_ops {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The driver or the device lacks a feature.
class UnsupportedError : public Error {
 public:
  using Error::Error;
};

class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... message) {
  throw Error(concat(message...));
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) fail(message...);
}

}  // namespace torch_ops
