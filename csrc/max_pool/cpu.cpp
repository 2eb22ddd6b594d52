// Pooling on the CPU. Threads split the windows.
#include "common/parallel.h"
#include "max_pool/op.h"

namespace aatmatch::max_pool {
namespace {

template <class T, class Body>
void for_windows(const Params<T>& p, const Body& body) {
  parallel_for(p.windows, grain_for(4 * p.channels), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Window window(p, i);
      body(window, p.from, p.to, p.places + window.pooled, int64_t{p.channels});
    }
  });
}

struct Cpu {
  template <class T>
  static void forward(const Tensor&, const Params<T>& p) {
    for_windows(p, [](const Window& window, const T* x, T* out, uint8_t* places, int64_t channels) {
      const T *a = x + window.corners[0], *b = x + window.corners[1];
      const T *c = x + window.corners[2], *d = x + window.corners[3];
      out += window.pooled;
#pragma GCC ivdep
      for (int64_t j = 0; j < channels; ++j) {
        const auto [value, place] = largest_of(widen(a[j]), widen(b[j]), widen(c[j]), widen(d[j]));
        out[j] = narrow<T>(value), places[j] = place;
      }
    });
  }

  template <class T>
  static void backward(const Tensor&, const Params<T>& p) {
    for_windows(p,
                [](const Window& window, const T* grad, T* grad_x, const uint8_t* places, int64_t channels) {
                  grad += window.pooled;
                  for (int corner = 0; corner < 4; ++corner) {
                    if (!window.has(corner)) continue;
                    T* const to = grad_x + window.corners[corner];
#pragma GCC ivdep
                    for (int64_t j = 0; j < channels; ++j) {
                      const T value = grad[j];
                      to[j] = places[j] == corner ? value : T{};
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
