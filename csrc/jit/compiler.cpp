#include <cxxabi.h>
#include <dlfcn.h>
#include <nvrtc.h>

#include <cstdlib>
#include <memory>

#include "torch_ops/jit.h"

namespace torch_ops::jit {
namespace {

void check(nvrtcResult status, const char* action) {
  require(status == NVRTC_SUCCESS, "NVRTC could not ", action, ": ", nvrtcGetErrorString(status));
}

class Program {
 public:
  explicit Program(const Source& source) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const auto& [name, text] : source.headers) {
      names.push_back(name.c_str());
      texts.push_back(text.c_str());
    }
    check(nvrtcCreateProgram(&handle_, source.text.c_str(), source.file_name.c_str(),
                             static_cast<int>(names.size()), texts.data(), names.data()),
          "create a program");
  }
  ~Program() { nvrtcDestroyProgram(&handle_); }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  [[nodiscard]] nvrtcProgram handle() const { return handle_; }

  std::string bytes(nvrtcResult (*get_size)(nvrtcProgram, std::size_t*),
                    nvrtcResult (*get)(nvrtcProgram, char*)) const {
    std::size_t size = 0;
    check(get_size(handle_, &size), "size an output");
    std::string output(size, '\0');
    if (size > 0) check(get(handle_, output.data()), "hand over an output");
    return output;
  }

  std::string text(auto get_size, auto get) const {
    const std::string terminated = bytes(get_size, get);
    return terminated.substr(0, terminated.find('\0'));
  }

 private:
  nvrtcProgram handle_ = nullptr;
};

}  // namespace

Compiled compile(const Source& source) {
  const Program program(source);
  for (const std::string& expression : source.name_expressions) {
    check(nvrtcAddNameExpression(program.handle(), expression.c_str()), "take a kernel's name");
  }
  std::vector<const char*> options;
  options.reserve(source.options.size());
  for (const std::string& option : source.options) options.push_back(option.c_str());
  const nvrtcResult status =
      nvrtcCompileProgram(program.handle(), static_cast<int>(options.size()), options.data());

  Compiled compiled;
  compiled.log = program.text(nvrtcGetProgramLogSize, nvrtcGetProgramLog);
  if (status != NVRTC_SUCCESS) {
    throw CompileError(compiled.log.empty() ? nvrtcGetErrorString(status) : compiled.log);
  }
  compiled.cubin = program.bytes(nvrtcGetCUBINSize, nvrtcGetCUBIN);
  compiled.ptx = program.text(nvrtcGetPTXSize, nvrtcGetPTX);
  for (const std::string& expression : source.name_expressions) {
    const char* symbol = nullptr;
    check(nvrtcGetLoweredName(program.handle(), expression.c_str(), &symbol), "find a symbol");
    compiled.symbols.emplace_back(symbol);
  }
  return compiled;
}

int nvrtc_version() {
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor), "tell its version");
  return 1000 * major + 10 * minor;
}

std::string nvrtc_path() {
  Dl_info library{};
  require(dladdr(reinterpret_cast<void*>(&nvrtcVersion), &library) != 0, "NVRTC's file is unknown");
  return library.dli_fname;
}

std::string demangle(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;  // Else a kernel `f` would be the type float.
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  return name != nullptr ? name.get() : symbol;
}

}  // namespace torch_ops::jit
