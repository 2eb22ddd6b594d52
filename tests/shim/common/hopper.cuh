// Stands in for csrc/common/hopper.cuh.
#pragma once

#include "common/launch.cuh"
#include "common/warpgroup.h"

namespace aatmatch::hopper {

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - dynamic_shared<const char>();
}

inline void await_earlier_kernel() {}
inline unsigned fresh_thread_index() { return threadIdx.x; }
inline void sync_warpgroup(int) { shim::warpgroup_barrier(); }

inline void copy_async(Unit* to, const void* from, bool wanted) {
  shim::begin(shim::Queue::kCopies, [=] { *to = wanted ? *static_cast<const Unit*>(from) : Unit{}; });
}
inline void await_copies() { shim::finish(shim::Queue::kCopies); }
inline void publish_shared() {}

inline void prefetch(const void* from, int bytes) {
  assert(bytes > 0 && bytes % 16 == 0 && aligned_for<Unit>(from));
  for (const int end : {0, bytes - 1}) static_cast<const volatile char*>(from)[end];
}

inline void begin_products() {}
inline void commit_products() { __syncwarp(); }

template <int Count>
void await_products(float (&)[Count]) {
  shim::finish(shim::Queue::kProducts);
}

template <class T, bool Adds, Major A, Major B, int Count>
void multiply(float (&sums)[Count], Operand<A> a, Operand<B> b) {
  const shim::Product product{a.descriptor(),
                              b.descriptor(),
                              A == Major::kOuter,
                              B == Major::kOuter,
                              Adds,
                              std::is_same_v<T, BFloat16>,
                              sums,
                              Count};
  shim::begin(shim::Queue::kProducts, [=] { shim::multiply(product); });
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Tensor&, Grid grid, const Arguments&... arguments) {
  shim::run(reinterpret_cast<const void*>(kernel), grid.blocks, grid.threads, grid.shared_bytes,
            [&] { kernel(arguments...); });
}

}  // namespace aatmatch::hopper
