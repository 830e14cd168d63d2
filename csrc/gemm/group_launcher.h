#pragma once

#include "torch_ops/gemm.h"

namespace torch_ops {

// A launcher for any group. It checks that the pointers fit the group before it runs.
class GroupLauncher : public LinearLauncher {
 public:
  void launch(const LinearPointers& pointers, void* workspace, cudaStream_t stream) const final {
    launch_group({&pointers, 1}, workspace, stream);
  }

  void launch_group(std::span<const LinearPointers> layers, void* workspace,
                    cudaStream_t stream) const final {
    require(layers.size() == group_.layers().size(), "expected the pointers of ",
            group_.layers().size(), " layers, got ", layers.size());
    for (const LinearPointers& layer : layers) {
      require(layer.x == layers.front().x || group_.is_summed(),
              "expected the same x for all layers of a group");
    }
    if (group_.first().m > 0) run(layers, workspace, stream);
  }

 protected:
  explicit GroupLauncher(const LinearGroup& group) : group_(group) {}

  [[nodiscard]] const LinearGroup& group() const { return group_; }

 private:
  virtual void run(std::span<const LinearPointers> layers, void* workspace,
                   cudaStream_t stream) const = 0;

  LinearGroup group_;
};

}  // namespace torch_ops
