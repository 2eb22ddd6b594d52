// Reductions across threads. The order of the operations is fixed, so the result has the same bits on every
// run.
#pragma once

#include "common/launch.cuh"

namespace aatmatch {

constexpr int kWarp = 32;

// Combines the values of each group of Lanes neighbouring threads, and gives all of them the result.
// Unless Lanes is 1, the whole warp must call it.
template <int Lanes = kWarp, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  return value;
}

// The same for a one-dimensional block of whole warps, all of which must call it.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();  // The next call writes of_warp again.
  return value;
}

}  // namespace aatmatch
