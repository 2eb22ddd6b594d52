// What the kernel is told to do. aatmatch_fast/ops/views.py declares the same records for NumPy.
#pragma once

#include "common/vectors.h"
#include "views/math.h"

namespace aatmatch::views {

constexpr int kOperationsPerView = 3;
constexpr int kLargestSide = 4096;  // The sum of an image's levels then fits in 32 bits.

enum class Kind : int32_t {
  kIdentity,
  kAutocontrast,
  kEqualize,
  kBrightness,
  kColor,
  kContrast,
  kSharpness,
  kPosterize,
  kSolarize,
  kAffine,
};

struct Operation {
  Kind kind;
  int32_t amount;
  int32_t affine[2][3];
};

struct View {
  int32_t image, flip, shift_x, shift_y;
  int32_t operations[kOperationsPerView];
  int32_t cutout_x, cutout_y, cutout_side;
};

struct Params {
  const uint8_t* images;
  const View* plan;
  const Operation* operations;
  float* out;
  int64_t image_count, view_count, operation_count;
  int height, width;
  bool channels_last;

  AATMATCH_HD int pixels() const { return height * width; }
};

AATMATCH_HD bool is_valid(const Operation& operation) {
  const int most = operation.kind == Kind::kPosterize ? 8 : 256;
  return Kind::kIdentity <= operation.kind && operation.kind <= Kind::kAffine &&
         in_range(operation.amount, most + 1);
}

// What is wrong with a view, or null.
AATMATCH_HD const char* fault(const Params& p, const View& view) {
  if (!in_range(view.image, p.image_count)) return "its image is out of range";
  if (view.shift_x <= -p.width || view.shift_x >= p.width || view.shift_y <= -p.height ||
      view.shift_y >= p.height) {
    return "its shift is out of range";
  }
  for (const int32_t row : view.operations) {
    if (!in_range(row, p.operation_count)) return "an operation is out of range";
    if (!is_valid(p.operations[row])) return "an operation's kind or amount is out of range";
  }
  return nullptr;
}

}  // namespace aatmatch::views
