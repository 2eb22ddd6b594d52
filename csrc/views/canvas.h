// The making of one view, written once for a CPU thread and for a GPU block. A Team shares out the loops:
//
//   each(count, body)            calls body(i) for every i in [0, count), in any order
//   each_in(box, body)           calls body(x, y) for every point of the box, in any order
//   sum(count, term)             gives every member the sum of term(i)
//   tally(count, bins, bin_of)   adds one to bins[bin_of(i)]
//
// When one of them returns, every member sees what it wrote.
#pragma once

#include "views/plan.h"

#ifdef __CUDACC__
#define AATMATCH_TEAM __device__ __forceinline__
#else
#define AATMATCH_TEAM inline
#endif

namespace aatmatch::views {

// The right and bottom edges are not part of it.
struct Box {
  int left, top, right, bottom;
};

// Each channel's histogram, which then turns into its table of new levels.
struct Levels {
  uint32_t table[3 * kLevels];
  struct {
    int darkest, brightest;
    uint32_t below_brightest;
  } of_channel[3];
};

template <int Channels, class Team>
struct Canvas {
  int width, height;
  Pixel* pixels;
  Pixel* spare;
  Levels* levels;

  // Leaves the view in `pixels`. The view must have no fault().
  AATMATCH_TEAM void draw(const Params& p, const View& view) {
    load(p.images + int64_t{view.image} * count() * Channels, view.flip, view.shift_x, view.shift_y);
    for (const int32_t row : view.operations) apply(p.operations[row]);
    if (view.cutout_side > 0) cut_out(view.cutout_x, view.cutout_y, view.cutout_side);
  }

 private:
  AATMATCH_TEAM int count() const { return width * height; }

  // The loops below copy what they use, so that the compiler knows that no store changes it.
  AATMATCH_TEAM void load(const uint8_t* image, bool flip, int shift_x, int shift_y) {
    Team::each(count(), [=, *this](int64_t i) { spare[i] = pack<Channels>(image + i * Channels); });
    if (flip) {
      shift<-1>(shift_x, shift_y);
    } else {
      shift<1>(shift_x, shift_y);
    }
  }

  // Column x is column `first + Direction * x` of the spare canvas. Of the columns, one run lies inside it
  // and one is reflected, and each of the two is a plain copy, forwards or backwards.
  template <int Direction>
  AATMATCH_TEAM void shift(int shift_x, int shift_y) {
    const int first = Direction > 0 ? shift_x : width - 1 - shift_x;
    const int left = maximum(-shift_x, 0), right = minimum(width - shift_x, width);
    copy_run<Direction>(left, right, first, shift_y);
    const int begin = shift_x < 0 ? 0 : right, end = shift_x < 0 ? left : width;
    copy_run<-Direction>(begin, end, reflect(first + Direction * begin, width) + Direction * begin, shift_y);
  }

  template <int Direction>
  AATMATCH_TEAM void copy_run(int left, int right, int first, int shift_y) {
    Team::each_in({left, 0, right, height}, [=, *this](int x, int y) {
      pixels[y * width + x] = spare[reflect(y + shift_y, height) * width + first + Direction * x];
    });
  }

  AATMATCH_TEAM void apply(const Operation& operation) {
    const uint32_t amount = operation.amount;
    switch (operation.kind) {
      case Kind::kIdentity:
        return;
      case Kind::kAutocontrast:
      case Kind::kEqualize:
        return spread_levels(operation.kind);
      case Kind::kBrightness:
        return map([=](Pixel pixel) { return blend(0, pixel, amount); });
      case Kind::kColor:
        return map([=](Pixel pixel) { return blend(grey<Channels>(pixel) * kEveryChannel, pixel, amount); });
      case Kind::kContrast: {
        const Pixel flat = mean_grey() * kEveryChannel;
        return map([=](Pixel pixel) { return blend(flat, pixel, amount); });
      }
      case Kind::kSharpness:
        return soften(amount);
      case Kind::kPosterize:
        return map([=](Pixel pixel) { return posterize(pixel, amount); });
      case Kind::kSolarize:
        return map([=](Pixel pixel) { return solarize<Channels>(pixel, amount); });
      case Kind::kAffine:
        return warp(operation);
    }
  }

