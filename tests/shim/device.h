// CUDA's keywords and intrinsics for a host compiler. Each thread of a block is a fibre: see scheduler.cpp.
#pragma once

#include <math.h>

#include <cassert>
#include <cstdint>
#include <cstring>
#include <functional>

#define __host__
#define __device__
#define __global__ __attribute__((noipa))
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // Blocks run one at a time. shared.ld gathers these, to be spoiled before each.
#define __syncthreads() ::shim::barrier(__LINE__)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace shim {

// Runs body() as every thread of every block. Throws std::runtime_error for a bad grid, a failed assertion,
// threads at different barriers or a deadlock.
void run(const void* kernel, dim3 blocks, dim3 threads, size_t shared_bytes,
         const std::function<void()>& body);

void* dynamic_shared();
void barrier(int line);
void warpgroup_barrier();
int lane();

// The two kinds of work that a thread starts and later waits for. In one order of the threads it is done at
// once, and in the other not until then.
enum class Queue { kCopies, kProducts };
void begin(Queue queue, std::function<void()> work);
void finish(Queue queue);

// The caller's part of one wgmma instruction, on matrices without swizzling, as the PTX manual has it.
struct Product {
  uint64_t a, b;
  bool a_transposed, b_transposed, adds, bfloat16;
  float* sums;
  int count;
};
void multiply(const Product& product);

// Waits for the lanes of `mask`. Returns the value of each of the 32 lanes, with all bits set for an absent
// one.
const uint64_t* exchange(unsigned mask, uint64_t value);

// `source` counts from the start of the caller's group of `width` lanes. Outside it, the caller keeps its
// value.
template <class T>
T shuffle(unsigned mask, T value, int source, int width) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  const uint64_t* values = exchange(mask, bits);
  if (0 <= source && source < width) memcpy(&value, &values[lane() / width * width + source], sizeof(T));
  return value;
}

// A fibre runs until it waits, so a plain read and write is atomic.
template <class T>
T replace(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}

}  // namespace shim

extern "C" __attribute__((visibility("default"))) void shim_set_descending(bool descending);

inline void __syncwarp(unsigned mask = ~0u) { shim::exchange(mask, 0); }

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const uint64_t* votes = shim::exchange(mask, predicate != 0);
  unsigned ballot = 0;
  for (int lane = 0; lane < warpSize; ++lane) ballot |= unsigned{votes[lane] == 1} << lane;
  return ballot & mask;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return shim::shuffle(mask, value, source & (width - 1), width);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
  return shim::shuffle(mask, value, (shim::lane() % width) ^ bits, width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = warpSize) {
  return shim::shuffle(mask, value, shim::lane() % width - distance, width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = warpSize) {
  return shim::shuffle(mask, value, shim::lane() % width + distance, width);
}

template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return shim::replace<T>(address, *address + value);
}
template <class T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return shim::replace(address, *address < value ? value : *address);
}
template <class T>
T atomicMin(T* address, std::type_identity_t<T> value) {
  return shim::replace(address, value < *address ? value : *address);
}
template <class T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return shim::replace(address, value);
}

inline void __threadfence() {}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
