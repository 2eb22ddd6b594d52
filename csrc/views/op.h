// Checks the arguments, allocates the result and hands both to a device's Kernel::run.
#pragma once

#include "views/plan.h"

namespace aatmatch::views {

template <class Record>
Tensor records(const Tensor& tensor, const char* name, const Tensor& like) {
  constexpr int64_t kWords = sizeof(Record) / sizeof(int32_t);
  AATMATCH_CHECK(tensor.dim() == 2, name, " must have shape [rows, ", kWords, "], not ",
                 describe(tensor.sizes()));
  check_tensor(tensor, name, {tensor.size(0), kWords}, ScalarType::Int, like);
  return dense(tensor);
}

template <class Kernel>
Tensor op(Tensor images, Tensor plan, Tensor operations, bool channels_last) {
  AATMATCH_CHECK(images.dim() == 4 && (images.size(3) == 1 || images.size(3) == 3),
                 "images must have shape [count, height, width, 1 or 3], not ", describe(images.sizes()));
  check_dtype(images, "images", ScalarType::Byte);
  const int64_t height = images.size(1), width = images.size(2), channels = images.size(3);
  AATMATCH_CHECK(std::min(height, width) >= 1 && std::max(height, width) <= kLargestSide,
                 "the sides of images must be from 1 to ", kLargestSide, ", not ", height, " and ", width);
  images = dense(images);
  plan = records<View>(plan, "plan", images);
  operations = records<Operation>(operations, "operations", images);

  const Tensor out = empty({plan.size(0), channels, height, width}, ScalarType::Float, images,
                           channels_last ? MemoryFormat::ChannelsLast : MemoryFormat::Contiguous);
  const Params params{.images = read<uint8_t>(images),
                      .plan = reinterpret_cast<const View*>(read<int32_t>(plan)),
                      .operations = reinterpret_cast<const Operation*>(read<int32_t>(operations)),
                      .out = write<float>(out),
                      .image_count = images.size(0),
                      .view_count = plan.size(0),
                      .operation_count = operations.size(0),
                      .height = static_cast<int>(height),
                      .width = static_cast<int>(width),
                      .channels_last = channels_last};
  if (channels == 1) {
    Kernel::template run<1>(images, params);
  } else {
    Kernel::template run<3>(images, params);
  }
  return out;
}

}  // namespace aatmatch::views