  template <class Function>
  AATMATCH_TEAM void map(Function function) {
    Team::each(count(), [=, *this](int i) { pixels[i] = function(pixels[i]); });
  }

  AATMATCH_TEAM uint32_t mean_grey() const {
    const uint32_t total = Team::sum(count(), [*this](int i) { return grey<Channels>(pixels[i]); });
    return (total + count() / 2) / count();
  }

  AATMATCH_TEAM void spread_levels(Kind kind) {
    Team::each(Channels * kLevels, [*this](int i) { levels->table[i] = 0; });
    for (int c = 0; c < Channels; ++c) {
      Team::tally(count(), levels->table + c * kLevels, [=, *this](int i) { return channel(pixels[i], c); });
    }
    Team::each(Channels, [*this](int c) { count_darker(c); });
    Team::each_in({0, 0, kLevels, Channels}, [=, *this](int level, int c) {
      const auto& range = levels->of_channel[c];
      uint32_t& entry = levels->table[c * kLevels + level];
      entry = kind == Kind::kEqualize ? equalize(level, entry, range.below_brightest)
                                      : autocontrast(level, range.darkest, range.brightest);
    });
    map([table = levels->table](Pixel pixel) {
      Pixel mapped = 0;
      for (int c = 0; c < Channels; ++c) mapped |= table[c * kLevels + channel(pixel, c)] << (8 * c);
      return mapped;
    });
  }

  // Replaces each level's count by the number of darker pixels, and notes the channel's range.
  AATMATCH_TEAM void count_darker(int c) const {
    uint32_t* const bins = levels->table + c * kLevels;
    const uint32_t total = count();
    uint32_t darker = 0;
    int darkest = -1, brightest = -1;
    for (int level = 0; level < kLevels; ++level) {
      darkest += darker == 0;
      brightest += darker < total;
      const uint32_t here = bins[level];
      bins[level] = darker;
      darker += here;
    }
    levels->of_channel[c] = {darkest, brightest, bins[brightest]};
  }

  // The outermost pixels stay as they are. The first loop is wrong there, but it is one long run.
  AATMATCH_TEAM void soften(uint32_t factor) {
    Team::each(count() - 2 * (width + 1), [=, *this](int i) {
      const int at = i + width + 1;
      spare[at] = blend(smooth(pixels + at, width), pixels[at], factor);
    });
    Team::each_in({1, 1, width - 1, height - 1},
                  [*this](int x, int y) { pixels[y * width + x] = spare[y * width + x]; });
  }

  AATMATCH_TEAM void warp(const Operation operation) {
    Team::each_in({0, 0, width, height}, [=, *this](int x, int y) {
      const int from_x = affine_coordinate(operation.affine[0], x, y);
      const int from_y = affine_coordinate(operation.affine[1], x, y);
      const bool inside = (from_x < width) & (from_y < height);
      const Pixel pixel = pixels[inside ? from_y * width + from_x : 0];
      spare[y * width + x] = inside ? pixel : 0;
    });
    Pixel* const warped = spare;
    spare = pixels;
    pixels = warped;
  }

  AATMATCH_TEAM void cut_out(int64_t x, int64_t y, int64_t side) {
    const auto within = [](int64_t at, int size) { return static_cast<int>(clamp<int64_t>(at, 0, size)); };
    const Box square{within(x, width), within(y, height), within(x + side, width), within(y + side, height)};
    Team::each_in(square, [*this](int x, int y) { pixels[y * width + x] = kMidGrey; });
  }
};

}  // namespace aatmatch::views
