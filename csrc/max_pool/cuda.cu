// Pooling on a GPU. A thread takes 16 bytes of a window's channels, or one number where they are not aligned.
// Memory bounds it.
#include "common/launch.cuh"
#include "max_pool/op.h"

namespace aatmatch::max_pool {
namespace {

constexpr int kThreads = 256;

template <int N, class T>
__device__ __forceinline__ auto& pack(T* at) {
  using Packed = Pack<std::remove_const_t<T>, N>;
  return *reinterpret_cast<std::conditional_t<std::is_const_v<T>, const Packed, Packed>*>(at);
}

template <bool Forward, int N, class T>
__global__ void __launch_bounds__(kThreads) pool_kernel(const Params<T> p) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (index >= p.windows) return;
  const Window window(p, index);
  for (uint32_t channel = threadIdx.x * N; channel < p.channels; channel += blockDim.x * N) {
    const int64_t pooled = window.pooled + channel;
    Pack<T, N> corners[4], values;
    Pack<uint8_t, N> places;
    if constexpr (Forward) {
      for (int i = 0; i < 4; ++i) corners[i] = pack<N>(p.from + window.corners[i] + channel);
      for (int j = 0; j < N; ++j) {
        const auto at = [&](int corner) { return widen(corners[corner].at[j]); };
        const auto [value, place] = largest_of(at(0), at(1), at(2), at(3));
        values.at[j] = narrow<T>(value), places.at[j] = place;
      }
      pack<N>(p.to + pooled) = values, pack<N>(p.places + pooled) = places;
    } else {
      values = pack<N>(p.from + pooled), places = pack<N>(p.places + pooled);
      for (int i = 0; i < 4; ++i) {
        for (int j = 0; j < N; ++j) corners[i].at[j] = places.at[j] == i ? values.at[j] : T{};
        if (window.has(i)) pack<N>(p.to + window.corners[i] + channel) = corners[i];
      }
    }
  }
}

template <bool Forward, class T>
void run(const Tensor& on, const Params<T>& p) {
  constexpr int kPack = 16 / sizeof(T);
  const bool packed = p.channels % kPack == 0 && aligned_for<Pack<T, kPack>>(p.from, p.to, p.places);
  const int lanes = std::min<int64_t>(p.channels / (packed ? kPack : 1), kThreads),
            windows = kThreads / lanes;
  launch(packed ? pool_kernel<Forward, kPack, T> : pool_kernel<Forward, 1, T>, on,
         {dim3(ceil_div(p.windows, windows)), dim3(lanes, windows)}, p);
}

struct Cuda {
  static void forward(const Tensor& on, const auto& p) { run<true>(on, p); }
  static void backward(const Tensor& on, const auto& p) { run<false>(on, p); }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CUDA, m) {
  m.impl("max_pool", TORCH_BOX(&forward<Cuda>));
  m.impl("max_pool_backward", TORCH_BOX(&backward<Cuda>));
}

}  // namespace aatmatch::max_pool
