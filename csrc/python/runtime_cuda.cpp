// What torch_ops.cuda wraps. Addresses and streams cross as integers.
#include <pybind11/stl.h>

#include "python/bindings.h"
#include "torch_ops/copy.h"
#include "torch_ops/runtime/launch.h"
#include "torch_ops/runtime/multicast.h"
#include "torch_ops/runtime/profiled_range.h"
#include "torch_ops/runtime/sm_partition.h"
#include "torch_ops/texture.h"

namespace torch_ops {
namespace {

namespace py = pybind11;
using namespace runtime;
using Address = std::uintptr_t;
using Unlocked = py::call_guard<py::gil_scoped_release>;

cudaStream_t as_stream(Address stream) { return reinterpret_cast<cudaStream_t>(stream); }

void bind_virtual_memory(py::module_& module) {
  py::class_<PhysicalMemory, std::shared_ptr<PhysicalMemory>>(module, "PhysicalMemory")
      .def(py::init([](int descriptor, std::size_t bytes) {
        return std::make_shared<PhysicalMemory>(driver(),
                                                PhysicalMemory::Exported{descriptor, bytes});
      }))
      .def_property_readonly("bytes", &PhysicalMemory::bytes)
      .def("export_descriptor", &PhysicalMemory::export_descriptor);
  py::class_<GrowableBuffer>(module, "GrowableBuffer")
      .def(py::init<int, std::size_t>())
      .def_property_readonly("address", &GrowableBuffer::address)
      .def_property_readonly("mapped_bytes", &GrowableBuffer::mapped_bytes)
      .def("grow_to", &GrowableBuffer::grow_to, Unlocked())
      .def("shrink_to", &GrowableBuffer::shrink_to, Unlocked())
      .def("chunks_of", &GrowableBuffer::chunks_of)
      .def("map_next", &GrowableBuffer::map_next);
  py::class_<MulticastBuffer>(module, "MulticastBuffer")
      .def(py::init([](const std::vector<int>& devices, std::size_t bytes) {
        return std::make_unique<MulticastBuffer>(driver(), devices, bytes);
      }))
      .def_property_readonly("addresses", &MulticastBuffer::addresses)
      .def("broadcast",
           [](const MulticastBuffer& self, Address from, std::size_t bytes, Address stream) {
             copy::launch_broadcast(reinterpret_cast<void*>(self.multicast_address()),
                                    reinterpret_cast<void*>(from), bytes, as_stream(stream));
           });
}

void bind_partitions(py::module_& module) {
  py::class_<SmGroups>(module, "SmGroups")
      .def(py::init<int>())
      .def_property_readonly("count", &SmGroups::count)
      .def_property_readonly("group_sms", &SmGroups::group_sms)
      .def_property_readonly("spare_sms", &SmGroups::spare_sms);
  // Never destroyed, not even at exit: PyTorch's allocator and graphs remember streams.
  py::class_<SmPartition, std::unique_ptr<SmPartition, py::nodelete>>(module, "SmPartition")
      .def(py::init<const SmGroups&, int, int, bool>())
      .def_property_readonly(
          "stream",
          [](const SmPartition& self) { return reinterpret_cast<Address>(self.stream()); })
      .def_property_readonly("sm_count", &SmPartition::sm_count);
}

texture::Planes planes_at(Address data, int channels, const std::array<std::int64_t, 4>& strides) {
  return {reinterpret_cast<void*>(data), channels, strides[0], strides[1], strides[2], strides[3]};
}

void bind_textures(py::module_& module) {
  using Three = std::array<int, 3>;
  using Strides = std::array<std::int64_t, 4>;
  py::class_<CudaArray>(module, "CudaArray")
      .def(py::init([](int device, Three format, Three extent, bool has_mipmaps) {
        return std::make_unique<CudaArray>(
            device,
            TexelFormat{static_cast<cudaChannelFormatKind>(format[0]), format[1], format[2]},
            Extent{extent[0], extent[1], extent[2]}, has_mipmaps);
      }))
      .def_property_readonly("format",
                             [](const CudaArray& self) {
                               const TexelFormat& format = self.levels().front().format;
                               return Three{format.kind, format.channel_bytes, format.channels};
                             })
      .def_property_readonly("extents",
                             [](const CudaArray& self) {
                               std::vector<Three> extents;
                               for (const auto& [format, extent, surface] : self.levels())
                                 extents.push_back({extent.width, extent.height, extent.depth});
                               return extents;
                             })
      .def_property_readonly("surface",
                             [](const CudaArray& self) { return self.levels().front().surface; })
      .def(
          "write",
          [](const CudaArray& self, Address data, int channels, Strides strides, Address stream) {
            texture::launch_write(self, planes_at(data, channels, strides), as_stream(stream));
          },
          Unlocked())
      .def(
          "read",
          [](const CudaArray& self, int level, Address data, int channels, Strides strides,
             Address stream) {
            texture::launch_read(self, level, planes_at(data, channels, strides),
                                 as_stream(stream));
          },
          Unlocked());
  py::class_<TextureObject>(module, "TextureObject")
      .def(py::init([](const CudaArray& array, int filter, int addressing) {
             return std::make_unique<TextureObject>(
                 array, static_cast<cudaTextureFilterMode>(filter),
                 static_cast<cudaTextureAddressMode>(addressing));
           }),
           py::keep_alive<1, 2>())
      .def_property_readonly("handle", &TextureObject::handle)
      .def_property_readonly("descriptor",
                             [](const TextureObject& self) {
                               const cudaTextureDesc& of = self.descriptor();
                               return std::array<int, 5>{of.filterMode, of.addressMode[0],
                                                         of.normalizedCoords, of.readMode,
                                                         static_cast<int>(of.maxAnisotropy)};
                             })
      .def(
          "sample",
          [](const TextureObject& self, Address grid, Address out, int channels,
             std::array<std::int64_t, 3> sides, bool align_corners, std::optional<float> level,
             Address stream) {
            texture::launch_sample(
                self,
                {reinterpret_cast<const float*>(grid), reinterpret_cast<float*>(out), channels,
                 sides[0], sides[1], sides[2], align_corners, level},
                as_stream(stream));
          },
          Unlocked());
}

// Lets Python end a range with close(), instead of whenever the object is collected.
struct OpenRange {
  std::unique_ptr<ProfiledRange> range;
};

// What cuda.capabilities cannot find out by trying.
std::map<std::string, bool> device_features(int device) {
  return {{"virtual_memory",
           driver().has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device)},
          {"memory_sharing",
           driver().has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device)},
          {"multicast", driver().has(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, device)},
          {"clusters", driver().has(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, device)},
          {"cooperative_launch", driver().has(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, device)},
          {"textures", driver().has(CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_MIPMAPPED_WIDTH, device)},
          {"pitched_copies", driver().has(CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, device)}};
}

}  // namespace

void bind_runtime(py::module_& module) {
  bind_virtual_memory(module);
  bind_partitions(module);
  bind_textures(module);
  module.def("device_features", device_features);
  module.def("check_kernels_load", check_kernels_load);
  py::class_<OpenRange>(module, "ProfiledRange")
      .def(py::init(
          [](const std::string& name) { return OpenRange{std::make_unique<ProfiledRange>(name)}; }))
      .def("close", [](OpenRange& self) { self.range.reset(); });
}

}  // namespace torch_ops
