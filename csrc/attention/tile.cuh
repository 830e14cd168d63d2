// Heads in shared memory, laid out so that ldmatrix finds its eight rows in different banks.
#pragma once

#include "attention/schedule.h"
#include "torch_ops/device/shared_memory.cuh"

namespace torch_ops::attention {

using namespace device;

// The 16-bit elements in 16 bytes: a row of one of ldmatrix's matrices, and what a lane copies.
inline constexpr int kPiece = 8;

template <class Element, int kHeadSize>
struct alignas(16) Row {
  Element values[kHeadSize];
  Element padding[kPiece];
};

// Keys or values as TMA swizzles them: panels of kTileTokens rows, side by side along the head.
template <int kHeadSize>
struct Tile {
  static constexpr int kPanelColumns = kHeadSize % 64 == 0 ? 64 : 32;
  static constexpr int kPanelPieces = kPanelColumns / kPiece;
  static constexpr int kBytes = kTileTokens * kHeadSize * 2;

  SharedAddress start;

  // The address of a token's piece number `earlier` + `piece`. The two must have no bit in common,
  // so that a constant `earlier` costs only an xor.
  __device__ __forceinline__ SharedAddress address(int token, unsigned piece,
                                                   unsigned earlier = 0) const {
    const unsigned swizzle = token * kPanelPieces / 8 % kPanelPieces;
    const auto offset = [](unsigned piece) {
      return (piece / kPanelPieces * kTileTokens * kPanelPieces + piece % kPanelPieces) * 16;
    };
    return start + ((token * kPanelPieces * 16 + (offset(piece) ^ swizzle * 16)) ^ offset(earlier));
  }
};

}  // namespace torch_ops::attention
