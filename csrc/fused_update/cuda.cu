// The fused update on a GPU. The list of tensors travels as the kernel's argument, so the gradients are read
// where autograd left them, and a captured graph holds the list. A block takes one chunk, and a thread 16
// bytes at a time where the arrays are aligned. Memory bounds it: each array is read once and written at most
// once.
#include "common/launch.cuh"
#include "fused_update/op.h"

namespace aatmatch::fused_update {
namespace {

constexpr int kThreads = 256;
constexpr int kSegmentsPerLaunch = 256;

template <class T>
struct Batch {
  Segment<T> segments[kSegmentsPerLaunch];
  int count;
  Settings settings;
};
static_assert(sizeof(Batch<double>) <= 32764, "the limit on a kernel's arguments since CUDA 12.1");

// Updates the N elements from i on. All the loads come before the first store, so they are in flight
// together.
template <int N, class T>
__device__ __forceinline__ void update_pack(Rule rule, const Coefficients<T>& c, const Segment<T>& s,
                                            int64_t i) {
  using Values = Pack<T, N>;
  const auto load = [i](const T* array, bool wanted) {
    return wanted ? *reinterpret_cast<const Values*>(array + i) : Values{};
  };
  const auto store = [i](T* array, bool wanted, const Values& values) {
    if (wanted) *reinterpret_cast<Values*>(array + i) = values;
  };
  const bool has_first = c.optimise && rule != Rule::kSgd, has_second = c.optimise && is_adam(rule);
  const Values grad = load(s.grad, c.optimise);
  Values value = load(s.value, true), average = load(s.average, s.average);
  Values first = load(s.first, has_first), second = load(s.second, has_second);
#pragma unroll
  for (int j = 0; j < N; ++j) {
    if (has_second) {
      value.at[j] = adam(c, value.at[j], grad.at[j], first.at[j], second.at[j]);
    } else if (has_first) {
      value.at[j] = sgd(c, value.at[j], grad.at[j], first.at[j], rule == Rule::kNesterov);
    } else if (c.optimise) {
      value.at[j] = sgd(c, value.at[j], grad.at[j]);
    }
    average.at[j] = interpolate(average.at[j], value.at[j], c.share);
  }
  store(s.value, c.optimise, value);
  store(s.first, has_first, first);
  store(s.second, has_second, second);
  store(s.average, s.average, average);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) update_kernel(const __grid_constant__ Batch<T> batch) {
  const int64_t chunk = int64_t{batch.segments[0].first_chunk} + blockIdx.x;
  const Segment<T> s = batch.segments[segment_of(batch.segments, batch.count, chunk)];
  const int64_t begin = (chunk - s.first_chunk) * kChunk, end = minimum(begin + kChunk, s.size);
  if (s.copied) {
    for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) {
      reinterpret_cast<char*>(s.average)[i] = reinterpret_cast<const char*>(s.value)[i];
    }
    return;
  }
  __shared__ Coefficients<T> shared;  // Float64 is slow on most GPUs, so one thread works these out.
  if (threadIdx.x == 0) shared = coefficients(batch.settings, s);
  __syncthreads();
  const Coefficients<T> c = shared;

  constexpr int kPack = 16 / sizeof(T);
  const bool aligned = aligned_for<Pack<T, kPack>>(s.value, s.average, s.grad, s.first, s.second);
  const int64_t packed_end = aligned ? end - end % kPack : begin;
  for (int64_t i = begin + threadIdx.x * kPack; i < packed_end; i += kThreads * kPack) {
    update_pack<kPack>(batch.settings.rule, c, s, i);
  }
  for (int64_t i = packed_end + threadIdx.x; i < end; i += kThreads)
    update_pack<1>(batch.settings.rule, c, s, i);
}

struct Cuda {
  template <class T>
  static void run(const Tensor& on, const Settings& settings, const std::vector<Segment<T>>& segments,
                  int64_t chunks) {
    for (size_t first = 0; first < segments.size(); first += kSegmentsPerLaunch) {
      const size_t next = std::min(first + kSegmentsPerLaunch, segments.size());
      Batch<T> batch{.segments = {}, .count = static_cast<int>(next - first), .settings = settings};
      std::copy_n(&segments[first], batch.count, batch.segments);
      const int64_t end = next < segments.size() ? segments[next].first_chunk : chunks;
      launch(update_kernel<T>, on, {dim3(end - segments[first].first_chunk), dim3(kThreads)}, batch);
    }
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CUDA, m) { m.impl("fused_update", TORCH_BOX(&op<Cuda>)); }

}  // namespace aatmatch::fused_update
