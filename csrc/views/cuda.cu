// Views on a GPU, all in one launch. A block makes one view at a time, and its threads stride over the
// pixels. Up to 64x64 the canvas is in shared memory, so a view costs one read of its bytes and one write of
// its floats. A larger canvas is in global memory, one per resident block, and each operation passes over it.
#include "common/reduce.cuh"
#include "views/canvas.h"
#include "views/op.h"

namespace aatmatch::views {
namespace {

constexpr int kSharedPixels = 64 * 64;

template <int Threads>
struct Block {
  template <class Body>
  __device__ __forceinline__ static void each(int count, Body body) {
    for (int i = threadIdx.x; i < count; i += Threads) body(i);
    __syncthreads();
  }

  template <class Body>
  __device__ __forceinline__ static void each_in(Box box, Body body) {
    const int columns = maximum(box.right - box.left, 0), rows = maximum(box.bottom - box.top, 0);
    each(rows * columns, [=](unsigned i) { body(box.left + i % columns, box.top + i / columns); });
  }

  template <class Term>
  __device__ __forceinline__ static uint32_t sum(int count, Term term) {
    uint32_t part = 0;
    for (int i = threadIdx.x; i < count; i += Threads) part += term(i);
    return block_reduce(part, Sum{});
  }

  template <class BinOf>
  __device__ __forceinline__ static void tally(int count, uint32_t* bins, BinOf bin_of) {
    each(count, [=](int i) { atomicAdd(bins + bin_of(i), 1u); });
  }
};

// Neighbouring threads write neighbouring floats in either format.
template <int Channels, class Team>
__device__ __forceinline__ void store(const Pixel* pixels, int count, bool channels_last, float* out) {
  if (channels_last) {
    Team::each(count * Channels,
               [=](unsigned i) { out[i] = unit_intensity(channel(pixels[i / Channels], i % Channels)); });
  } else {
    Team::each(count, [=](int i) {
      const Pixel pixel = pixels[i];
      for (int c = 0; c < Channels; ++c) out[c * count + i] = unit_intensity(channel(pixel, c));
    });
  }
}

template <bool Shared>
constexpr int kThreads = Shared ? 256 : 768;  // 1,024 threads would leave each too few registers.

// Without the second bound the compiler spills registers, to fit more blocks.
template <int Channels, bool Shared>
__global__ void __launch_bounds__(kThreads<Shared>, Shared ? 3 : 1)
    views_kernel(const Params p, Pixel* canvases) {
  using Team = Block<kThreads<Shared>>;
  __shared__ Levels levels;
  Pixel* const own = Shared ? dynamic_shared<Pixel>() : canvases + int64_t{blockIdx.x} * 2 * p.pixels();
  for (int64_t row = blockIdx.x; row < p.view_count; row += gridDim.x) {
    assert(!fault(p, p.plan[row]) && "an image, shift or operation of the plan is out of range");
    Canvas<Channels, Team> canvas{p.width, p.height, own, own + p.pixels(), &levels};
    canvas.draw(p, p.plan[row]);
    store<Channels, Team>(canvas.pixels, p.pixels(), p.channels_last, p.out + row * p.pixels() * Channels);
  }
}

struct Cuda {
  template <int Channels>
  static void run(const Tensor& on, const Params& p) {
    if (p.pixels() <= kSharedPixels) {
      const Grid grid{dim3(p.view_count), dim3(kThreads<true>), 2 * p.pixels() * sizeof(Pixel)};
      launch(views_kernel<Channels, true>, on, grid, p, static_cast<Pixel*>(nullptr));
    } else {
      const int64_t blocks = std::min<int64_t>(p.view_count, multiprocessors(on));
      const Tensor canvases = empty({blocks, 2, p.pixels()}, ScalarType::Int, on);
      launch(views_kernel<Channels, false>, on, {dim3(blocks), dim3(kThreads<false>)}, p,
             reinterpret_cast<Pixel*>(write<int32_t>(canvases)));
    }
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CUDA, m) { m.impl("make_views", TORCH_BOX(&op<Cuda>)); }

}  // namespace aatmatch::views
