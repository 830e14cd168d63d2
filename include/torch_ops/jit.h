// Kernels that are compiled or loaded at run time, without PyTorch. Everything here is thread-safe.
// Compiling needs no GPU; the rest acts on the current device, and may be called during a capture.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "torch_ops/core/error.h"

namespace torch_ops::jit {

// Its text is the compiler's log.
class CompileError : public Error {
 public:
  using Error::Error;
};

struct Source {
  std::string text;
  std::string file_name;
  std::map<std::string, std::string> headers;  // Their texts, by the names that include them.
  std::vector<std::string> options;
  std::vector<std::string>
      name_expressions;  // Kernels as C++ names them. Templates are instantiated.
};

struct Compiled {
  std::string cubin;
  std::string ptx;
  std::string log;
  std::vector<std::string> symbols;  // One for each name expression.
};

Compiled compile(const Source& source);

// The NVRTC that this process has loaded: 13010 for 13.1, and its file.
int nvrtc_version();
std::string nvrtc_path();

// Anything but a mangled name comes back as it is.
std::string demangle(const std::string& symbol);

// PTX or a cubin, which is loaded on first use. It then stays loaded, once for all who ask for it,
// since nothing tells when the last graph that holds one of its kernels is gone.
class Library {
 public:
  static Library& of(const std::string& image);

  CUlibrary handle();
  std::vector<std::string> symbols();

 private:
  explicit Library(const std::string& image) : image_(image) {}

  const std::string& image_;
  std::mutex mutex_;
  CUlibrary handle_ = nullptr;
};

struct Launch {
  dim3 grid;  // In blocks, with or without clusters. An empty one launches nothing.
  dim3 block;
  std::optional<dim3> cluster;
  std::int64_t shared_bytes = 0;
  bool cooperative = false;
  bool starts_early = false;  // Programmatic dependent launch.
};

struct Occupancy {
  int block;  // The threads that the next two figures are for.
  int blocks_per_sm;
  int resident_blocks;  // On the SMs that the stream may use.
  int best_block;       // The largest of those that keep the most threads on an SM.
  int registers;
  int static_shared_bytes;
  int local_bytes;
};

class Kernel {
 public:
  // If the parameters' sizes are given, loading fails unless the code has the same.
  Kernel(Library& library, std::string symbol,
         std::optional<std::vector<std::size_t>> parameter_bytes = {});

  std::vector<std::size_t> parameter_bytes();

  // With no `block`, for the best one.
  Occupancy occupancy(std::optional<int> block, std::int64_t shared_bytes, cudaStream_t stream);

  // The least grid of whole clusters that has this many threads along x.
  dim3 grid_for(std::int64_t threads, const Launch& launch);

  // What the device or the kernel cannot take is refused in words, before the driver sees it.
  void launch(const Launch& launch, void** arguments, cudaStream_t stream);

 private:
  struct OnDevice {
    CUkernel handle;
    CUfunction function;  // Spares each launch the driver's search for it.
    int device;
    int max_threads;
    int static_shared_bytes;
    int max_shared_bytes;  // Static and dynamic.
    bool has_clusters;
    std::optional<dim3> fixed_cluster;  // By __cluster_dims__.
    std::once_flag large_shared_memory;
    std::once_flag large_clusters;

    OnDevice(CUkernel handle, CUfunction function, int device);
    [[nodiscard]] int attribute(CUfunction_attribute which) const;
    void allow_shared_bytes(std::int64_t bytes);
    void allow_cluster(const dim3& cluster, const dim3& grid);
  };

  OnDevice& on_current_device();

  Library& library_;
  std::string symbol_;
  std::optional<std::vector<std::size_t>> expected_bytes_;
  std::mutex mutex_;
  std::map<int, OnDevice> devices_;
};

}  // namespace torch_ops::jit
