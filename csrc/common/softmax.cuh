// How a GPU's threads share rows of logits. A small batch of few classes is bound by the launch, so one block
// takes it all, with a thread to a row. Anything larger gets a warp to a row.
#pragma once

#include "common/reduce.cuh"
#include "common/softmax.h"

namespace aatmatch {

constexpr int kOneBlockThreads = 512;
constexpr int kRowThreads = 4 * kWarp;

template <class T>
bool fits_one_block(const Logits<T>& logits) {
  return logits.classes <= 32 && logits.rows <= 2 * kOneBlockThreads;
}

inline Grid warp_per_row(int64_t rows) {
  return {dim3(ceil_div(rows, kRowThreads / kWarp)), dim3(kRowThreads)};
}

__device__ __forceinline__ int64_t row_of_warp() {
  return int64_t{blockIdx.x} * (kRowThreads / kWarp) + threadIdx.x / kWarp;
}

// One thread, or one whole warp.
template <int Lanes>
struct ThreadTeam {
  __device__ int lane() const { return threadIdx.x % Lanes; }

  template <class T, class Value, class Map, class Combine>
  __device__ Value fold(const T* row, int classes, Value value, Map map, Combine combine) const {
#pragma unroll 4
    for (int c = lane(); c < classes; c += Lanes) value = combine(value, map(widen(row[c]), c));
    return warp_reduce<Lanes>(value, combine);
  }
};

}  // namespace aatmatch
