// The optimiser's step, as torch.optim defines it, and the momentum model's (Eq. 1), for one element.
#pragma once

#include "common/vectors.h"

namespace aatmatch::fused_update {

enum class Rule { kSgd, kMomentum, kNesterov, kAdam, kAdamW };

AATMATCH_HD constexpr bool is_adam(Rule rule) { return rule == Rule::kAdam || rule == Rule::kAdamW; }

// Work is handed out in chunks of this many elements, each within one tensor.
constexpr int64_t kChunk = 4096;

// One tensor of the model. All of its arrays are dense and in the same order.
template <class T>
struct Segment {
  T* value;
  T* average;          // Null if the momentum model has no twin of it.
  const T* grad;       // Null if the optimiser leaves it alone.
  T* first;            // The momentum buffer, or Adam's first moment.
  T* second;           // Adam's second moment.
  const double* step;  // Adam's count of updates, this one included.
  const T* used;       // If it points at 0, the gradient is ignored.
  double weight_decay;
  int64_t size;
  int32_t first_chunk;
  bool copied;  // It is not floating-point: `size` counts bytes, and the twin takes a copy.
};

struct Settings {
  Rule rule;
  double beta1, beta2, eps;
  Reals lr, momentum;
};

// What all the elements of a segment share.
template <class T>
struct Coefficients {
  bool optimise;
  T rate, beta1, beta2, rest1, rest2, eps;
  T penalty;     // Weight decay that joins the gradient.
  T shrink;      // Weight decay that scales the value.
  T correction;  // The root of the second moment's bias correction.
  T share;       // 1 - the momentum model's momentum.
};

template <class T>
AATMATCH_HD Coefficients<T> coefficients(const Settings& s, const Segment<T>& segment) {
  const bool optimise = segment.grad && !(segment.used && *segment.used == 0);
  const bool corrected = optimise && is_adam(s.rule), decoupled = s.rule == Rule::kAdamW;
  const double lr = s.lr[0];
  return {.optimise = optimise,
          .rate = T(corrected ? lr / (1 - pow(s.beta1, *segment.step)) : lr),
          .beta1 = T(s.beta1),
          .beta2 = T(s.beta2),
          .rest1 = T(1 - s.beta1),
          .rest2 = T(1 - s.beta2),
          .eps = T(s.eps),
          .penalty = T(decoupled ? 0 : segment.weight_decay),
          .shrink = T(decoupled ? 1 - lr * segment.weight_decay : 1),
          .correction = T(corrected ? sqrt(1 - pow(s.beta2, *segment.step)) : 1),
          .share = T(1 - s.momentum[0])};
}

// The last of the segments that starts at or before the chunk.
template <class T>
AATMATCH_HD int segment_of(const Segment<T>* segments, int count, int64_t chunk) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (segments[middle].first_chunk <= chunk) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// As torch.lerp, which is exact at both ends.
template <class T>
AATMATCH_HD T interpolate(T from, T to, T share) {
  return share < T(0.5) ? from + share * (to - from) : to - (to - from) * (1 - share);
}

// Each of these updates its state and returns the new value.
template <class T>
AATMATCH_HD T sgd(const Coefficients<T>& c, T value, T grad) {
  return value - c.rate * (grad + c.penalty * value);
}

template <class T>
AATMATCH_HD T sgd(const Coefficients<T>& c, T value, T grad, T& buffer, bool nesterov) {
  grad += c.penalty * value;
  buffer = c.beta1 * buffer + grad;
  return value - c.rate * (nesterov ? grad + c.beta1 * buffer : buffer);
}

template <class T>
AATMATCH_HD T adam(const Coefficients<T>& c, T value, T grad, T& first, T& second) {
  grad += c.penalty * value;
  first = interpolate(first, grad, c.rest1);
  second = c.beta2 * second + c.rest2 * grad * grad;
  return value * c.shrink - c.rate * (first / (std::sqrt(second) / c.correction + c.eps));
}

}  // namespace aatmatch::fused_update
