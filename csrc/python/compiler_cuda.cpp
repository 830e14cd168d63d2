// What torch_ops.jit needs of NVRTC. Its launches take tensors, and so are in csrc/ops/jit.
#include <pybind11/stl.h>

#include "python/bindings.h"
#include "torch_ops/jit.h"

namespace torch_ops {

namespace py = pybind11;

void bind_compiler(py::module_& module) {
  using jit::Compiled;
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  // A log may quote a header in any encoding.
  static py::handle log_type =
      py::exception<jit::CompileError>(module, "CompilerLog", PyExc_RuntimeError).release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const jit::CompileError& error) {
      py::set_error(log_type, py::bytes(error.what()).attr("decode")("utf-8", "replace"));
    }
  });

  py::class_<Compiled>(module, "Compiled")
      .def_property_readonly("cubin", [](const Compiled& self) { return py::bytes(self.cubin); })
      .def_readonly("ptx", &Compiled::ptx)
      .def_property_readonly("log", [](const Compiled& self) { return py::bytes(self.log); })
      .def_readonly("symbols", &Compiled::symbols);
  module.def(
      "compile",
      [](std::string text, std::string file_name, std::map<std::string, std::string> headers,
         std::vector<std::string> options, std::vector<std::string> name_expressions) {
        return jit::compile({std::move(text), std::move(file_name), std::move(headers),
                             std::move(options), std::move(name_expressions)});
      },
      Unlocked());
  module.def("nvrtc_version", jit::nvrtc_version);
  module.def("nvrtc_path", jit::nvrtc_path);
  module.def("demangle", jit::demangle);

  module.def(
      "load_parameter_bytes",
      [](const std::string& image) {
        jit::Library& library = jit::Library::of(image);
        std::map<std::string, std::vector<std::size_t>> by_symbol;
        for (const std::string& symbol : library.symbols()) {
          by_symbol[symbol] = jit::Kernel(library, symbol).parameter_bytes();
        }
        return by_symbol;
      },
      Unlocked());
}

}  // namespace torch_ops
