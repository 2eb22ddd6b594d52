// From torch's tensors to what a kernel takes: checks, dtype dispatch and typed pointers.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <string>

#include "common/numeric.h"

// Raises RuntimeError in Python. The rest of the arguments are printed in turn, and evaluated only on
// failure.
#define AATMATCH_CHECK(condition, ...)               \
  do {                                               \
    if (!(condition)) ::aatmatch::fail(__VA_ARGS__); \
  } while (false)

namespace aatmatch {

using torch::headeronly::MemoryFormat;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

inline std::string describe(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline std::string describe(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Double:
      return "float64";
    case ScalarType::Float:
      return "float32";
    case ScalarType::BFloat16:
      return "bfloat16";
    case ScalarType::Half:
      return "float16";
    case ScalarType::Long:
      return "int64";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Byte:
      return "uint8";
    default:
      return torch::headeronly::toString(dtype);
  }
}

template <class T>
constexpr ScalarType dtype_of() {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return ScalarType::BFloat16;
  } else if constexpr (std::is_same_v<T, Half>) {
    return ScalarType::Half;
  } else {
    return torch::headeronly::CppTypeToScalarType<T>::value;
  }
}

inline void check_shape(const Tensor& tensor, const char* name, Sizes shape) {
  AATMATCH_CHECK(tensor.sizes().equals(shape), name, " must have shape ", describe(shape), ", not ",
                 describe(tensor.sizes()));
}

inline void check_dtype(const Tensor& tensor, const char* name, ScalarType dtype) {
  AATMATCH_CHECK(tensor.scalar_type() == dtype, name, " must be ", describe(dtype), ", not ",
                 describe(tensor.scalar_type()));
}

// The dispatcher picks the CUDA kernel if any one argument is on a GPU, so every argument needs this check.
inline void check_device(const Tensor& tensor, const char* name, const Tensor& like) {
  const auto place = [](const Tensor& t) {
    return t.is_cpu() ? std::string("cpu") : "cuda:" + std::to_string(t.get_device_index());
  };
  AATMATCH_CHECK(tensor.is_cpu() == like.is_cpu() && tensor.get_device_index() == like.get_device_index(),
                 name, " must be on the device of the other arguments, ", place(like), ", not on ",
                 place(tensor));
}

inline void check_tensor(const Tensor& tensor, const char* name, Sizes shape, ScalarType dtype,
                         const Tensor& like) {
  check_shape(tensor, name, shape);
  check_dtype(tensor, name, dtype);
  check_device(tensor, name, like);
}

// Calls body(T{}) for the one of Types that the tensor holds: dispatch<float, double>(x, "x", [&]<class T>(T)
// {...}).
template <class... Types, class Body>
void dispatch(const Tensor& tensor, const char* name, const Body& body) {
  const ScalarType dtype = tensor.scalar_type();
  if (((dtype == dtype_of<Types>() && (body(Types{}), true)) || ...)) return;
  std::string allowed;
  ((allowed += (allowed.empty() ? "" : " or ") + describe(dtype_of<Types>())), ...);
  fail(name, " must be ", allowed, ", not ", describe(dtype));
}

template <class Body>
void dispatch_floats(const Tensor& tensor, const char* name, const Body& body) {
  dispatch<float, BFloat16, Half, double>(tensor, name, body);
}

template <class T>
const T* read(const Tensor& tensor) {
  check_dtype(tensor, "a tensor", dtype_of<T>());
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <class T>
T* write(const Tensor& tensor) {
  check_dtype(tensor, "a tensor", dtype_of<T>());
  return static_cast<T*>(tensor.mutable_data_ptr());
}

inline bool is_channels_last(const Tensor& tensor) {
  if (tensor.dim() != 4) return false;
  int64_t stride = 1;
  for (const int dim : {1, 3, 2, 0}) {
    if (tensor.size(dim) != 1 && tensor.stride(dim) != stride) return false;
    stride *= tensor.size(dim);
  }
  return true;
}

// The tensor itself if it is laid out in that format, or else a copy that is.
inline Tensor dense(const Tensor& tensor, MemoryFormat format = MemoryFormat::Contiguous) {
  const bool ready = format == MemoryFormat::Contiguous ? tensor.is_contiguous() : is_channels_last(tensor);
  return ready ? tensor : torch::stable::contiguous(tensor, format);
}

// An uninitialised tensor on the device of `like`.
inline Tensor empty(Sizes shape, ScalarType dtype, const Tensor& like,
                    MemoryFormat format = MemoryFormat::Contiguous) {
  return torch::stable::empty(shape, dtype, std::nullopt, like.device(), std::nullopt, format);
}

template <class Unit, class... Pointers>
AATMATCH_HD bool aligned_for(const Pointers*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % alignof(Unit) == 0) && ...);
}

}  // namespace aatmatch
