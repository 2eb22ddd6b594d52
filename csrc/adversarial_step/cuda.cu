// The adversarial step on a GPU. A block takes a stretch of one image, and each thread 16 bytes of it, or one
// number where the images are not aligned. Memory bounds it: three reads and one write per pixel.
#include "adversarial_step/op.h"
#include "common/launch.cuh"

namespace aatmatch::adversarial_step {
namespace {

constexpr int kThreads = 256;

template <class T, int N>
__global__ void __launch_bounds__(kThreads) step_kernel(const Params<T> p, unsigned blocks_per_image) {
  const int64_t image = blockIdx.x / blocks_per_image;
  const int64_t pixel = (int64_t{blockIdx.x % blocks_per_image} * kThreads + threadIdx.x) * N;
  if (pixel >= p.pixels) return;
  const int64_t i = image * p.pixels + pixel;
  // The pixels are asked for first, so that they travel while the step size is looked up.
  const auto x_adv = *reinterpret_cast<const Pack<T, N>*>(p.x_adv + i);
  const auto x = *reinterpret_cast<const Pack<T, N>*>(p.x + i);
  const auto grad = *reinterpret_cast<const Pack<T, N>*>(p.grad + i);
  const int64_t target = p.target[image];
  assert(in_range(target, p.classes) && "target is out of range");
  const T eps = static_cast<T>(p.class_eps[target]);
  Pack<T, N> next;
  for (int j = 0; j < N; ++j) next.at[j] = step_pixel(p, x_adv.at[j], x.at[j], grad.at[j], eps);
  *reinterpret_cast<Pack<T, N>*>(p.next + i) = next;
}

struct Cuda {
  template <class T>
  static void run(const Tensor& on, const Params<T>& p) {
    constexpr int kPack = 16 / sizeof(T);
    const bool packed = p.pixels % kPack == 0 && aligned_for<Pack<T, kPack>>(p.x_adv, p.x, p.grad, p.next);
    const unsigned blocks_per_image = ceil_div(p.pixels, kThreads * (packed ? kPack : 1));
    launch(packed ? step_kernel<T, kPack> : step_kernel<T, 1>, on,
           {dim3(p.images * blocks_per_image), dim3(kThreads)}, p, blocks_per_image);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CUDA, m) { m.impl("adversarial_step", TORCH_BOX(&op<Cuda>)); }

}  // namespace aatmatch::adversarial_step
