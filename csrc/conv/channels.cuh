// Which channels of a product a thread holds, and the sums over pixels that a norm needs of them.
#pragma once

#include "conv/tiles.cuh"

namespace aatmatch::conv {

// The tensor cores deal a product's columns out in pairs. The filters are staged with their channels so
// ordered that a thread's pairs are neighbours in memory: it then loads and stores up to 16 bytes of a pixel
// at once, straight from its registers. It has two pixels of a patch, one above the other.
template <int Channels>
struct Share {
  static constexpr int kSpan = Channels < 32 ? Channels : 32;  // What four threads move at once.
  static constexpr int kSpans = Channels / kSpan, kNumbers = kSpan / 4, kWords = kNumbers / 2;
  static constexpr int kOwn = Channels / 4;
  using Words = Pack<uint32_t, kWords>;

  static __device__ int row(int pixel) { return hopper::product_row(threadIdx.x, 2 * pixel) / kPatch; }
  static __device__ int column() { return hopper::product_row(threadIdx.x, 0) % kPatch; }
  static __device__ int channel(int span) { return span * kSpan + threadIdx.x % 4 * kNumbers; }

  // The index among the thread's sums of a pixel's number.
  static AATMATCH_HD constexpr int sum(int pixel, int span, int number) {
    return 4 * (span * kWords + number / 2) + 2 * pixel + number % 2;
  }

  static __device__ int channel_of_column(int column) {
    return column / kSpan * kSpan + column % 8 / 2 * kNumbers + column % kSpan / 8 * 2 + column % 2;
  }

  // Adds two kinds of sums over the warp's pixels, into of_warp[kind][channel]. Each exchange halves the
  // values that a thread goes on with.
  static __device__ __forceinline__ void add_over_warp(float (&sums)[2 * kOwn], float (*of_warp)[Channels]) {
    unrolled<3>([&](auto round) {
      constexpr int kHalf = kOwn >> round, kDistance = 16 >> round;
      const bool upper = threadIdx.x & kDistance;
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        const float kept = upper ? sums[i + kHalf] : sums[i], given = upper ? sums[i] : sums[i + kHalf];
        sums[i] = kept + __shfl_xor_sync(~0u, given, kDistance);
      }
    });
#pragma unroll
    for (int i = 0; i < kOwn / 4; ++i) {
      const int index = threadIdx.x % 32 / 4 * (kOwn / 4) + i, own = index % kOwn;
      of_warp[index / kOwn][channel(own / kNumbers) + own % kNumbers] = sums[i];
    }
  }
};

// Thread t holds values for channel t % Channels. Gives the first Channels threads the block's sums.
template <int Threads, int Channels, int Count>
__device__ __forceinline__ void add_over_block(float (&values)[Count], Unit* room) {
  float* const scratch = reinterpret_cast<float*>(room);
#pragma unroll
  for (int i = 0; i < Count; ++i) scratch[i * Threads + threadIdx.x] = values[i];
  __syncthreads();
  if (threadIdx.x >= Channels) return;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    for (int other = Channels; other < Threads; other += Channels) {
      values[i] += scratch[i * Threads + other + threadIdx.x];
    }
  }
}

// One block per multiprocessor: a slice of the channels along x, and a part of the tiles along y.
template <class Kernel>
Grid sliced_grid(const Kernel& p, int channels, const Geometry& g, const Tensor& x) {
  const int slices = channels / Kernel::kSlice;
  const int parts = std::clamp(multiprocessors(x) / slices, 1, p.tiling.count);
  return {dim3(slices, parts), dim3(Kernel::kThreads), sizeof(typename Kernel::Shared), g.early};
}

}  // namespace aatmatch::conv
