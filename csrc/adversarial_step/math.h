// One signed-gradient step of the attack (Eq. 5 and 6).
#pragma once

#include "common/vectors.h"

namespace aatmatch::adversarial_step {

// Each image is `pixels` neighbouring numbers, in the same order in all four arrays.
template <class T>
struct Params {
  const T* x_adv;
  const T* x;
  const T* grad;
  T* next;
  Integers target;
  Reals class_eps;
  int64_t images, pixels, classes;
  T radius, low, high;
};

template <class T>
AATMATCH_HD T step_pixel(const Params<T>& p, T x_adv, T x, T grad, T eps) {
  const T sign = grad > 0 ? T(1) : grad < 0 ? T(-1) : T(0);
  return clamp(clamp(x_adv + eps * sign, x - p.radius, x + p.radius), p.low, p.high);
}

}  // namespace aatmatch::adversarial_step
