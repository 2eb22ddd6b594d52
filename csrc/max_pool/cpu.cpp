// Pooling on the CPU. Threads split the windows.
#include "common/parallel.h"
#include "max_pool/op.h"

namespace aatmatch::max_pool {
namespace {

struct Cpu {
  static constexpr int kPackBytes = 64;

  template <class Direction, int N, class T>
  static void run(const Tensor&, const Params<T>& params) {
    parallel_for(params.windows, grain_for(4 * params.channels), [&](int64_t begin, int64_t end) {
      const Params<T> p = params;  // A copy, which the stores cannot alias.
      for (int64_t i = begin; i < end; ++i) {
        const Window window(p, i);
        for (int64_t channel = 0; channel < p.channels; channel += N) {
          Direction::template run<N>(p, window, channel);
        }
      }
    });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(aatmatch, m) {
  m.def("max_pool(Tensor x) -> (Tensor, Tensor)");
  m.def("max_pool_backward(Tensor grad, Tensor places, int height, int width) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CPU, m) {
  m.impl("max_pool", TORCH_BOX(&forward<Cpu>));
  m.impl("max_pool_backward", TORCH_BOX(&backward<Cpu>));
}

}  // namespace aatmatch::max_pool
