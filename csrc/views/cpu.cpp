// Views on the CPU. A thread makes one view at a time on a canvas that stays in its cache, a vector of pixels
// per instruction. Writing the float32 result is the largest cost.
#include "common/parallel.h"
#include "views/canvas.h"
#include "views/op.h"

namespace aatmatch::views {
namespace {

struct OneThread {
  template <class Body>
  static void each(int count, Body body) {
#pragma omp simd
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Body>
  static void each_in(Box box, Body body) {
    for (int y = box.top; y < box.bottom; ++y) {
#pragma omp simd
      for (int x = box.left; x < box.right; ++x) body(x, y);
    }
  }

  template <class Term>
  static uint32_t sum(int count, Term term) {
    uint32_t total = 0;
    for (int i = 0; i < count; ++i) total += term(i);
    return total;
  }

  template <class BinOf>
  static void tally(int count, uint32_t* bins, BinOf bin_of) {
    for (int i = 0; i < count; ++i) ++bins[bin_of(i)];
  }
};

template <int Channels>
void store(const Pixel* pixels, int count, bool channels_last, float* out) {
  if (channels_last) {
    OneThread::each(count, [=](int64_t i) {
      for (int c = 0; c < Channels; ++c) out[i * Channels + c] = unit_intensity(channel(pixels[i], c));
    });
  } else {
    for (int c = 0; c < Channels; ++c, out += count) {
      OneThread::each(count, [=](int i) { out[i] = unit_intensity(channel(pixels[i], c)); });
    }
  }
}

struct Cpu {
  template <int Channels>
  static void run(const Tensor&, const Params& p) {
    for (int64_t row = 0; row < p.view_count; ++row) {
      const char* const problem = fault(p, p.plan[row]);
      AATMATCH_CHECK(!problem, "plan[", row, "] cannot be made: ", problem);
    }
    // Strong views cost more and come last, so the threads take turns at the rows instead of a stretch each.
    const int64_t threads = torch::stable::get_num_threads();
    const int64_t lanes = std::min(threads, ceil_div(p.view_count, grain_for(p.pixels())));
    const int64_t room = ceil_div(p.pixels(), 16) * 16;
    const Tensor canvases = torch::stable::empty({lanes, 2, room}, ScalarType::Int);
    Pixel* const memory = reinterpret_cast<Pixel*>(write<int32_t>(canvases));
    parallel_for(lanes, 1, [&](int64_t begin, int64_t end) {
      Levels levels;
      Pixel* const own = memory + begin * 2 * room;
      Canvas<Channels, OneThread> canvas{p.width, p.height, own, own + room, &levels};
      for (int64_t lane = begin; lane < end; ++lane) {
        for (int64_t row = lane; row < p.view_count; row += lanes) {
          canvas.draw(p, p.plan[row]);
          store<Channels>(canvas.pixels, p.pixels(), p.channels_last, p.out + row * p.pixels() * Channels);
        }
      }
    });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(aatmatch, m) {
  m.def("make_views(Tensor images, Tensor plan, Tensor operations, bool channels_last) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CPU, m) { m.impl("make_views", TORCH_BOX(&op<Cpu>)); }

}  // namespace aatmatch::views
