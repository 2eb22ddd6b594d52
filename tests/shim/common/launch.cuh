// Stands in for csrc/common/launch.cuh: launches run on the host, and CUDA kernels register as the CPU's.
#pragma once

#include "common/tensor.h"
#include "device.h"

#undef STABLE_TORCH_LIBRARY_IMPL
#define STABLE_TORCH_LIBRARY_IMPL(name, key, m) _STABLE_TORCH_LIBRARY_IMPL(name, CPU, m, __COUNTER__)

namespace aatmatch {

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  bool early = false;
};

template <class T>
T* dynamic_shared() {
  return static_cast<T*>(shim::dynamic_shared());
}

// Few and odd, so that loops over a grid go round more than once.
inline int multiprocessors(const Tensor&) { return 3; }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Tensor&, Grid grid, const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  AATMATCH_CHECK(grid.shared_bytes <= 64 << 10,
                 "sm_75, the smallest GPU of the build, has less shared memory");
  shim::run(reinterpret_cast<const void*>(kernel), grid.blocks, grid.threads, grid.shared_bytes,
            [&] { kernel(arguments...); });
}

}  // namespace aatmatch
