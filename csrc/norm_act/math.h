// Batch norm and leaky ReLU on a [rows, channels] matrix, which is what a channels-last image batch is.
// Statistics are gathered in parts whose bounds depend on the shape alone, and pooled in a fixed order.
#pragma once

#include "common/numeric.h"

namespace aatmatch::norm_act {

// A null pointer leaves its step out.
template <class T>
struct Forward {
  using Real = Wide<T>;
  const T* x;
  const T* residual;
  T* total;  // x + residual, which is what gets normalised.
  T* activated;
  const Real* weight;
  const Real* bias;
  Real* running_mean;
  Real* running_var;
  int64_t* batches;
  Real* moments;  // [parts, 3, channels]: the fields of Moments. Null means the running statistics.
  Real* affine;   // [4, channels]: the fields of Affine.
  int64_t rows, channels, parts;
  Real momentum, eps, slope;
};

template <class T>
struct Backward {
  using Real = Wide<T>;
  const T* grad;
  const T* x;
  const T* skip;  // The gradient that reaches x past the norm.
  T* grad_x;
  const Real* affine;
  Real* sums;    // [parts, 2, channels]: each part's share of the totals.
  Real* totals;  // [2, channels]: the gradients of the bias and of the weight.
  int64_t rows, channels, parts;
  Real share;  // The weight of one row in the statistics: 1 / rows, or 0 for the running ones.
  Real slope;
};

template <class Real>
struct Moments {
  Real count, mean, squares;  // The squares are of the distances from the mean.

  template <class Stored>
  static AATMATCH_HD Moments load(const Stored* from, int64_t channels) {
    return {from[0], from[channels], from[2 * channels]};
  }
  template <class Stored>
  AATMATCH_HD void store(Stored* to, int64_t channels) const {
    to[0] = count, to[channels] = mean, to[2 * channels] = squares;
  }
};

// Sums of the distances from a pivot among the data. Unlike sums of the values and of their squares, they do
// not cancel when the mean is far from 0.
template <class Real>
struct Pool {
  Real pivot, count = 0, sum = 0, squares = 0;

  AATMATCH_HD void add(Moments<Real> part) {
    const Real distance = part.mean - pivot;
    count += part.count;
    sum += part.count * distance;
    squares += part.squares + part.count * distance * distance;
  }
  AATMATCH_HD void add(Pool part) {
    const Real distance = part.pivot - pivot;
    count += part.count;
    sum += part.sum + part.count * distance;
    squares += part.squares + distance * (2 * part.sum + part.count * distance);
  }
  AATMATCH_HD Moments<Real> moments() const {
    const Real shift = sum / count;
    return {count, pivot + shift, maximum(squares - sum * shift, Real(0))};
  }
};

template <class Real>
struct Affine {
  Real mean, inverse_deviation, scale, bias;

  static AATMATCH_HD Affine load(const Real* from, int64_t channels) {
    return {from[0], from[channels], from[2 * channels], from[3 * channels]};
  }
  AATMATCH_HD void store(Real* to, int64_t channels) const {
    to[0] = mean, to[channels] = inverse_deviation, to[2 * channels] = scale, to[3 * channels] = bias;
  }
  AATMATCH_HD Real normalised(Real x) const { return (x - mean) * scale + bias; }
  // Leaky ReLU and its backward both multiply by this.
  AATMATCH_HD Real gate(Real x, Real slope) const { return normalised(x) > 0 ? Real(1) : slope; }
  AATMATCH_HD Real activated(Real x, Real slope) const { return normalised(x) * gate(x, slope); }
};

template <class T>
AATMATCH_HD T add(T a, T b) {
  return narrow<T>(widen(a) + widen(b));
}

// A channel's map, from its moments in the batch or else from its running statistics. The one caller that
// `records` also stores it and updates the running statistics.
template <class T, class Real>
AATMATCH_HD Affine<Wide<T>> settle(const Forward<T>& p, int64_t channel, Moments<Real> batch, bool records) {
  const Wide<T> mean = p.moments ? batch.mean : p.running_mean[channel];
  const Real variance = p.moments ? batch.squares / batch.count : p.running_var[channel];
  const Wide<T> inverse = Real(1) / std::sqrt(variance + p.eps);
  const Affine<Wide<T>> affine{mean, inverse, inverse * p.weight[channel], p.bias[channel]};
  if (!records) return affine;
  affine.store(p.affine + channel, p.channels);
  if (p.moments && p.running_mean) {
    const Wide<T> unbiased = batch.squares / (batch.count - 1);
    p.running_mean[channel] = (1 - p.momentum) * p.running_mean[channel] + p.momentum * mean;
    p.running_var[channel] = (1 - p.momentum) * p.running_var[channel] + p.momentum * unbiased;
    if (channel == 0) ++*p.batches;
  }
  return affine;
}

// What a channel's gradient loses through the batch's mean and variance.
template <class Real>
struct Correction {
  Real offset, tilt;

  static AATMATCH_HD Correction of(Affine<Real> affine, Real grad_bias, Real grad_weight, Real share) {
    const Real gain = affine.scale * share;
    return {gain * grad_bias, gain * affine.inverse_deviation * grad_weight};
  }
  AATMATCH_HD Real grad_x(Affine<Real> affine, Real x, Real grad, Real slope) const {
    return grad * affine.gate(x, slope) * affine.scale - (offset + tilt * (x - affine.mean));
  }
};

}  // namespace aatmatch::norm_act
