// Sixteen bytes of elements at a time, from any address.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "torch_ops/core/element_loop.h"

namespace torch_ops::device {

template <class T>
inline constexpr int kPackWidth = kPackBytes / sizeof(T);

template <class T, int kWidth = kPackWidth<T>>
struct Pack {
  T values[kWidth];
};

inline bool is_pack_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kPackBytes == 0;
}

// No load here is marked read-only: the compiler may move such a one above griddepcontrol.wait.
template <class T, int kWidth = kPackWidth<T>>
__device__ __forceinline__ Pack<T, kWidth> load_pack(const T* aligned) {
  if constexpr (kWidth == 1) {
    return {*aligned};
  } else {
    const uint4 words = *reinterpret_cast<const uint4*>(aligned);
    Pack<T> pack;
    memcpy(&pack, &words, kPackBytes);
    return pack;
  }
}

// A load that is the first to be evicted, from L1 and from L2.
template <class T>
__device__ __forceinline__ T load_once(const T* address) {
  using Word =
      std::conditional_t<sizeof(T) == 2, unsigned short,
                         std::conditional_t<sizeof(T) == 4, unsigned,
                                            std::conditional_t<sizeof(T) == 8, uint2, uint4>>>;
  const Word word = __ldcs(reinterpret_cast<const Word*>(address));
  T value;
  memcpy(&value, &word, sizeof(T));
  return value;
}

// Single elements ignore `evict_first`.
template <class T, int kWidth>
__device__ __forceinline__ void store_pack(T* aligned, const Pack<T, kWidth>& pack,
                                           bool evict_first = false) {
  if constexpr (kWidth == 1) {
    *aligned = pack.values[0];
  } else {
    uint4 words;
    memcpy(&words, &pack, kPackBytes);
    if (evict_first) return __stcs(reinterpret_cast<uint4*>(aligned), words);
    *reinterpret_cast<uint4*>(aligned) = words;
  }
}

// Reads the two aligned packs that hold it, so 15 bytes on either side must be readable. The second
// is the next thread's first, and costs no memory traffic.
template <class T>
__device__ __forceinline__ Pack<T> load_misaligned_pack(const T* address) {
  const unsigned shift_bytes = reinterpret_cast<std::uintptr_t>(address) % kPackBytes;
  const auto* aligned =
      reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(address) - shift_bytes);
  const uint4 low = aligned[0];
  const uint4 high = aligned[shift_bytes != 0];
  unsigned words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  // A barrel shifter, since registers take only constant indices.
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = shift_bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5 && sizeof(T) < 8; ++i) words[i] = shift_bytes & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4 && sizeof(T) < 4; ++i) {
    words[i] = __funnelshift_r(words[i], words[i + 1], 8 * shift_bytes);
  }
  Pack<T> pack;
  memcpy(&pack, words, kPackBytes);
  return pack;
}

template <class T>
__device__ __forceinline__ Pack<T> gather_pack(const T* first, std::int64_t stride) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < kPackWidth<T>; ++i) pack.values[i] = first[i * stride];
  return pack;
}

}  // namespace torch_ops::device
