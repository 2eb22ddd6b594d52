// Threads for the CPU kernels.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "common/clones.h"

namespace aatmatch {

// The least number of elements that repays waking a thread.
constexpr int64_t kGrain = 32768;

// The grain for items of `elements` elements each.
inline int64_t grain_for(int64_t elements) {
  return std::max<int64_t>(1, kGrain / std::max<int64_t>(1, elements));
}

template <class Body>
AATMATCH_CLONES void run_cloned(const Body& body, int64_t begin, int64_t end) {
  body(begin, end);
}

// Calls body(begin, end) on pieces of [0, count), on torch's threads. The body is compiled for each
// instruction set, and must not throw. Where the pieces start depends on the number of threads, so a result
// must not.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  torch::stable::parallel_for(0, count, grain,
                              [&](int64_t begin, int64_t end) { run_cloned(body, begin, end); });
}

}  // namespace aatmatch
