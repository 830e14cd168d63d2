#include <array>
#include <memory>
#include <unordered_map>

#include "torch_ops/jit.h"
#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/driver.h"

namespace torch_ops::jit {
namespace {

using runtime::check;
using runtime::driver;

std::vector<CUkernel> kernels_of(CUlibrary library) {
  unsigned count = 0;
  check(driver().library_get_kernel_count(&count, library), "count the kernels");
  std::vector<CUkernel> kernels(count);
  if (count > 0)
    check(driver().library_enumerate_kernels(kernels.data(), count, library), "list the kernels");
  return kernels;
}

// A library takes bad code without a word. A module refuses it, and gives a log.
void check_as_module(const std::string& image) {
  std::array<char, 16 << 10> log{};
  std::array options{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  std::array<void*, 2> values{log.data(), reinterpret_cast<void*>(log.size() - 1)};
  CUmodule module = nullptr;
  const CUresult status =
      driver().module_load_data_ex(&module, image.c_str(), 2, options.data(), values.data());
  const bool may_be_bad = status != CUDA_SUCCESS && status != CUDA_ERROR_OUT_OF_MEMORY;
  if (may_be_bad && log[0] != '\0') throw CompileError(log.data());
  check(status, "load the code");
  driver().module_unload(module);
}

CUlibrary load(const std::string& image) {
  runtime::current_device();
  const runtime::SetUpDuringCapture set_up;
  if (!image.starts_with("\177ELF")) check_as_module(image);
  CUlibrary library = nullptr;
  check(
      driver().library_load_data(&library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0),
      "load the code");
  return library;
}

}  // namespace

Library& Library::of(const std::string& image) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<std::string, std::unique_ptr<Library>>;
  const std::scoped_lock lock(mutex);
  auto& [kept_image, library] = *known.try_emplace(image).first;
  if (library == nullptr) library.reset(new Library(kept_image));
  return *library;
}

CUlibrary Library::handle() {
  const std::scoped_lock lock(mutex_);
  if (handle_ == nullptr) handle_ = load(image_);
  return handle_;
}

std::vector<std::string> Library::symbols() {
  std::vector<std::string> symbols;
  const std::vector<CUkernel> kernels = kernels_of(handle());
  if (kernels.empty()) check_as_module(image_);
  for (CUkernel kernel : kernels) {
    const char* name = nullptr;
    check(driver().kernel_get_name(&name, kernel), "read a kernel's name");
    symbols.emplace_back(name);
  }
  return symbols;
}

}  // namespace torch_ops::jit
