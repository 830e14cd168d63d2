#include "gemm/sm90/launcher.h"

#include "gemm/group_launcher.h"
#include "gemm/sm90/compiled_kernels.h"
#include "gemm/sm90/float32.h"

namespace torch_ops::sm90 {
namespace {

class Launcher final : public GroupLauncher {
 public:
  Launcher(const LinearGroup& group, const DeviceDescription& device, const LaunchShape& shape)
      : GroupLauncher(group),
        device_(device),
        shape_(shape),
        kernel_(load_kernel(shape.kernel, group.first())) {}

  [[nodiscard]] std::size_t workspace_bytes() const override {
    return shape_.repacked_x_bytes + shape_.repacked_weight_bytes;
  }

 private:
  void run(std::span<const LinearPointers> layers, void* workspace,
           cudaStream_t stream) const override {
    Launch launch{group(),
                  device_,
                  shape_,
                  layers,
                  static_cast<char*>(workspace),
                  stream,
                  runtime::take_handover(stream)};
    kernel_.launch(launch);
  }

  const DeviceDescription& device_;
  LaunchShape shape_;
  CompiledKernel kernel_;
};

class Float32Launcher final : public GroupLauncher {
 public:
  Float32Launcher(const LinearGroup& group, const Sm90Plan& plan)
      : GroupLauncher(group), plan_(plan) {}

  [[nodiscard]] std::size_t workspace_bytes() const override { return 0; }

 private:
  void run(std::span<const LinearPointers> layers, void* /*workspace*/,
           cudaStream_t stream) const override {
    float32::launch(group(), layers, plan_, stream);
  }

  Sm90Plan plan_;
};

}  // namespace

std::unique_ptr<const LinearLauncher> make_launcher(const LinearGroup& group,
                                                    const DeviceDescription& device,
                                                    const Sm90Plan& plan) {
  if (group.first().dtype == DType::kFloat32) return std::make_unique<Float32Launcher>(group, plan);
  LaunchShape shape{};
  if (const char* why = lay_out(group, device, plan, shape)) fail(why);
  return std::make_unique<Launcher>(group, device, shape);
}

}  // namespace torch_ops::sm90
