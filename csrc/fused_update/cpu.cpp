// The fused update on the CPU. Threads split the chunks of all the tensors. A chunk is still in the cache
// when the momentum model reads it, so each array crosses the memory bus once, and that bounds the speed.
#include "common/parallel.h"
#include "fused_update/op.h"

namespace aatmatch::fused_update {
namespace {

template <class T>
void update_chunk(const Settings& settings, const Segment<T> s, int64_t chunk) {
  const int64_t begin = (chunk - s.first_chunk) * kChunk, end = std::min(begin + kChunk, s.size);
  if (s.copied) {
    memmove(reinterpret_cast<char*>(s.average) + begin, reinterpret_cast<char*>(s.value) + begin,
            end - begin);
    return;
  }
  const auto each = [=](auto update) {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) update(i);
  };
  const Coefficients<T> c = coefficients(settings, s);
  const bool nesterov = settings.rule == Rule::kNesterov;
  if (c.optimise && is_adam(settings.rule)) {
    each([&](int64_t i) { s.value[i] = adam(c, s.value[i], s.grad[i], s.first[i], s.second[i]); });
  } else if (c.optimise && settings.rule == Rule::kSgd) {
    each([&](int64_t i) { s.value[i] = sgd(c, s.value[i], s.grad[i]); });
  } else if (c.optimise) {
    each([&](int64_t i) { s.value[i] = sgd(c, s.value[i], s.grad[i], s.first[i], nesterov); });
  }
  if (s.average) each([&](int64_t i) { s.average[i] = interpolate(s.average[i], s.value[i], c.share); });
}

struct Cpu {
  template <class T>
  static void run(const Tensor&, const Settings& settings, const std::vector<Segment<T>>& segments,
                  int64_t chunks) {
    parallel_for(chunks, grain_for(kChunk), [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        update_chunk(settings, segments[segment_of(segments.data(), segments.size(), chunk)], chunk);
      }
    });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(aatmatch, m) {
  m.def(
      "fused_update(Tensor(a!)[] tensors, Tensor[] gradients, Tensor(b!)[] state, Tensor(c!)[] averages, "
      "Tensor? used, Tensor lr, Tensor momentum, float[] weight_decays, int rule, float beta1, float beta2, "
      "float eps) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CPU, m) { m.impl("fused_update", TORCH_BOX(&op<Cpu>)); }

}  // namespace aatmatch::fused_update
