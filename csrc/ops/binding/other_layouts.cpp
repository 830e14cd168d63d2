// Sparse, nested, MKL-DNN and quantized arguments have dispatch keys of their own, and so never
// reach an operator's checks. Without a kernel there, the error would be the dispatcher's list of
// keys.
#include "ops/binding/boxed_kernels.h"
#include "ops/binding/storage_check.h"

namespace torch_ops::ops {
namespace {

void check_all_dense(std::string_view op, ArgumentName name, const c10::IValue& argument) {
  if (argument.isTensor()) check_dense(op, name, argument.toTensor());
  if (!argument.isList()) return;
  const c10::ArrayRef<c10::IValue> items = argument.toListRef();
  for (std::size_t i = 0; i < items.size(); ++i) check_all_dense(op, {name.name, i}, items[i]);
}

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::span arguments = arguments_of(op, *stack);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    check_all_dense(python_name(op), op.schema().arguments()[i].name().c_str(), arguments[i]);
  }
  TORCH_CHECK(false, python_name(op), ": expected dense tensors");
}

}  // namespace

void register_other_layouts(torch::Library& library, const char* name) {
  using enum c10::DispatchKey;
  // The last is the only one that a jagged tensor's __torch_dispatch__ looks up.
  for (const c10::DispatchKey key :
       {SparseCPU, SparseCUDA, SparseMeta, SparseCsrCPU, SparseCsrCUDA, SparseCsrMeta, MkldnnCPU,
        QuantizedCPU, QuantizedCUDA, CompositeImplicitAutogradNestedTensor}) {
    register_boxed<refuse_layout>(library, name, key);
  }
}

}  // namespace torch_ops::ops
