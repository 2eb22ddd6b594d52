// Passes over one row of logits. They take a team, which is what shares the row: a CPU's vector lanes here,
// or a GPU's threads in softmax.cuh. So an op's arithmetic is written once, as a template on the team.
#pragma once

#include "common/tensor.h"

namespace aatmatch {

// Dense [rows, classes].
template <class T>
struct Logits {
  const T* data;
  int64_t rows;
  int classes;

  explicit Logits(const Tensor& logits)
      : data(read<T>(logits)), rows(logits.size(0)), classes(logits.size(1)) {}

  AATMATCH_HD const T* operator[](int64_t row) const { return data + row * classes; }
};

inline Tensor dense_logits(const Tensor& logits) {
  AATMATCH_CHECK(logits.dim() == 2 && logits.size(1) >= 1 && logits.size(1) <= 1 << 30,
                 "logits must have shape [rows, classes], with 1 to 2^30 classes, not ",
                 describe(logits.sizes()));
  return dense(logits);
}

// exp(x) for x <= 0. On the host, float32 is within 2 ulp, and 0 where it would be subnormal.
AATMATCH_HD double exp_nonpositive(double x) { return exp(x); }
AATMATCH_HD float exp_nonpositive(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n, and leaves it in the low bits. ln 2 comes in two parts, of
  // which the first has so few bits that its product is exact.
  const float shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
  const float r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f, r2 = r * r;
  const float tail =
      (1.f / 2 + r * (1.f / 6)) + r2 * ((1.f / 24 + r * (1.f / 120)) + r2 * (1.f / 720 + r * (1.f / 5040)));
  const float scale = bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
  return x < -87.f ? 0.f : (1 + (r + r2 * tail)) * scale;
#endif
}

// Sixteen partial results whatever the instruction set, so that every CPU adds in the same order.
struct VectorTeam {
  static constexpr int kLanes = 16;

  const void* start;  // Of the whole array. A row's last vector may reach back into earlier rows.

  // Combines map(logit, class) over the row.
  template <class T, class Value, class Map, class Combine>
  Value fold(const T* row, int classes, Value identity, Map map, Combine combine) const {
    Value partial[kLanes];
    for (Value& value : partial) value = identity;
    int done = 0;
    for (; done + kLanes <= classes; done += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        partial[lane] = combine(partial[lane], map(widen(row[done + lane]), done + lane));
      }
    }
    if (done < classes) {  // One more vector, which ends where the row does.
      const int first = classes - kLanes;
      const bool inside = row - static_cast<const T*>(start) + first >= 0;
      T padded[kLanes] = {};
      if (!inside) std::copy_n(row, classes, padded - first);
      const T* logits = inside ? row + first : padded;
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const Value value = map(widen(logits[lane]), first + lane);
        partial[lane] = combine(partial[lane], first + lane >= done ? value : identity);
      }
    }
    return halve<kLanes / 2>(partial, combine);
  }

 private:
  template <int Width, class Value, class Combine>
  static Value halve(const Value* values, Combine combine) {
    Value half[Width];
#pragma omp simd
    for (int lane = 0; lane < Width; ++lane) half[lane] = combine(values[lane], values[lane + Width]);
    if constexpr (Width == 1) {
      return half[0];
    } else {
      return halve<Width / 2>(half, combine);
    }
  }
};

// It passes over a NaN, which shows in the sum below.
template <class Team, class T>
AATMATCH_HD Wide<T> largest_logit(Team team, const T* row, int classes) {
  const auto larger = [](Wide<T> a, Wide<T> b) { return a < b ? b : a; };
  return team.fold(row, classes, Wide<T>(-INFINITY), [](Wide<T> logit, int) { return logit; }, larger);
}

// The sum of exp(logit - peak) over every class but `skipped`, which may be -1.
template <class Team, class T>
AATMATCH_HD Wide<T> sum_of_exps(Team team, const T* row, int classes, Wide<T> peak, int skipped) {
  const auto term = [=](Wide<T> logit, int c) {
    return c == skipped ? Wide<T>(0) : exp_nonpositive(logit - peak);
  };
  return team.fold(row, classes, Wide<T>(0), term, Sum{});
}

}  // namespace aatmatch
