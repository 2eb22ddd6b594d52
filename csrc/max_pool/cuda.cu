// Pooling on a GPU. A thread takes 16 bytes of a window's channels, or one number where they are not aligned.
// Memory bounds it.
#include "common/launch.cuh"
#include "max_pool/op.h"

namespace aatmatch::max_pool {
namespace {

constexpr int kThreads = 256;

template <class Direction, int N, class T>
__global__ void __launch_bounds__(kThreads) pool_kernel(const Params<T> p) {
  const int64_t window = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (window >= p.windows) return;
  for (uint32_t channel = threadIdx.x * N; channel < p.channels; channel += blockDim.x * N) {
    Direction::template run<N>(p, Window(p, window), channel);
  }
}

struct Cuda {
  static constexpr int kPackBytes = 16;

  template <class Direction, int N, class T>
  static void run(const Tensor& on, const Params<T>& p) {
    const int lanes = std::min<int64_t>(p.channels / N, kThreads), windows = kThreads / lanes;
    launch(pool_kernel<Direction, N, T>, on, {dim3(ceil_div(p.windows, windows)), dim3(lanes, windows)}, p);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CUDA, m) {
  m.impl("max_pool", TORCH_BOX(&forward<Cuda>));
  m.impl("max_pool_backward", TORCH_BOX(&backward<Cuda>));
}

}  // namespace aatmatch::max_pool
