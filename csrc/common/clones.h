// AATMATCH_CLONES compiles a function, and all that it calls, once per instruction set. The loader picks the
// best one for the CPU. Such a function must not throw: GCC takes the dispatcher to be noexcept.
#pragma once

#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 12
#define AATMATCH_CLONES __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#define AATMATCH_BEST_CLONE \
  (__builtin_cpu_supports("x86-64-v4") ? "AVX-512" : __builtin_cpu_supports("x86-64-v3") ? "AVX2" : "SSE2")
#elif defined(__x86_64__) && !defined(__clang__)
#define AATMATCH_CLONES __attribute__((flatten, target_clones("avx2", "default")))
#define AATMATCH_BEST_CLONE (__builtin_cpu_supports("avx2") ? "AVX2" : "SSE2")
#else
#define AATMATCH_CLONES __attribute__((flatten))
#define AATMATCH_BEST_CLONE "the compiler's baseline"
#endif

namespace aatmatch {

inline const char* instruction_set() { return AATMATCH_BEST_CLONE; }

}  // namespace aatmatch
