// One small kernel, and the faults that the shim must catch in it: faults FAULT ascending|descending.
#include <cstdio>
#include <string>
#include <vector>

#include "device.h"

namespace aatmatch {
namespace {

constexpr int kThreads = 64;
std::string fault;

// Each block reverses its numbers, then swaps each two neighbours.
__global__ void kernel(float* numbers) {
  __shared__ float tile[kThreads];
  const int i = threadIdx.x;
  float* own = numbers + blockIdx.x * kThreads + i;
  if (fault != "stale_shared" || blockIdx.x == 0) tile[i + (fault == "shared_overrun")] = *own;
  if (fault == "split_barrier" && i % 2) {
    __syncthreads();
  } else if (fault != "missing_barrier") {
    __syncthreads();
  }
  if (fault == "absent_lane" && i == 5) __syncthreads();
  if (fault == "misaligned" && i == 1) *reinterpret_cast<double*>(own) = 0;
  own[fault == "global_overrun"] = __shfl_xor_sync(~0u, tile[kThreads - 1 - i], 1);
}

}  // namespace
}  // namespace aatmatch

int main(int, char** arguments) {
  using namespace aatmatch;
  fault = arguments[1];
  shim_set_descending(arguments[2] == std::string("descending"));
  std::vector<float> numbers(2 * kThreads);
  for (int i = 0; i < 2 * kThreads; ++i) numbers[i] = i % kThreads;
  shim::run(nullptr, dim3(2), dim3(kThreads), 0, [&] { kernel(numbers.data()); });
  for (int i = 0; i < 2 * kThreads; ++i) {
    if (numbers[i] != kThreads - 1 - (i % kThreads ^ 1)) return fputs("wrong result\n", stderr), 1;
  }
}
