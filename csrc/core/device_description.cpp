#include "torch_ops/core/device_description.h"

namespace torch_ops {

DeviceRates DeviceRates::of(std::string_view name, int memory_khz, int bus_bits, int sm_khz) {
  constexpr double kH100MemoryKhz = 2619e3;
  constexpr double kH100BusBits = 5120;
  constexpr double kH100SmKhz = 1980e3;
  DeviceRates rates;
  if (memory_khz > 0 && bus_bits > 0) {
    rates.dram_bytes_per_us *= memory_khz / kH100MemoryKhz * (bus_bits / kH100BusBits);
  }
  if (sm_khz > 0) rates.flop_per_sm_us *= sm_khz / kH100SmKhz;
  // No attribute shows that an H20's tensor cores are cut down. This is its data sheet's rate.
  if (name.ends_with(" H20") || name.find(" H20-") != std::string_view::npos) {
    rates.flop_per_sm_us = 148e6 / 78;
  }
  return rates;
}

}  // namespace torch_ops
