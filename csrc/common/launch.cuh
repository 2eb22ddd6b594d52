// With hopper.cuh, all that uses the CUDA runtime or syntax that is not C++. The tests replace it with
// tests/shim/common/launch.cuh to run the kernels on the host.
#pragma once

#include <cuda_runtime.h>

#include <cassert>

#include "common/tensor.h"

// Weak, so that the library also loads beside a CPU-only torch.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace aatmatch {

inline void check_cuda(cudaError_t status) {
  AATMATCH_CHECK(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status));
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  bool early =
      false;  // On Hopper: start before the kernel ahead has ended. See hopper::await_earlier_kernel.
};

// The block's Grid::shared_bytes of shared memory, aligned to 16 bytes.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

// The number of multiprocessors on the tensor's GPU.
inline int multiprocessors(const Tensor& on) {
  int count = 0;
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, on.get_device_index()));
  return count;
}

// Queues kernel(arguments...) on torch's current stream for the GPU that holds `on`. An empty grid does
// nothing.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Tensor& on, Grid grid, const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  const torch::stable::accelerator::DeviceGuard guard(on.get_device_index());
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(on.get_device_index(), &stream));
  if (grid.shared_bytes > 32 << 10) {  // Static and dynamic memory together may pass 48 KiB only on request.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(grid.shared_bytes)));
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      grid.blocks, grid.threads, grid.shared_bytes, static_cast<cudaStream_t>(stream), &early, grid.early};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace aatmatch
