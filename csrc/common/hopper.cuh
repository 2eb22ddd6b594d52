// Hopper's tensor cores and asynchronous copies. The tests replace this with tests/shim/common/hopper.cuh.
#pragma once

#include "common/launch.cuh"
#include "common/warpgroup.h"

namespace aatmatch::hopper {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// For a kernel whose Grid is `early`. Then the next such kernel may start on each multiprocessor that is
// free.
__device__ __forceinline__ void await_earlier_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// The thread's index, read anew. What follows from it is then worked out where it is used, and is not kept in
// registers throughout a loop.
__device__ __forceinline__ unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// A barrier for the caller's warpgroup.
__device__ __forceinline__ void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroup) : "memory");
}

// Starts to copy 16 bytes to shared memory, or zeros unless `wanted`.
__device__ __forceinline__ void copy_async(Unit* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// After this and a barrier, the tensor cores see what the thread has written to shared memory.
__device__ __forceinline__ void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Starts to bring a range, aligned to 16 bytes, into the L2 cache.
__device__ __forceinline__ void prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Keeps the compiler from moving a use of these registers across the instructions around it.
template <int Count>
__device__ __forceinline__ void pin(float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Products go between begin_products and commit_products, and their sums are ready after await_products.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Count>
__device__ __forceinline__ void await_products(float (&sums)[Count]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

// The instruction names each register of the sums.
// clang-format off
#define AATMATCH_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define AATMATCH_NAMES_16 AATMATCH_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define AATMATCH_NAMES_24 AATMATCH_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define AATMATCH_NAMES_32 AATMATCH_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define AATMATCH_NAMES_48 AATMATCH_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define AATMATCH_NAMES_64 AATMATCH_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define AATMATCH_NAMES_96 AATMATCH_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                                            ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define AATMATCH_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define AATMATCH_SUMS_8(i) AATMATCH_SUMS_4(i), AATMATCH_SUMS_4(i + 4)
#define AATMATCH_SUMS_16(i) AATMATCH_SUMS_8(i), AATMATCH_SUMS_8(i + 8)
#define AATMATCH_SUMS_24(i) AATMATCH_SUMS_16(i), AATMATCH_SUMS_8(i + 16)
#define AATMATCH_SUMS_32(i) AATMATCH_SUMS_16(i), AATMATCH_SUMS_16(i + 16)
#define AATMATCH_SUMS_48(i) AATMATCH_SUMS_32(i), AATMATCH_SUMS_16(i + 32)
#define AATMATCH_SUMS_64(i) AATMATCH_SUMS_32(i), AATMATCH_SUMS_32(i + 32)
#define AATMATCH_SUMS_96(i) AATMATCH_SUMS_64(i), AATMATCH_SUMS_32(i + 64)
#define AATMATCH_PRODUCT(columns, count, type, operands)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type                          \
               " {" AATMATCH_NAMES_##count "}, " operands ";"                                                 \
               : AATMATCH_SUMS_##count(0)                                                                     \
               : "l"(a.descriptor()), "l"(b.descriptor()), "n"(int{Adds}), "n"(int{A == Major::kOuter}),      \
                 "n"(int{B == Major::kOuter}))
#define AATMATCH_WIDTH(columns, count, operands)                                                              \
  if constexpr (Count == count && std::is_same_v<T, Half>) AATMATCH_PRODUCT(columns, count, "f16", operands); \
  else if constexpr (Count == count) AATMATCH_PRODUCT(columns, count, "bf16", operands);                      \
  else

// Starts `sums = a * b`, or `+=` if it Adds: 64 x 16 times 16 x (2 * Count), in the warpgroup's registers.
template <class T, bool Adds, Major A, Major B, int Count>
__device__ __forceinline__ void multiply(float (&sums)[Count], Operand<A> a, Operand<B> b) {
  AATMATCH_WIDTH(16, 8, "%8, %9, %10, 1, 1, %11, %12")
  AATMATCH_WIDTH(32, 16, "%16, %17, %18, 1, 1, %19, %20")
  AATMATCH_WIDTH(48, 24, "%24, %25, %26, 1, 1, %27, %28")
  AATMATCH_WIDTH(64, 32, "%32, %33, %34, 1, 1, %35, %36")
  AATMATCH_WIDTH(96, 48, "%48, %49, %50, 1, 1, %51, %52")
  AATMATCH_WIDTH(128, 64, "%64, %65, %66, 1, 1, %67, %68")
  AATMATCH_WIDTH(192, 96, "%96, %97, %98, 1, 1, %99, %100")
  static_assert(Count == 0, "no instruction is written out for this width");
}
// clang-format on

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Tensor& on, Grid grid, const Arguments&... arguments) {
  int major = 0;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, on.get_device_index()));
  AATMATCH_CHECK(major == 9, "this kernel needs a Hopper GPU (H100, H200)");
  aatmatch::launch(kernel, on, grid, arguments...);
}

}  // namespace aatmatch::hopper
