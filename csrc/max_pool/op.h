// Checks the arguments, allocates the results and hands both to a device's Kernel.
#pragma once

#include <array>
#include <tuple>

#include "common/tensor.h"
#include "max_pool/math.h"

namespace aatmatch::max_pool {

constexpr MemoryFormat kLayout = MemoryFormat::ChannelsLast;

inline std::array<int64_t, 4> pooled_shape(Sizes shape) {
  AATMATCH_CHECK(shape.size() == 4 && shape[1] > 0 && shape[2] > 0 && shape[3] > 0,
                 "x must have shape [images, channels, height, width], not ", describe(shape));
  AATMATCH_CHECK(std::max(shape[0] * shape[2] * shape[3], shape[1]) < int64_t{1} << 31,
                 "x must have under 2^31 pixels and channels");
  return {shape[0], shape[1], (shape[2] + 1) / 2, (shape[3] + 1) / 2};
}

template <class T>
Params<T> params(const Tensor& from, const Tensor& to, const Tensor& places, Sizes shape) {
  const auto size = [&](int dimension) { return static_cast<uint32_t>(shape[dimension]); };
  return {read<T>(from), write<T>(to), write<uint8_t>(places), places.numel() / shape[1], size(2),
          size(3),       size(1)};
}

template <class Kernel>
std::tuple<Tensor, Tensor> forward(Tensor x) {
  const auto shape = pooled_shape(x.sizes());
  const Tensor out = empty(shape, x.scalar_type(), x, kLayout),
               places = empty(shape, ScalarType::Byte, x, kLayout);
  x = dense(x, kLayout);
  dispatch_floats(x, "x", [&]<class T>(T) { Kernel::forward(x, params<T>(x, out, places, x.sizes())); });
  return {out, places};
}

template <class Kernel>
Tensor backward(Tensor grad, Tensor places, int64_t height, int64_t width) {
  AATMATCH_CHECK(grad.dim() == 4, "grad must have 4 dimensions");
  const std::array<int64_t, 4> shape{grad.size(0), grad.size(1), height, width};
  check_shape(grad, "grad", pooled_shape(shape));
  check_tensor(places, "places", grad.sizes(), ScalarType::Byte, grad);
  const Tensor grad_x = empty(shape, grad.scalar_type(), grad, kLayout);
  grad = dense(grad, kLayout), places = dense(places, kLayout);
  dispatch_floats(grad, "grad",
                  [&]<class T>(T) { Kernel::backward(grad, params<T>(grad, grad_x, places, shape)); });
  return grad_x;
}

}  // namespace aatmatch::max_pool
