// Checks the tensors, lists them as segments and hands those to a device's Kernel::run.
#pragma once

#include <vector>

#include "fused_update/math.h"

namespace aatmatch::fused_update {

// Whether the elements fill one stretch of memory, in any order of the dimensions.
inline bool is_dense(const Tensor& tensor) {
  if (tensor.is_contiguous()) return true;
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    dimensions.emplace_back(tensor.stride(dim), tensor.size(dim));
  std::sort(dimensions.begin(), dimensions.end());
  int64_t expected = 1;
  for (const auto& [stride, size] : dimensions) {
    if (size != 1 && stride != expected) return false;
    expected *= size;
  }
  return true;
}

inline bool same_order(const Tensor& a, const Tensor& b) {
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) != 1 && a.stride(dim) != b.stride(dim)) return a.numel() == 0;
  }
  return true;
}

template <class T>
T* companion(const Tensor& tensor, const char* name, const Tensor& value) {
  check_tensor(tensor, name, value.sizes(), value.scalar_type(), value);
  AATMATCH_CHECK(same_order(tensor, value), name, " must have its tensor's strides, ",
                 describe(value.strides()), ", not ", describe(tensor.strides()));
  return static_cast<T*>(tensor.mutable_data_ptr());
}

inline bool is_integral(ScalarType dtype) {
  using enum ScalarType;
  return dtype == Bool || dtype == Byte || dtype == Char || dtype == Short || dtype == Int || dtype == Long ||
         dtype == UInt16 || dtype == UInt32 || dtype == UInt64;
}

// The gradients belong to the first tensors, and the averages to the last. The two ranges may overlap.
template <class Kernel>
void op(std::vector<Tensor> tensors, std::vector<Tensor> gradients, std::vector<Tensor> state,
        std::vector<Tensor> averages, std::optional<Tensor> used, Tensor lr, Tensor momentum,
        std::vector<double> weight_decays, int64_t rule, double beta1, double beta2, double eps) {
  AATMATCH_CHECK(in_range(rule, static_cast<int>(Rule::kAdamW) + 1), "unknown rule ", rule);
  const size_t slots = is_adam(static_cast<Rule>(rule)) ? 3 : 1;
  AATMATCH_CHECK(gradients.size() <= tensors.size() && averages.size() <= tensors.size(),
                 "there are more gradients or averages than tensors");
  AATMATCH_CHECK(weight_decays.size() == gradients.size() && state.size() == slots * gradients.size(),
                 "each gradient needs one weight decay and ", slots, " tensors of state");
  const auto floating = std::find_if(tensors.begin(), tensors.end(),
                                     [](const Tensor& t) { return !is_integral(t.scalar_type()); });
  const Tensor like = floating == tensors.end() ? lr : *floating;
  const Settings settings{static_cast<Rule>(rule),          beta1, beta2, eps, Reals(lr, "lr", like),
                          Reals(momentum, "momentum", like)};
  if (used) {
    check_tensor(*used, "used", {static_cast<int64_t>(gradients.size())}, like.scalar_type(), like);
    used = dense(*used);
  }

  dispatch<float, double>(like, "each floating-point tensor", [&]<class T>(T) {
    std::vector<Segment<T>> segments;
    int64_t chunks = 0;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const Tensor& value = tensors[i];
      Segment<T> segment{};
      segment.copied = i >= gradients.size() && is_integral(value.scalar_type());
      if (!segment.copied) check_dtype(value, "each floating-point tensor", dtype_of<T>());
      check_device(value, "each tensor", like);
      AATMATCH_CHECK(is_dense(value), "tensors[", i, "] has gaps or overlaps in memory");
      segment.value = static_cast<T*>(value.mutable_data_ptr());
      segment.size = value.numel() * (segment.copied ? value.element_size() : 1);
      segment.first_chunk = static_cast<int32_t>(chunks);
      if (i + averages.size() >= tensors.size()) {
        segment.average = companion<T>(averages[i + averages.size() - tensors.size()], "an average", value);
      }
      if (i < gradients.size()) {
        check_tensor(gradients[i], "a gradient", value.sizes(), dtype_of<T>(), value);
        if (!same_order(gradients[i], value)) {
          Tensor reordered = torch::stable::empty_like(value);
          gradients[i] = torch::stable::copy_(reordered, gradients[i]);
        }
        segment.grad = read<T>(gradients[i]);
        segment.used = used ? read<T>(*used) + i : nullptr;
        segment.weight_decay = weight_decays[i];
        segment.first = companion<T>(state[i * slots], "the optimiser's state", value);
        if (is_adam(settings.rule)) {
          segment.second = companion<T>(state[i * slots + 1], "the optimiser's state", value);
          check_tensor(state[i * slots + 2], "Adam's step", {}, ScalarType::Double, value);
          segment.step = read<double>(state[i * slots + 2]);
        }
      }
      if (segment.size == 0 || !(segment.grad || segment.average)) continue;
      segments.push_back(segment);
      chunks += ceil_div(segment.size, kChunk);
    }
    Kernel::run(like, settings, segments, chunks);
  });
}

}  // namespace aatmatch::fused_update
