// The maximum of each 2 x 2 window of channels-last images. A window may overhang the last row or column. The
// backward pass needs only the place of each maximum, which takes a byte.
#pragma once

#include <limits>

#include "common/numeric.h"

namespace aatmatch::max_pool {

template <class T>
struct Params {
  const T* from;
  T* to;
  uint8_t* places;  // 2 * row + column.
  int64_t windows;
  uint32_t height, width, channels;
};

struct Window {
  int64_t pooled, corners[4];  // The first channel's offsets. A corner outside the image is one inside again.
  bool tall, wide;

  template <class T>
  AATMATCH_HD Window(const Params<T>& p, uint32_t window) : pooled(int64_t{window} * p.channels) {
    const uint32_t across = (p.width + 1) / 2, down = (p.height + 1) / 2, row = window / across;
    const uint32_t y = row % down * 2, x = window % across * 2;
    tall = y + 1 < p.height, wide = x + 1 < p.width;
    const int64_t first = (int64_t{row / down} * p.height + y) * p.width + x;
    for (int i = 0; i < 4; ++i)
      corners[i] = (first + (tall && i / 2) * p.width + (wide && i % 2)) * p.channels;
  }

  AATMATCH_HD bool has(int corner) const { return (corner < 2 || tall) && (corner % 2 == 0 || wide); }
};

template <class Real>
struct Largest {
  Real value;
  int place;
};

// As in torch, the first of equal numbers wins, and a NaN beats any. The numbers are compared as integers of
// the same order, since GCC turns nested tests for NaN into branches.
template <class Real>
AATMATCH_HD Largest<Real> largest_of(Real a, Real b, Real c, Real d) {
  using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  const auto rank = [](Real value) {
    const Bits bits = bit_cast<Bits>(value), sign = bits >> (8 * sizeof(Bits) - 1);
    constexpr Bits kTop = std::numeric_limits<Bits>::max();
    return value != value ? kTop : ((bits & kTop) ^ sign) - sign;
  };
  Bits best = rank(a), bits = bit_cast<Bits>(a), place = 0;
  const auto meet = [&](Real value, Bits its_place) {
    const Bits wins = -Bits{rank(value) > best};
    best ^= (best ^ rank(value)) & wins;
    bits ^= (bits ^ bit_cast<Bits>(value)) & wins;
    place ^= (place ^ its_place) & wins;
  };
  meet(b, 1), meet(c, 2), meet(d, 3);
  return {bit_cast<Real>(bits), static_cast<int>(place)};
}

}  // namespace aatmatch::max_pool
