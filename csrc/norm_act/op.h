// Checks the arguments, allocates the results and calls a device's Kernels: parts(), then gather() where the
// statistics need a pass of their own, then apply().
#pragma once

#include <optional>
#include <tuple>

#include "common/tensor.h"
#include "norm_act/math.h"

namespace aatmatch::norm_act {

using Optional = std::optional<Tensor>;

inline Tensor pixels(const Tensor& tensor, const char* name, const Tensor& x) {
  AATMATCH_CHECK(x.dim() == 4 && x.size(1) > 0, "x must have shape [images, channels, height, width], not ",
                 describe(x.sizes()));
  check_tensor(tensor, name, x.sizes(), x.scalar_type(), x);
  return dense(tensor, MemoryFormat::ChannelsLast);
}

// A result like x, or an empty tensor in place of one that is not wanted.
inline Tensor result(const Tensor& x, bool wanted) {
  return wanted ? empty(x.sizes(), x.scalar_type(), x, MemoryFormat::ChannelsLast)
                : empty({0}, x.scalar_type(), x);
}

template <class T>
T* table(const Tensor& tensor, const char* name, Sizes shape, const Tensor& x) {
  check_tensor(tensor, name, shape, dtype_of<T>(), x);
  AATMATCH_CHECK(tensor.is_contiguous(), name, " must be contiguous");
  return write<T>(tensor);
}

inline int64_t parts_of(const Tensor& tensor, const char* name) {
  AATMATCH_CHECK(tensor.dim() == 3 && tensor.size(0) > 0, name, " must hold at least one part");
  return tensor.size(0);
}

// All but the images and their moments. `affine` is for the result.
template <class T, class Real = Wide<T>>
Forward<T> layer(const Tensor& x, const Tensor& weight, const Tensor& bias, const Optional& running_mean,
                 const Optional& running_var, const Optional& batches, bool batch_statistics, double momentum,
                 double eps, double slope, const Tensor& affine) {
  const int64_t channels = x.size(1), rows = x.numel() / channels;
  const bool running = running_mean && running_var && batches;
  AATMATCH_CHECK(running || (batch_statistics && !running_mean && !running_var && !batches),
                 "running_mean, running_var and batches go together, and eval mode needs them");
  AATMATCH_CHECK(!batch_statistics || rows > 1,
                 "batch statistics need more than 1 value per channel, not shape ", describe(x.sizes()));
  Forward<T> p{};
  p.weight = table<Real>(weight, "weight", {channels}, x);
  p.bias = table<Real>(bias, "bias", {channels}, x);
  if (running) {
    p.running_mean = table<Real>(*running_mean, "running_mean", {channels}, x);
    p.running_var = table<Real>(*running_var, "running_var", {channels}, x);
    p.batches = table<int64_t>(*batches, "batches", {}, x);
  }
  p.affine = write<Real>(affine);
  p.rows = rows, p.channels = channels;
  p.momentum = momentum, p.eps = eps, p.slope = slope;
  return p;
}

template <class T>
void give_moments(Forward<T>& p, const Tensor& moments, const Tensor& x) {
  p.parts = parts_of(moments, "moments");
  p.moments = table<Wide<T>>(moments, "moments", {p.parts, 3, p.channels}, x);
}

template <class Kernels, class T>
Tensor gather_moments(Forward<T>& p, const Tensor& x) {
  const Tensor moments = empty({Kernels::parts(x, p), 3, p.channels}, dtype_of<Wide<T>>(), x);
  give_moments(p, moments, x);
  Kernels::gather(x, p);
  return moments;
}

template <class Kernels>
Tensor moments(Tensor x) {
  x = pixels(x, "x", x);
  AATMATCH_CHECK(x.numel() > 0, "x must not be empty");
  Tensor gathered;
  dispatch_floats(x, "x", [&]<class T>(T) {
    Forward<T> p{};
    p.x = read<T>(x), p.channels = x.size(1), p.rows = x.numel() / p.channels;
    gathered = gather_moments<Kernels>(p, x);
  });
  return gathered;
}

template <class Kernels>
std::tuple<Tensor, Tensor, Tensor> forward(Tensor x, Optional residual, Optional moments, Tensor weight,
                                           Tensor bias, Optional running_mean, Optional running_var,
                                           Optional batches, double momentum, double eps, double slope,
                                           bool batch_statistics) {
  x = pixels(x, "x", x);
  if (residual) residual = pixels(*residual, "residual", x);
  AATMATCH_CHECK(!moments || (batch_statistics && !residual), "moments are the batch statistics of x alone");

  const Tensor activated = result(x, true), total = result(x, residual.has_value());
  Tensor affine;
  dispatch_floats(x, "x", [&]<class T>(T) {
    affine = empty({4, x.size(1)}, dtype_of<Wide<T>>(), x);
    Forward<T> p = layer<T>(x, weight, bias, running_mean, running_var, batches, batch_statistics, momentum,
                            eps, slope, affine);
    p.x = read<T>(x), p.residual = residual ? read<T>(*residual) : nullptr;
    p.total = write<T>(total), p.activated = write<T>(activated);
    if (moments) {
      give_moments(p, *moments, x);
    } else if (batch_statistics) {
      moments = gather_moments<Kernels>(p, x);
      if (residual) p.x = p.total, p.residual = nullptr;
    }
    Kernels::apply(x, p);
  });
  return {activated, total, affine};
}

template <class Kernels>
std::tuple<Tensor, Tensor> backward(Tensor grad, Tensor x, Optional skip, Optional sums, Tensor affine,
                                    bool batch_statistics, double slope) {
  x = pixels(x, "x", x);
  grad = pixels(grad, "grad", x);
  if (skip) skip = pixels(*skip, "skip", x);
  const int64_t channels = x.size(1), rows = x.numel() / channels;
  const Tensor grad_x = result(x, true);
  Tensor totals;
  dispatch_floats(x, "x", [&]<class T>(T) {
    using Real = Wide<T>;
    totals = empty({2, channels}, dtype_of<Real>(), x);
    Backward<T> p{.grad = read<T>(grad),
                  .x = read<T>(x),
                  .skip = skip ? read<T>(*skip) : nullptr,
                  .grad_x = write<T>(grad_x),
                  .affine = table<Real>(affine, "affine", {4, channels}, x),
                  .sums = nullptr,
                  .totals = write<Real>(totals),
                  .rows = rows,
                  .channels = channels,
                  .parts = 0,
                  .share = batch_statistics ? Real(1) / rows : Real(0),
                  .slope = static_cast<Real>(slope)};
    const bool given = sums.has_value();
    p.parts = given ? parts_of(*sums, "sums") : Kernels::parts(x, p);
    if (!given) sums = empty({p.parts, 2, channels}, dtype_of<Real>(), x);
    p.sums = table<Real>(*sums, "sums", {p.parts, 2, channels}, x);
    if (!given) Kernels::gather(x, p);
    Kernels::apply(x, p);
  });
  return {grad_x, totals};
}

}  // namespace aatmatch::norm_act
