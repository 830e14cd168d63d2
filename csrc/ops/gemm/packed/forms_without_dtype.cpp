// For AOTInductor, which garbles a dtype argument: see linear/float32_form.cpp.

#include "ops/gemm/packed/call.h"

namespace torch_ops::ops::linear {
namespace {

struct PackedFloat32Call : PackedCall {
  static constexpr Schema kSchema{"_packed_linear_float32", PackedCall::kSchema.arguments,
                                  "Tensor"};
};

template <class... Out>
auto packed_with_float32_result(PackedCall call, const Out&... out) {
  call.out_dtype = at::kFloat;
  return dispatch(call, out...);
}

// The dtype by its name, such as "bfloat16".
struct UnpackNamedCall {
  static constexpr Schema kSchema{"_unpack_named", "Tensor weight, int[] format, str dtype",
                                  "Tensor"};

  const Tensor& weight;
  at::IntArrayRef format;
  std::string_view dtype;
};

Tensor unpack_named(const UnpackNamedCall& call) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
    if (name_of(dtype) == call.dtype) return dispatch(UnpackCall{call.weight, call.format, dtype});
  }
  TORCH_CHECK(false, "unpack: expected dtype to be float16, bfloat16, float32 or float64, got ",
              call.dtype);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_with_out<PackedFloat32Call>(library);
  define<UnpackNamedCall>(library);
}

TORCH_LIBRARY_IMPL(torch_ops, CompositeExplicitAutograd, library) {
  implement<PackedFloat32Call, packed_with_float32_result<>, packed_with_float32_result<Tensor>>(
      library);
  implement<UnpackNamedCall, unpack_named>(library);
}

}  // namespace torch_ops::ops::linear
