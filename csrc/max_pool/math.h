// The maximum of each 2 x 2 window of channels-last images. A window may overhang the last row or column. The
// backward pass needs only the place of each maximum, which takes a byte.
#pragma once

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
    for (int i = 0; i < 4; ++i) corners[i] = (first + (tall && i / 2) * p.width + (wide && i % 2)) * p.channels;
  }
};

// As in torch, the first of equal numbers wins, and a NaN beats any.
struct Forward {
  template <int N, class T>
  static AATMATCH_HD void run(const Params<T>& p, const Window& window, int64_t channel) {
    Pack<T, N> corners[4], best;
    Pack<uint8_t, N> places;
    for (int i = 0; i < 4; ++i) {
      corners[i] = *reinterpret_cast<const Pack<T, N>*>(p.from + window.corners[i] + channel);
    }
    for (int j = 0; j < N; ++j) {
      Wide<T> largest = widen(corners[0].at[j]);
      int place = 0;
      for (int i = 1; i < 4; ++i) {
        const Wide<T> value = widen(corners[i].at[j]);
        const bool wins = !(value <= largest) & (largest == largest);
        largest = wins ? value : largest, place = wins ? i : place;
      }
      best.at[j] = narrow<T>(largest), places.at[j] = place;
    }
    *reinterpret_cast<Pack<T, N>*>(p.to + window.pooled + channel) = best;
    *reinterpret_cast<Pack<uint8_t, N>*>(p.places + window.pooled + channel) = places;
  }
};

struct Backward {
  template <int N, class T>
  static AATMATCH_HD void run(const Params<T>& p, const Window& window, int64_t channel) {
    const auto grad = *reinterpret_cast<const Pack<T, N>*>(p.from + window.pooled + channel);
    const auto places = *reinterpret_cast<const Pack<uint8_t, N>*>(p.places + window.pooled + channel);
    for (int i = 0; i < 4; ++i) {
      if ((i / 2 && !window.tall) || (i % 2 && !window.wide)) continue;
      Pack<T, N> routed;
      for (int j = 0; j < N; ++j) routed.at[j] = places.at[j] == i ? grad.at[j] : T{};
      *reinterpret_cast<Pack<T, N>*>(p.to + window.corners[i] + channel) = routed;
    }
  }
};

}  // namespace aatmatch::max_pool
