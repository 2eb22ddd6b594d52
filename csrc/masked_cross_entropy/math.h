// The loss on pseudo-labels (Eq. 9 and 11): the mean over all rows of mask * weight * cross-entropy.
//
// The softmax's denominator is kept as the target's term plus the rest. For a confident row, both the loss
// and the target's gradient are then small numbers computed from the rest, not differences of numbers near 1.
#pragma once

#include <cfloat>

#include "common/softmax.h"
#include "common/vectors.h"

namespace aatmatch::masked_cross_entropy {

enum class WeightMap { kNone, kLinear, kConcave, kConvex };

// What the forward pass leaves of a row for the backward pass. All zero for a masked row.
template <class Real>
struct Row {
  Real peak;   // The largest logit.
  Real rest;   // The sum of exp(logit - peak) over all classes but the target.
  Real scale;  // weight / (rows * the softmax's denominator).
};

template <class T>
struct Forward {
  Logits<T> logits;
  Integers target;
  Reals confidence, thresholds;
  Reals
      candidates;  // The largest of these divides the confidences: they themselves, or the caller's maximum.
  int64_t candidate_count;
  WeightMap weight_map;
  Wide<T> k;
  Row<Wide<T>>* saved;
  Wide<T>* loss;
};

template <class T>
struct Backward {
  Logits<T> logits;
  Integers target;
  Reals grad_loss;
  const Row<Wide<T>>* saved;
  T* grad;
};

// The floor under the largest confidence, which keeps 0 / 0 away.
template <class Real>
constexpr Real kLeastMaximum = std::is_same_v<Real, float> ? FLT_MIN : DBL_MIN;

template <class T>
AATMATCH_HD bool is_kept(const Forward<T>& p, int64_t row) {
  return p.confidence[row] >= p.thresholds[p.target[row]];
}

template <class Real>
AATMATCH_HD Real weight_of(WeightMap map, Real k, Real gamma) {
  if (map == WeightMap::kLinear) return gamma;
  if (map == WeightMap::kConcave) return gamma / (2 - gamma);
  if (map == WeightMap::kConvex) return -std::expm1(-k * gamma);
  return 1;
}

// The pass over a row's logits, which leaves `scale` to weigh_row. A masked row is not read.
template <class Team, class T>
AATMATCH_HD Row<Wide<T>> scan_row(Team team, const Forward<T>& p, int64_t row) {
  if (!is_kept(p, row)) return {0, 0, 0};
  const Wide<T> peak = largest_logit(team, p.logits[row], p.logits.classes);
  return {peak, sum_of_exps(team, p.logits[row], p.logits.classes, peak, static_cast<int>(p.target[row])), 0};
}

// Saves a scanned row, and returns its share of the loss.
template <class T, class Real>
AATMATCH_HD Real weigh_row(const Forward<T>& p, int64_t row, Row<Real> scanned, Real max_confidence) {
  Real share = 0;
  if (is_kept(p, row)) {
    const Real gamma = static_cast<Real>(p.confidence[row]) / max_confidence;
    const Real weight = weight_of(p.weight_map, p.k, gamma) / static_cast<Real>(p.logits.rows);
    const Real gap = widen(p.logits[row][p.target[row]]) - scanned.peak;
    const Real denominator = scanned.rest + exp_nonpositive(gap);
    share = weight * (gap == 0 ? std::log1p(scanned.rest) : std::log(denominator) - gap);
    scanned.scale = weight / denominator;
  }
  p.saved[row] = scanned;
  return share;
}

// The loss's derivative by one logit of a row that is not masked.
template <class T, class Real>
AATMATCH_HD T logit_gradient(Row<Real> row, Real grad_loss, T logit, bool is_target) {
  return narrow<T>(grad_loss * row.scale *
                   (is_target ? -row.rest : exp_nonpositive(widen(logit) - row.peak)));
}

}  // namespace aatmatch::masked_cross_entropy
