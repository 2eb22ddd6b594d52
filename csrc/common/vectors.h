// Small side inputs, such as one number per row or per class. Kernels read them where they lie, at any stride
// and in any floating type, which saves the launch that a copy would cost.
#pragma once

#include "common/tensor.h"

namespace aatmatch {

struct Integers {
  int64_t* data;
  int64_t stride;

  Integers(const Tensor& tensor, const char* name, int64_t size, const Tensor& like) {
    check_tensor(tensor, name, {size}, ScalarType::Long, like);
    data = write<int64_t>(tensor);
    stride = tensor.stride(0);
  }

  AATMATCH_HD int64_t& operator[](int64_t i) const { return data[i * stride]; }
};

// Elements are read as float64, which holds every one of them exactly.
struct Reals {
  const void* data = nullptr;
  int64_t stride = 0;
  ScalarType dtype = ScalarType::Float;

  Reals() = default;
  // A vector of `size` numbers.
  Reals(const Tensor& tensor, const char* name, int64_t size, const Tensor& like) {
    check_shape(tensor, name, {size});
    point_at(tensor, name, like);
    stride = tensor.stride(0);
  }
  // One number.
  Reals(const Tensor& tensor, const char* name, const Tensor& like) {
    AATMATCH_CHECK(tensor.numel() == 1, name, " must hold one number, not shape ", describe(tensor.sizes()));
    point_at(tensor, name, like);
  }

  AATMATCH_HD double operator[](int64_t i) const {
    if (dtype == ScalarType::Float) return static_cast<const float*>(data)[i * stride];
    if (dtype == ScalarType::Double) return static_cast<const double*>(data)[i * stride];
    if (dtype == ScalarType::Half) return widen(static_cast<const Half*>(data)[i * stride]);
    return widen(static_cast<const BFloat16*>(data)[i * stride]);
  }

 private:
  void point_at(const Tensor& tensor, const char* name, const Tensor& like) {
    check_device(tensor, name, like);
    dispatch_floats(tensor, name, [&]<class T>(T) { data = read<T>(tensor); });
    dtype = tensor.scalar_type();
  }
};

AATMATCH_HD bool in_range(int64_t value, int64_t limit) { return 0 <= value && value < limit; }

// For CPU kernels. A CUDA kernel asserts in_range() instead, since the host cannot look without waiting.
inline void check_range(Integers values, const char* name, int64_t size, int64_t limit) {
  for (int64_t i = 0; i < size; ++i) {
    AATMATCH_CHECK(in_range(values[i], limit), name, "[", i, "] is ", values[i],
                   ", which is out of range [0, ", limit, ")");
  }
}

}  // namespace aatmatch
