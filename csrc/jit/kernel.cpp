#include <array>
#include <limits>
#include <utility>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/jit.h"
#include "torch_ops/runtime/context.h"
#include "torch_ops/runtime/driver.h"

namespace torch_ops::jit {
namespace {

using runtime::check;
using runtime::driver;

constexpr int kPlainSharedBytes = 48 << 10;
constexpr int kPortableClusterBlocks = 8;
constexpr int kMaxNonPortableClusterBlocks = 16;
constexpr dim3 kMaxGrid(std::numeric_limits<int>::max(), 65535, 65535);
constexpr dim3 kMaxBlock(1024, 1024, 64);

std::int64_t volume(const dim3& size) { return std::int64_t{size.x} * size.y * size.z; }

std::string text(const dim3& size) { return concat("(", size.x, ", ", size.y, ", ", size.z, ")"); }

void check_within(const char* name, const dim3& size, const dim3& most) {
  if (size.x <= most.x && size.y <= most.y && size.z <= most.z) return;
  fail("expected a ", name, " of at most ", text(most), ", got ", text(size));
}

std::vector<std::size_t> parameter_bytes_of(CUkernel kernel) {
  std::vector<std::size_t> sizes;
  while (true) {
    std::size_t offset = 0;
    std::size_t size = 0;
    const CUresult status = driver().kernel_get_param_info(kernel, sizes.size(), &offset, &size);
    if (status == CUDA_ERROR_INVALID_VALUE) return sizes;  // It has no more.
    check(status, "read the kernel's parameters");
    sizes.push_back(size);
  }
}

}  // namespace

Kernel::OnDevice::OnDevice(CUkernel handle, CUfunction function, int device)
    : handle(handle),
      function(function),
      device(device),
      max_threads(attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)),
      static_shared_bytes(attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)),
      max_shared_bytes(runtime::device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)),
      has_clusters(runtime::device_attribute(cudaDevAttrClusterLaunch) != 0) {
  if (has_clusters && attribute(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH) > 0) {
    fixed_cluster = dim3(attribute(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH),
                         attribute(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT),
                         attribute(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH));
  }
}

int Kernel::OnDevice::attribute(CUfunction_attribute which) const {
  int value = 0;
  check(driver().kernel_get_attribute(&value, which, handle, device), "read a kernel's attribute");
  return value;
}

// The limit is the kernel's and not a launch's. Set to each size, it would be a race among threads.
void Kernel::OnDevice::allow_shared_bytes(std::int64_t bytes) {
  const int most = max_shared_bytes - static_shared_bytes;
  require(bytes >= 0 && bytes <= most, "expected shared_bytes from 0 to ", most, ", got ", bytes);
  if (static_shared_bytes + bytes <= kPlainSharedBytes) return;
  std::call_once(large_shared_memory, [&] {
    check(driver().kernel_set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most,
                                        handle, device),
          "allow a kernel more shared memory");
  });
}

void Kernel::OnDevice::allow_cluster(const dim3& cluster, const dim3& grid) {
  if (!has_clusters)
    throw UnsupportedError("clusters need a GPU of compute capability 9.0 or later");
  check_within(
      "cluster", cluster,
      {kMaxNonPortableClusterBlocks, kMaxNonPortableClusterBlocks, kMaxNonPortableClusterBlocks});
  require(volume(cluster) >= 1 && volume(cluster) <= kMaxNonPortableClusterBlocks,
          "expected a cluster of 1 to ", kMaxNonPortableClusterBlocks, " blocks, got ",
          volume(cluster));
  if (fixed_cluster && (cluster.x != fixed_cluster->x || cluster.y != fixed_cluster->y ||
                        cluster.z != fixed_cluster->z)) {
    fail("expected the cluster of its __cluster_dims__, ", text(*fixed_cluster), ", got ",
         text(cluster));
  }
  if (grid.x % cluster.x != 0 || grid.y % cluster.y != 0 || grid.z % cluster.z != 0) {
    fail("expected a grid of whole clusters of ", text(cluster), ", got ", text(grid), " blocks");
  }
  if (volume(cluster) <= kPortableClusterBlocks) return;
  std::call_once(large_clusters, [&] {
    check(driver().kernel_set_attribute(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1,
                                        handle, device),
          "allow a kernel large clusters");
  });
}

Kernel::Kernel(Library& library, std::string symbol,
               std::optional<std::vector<std::size_t>> parameter_bytes)
    : library_(library), symbol_(std::move(symbol)), expected_bytes_(std::move(parameter_bytes)) {}

