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

template <class Kernels>
std::tuple<Tensor, Tensor, Tensor> forward(Tensor x, Optional residual, Optional moments, Tensor weight,
                                           Tensor bias, Optional running_mean, Optional running_var,
                                           Optional batches, bool batch_statistics, double momentum,
                                           double eps, double slope, bool activate) {
  x = pixels(x, "x", x);
  if (residual) residual = pixels(*residual, "residual", x);
  const int64_t channels = x.size(1), rows = x.numel() / channels;
  const bool running = running_mean && running_var && batches;
  AATMATCH_CHECK(running || (batch_statistics && !running_mean && !running_var && !batches),
                 "running_mean, running_var and batches go together, and eval mode needs them");
  AATMATCH_CHECK(!batch_statistics || rows > 1,
                 "batch statistics need more than 1 value per channel, not shape ", describe(x.sizes()));
  AATMATCH_CHECK(!moments || (batch_statistics && !residual), "moments are the batch statistics of x alone");
  AATMATCH_CHECK(activate || !residual, "a residual needs activate=True");

  const Tensor activated = result(x, activate), total = result(x, residual.has_value());
  Tensor affine;
  dispatch_floats(x, "x", [&]<class T>(T) {
    using Real = Wide<T>;
    affine = empty({4, channels}, dtype_of<Real>(), x);
    Forward<T> p{
        .x = read<T>(x),
        .residual = residual ? read<T>(*residual) : nullptr,
        .total = write<T>(total),
        .activated = write<T>(activated),
        .weight = table<Real>(weight, "weight", {channels}, x),
        .bias = table<Real>(bias, "bias", {channels}, x),
        .running_mean = running ? table<Real>(*running_mean, "running_mean", {channels}, x) : nullptr,
        .running_var = running ? table<Real>(*running_var, "running_var", {channels}, x) : nullptr,
        .batches = running ? table<int64_t>(*batches, "batches", {}, x) : nullptr,
        .moments = nullptr,
        .affine = write<Real>(affine),
        .rows = rows,
        .channels = channels,
        .parts = 0,
        .momentum = static_cast<Real>(momentum),
        .eps = static_cast<Real>(eps),
        .slope = static_cast<Real>(slope)};
    if (batch_statistics) {
      const bool given = moments.has_value();
      p.parts = given ? parts_of(*moments, "moments") : Kernels::parts(x, p);
      if (!given) moments = empty({p.parts, 3, channels}, dtype_of<Real>(), x);
      p.moments = table<Real>(*moments, "moments", {p.parts, 3, channels}, x);
      if (!given) Kernels::gather(x, p);
      if (residual) p.x = p.total, p.residual = nullptr;
    }
    if (!activate) p.rows = 0;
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
