// The table of confident predictions, and the count of each class in it (Eq. 2).
#pragma once

#include "common/softmax.h"
#include "common/vectors.h"

namespace aatmatch::update_class_counts {

constexpr int kUnsure = -1;

template <class T>
struct Params {
  Logits<T> logits;
  Integers index, table, counts;
  int64_t pool;  // The table's length.
  Wide<T> tau;
};

AATMATCH_HD bool is_entry(int64_t value, int classes) { return value == kUnsure || in_range(value, classes); }

// The row's first largest class if its probability is above tau, or else kUnsure, as for a row with a NaN.
template <class Team, class T>
AATMATCH_HD int predict(Team team, const Params<T>& p, int64_t row) {
  const T* logits = p.logits[row];
  const int classes = p.logits.classes;
  const Wide<T> peak = largest_logit(team, logits, classes);
  if (!(1 / sum_of_exps(team, logits, classes, peak, -1) > p.tau)) return kUnsure;
  return team.fold(
      logits, classes, classes, [=](Wide<T> logit, int c) { return logit == peak ? c : classes; }, Min{});
}

}  // namespace aatmatch::update_class_counts
