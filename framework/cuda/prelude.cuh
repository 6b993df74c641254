#pragma once

#include "framework/numeric/digest.h"
#include "framework/numeric/philox.h"

// What every generated kernel starts with. A kernel's body describes one block, as a series of phases that each of its
// threads runs. Defining these three macros otherwise is all that it takes to run that text on a host.
#ifndef KERNEL
#define KERNEL(name, words) extern "C" __global__ void __launch_bounds__(kMaxThreads) name(const Words<words> arguments)
#define EACH_THREAD(thread) for (int thread = threadIdx.x, once = 1; once; once = 0)
#define EACH_THREAD_THEN_WAIT(thread) for (int thread = threadIdx.x, once = 1; once; once = 0, __syncthreads())
#endif

namespace tapeline::numeric {

inline constexpr int kMaxThreads = 512;

template <int Count>
struct Words {
  Bits64 word[Count];
};

/// A size. GPUs have no instruction that divides, so 31-bit numbers are multiplied and shifted instead.
template <class Index>
struct Divisor {
  Index value;
  /// The multiplier in the low half, the shift in the high half.
  Bits64 reciprocal;

  friend TAPELINE_INLINE Index operator/(Index number, Divisor divisor) {
    if constexpr (sizeof(Index) == 8) return number / divisor.value;
    return Index(Bits64(Bits32(number)) * Bits32(divisor.reciprocal) >> Bits32(divisor.reciprocal >> 32));
  }
  friend TAPELINE_INLINE Index operator%(Index number, Divisor divisor) { return number - number / divisor * divisor; }
  friend TAPELINE_INLINE Index operator*(Index number, Divisor divisor) { return number * divisor.value; }
};

template <class Index>
struct Voxel {
  Index sample, plane, row, column, channel;
};

/// The positions of [N, D, H, W, C].
template <class Index>
struct Volume {
  Divisor<Index> depth, height, width, channels;

  TAPELINE_INLINE Voxel<Index> locate(Index position) const {
    const Index pixel = position / channels, row = pixel / width, plane = row / height;
    return {plane / depth, plane % depth, row % height, pixel % width, position % channels};
  }
  /// In the sample and channel of `like`.
  TAPELINE_INLINE Index position(const Voxel<Index>& like, Index plane, Index row, Index column) const {
    return (((like.sample * depth + plane) * height + row) * width + column) * channels + like.channel;
  }
};

/// One thread's part of a reduction: one column of one lane of one block of rows.
template <class Index>
struct Lane {
  Index number;
  /// The lanes of its block that have rows. 0 for a thread beyond the last block.
  Index peers;
  /// The positions that it folds are first, first + width, ... below end.
  Index first, end;
  /// Where the block's total goes, in [outer, blocks, inner].
  Index result;
};

/// ReductionShape's order, with all lanes of a block of rows in one CUDA block.
template <class Index>
struct Reduction {
  Index outer, length, lanes, block_rows;
  Divisor<Index> inner, blocks;
  /// lanes * inner.
  Divisor<Index> width;

  TAPELINE_INLINE Lane<Index> lane(int thread) const {
    const Index element = Index(blockIdx.x) * Index(blockDim.x) + thread;
    const Index block = element / width, place = element % width;
    if (block / blocks >= outer) return {};
    const Index first_row = block % blocks * block_rows;
    const Index rows = length - first_row < block_rows ? length - first_row : block_rows;
    const Index start = (block / blocks * length + first_row) * inner;
    return {place / inner, rows < lanes ? rows : lanes, start + place, start + rows * inner, block * inner + place};
  }

  /// In a round of folding the upper lanes into the lower: the distance to the thread that this one adds, or 0.
  TAPELINE_INLINE int fold_distance(int thread, int round) const {
    const Lane<Index> own = lane(thread);
    const Index left = own.peers == 0 ? 0 : ((own.peers - 1) >> round) + 1;
    return own.number < left / 2 ? int((left - left / 2) * inner) : 0;
  }
};

}  // namespace tapeline::numeric

using tapeline::Primitive;
using namespace tapeline::numeric;
