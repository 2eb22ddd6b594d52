// Element types and arithmetic for both the host and the device. On the host nothing here branches or calls
// a library in float32, so the loops around it vectorise.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define AATMATCH_HD __host__ __device__ __forceinline__
#else
#define AATMATCH_HD inline
#endif

namespace aatmatch {

// Storage only: widen() to compute, narrow<T>() to store.
enum class BFloat16 : uint16_t {};
enum class Half : uint16_t {};

// The type in which elements of type T are computed.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// N neighbouring elements, which a GPU thread moves with one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

template <class To, class From>
AATMATCH_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

AATMATCH_HD constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// As torch.maximum, torch.minimum and torch.clamp: a NaN in any argument is the result.
template <class T>
AATMATCH_HD T maximum(T a, T b) {
  return (a < b) | (b != b) ? b : a;
}
template <class T>
AATMATCH_HD T minimum(T a, T b) {
  return (b < a) | (b != b) ? b : a;
}
template <class T>
AATMATCH_HD T clamp(T value, T low, T high) {
  return minimum(maximum(value, low), high);
}

// How a reduction combines two values.
struct Sum {
  template <class T>
  AATMATCH_HD T operator()(T a, T b) const {
    return a + b;
  }
};
struct Max {
  template <class T>
  AATMATCH_HD T operator()(T a, T b) const {
    return maximum(a, b);
  }
};
struct Min {
  template <class T>
  AATMATCH_HD T operator()(T a, T b) const {
    return minimum(a, b);
  }
};

AATMATCH_HD double widen(double value) { return value; }
AATMATCH_HD float widen(float value) { return value; }
AATMATCH_HD float widen(BFloat16 value) { return bit_cast<float>(static_cast<uint32_t>(value) << 16); }
AATMATCH_HD float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(static_cast<uint16_t>(value)));
#else
  const uint32_t bits = static_cast<uint32_t>(value), magnitude = bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  const uint32_t subnormal =
      bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

// Rounds to the nearest T, ties to even.
template <class T>
AATMATCH_HD T narrow(Wide<T> value) {
  return value;
}
template <>
AATMATCH_HD BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return static_cast<BFloat16>(__bfloat16_as_ushort(__float2bfloat16_rn(value)));
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return static_cast<BFloat16>(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}
template <>
AATMATCH_HD Half narrow<Half>(float value) {
#ifdef __CUDA_ARCH__
  return static_cast<Half>(__half_as_ushort(__float2half_rn(value)));
#else
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t finite = magnitude < 113u << 23 ? subnormal : normal;
  const uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  return static_cast<Half>((magnitude < 143u << 23 ? finite : beyond) | (bits >> 16 & 0x8000));
#endif
}

// Two 16-bit numbers in one word, the first in its low half.
template <class T>
AATMATCH_HD float widen_half(uint32_t pair, int half) {
  if constexpr (std::is_same_v<T, BFloat16>) return bit_cast<float>(half ? pair & 0xffff0000 : pair << 16);
  return widen(static_cast<T>(static_cast<uint16_t>(pair >> 16 * half)));
}
template <class T>
AATMATCH_HD uint32_t narrow_pair(float first, float second) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, BFloat16>) return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  return bit_cast<uint32_t>(__floats2half2_rn(first, second));
#else
  return static_cast<uint32_t>(narrow<T>(first)) | static_cast<uint32_t>(narrow<T>(second)) << 16;
#endif
}

}  // namespace aatmatch