Kernel::OnDevice& Kernel::on_current_device() {
  const int device = runtime::current_device();
  const std::scoped_lock lock(mutex_);
  if (const auto found = devices_.find(device); found != devices_.end()) return found->second;
  const runtime::SetUpDuringCapture set_up;
  CUkernel handle = nullptr;
  check(driver().library_get_kernel(&handle, library_.handle(), symbol_.c_str()),
        "find the kernel");
  // Only now does the driver load it, which may fail for want of memory.
  CUfunction loaded = nullptr;
  check(driver().kernel_get_function(&loaded, handle), "load the kernel");
  require(!expected_bytes_ || *expected_bytes_ == parameter_bytes_of(handle),
          "the sizes of its parameters are not those of its signature");
  return devices_.try_emplace(device, handle, loaded, device).first->second;
}

std::vector<std::size_t> Kernel::parameter_bytes() {
  return parameter_bytes_of(on_current_device().handle);
}

Occupancy Kernel::occupancy(std::optional<int> block, std::int64_t shared_bytes,
                            cudaStream_t stream) {
  OnDevice& kernel = on_current_device();
  kernel.allow_shared_bytes(shared_bytes);
  CUfunction function = kernel.function;
  Occupancy result{};
  int filling_grid = 0;
  check(driver().occupancy_max_potential_block_size(&filling_grid, &result.best_block, function,
                                                    nullptr, shared_bytes, kernel.max_threads),
        "find the best block size");
  result.block = block.value_or(result.best_block);
  require(result.block >= 1 && result.block <= kernel.max_threads, "expected a block of 1 to ",
          kernel.max_threads, " threads, got ", result.block);
  check(driver().occupancy_max_active_blocks_per_multiprocessor(&result.blocks_per_sm, function,
                                                                result.block, shared_bytes),
        "count the blocks that fit an SM");
  result.resident_blocks = result.blocks_per_sm * runtime::sm_count(stream);
  result.registers = kernel.attribute(CU_FUNC_ATTRIBUTE_NUM_REGS);
  result.static_shared_bytes = kernel.static_shared_bytes;
  result.local_bytes = kernel.attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
  return result;
}

dim3 Kernel::grid_for(std::int64_t threads, const Launch& launch) {
  const dim3 cluster = launch.cluster.value_or(on_current_device().fixed_cluster.value_or(1));
  require(launch.block.x > 0 && cluster.x > 0 && volume(launch.block) == launch.block.x &&
              volume(cluster) == cluster.x,
          "expected a block and a cluster of one dimension beside `threads`");
  const std::int64_t most = std::int64_t{kMaxGrid.x} / cluster.x * cluster.x * launch.block.x;
  require(threads >= 0 && threads <= most, "expected `threads` from 0 to ", most, ", got ",
          threads);
  return {static_cast<unsigned>(round_up(ceil_div(threads, launch.block.x), cluster.x))};
}

void Kernel::launch(const Launch& launch, void** arguments, cudaStream_t stream) {
  OnDevice& kernel = on_current_device();
  check_within("grid", launch.grid, kMaxGrid);
  check_within("block", launch.block, kMaxBlock);
  const std::int64_t threads = volume(launch.block);
  require(threads >= 1 && threads <= kernel.max_threads, "expected a block of 1 to ",
          kernel.max_threads, " threads, which is what its registers and launch bounds allow, got ",
          threads);
  kernel.allow_shared_bytes(launch.shared_bytes);
  if (const auto& cluster = launch.cluster ? launch.cluster : kernel.fixed_cluster) {
    kernel.allow_cluster(*cluster, launch.grid);
  }
  if (volume(launch.grid) == 0) return;

  std::array<CUlaunchAttribute, 3> attributes{};
  unsigned count = 0;
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].value;
  };
  if (launch.cluster) {
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {launch.cluster->x, launch.cluster->y,
                                                             launch.cluster->z};
  }
  if (launch.cooperative) {
    const int most = occupancy(threads, launch.shared_bytes, stream).resident_blocks;
    require(volume(launch.grid) <= most, "expected a cooperative grid of at most ", most,
            " blocks, which is how many run at once, got ", volume(launch.grid));
    add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
  }
  if (launch.starts_early) {
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  }
  const CUlaunchConfig config{launch.grid.x,
                              launch.grid.y,
                              launch.grid.z,
                              launch.block.x,
                              launch.block.y,
                              launch.block.z,
                              static_cast<unsigned>(launch.shared_bytes),
                              stream,
                              attributes.data(),
                              count};
  check(driver().launch_kernel_ex(&config, kernel.function, arguments, nullptr), "launch it");
}

}  // namespace torch_ops::jit
