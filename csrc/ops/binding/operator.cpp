#include "ops/binding/operator.h"

#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include "ops/binding/boxed_kernels.h"

namespace torch_ops::ops {

void define_operator(torch::Library& library, const Schema& schema) {
  library.def(c10::str(schema.name, "(", schema.arguments, ") -> ", schema.result).c_str(),
              {at::Tag::pt2_compliant_tag});
  const std::string name(schema.name);
  register_lazy_arguments(library, name.c_str());
  register_other_layouts(library, name.c_str());
  if (schema.writes()) register_written_argument(library, name.c_str());
}

c10::OperatorHandle find_operator(const std::string& name) {
  const c10::OperatorName parsed = torch::jit::parseName("torch_ops::" + name);
  return c10::Dispatcher::singleton().findSchemaOrThrow(parsed.name.c_str(),
                                                        parsed.overload_name.c_str());
}

}  // namespace torch_ops::ops
