// The adversarial step on the CPU. Threads split the pixels, not the images, so a few large images use them
// all. Memory bounds it: three reads and one write per pixel.
#include "adversarial_step/op.h"
#include "common/parallel.h"

namespace aatmatch::adversarial_step {
namespace {

struct Cpu {
  template <class T>
  static void run(const Tensor&, const Params<T>& params) {
    check_range(params.target, "target", params.images, params.classes);
    parallel_for(params.images * params.pixels, kGrain, [&](int64_t begin, int64_t end) {
      const Params<T> p = params;  // A copy, which the stores cannot alias.
      for (int64_t image = begin / p.pixels; image * p.pixels < end; ++image) {
        const T eps = static_cast<T>(p.class_eps[p.target[image]]);
        const int64_t first = std::max(begin, image * p.pixels), last = std::min(end, (image + 1) * p.pixels);
#pragma omp simd
        for (int64_t i = first; i < last; ++i) p.next[i] = step_pixel(p, p.x_adv[i], p.x[i], p.grad[i], eps);
      }
    });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(aatmatch, m) {
  m.def(
      "adversarial_step(Tensor x_adv, Tensor x, Tensor grad, Tensor target, Tensor class_eps, float radius, "
      "float low, float high) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CPU, m) { m.impl("adversarial_step", TORCH_BOX(&op<Cpu>)); }

}  // namespace aatmatch::adversarial_step
