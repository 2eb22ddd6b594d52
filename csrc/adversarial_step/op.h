// Checks the arguments, allocates the result and hands both to a device's Kernel::run.
#pragma once

#include "adversarial_step/math.h"

namespace aatmatch::adversarial_step {

template <class Kernel>
Tensor op(Tensor x_adv, Tensor x, Tensor grad, Tensor target, Tensor class_eps, double radius, double low,
          double high) {
  AATMATCH_CHECK(x_adv.dim() >= 1, "x_adv must have a batch dimension");
  AATMATCH_CHECK(class_eps.dim() == 1, "class_eps must have shape [classes], not ",
                 describe(class_eps.sizes()));
  AATMATCH_CHECK(radius >= 0, "radius must be at least 0, not ", radius);
  AATMATCH_CHECK(low <= high, "bounds must be (low, high), not (", low, ", ", high, ")");
  check_tensor(x, "x", x_adv.sizes(), x_adv.scalar_type(), x_adv);
  check_tensor(grad, "grad", x_adv.sizes(), x_adv.scalar_type(), x_adv);

  const bool channels_last = !x_adv.is_contiguous() && is_channels_last(x_adv);
  const MemoryFormat format = channels_last ? MemoryFormat::ChannelsLast : MemoryFormat::Contiguous;
  x_adv = dense(x_adv, format);
  x = dense(x, format);
  grad = dense(grad, format);
  const Tensor next = empty(x_adv.sizes(), x_adv.scalar_type(), x_adv, format);
  const int64_t images = x_adv.size(0), classes = class_eps.size(0);
  dispatch<float, double>(x_adv, "x_adv", [&]<class T>(T) {
    Kernel::run(x_adv, Params<T>{.x_adv = read<T>(x_adv),
                                 .x = read<T>(x),
                                 .grad = read<T>(grad),
                                 .next = write<T>(next),
                                 .target = Integers(target, "target", images, x_adv),
                                 .class_eps = Reals(class_eps, "class_eps", classes, x_adv),
                                 .images = images,
                                 .pixels = x_adv.numel() / std::max<int64_t>(images, 1),
                                 .classes = classes,
                                 .radius = static_cast<T>(radius),
                                 .low = static_cast<T>(low),
                                 .high = static_cast<T>(high)});
  });
  return next;
}

}  // namespace aatmatch::adversarial_step
