// Runs a grid on one host thread. Blocks run in turn. Within a block each warp goes as far as it can before
// the next one starts, and within a warp each thread does. That is the schedule least kind to a missing
// barrier, and running it both ascending and descending puts every two threads in both orders.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/numeric.h"
#include "device.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" char shim_shared_begin[], shim_shared_end[];  // From shared.ld.

// Saves the caller's registers on its stack and the stack in *from, then resumes the stack `to`. x86-64.
extern "C" void shim_switch(void** from, void* to);
asm(R"(
  .pushsection .text
shim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace shim {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 227 << 10;
constexpr size_t kStackBytes = (128 << 10) + 320;  // The odd part spreads the stacks over the cache's sets.

enum class State { kReady, kAtBarrier, kAtWarpgroupBarrier, kAtExchange, kDone };

struct Fibre {
  void* stack;
  dim3 index;
  State state;
  unsigned waits_for;  // The barrier's line, or the exchange's mask.
  uint64_t value;
};

char* const stacks = static_cast<char*>(mmap(nullptr, kMaxThreads* kStackBytes, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
Fibre fibres[kMaxThreads];
Fibre* current;
void* scheduler;
const std::function<void()>* thread_body;
uint64_t exchanged[warpSize];
void* dynamic_memory;
size_t dynamic_bytes;
std::vector<std::function<void()>> queues[kMaxThreads][2];
bool descending;
std::string failure;

int64_t nth(int64_t i, int64_t count) { return descending ? count - 1 - i : i; }

dim3 unflatten(int64_t i, dim3 size) { return dim3(i % size.x, i / size.x % size.y, i / size.x / size.y); }

void wait(State state, unsigned waits_for) {
  current->state = state;
  current->waits_for = waits_for;
  shim_switch(&current->stack, scheduler);
}

void start() {
  (*thread_body)();
  wait(State::kDone, 0);
}

// The fibres are dropped where they stand, so the sanitizer must forget their frames.
[[noreturn]] void abandon(const std::string& reason) {
  ASAN_UNPOISON_MEMORY_REGION(stacks, kMaxThreads * kStackBytes);
  throw std::runtime_error(reason);
}

// All bits set: NaN as a float, and -1 as an integer. Not memset, which the sanitizer would stop at the red
// zones.
void spoil(void* memory, size_t bytes) {
  asm volatile("rep stosb" : "+D"(memory), "+c"(bytes) : "a"(0xff) : "memory");
}

// Frees one group of lanes that have all reached their exchange, if there is one.
bool release_exchange(Fibre* warp, int lanes) {
  for (int leader = 0; leader < lanes; ++leader) {
    if (warp[leader].state != State::kAtExchange) continue;
    const unsigned mask = warp[leader].waits_for;
    const auto member = [&](int lane) {
      return lane < lanes && (mask >> lane & 1) && warp[lane].state != State::kDone;
    };
    bool arrived = member(leader);
    for (int lane = 0; lane < lanes; ++lane) {
      if (member(lane)) arrived &= warp[lane].state == State::kAtExchange && warp[lane].waits_for == mask;
    }
    if (!arrived) continue;
    for (int lane = 0; lane < warpSize; ++lane) {
      exchanged[lane] = member(lane) ? warp[lane].value : ~uint64_t{0};
      if (member(lane)) warp[lane].state = State::kReady;
    }
    return true;
  }
  return false;
}

void run_warp(Fibre* warp, int lanes) {
  do {
    for (int i = 0; i < lanes; ++i) {
      current = &warp[nth(i, lanes)];
      if (current->state != State::kReady) continue;
      threadIdx = current->index;
      shim_switch(&scheduler, current->stack);
      if (!failure.empty()) abandon(failure);
    }
  } while (release_exchange(warp, lanes));
}

// Frees one warpgroup whose threads have all reached its barrier, if there is one.
bool release_warpgroup(int threads) {
  for (int i = 0; i < threads / 128; ++i) {
    Fibre* const group = fibres + nth(i, threads / 128) * 128;
    if (std::all_of(group, group + 128, [](Fibre& f) { return f.state == State::kAtWarpgroupBarrier; })) {
      std::for_each(group, group + 128, [](Fibre& f) { f.state = State::kReady; });
      return true;
    }
  }
  return false;
}

// Frees the threads at the barrier. False once all of them have ended.
bool release_barrier(int threads) {
  unsigned line = 0;
  for (Fibre* fibre = fibres; fibre < fibres + threads; ++fibre) {
    if (fibre->state == State::kDone) continue;
    if (fibre->state == State::kAtExchange) abandon("deadlock: a lane of a warp's mask never arrives");
    if (fibre->state == State::kAtWarpgroupBarrier) abandon("deadlock: a warpgroup's thread never arrives");
    if (line && fibre->waits_for != line) abandon("the threads of a block are at different barriers");
    line = fibre->waits_for;
    fibre->state = State::kReady;
  }
  return line != 0;
}

void run_block(int threads) {
  for (int i = 0; i < threads; ++i) {
    void** top = reinterpret_cast<void**>(stacks + (i + 1) * kStackBytes);
    top[-2] = reinterpret_cast<void*>(&start);  // Under it, the six registers that shim_switch pops.
    fibres[i] = {top - 8, unflatten(i, blockDim), State::kReady, 0, 0};
    for (auto& queue : queues[i]) queue.clear();
  }
  const int warps = (threads + warpSize - 1) / warpSize;
  do {
    for (int i = 0; i < warps; ++i) {
      const int first = nth(i, warps) * warpSize;
      run_warp(fibres + first, std::min(warpSize, threads - first));
    }
  } while (release_warpgroup(threads) || release_barrier(threads));
}

// Appends each kernel's offset in the library, once, to the file that SHIM_LAUNCHES names.
void record(const void* kernel) {
  static std::set<const void*> seen;
  const char* path = getenv("SHIM_LAUNCHES");
  Dl_info library;
  if (!path || !seen.insert(kernel).second || !dladdr(kernel, &library)) return;
  FILE* file = fopen(path, "a");
  fprintf(file, "%016tx\n", static_cast<const char*>(kernel) - static_cast<const char*>(library.dli_fbase));
  fclose(file);
}

}  // namespace

void run(const void* kernel, dim3 blocks, dim3 threads, size_t shared_bytes,
         const std::function<void()>& body) {
  const int64_t thread_count = int64_t{threads.x} * threads.y * threads.z;
  if (thread_count < 1 || thread_count > kMaxThreads || threads.z > 64 || blocks.x > INT32_MAX ||
      blocks.y > 65535 || blocks.z > 65535 || shared_bytes > kMaxSharedBytes) {
    throw std::runtime_error("a GPU would refuse this grid");
  }
  record(kernel);
  const std::unique_ptr<char[]> memory(new char[shared_bytes]);
  dynamic_memory = memory.get(), dynamic_bytes = shared_bytes;
  thread_body = &body;
  gridDim = blocks;
  blockDim = threads;
  failure.clear();
  const int64_t block_count = int64_t{blocks.x} * blocks.y * blocks.z;
  for (int64_t i = 0; i < block_count; ++i) {
    blockIdx = unflatten(nth(i, block_count), blocks);
    spoil(shim_shared_begin, shim_shared_end - shim_shared_begin);
    spoil(dynamic_memory, shared_bytes);
    run_block(thread_count);
  }
}

void* dynamic_shared() { return dynamic_memory; }

void barrier(int line) { wait(State::kAtBarrier, line); }

void warpgroup_barrier() { wait(State::kAtWarpgroupBarrier, 0); }

void begin(Queue queue, std::function<void()> work) {
  descending ? queues[current - fibres][static_cast<int>(queue)].push_back(std::move(work)) : work();
}

void finish(Queue queue) {
  auto& waiting = queues[current - fibres][static_cast<int>(queue)];
  for (const auto& work : waiting) work();
  waiting.clear();
}

void multiply(const Product& p) {
  // The 16 numbers of one row of A, or of one column of B.
  const auto read = [&](uint64_t descriptor, bool transposed, int outer, float (&line)[16]) {
    const size_t start = descriptor & 0x3fff, leading = descriptor >> 16 & 0x3fff;
    const size_t stride = descriptor >> 32 & 0x3fff;
    for (int k = 0; k < 16; ++k) {
      const size_t unit = start + k / 8 * leading + outer / 8 * stride + (transposed ? k : outer) % 8;
      if (unit >= dynamic_bytes / 16) __assert_fail("an operand lies in shared memory", "", 0, "");
      const uint16_t bits = static_cast<uint16_t*>(dynamic_memory)[unit * 8 + (transposed ? outer : k) % 8];
      line[k] =
          p.bfloat16 ? aatmatch::widen(aatmatch::BFloat16{bits}) : aatmatch::widen(aatmatch::Half{bits});
    }
  };
  float rows[2][16], column[16];
  const int warp = (current - fibres) / warpSize % 4;
  for (int half = 0; half < 2; ++half)
    read(p.a, p.a_transposed, 16 * warp + 8 * half + lane() / 4, rows[half]);
  for (int i = 0; i < p.count / 2; ++i) {
    read(p.b, p.b_transposed, i / 2 * 8 + lane() % 4 * 2 + i % 2, column);
    for (int half = 0; half < 2; ++half) {
      float& sum = p.sums[i / 2 * 4 + 2 * half + i % 2];
      sum = std::inner_product(column, column + 16, rows[half], p.adds ? sum : 0);
    }
  }
}

int lane() { return (current - fibres) % warpSize; }

const uint64_t* exchange(unsigned mask, uint64_t value) {
  current->value = value;
  wait(State::kAtExchange, mask);
  return exchanged;
}

}  // namespace shim

void shim_set_descending(bool descending) { shim::descending = descending; }

// The linker sends the kernels' failed assertions here.
extern "C" void __wrap___assert_fail(const char* condition, const char*, unsigned, const char*) {
  shim::failure = std::string("device-side assert: ") + condition;
  shim::wait(shim::State::kDone, 0);
}
