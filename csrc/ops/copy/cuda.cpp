// cuda.copy_ and cuda.fill_: which engine moves a region, and in what order with the host.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>

#include "ops/binding/launching_cuda.h"
#include "ops/binding/module.h"
#include "ops/binding/storage_check.h"
#include "ops/binding/tensor_layout.h"
#include "torch_ops/copy.h"

namespace torch_ops::ops::copy {

using namespace torch_ops::copy;

namespace {

using at::Tensor;

// Whether its bytes are its values, and nothing in PyTorch has to see them change.
bool is_plain_memory(const Tensor& tensor) {
  return (tensor.is_cpu() || tensor.is_cuda()) && tensor.layout() == at::kStrided &&
         tensor.has_storage() && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor() &&
         !tensor.key_set().has_any(
             c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::Functionalize})) &&
         !(tensor.requires_grad() && at::GradMode::is_enabled()) && !tensor._fw_grad(0).defined();
}

bool is_plain_target(const Tensor& tensor) {
  const c10::DispatchKeySet watchers(
      {c10::DispatchKey::Python, c10::DispatchKey::PreDispatch, c10::DispatchKey::Tracer});
  return is_plain_memory(tensor) && tensor.numel() > 0 &&
         !c10::impl::tls_local_dispatch_key_set().included_.has_any(watchers) &&
         at::has_internal_overlap(tensor) != at::MemOverlap::Yes &&
         (!tensor.is_inference() || c10::InferenceMode::is_enabled());
}

bool is_pinned_memory(const Tensor& tensor) {
  return tensor.is_cpu() && tensor.has_storage() && tensor.is_pinned();
}

Region region_of(const Tensor& to, const void* from, at::IntArrayRef from_strides) {
  const auto span = [](at::IntArrayRef values) { return std::span(values.data(), values.size()); };
  return {to.mutable_data_ptr(), from, static_cast<int>(to.element_size()),
          ElementLoop::over(span(to.sizes()), span(to.strides()), span(from_strides),
                            span(to.strides()))};
}

// Keeps PyTorch from reusing a pinned block while the stream still uses it.
void hold_for_stream(const Tensor& host, c10::cuda::CUDAStream stream) {
  const at::DataPtr& block = host.storage().data_ptr();
  at::getHostAllocator(at::kCUDA)->record_event(block.get(), block.get_context(), stream.unwrap());
}

void finish(const Tensor& to, const Tensor& host, bool non_blocking, c10::cuda::CUDAStream stream) {
  if (!to.is_inference()) to.unsafeGetTensorImpl()->bump_version();
  if (host.is_cpu()) non_blocking ? hold_for_stream(host, stream) : stream.synchronize();
}

// The GPU packs the rows into a pinned buffer, and the host's threads spread them in stream order.
void copy_through_staging(const Tensor& to, const Tensor& from, c10::cuda::CUDAStream stream) {
  const Tensor staging = at::empty_like(to, to.options().pinned_memory(true));
  const Region packing = region_of(staging, from.const_data_ptr(), from.strides());
  packing.loop.is_flat() ? launch_dma(packing, stream) : launch_kernel(packing, stream);
  // The host function gets views that own no memory. Releasing pinned memory would call CUDA, which
  // a host function must not do.
  const auto unowned = [](const Tensor& of) {
    const c10::InferenceMode outside(false);
    return at::from_blob(of.mutable_data_ptr(), of.sizes(), of.strides(), of.scalar_type());
  };
  using Sides = std::pair<Tensor, Tensor>;
  auto sides = std::make_unique<Sides>(unowned(to), unowned(staging));
  const auto spread = [](void* given) {
    const std::unique_ptr<Sides> owned(static_cast<Sides*>(given));
    owned->first.copy_(owned->second);
  };
  C10_CUDA_CHECK(cudaLaunchHostFunc(stream, spread, sides.get()));
  std::ignore = sides.release();
  hold_for_stream(staging, stream);
}

