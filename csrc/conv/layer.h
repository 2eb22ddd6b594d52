// A layer is conv(leaky_relu(norm(x))), with a 3 x 3 filter and zero padding. One that changes the shape also
// projects the activations with a 1 x 1 filter, as a residual block's shortcut does. Tensors are
// channels-last.
#pragma once

#include "norm_act/op.h"

namespace aatmatch::conv {

using norm_act::Optional;

template <class Element, int In, int Out, int Stride>
struct Layer {
  using T = Element;
  static constexpr int kIn = In, kOut = Out, kStride = Stride;
  static constexpr bool kProjects = In != Out || Stride != 1;
  static constexpr int kTaps = 9 + kProjects;
};

struct Size {
  int height, width;
};

// The sizes of a call, checked.
struct Geometry {
  int images, in, out, stride;
  Size input, output;
  // `place` counts the launches of a chain. Every other one starts at the last image, which the one before
  // has left in the L2 cache. All but the first follow a kernel that does not write their filters, and so may
  // load those while it ends.
  bool reversed, early;

  Geometry(const Tensor& x, int64_t outputs, int64_t step, int64_t place)
      : reversed(place % 2), early(place > 0) {
    AATMATCH_CHECK(x.dim() == 4 && x.numel() > 0, "x must have shape [images, channels, height, width], not ",
                   describe(x.sizes()));
    AATMATCH_CHECK(step == 1 || step == 2, "the stride must be 1 or 2, not ", step);
    AATMATCH_CHECK(x.numel() / x.size(1) < 1 << 28, "x must have under 2^28 pixels");
    images = x.size(0), in = x.size(1), out = outputs, stride = step;
    input = {static_cast<int>(x.size(2)), static_cast<int>(x.size(3))};
    output = {(input.height - 1) / stride + 1, (input.width - 1) / stride + 1};
  }

  bool projects() const { return in != out || stride != 1; }

  Tensor new_output(const Tensor& x, bool wanted = true) const {
    if (!wanted) return empty({0}, x.scalar_type(), x);
    return empty({images, out, output.height, output.width}, x.scalar_type(), x, MemoryFormat::ChannelsLast);
  }
};

// A tensor of x's type that the kernels read 16 bytes at a time.
template <class T>
const T* packed(const Tensor& tensor, const char* name, Sizes shape, const Tensor& x) {
  check_tensor(tensor, name, shape, x.scalar_type(), x);
  AATMATCH_CHECK(is_channels_last(tensor), name, " must be channels-last");
  AATMATCH_CHECK((aligned_for<Pack<T, 8>>(read<T>(tensor))), name, " must be aligned to 16 bytes");
  return read<T>(tensor);
}

template <class T>
const T* like_output(const Optional& tensor, const char* name, const Geometry& g, const Tensor& x) {
  return tensor ? packed<T>(*tensor, name, {g.images, g.out, g.output.height, g.output.width}, x) : nullptr;
}

template <class T>
struct Filters {
  const T* square;      // [out, 3, 3, in]
  const T* projection;  // [out, in], or null.

  Filters(const Tensor& weight, const Optional& shortcut, const Geometry& g, const Tensor& x)
      : square(packed<T>(weight, "weight", {g.out, g.in, 3, 3}, x)),
        projection(shortcut ? packed<T>(*shortcut, "shortcut", {g.out, g.in, 1, 1}, x) : nullptr) {
    AATMATCH_CHECK(shortcut.has_value() == g.projects(),
                   "a layer has a shortcut just if it changes the shape");
  }
};

inline int64_t size_of(const Tensor& tensor, const char* name, int dimension) {
  AATMATCH_CHECK(tensor.dim() == 4, name, " must have 4 dimensions, not shape ", describe(tensor.sizes()));
  return tensor.size(dimension);
}

inline float checked_slope(double slope) {
  AATMATCH_CHECK(slope >= 0, "the slope must not be negative");
  return slope;
}

// Calls body(Layer{}). ops/conv.py lists the same shapes.
template <class Body>
void dispatch_layer(const Tensor& x, const Geometry& g, const Body& body) {
  dispatch<BFloat16, Half>(x, "x", [&]<class T>(T) {
    const auto among = [&]<class... Layers>(Layers...) {
      return ((g.in == Layers::kIn && g.out == Layers::kOut && g.stride == Layers::kStride &&
               (body(Layers{}), true)) ||
              ...);
    };
    AATMATCH_CHECK(
        among(Layer<T, 16, 32, 1>{}, Layer<T, 32, 32, 1>{}, Layer<T, 32, 64, 2>{}, Layer<T, 64, 64, 1>{},
              Layer<T, 64, 128, 2>{}, Layer<T, 128, 128, 1>{}, Layer<T, 16, 128, 1>{}),
        "no kernel goes from ", g.in, " to ", g.out, " channels with stride ", g.stride);
  });
}

}  // namespace aatmatch::conv
