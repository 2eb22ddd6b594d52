// The masked cross-entropy on the CPU. Threads split the rows and vector lanes the classes. One thread then
// adds the rows' shares in order, so the number of threads does not change the result. The exponentials bound
// it.
#include <numeric>

#include "common/parallel.h"
#include "masked_cross_entropy/op.h"

namespace aatmatch::masked_cross_entropy {
namespace {

struct Cpu {
  template <class T>
  static void run(const Tensor&, const Forward<T>& p) {
    using Real = Wide<T>;
    check_range(p.target, "target", p.logits.rows, p.logits.classes);
    Real max_confidence = kLeastMaximum<Real>;
    for (int64_t i = 0; i < p.candidate_count; ++i) {
      max_confidence = maximum(max_confidence, static_cast<Real>(p.candidates[i]));
    }
    std::vector<Real> shares(p.logits.rows);
    parallel_for(p.logits.rows, grain_for(p.logits.classes), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) p.saved[row] = scan_row(VectorTeam{p.logits.data}, p, row);
      for (int64_t row = begin; row < end; ++row)
        shares[row] = weigh_row(p, row, p.saved[row], max_confidence);
    });
    *p.loss = static_cast<Real>(std::accumulate(shares.begin(), shares.end(), 0.0));
  }

  template <class T>
  static void run(const Tensor&, const Backward<T>& p) {
    parallel_for(p.logits.rows, grain_for(p.logits.classes), [&](int64_t begin, int64_t end) {
      const auto grad_loss = static_cast<Wide<T>>(p.grad_loss[0]);
      const int classes = p.logits.classes;
      for (int64_t row = begin; row < end; ++row) {
        const auto saved = p.saved[row];
        const int target = static_cast<int>(p.target[row]);
        const T* logits = p.logits[row];
        T* grad = p.grad + row * classes;
        if (saved.scale == 0) {
          std::fill_n(grad, classes, T{});
          continue;
        }
#pragma omp simd
        for (int c = 0; c < classes; ++c) grad[c] = logit_gradient(saved, grad_loss, logits[c], c == target);
      }
    });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(aatmatch, m) {
  m.def(
      "masked_cross_entropy(Tensor logits, Tensor target, Tensor confidence, Tensor thresholds, int "
      "weight_map, "
      "float k, Tensor? max_confidence) -> (Tensor, Tensor)");
  m.def(
      "masked_cross_entropy_backward(Tensor grad_loss, Tensor logits, Tensor target, Tensor saved) -> "
      "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CPU, m) {
  m.impl("masked_cross_entropy", TORCH_BOX(&forward<Cpu>));
  m.impl("masked_cross_entropy_backward", TORCH_BOX(&backward<Cpu>));
}

}  // namespace aatmatch::masked_cross_entropy