std::string_view choose_engine(const Region& region, const Tensor& to, const Tensor& from) {
  if (region.loop.is_flat()) return "torch";
  if (to.is_cuda() && from.is_cuda()) return region.loop.divides_into_packs(2) ? "kernel" : "torch";
  const bool is_pinned = (to.is_cpu() ? to : from).is_pinned();
  // For shorter rows DMA loses: to our kernel if the memory is pinned, and else to PyTorch's
  // threads.
  const std::int64_t least_row_bytes = is_pinned || to.is_cpu() ? 64 : 4096;
  if (region.row_bytes() >= least_row_bytes && fits_dma(region)) return "dma";
  if (!is_pinned) return "torch";
  // A kernel's writes to the host take a packet for each row, and the link carries 500 million
  // packets a second. So many tiny rows are better packed first.
  const ElementLoop::Dim& run = region.loop.dims[0];
  const std::int64_t written_bytes = (run.stride.out == 1 ? run.size : 1) * region.element_bytes;
  const bool has_many_tiny_rows =
      written_bytes < 16 && !to.is_non_overlapping_and_dense() && to.numel() >= 1 << 18;
  const bool can_stage = !is_capturing() && to.is_cpu();
  return can_stage && has_many_tiny_rows ? "staging" : "kernel";
}

// Returns the engine that made the copy: "torch", "dma", "kernel" or "staging". Tests and
// benchmarks may force one.
std::string_view copy_strided(const Tensor& to, const Tensor& from, bool non_blocking,
                              std::optional<std::string_view> forced) {
  check_storage("copy_", "dst", to);
  check_storage("copy_", "src", from);
  const bool has_one_gpu =
      to.is_cuda() != from.is_cuda() || (to.is_cuda() && to.device() == from.device());
  if (has_one_gpu && is_plain_target(to) && is_plain_memory(from) &&
      to.scalar_type() == from.scalar_type() && at::is_expandable_to(from.sizes(), to.sizes())) {
    const c10::cuda::CUDAGuard device(to.is_cuda() ? to.device() : from.device());
    const Tensor source = (may_overlap(to, from) ? from.clone() : from).expand(to.sizes());
    const Tensor& host = to.is_cpu() ? to : source;
    const Region region = region_of(to, source.const_data_ptr(), source.strides());
    const std::string_view engine = forced ? *forced : choose_engine(region, to, source);
    if (engine == "torch") {
      to.copy_(source, non_blocking);
      return engine;
    }
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    if (engine == "dma") launch_dma(region, stream);
    if (engine == "kernel") launch_kernel(region, stream);
    if (engine == "staging") copy_through_staging(to, source, stream);
    finish(to, host, non_blocking, stream);
    return engine;
  }
  // Here PyTorch may use the CPU at once, on memory that the stream has yet to read or write.
  if (from.is_cpu() && to.numel() > 0 && (is_pinned_memory(from) || is_pinned_memory(to))) {
    c10::cuda::getCurrentCUDAStream(to.is_cuda() ? to.device().index()
                                                 : c10::cuda::current_device())
        .synchronize();
  }
  to.copy_(from, non_blocking);
  return "torch";
}

// `element` is on the CPU, and has the same dtype.
void fill_strided(const Tensor& to, const Tensor& element, bool non_blocking) {
  check_storage("fill_", "dst", to);
  if (!is_plain_target(to) || (to.is_cpu() && !to.is_pinned())) {
    to.fill_(element);
    return;
  }
  const c10::cuda::OptionalCUDAGuard device(to.is_cuda() ? std::optional(to.device())
                                                         : std::nullopt);
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  launch_fill(region_of(to, element.const_data_ptr(), to.strides()), stream);
  finish(to, to, non_blocking, stream);
}

}  // namespace

TORCH_OPS_BINDINGS(module) {
  module.def("copy_strided", torch::wrap_pybind_function_no_gil(copy_strided));
  module.def("fill_strided", torch::wrap_pybind_function_no_gil(fill_strided));
}

}  // namespace torch_ops::ops::copy
