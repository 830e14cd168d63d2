#include "torch_ops/runtime/virtual_memory.h"

#include <algorithm>

#include "torch_ops/core/arithmetic.h"
#include "torch_ops/runtime/context.h"

namespace torch_ops::runtime {
namespace {

constexpr auto kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemAllocationProp properties_for(const Driver& calls, int device) {
  if (!calls.has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device)) {
    throw UnsupportedError(concat("cuda:", device, " lacks virtual memory management"));
  }
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  if (calls.has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device)) {
    properties.requestedHandleTypes = kDescriptor;
  }
  return properties;
}

}  // namespace

std::size_t page_bytes(const Driver& calls, int device) {
  const CUmemAllocationProp properties = properties_for(calls, device);
  std::size_t bytes = 0;
  calls.check(
      calls.mem_get_allocation_granularity(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
      "tell its page size");
  return bytes;
}

PhysicalMemory::PhysicalMemory(const Driver& calls, int device, std::size_t bytes)
    : calls_(calls), bytes_(bytes) {
  const CUmemAllocationProp properties = properties_for(calls, device);
  calls.check(calls.mem_create(&handle_, bytes, &properties, 0),
              concat("allocate memory on cuda:", device));
  undo_.add([this] { calls_.mem_release(handle_); });
}

PhysicalMemory::PhysicalMemory(const Driver& calls, Exported exported)
    : calls_(calls), bytes_(exported.bytes) {
  auto* descriptor = reinterpret_cast<void*>(static_cast<std::intptr_t>(exported.descriptor));
  calls.check(calls.mem_import_from_shareable_handle(&handle_, descriptor, kDescriptor),
              "import another process's memory");
  undo_.add([this] { calls_.mem_release(handle_); });
}

int PhysicalMemory::export_descriptor() const {
  int descriptor = -1;
  calls_.check(calls_.mem_export_to_shareable_handle(&descriptor, handle_, kDescriptor, 0),
               "export memory");
  return descriptor;
}

CUdeviceptr reserve_addresses(const Driver& calls, std::size_t bytes, std::size_t alignment,
                              Undo& undo) {
  CUdeviceptr address = 0;
  calls.check(calls.mem_address_reserve(&address, bytes, alignment, 0, 0),
              concat("reserve ", bytes, " bytes of addresses"));
  undo.add([&calls, address, bytes] { calls.mem_address_free(address, bytes); });
  return address;
}

void map_memory(const Driver& calls, CUdeviceptr address, CUmemGenericAllocationHandle memory,
                std::size_t bytes, std::span<const int> devices, Undo& undo) {
  calls.check(calls.mem_map(address, bytes, 0, memory, 0), "map memory");
  undo.add([&calls, address, bytes] { calls.mem_unmap(address, bytes); });
  std::vector<CUmemAccessDesc> access;
  for (const int device : devices) {
    access.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  }
  calls.check(calls.mem_set_access(address, bytes, access.data(), access.size()),
              "open memory for access");
}

GrowableBuffer::GrowableBuffer(int device, std::size_t max_bytes)
    : device_(device),
      page_bytes_(page_bytes(driver(), device)),
      reserved_bytes_(round_up(std::max<std::size_t>(max_bytes, 1), page_bytes_)),
      address_(reserve_addresses(driver(), reserved_bytes_, page_bytes_, reservation_)) {}

void GrowableBuffer::grow_to(std::size_t bytes) {
  require(bytes <= reserved_bytes_, "cannot grow to ", bytes, " of ", reserved_bytes_, " bytes");
  const DeviceScope scope(device_);
  const SetUpDuringCapture set_up;
  const std::size_t before = mapped_bytes_;
  // An eighth more each time, so that appending row by row seldom comes here.
  std::size_t spare = before / 8;
  while (mapped_bytes_ < bytes) {
    const std::size_t wanted = std::min(
        {std::max(bytes - mapped_bytes_, spare), kMaxChunkBytes, reserved_bytes_ - mapped_bytes_});
    try {
      map_next(std::make_shared<PhysicalMemory>(driver(), device_, round_up(wanted, page_bytes_)));
    } catch (const Error&) {
      if (std::exchange(spare, 0) > 0) continue;
      shrink_to(before);
      throw;
    }
  }
}

void GrowableBuffer::map_next(std::shared_ptr<PhysicalMemory> memory) {
  const std::size_t bytes = memory->bytes();
  require(bytes <= reserved_bytes_ - mapped_bytes_, "no addresses are left for ", bytes, " bytes");
  const DeviceScope scope(device_);
  auto chunk = std::make_unique<Chunk>();
  chunk->memory = std::move(memory);
  map_memory(driver(), address_ + mapped_bytes_, chunk->memory->handle(), bytes, {&device_, 1},
             chunk->mapping);
  chunks_.push_back(std::move(chunk));
  mapped_bytes_ += bytes;
}

void GrowableBuffer::shrink_to(std::size_t bytes) {
  while (!chunks_.empty() && mapped_bytes_ - chunks_.back()->memory->bytes() >= bytes) {
    mapped_bytes_ -= chunks_.back()->memory->bytes();
    chunks_.pop_back();
  }
}

std::vector<std::shared_ptr<PhysicalMemory>> GrowableBuffer::chunks_of(std::size_t bytes) const {
  std::vector<std::shared_ptr<PhysicalMemory>> chunks;
  for (std::size_t covered = 0; covered < bytes; covered += chunks.back()->bytes()) {
    chunks.push_back(chunks_.at(chunks.size())->memory);
  }
  return chunks;
}

}  // namespace torch_ops::runtime
