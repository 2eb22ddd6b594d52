// The gradient of norm(x), and each block's part in the gradients of that norm's bias and weight.
//
// The gradient of the output may come unfinished, as that of the next norm's result. That norm's backward is
// then applied as tiles are staged, and the skip connection's gradient is added. Blocks divide the work as in
// forward.cu. With a stride of 2, each of the four kinds of input pixel is a product of its own taps.
#include "conv/channels.cuh"

namespace aatmatch::conv {
namespace {

using norm_act::Affine;

// The next norm's backward for each channel: grad * gain + out * tilt + offset.
template <int Channels>
struct Line {
  float gain[Channels], tilt[Channels], offset[Channels];
};

template <class L>
struct Backward {
  using T = L::T;
  static constexpr int kSlice = std::min(L::kIn, L::kProjects ? 32 : 64);
  static constexpr int kColumns = 1024 / L::kOut;
  static constexpr int kBefore = L::kStride == 1;  // The border above and to the left.
  using Gradient = Plane<kPatch, kColumns, L::kOut, kBefore, 1>;
  using Projected = Plane<kPatch, kColumns, L::kOut>;
  static constexpr int kTileUnits = Gradient::kUnits + L::kProjects * Projected::kUnits;
  static constexpr int kTapUnits = kSlice / 8 * L::kOut;
  static constexpr int kCommonUnits =
      L::kTaps * kTapUnits + (sizeof(Activation<kSlice>) + sizeof(Line<L::kOut>)) / sizeof(Unit);
  static constexpr int kWarpgroups = warpgroups_that_fit(kCommonUnits, kTileUnits);
  static constexpr int kThreads = kWarpgroups * kWarpgroup;

  struct Shared {
    Unit filters[L::kTaps * kTapUnits];  // [tap][eight columns of the product][output]
    union {
      Unit tiles[kWarpgroups][kTileUnits];
      float of_warp[kThreads / 32][2][kSlice];
    };
    Activation<kSlice> activation;
    Line<L::kOut> line;
  };

  norm_act::Backward<T> next;  // Its x is null if its grad is finished. Its grad_x may be.
  const T* grad_projected;
  const T* x;
  const float* affine;
  Filters<T> filters;
  T* grad_norm;
  float* sums;  // [parts, 2, channels]
  Size input, output;
  Tiling<kPatch, kColumns> tiling;
  float slope;
};

template <class L, int Taps, class B = Backward<L>>
__device__ __forceinline__ void copy_filters(Unit* to, const typename L::T* from) {
  using S = Share<B::kSlice>;
  constexpr unsigned kOut = L::kOut, kSpans = S::kSpans;
  const auto load = [&](unsigned i) {
    const unsigned filter = i % kOut * Taps + i / kOut / kSpans;
    const unsigned channel = blockIdx.x * B::kSlice + S::channel(i / kOut % kSpans);
    return *reinterpret_cast<const S::Words*>(from + (filter * L::kIn + channel));
  };
  constexpr int kCount = Taps * kSpans * kOut, kStep = B::kThreads / 4;
  in_batches<(kCount + kStep - 1) / kStep>(
      threadIdx.x / 4, kCount, kStep, load, [&](S::Words words, unsigned i) {
#pragma unroll
        for (int j = 0; j < S::kWords; ++j) {
          to[(i / kOut * S::kWords + j) * kOut + i % kOut].at[threadIdx.x % 4] = words.at[j];
        }
      });
}

template <class L, class B = Backward<L>>
__device__ __forceinline__ void settle_line(const norm_act::Backward<typename L::T>& next,
                                            typename B::Shared& shared) {
  const int channel = threadIdx.x % L::kOut;
  float totals[2] = {};
  const auto load = [&](int part) {
    const float* const sums = next.sums + (part * 2 * L::kOut + channel);
    return Pack<float, 2>{sums[0], sums[L::kOut]};
  };
  in_batches<22>(threadIdx.x / L::kOut, next.parts, B::kThreads / L::kOut, load,
                 [&](Pack<float, 2> part, int) { totals[0] += part.at[0], totals[1] += part.at[1]; });
  add_over_block<B::kThreads, L::kOut>(totals, shared.tiles[0]);
  if (threadIdx.x >= L::kOut) return;
  const auto affine = Affine<float>::load(next.affine + channel, L::kOut);
  const auto correction = norm_act::Correction<float>::of(affine, totals[0], totals[1], next.share);
  shared.line.gain[channel] = affine.scale;
  shared.line.tilt[channel] = -correction.tilt;
  shared.line.offset[channel] = fmaf(correction.tilt, affine.mean, -correction.offset);
  if (blockIdx.x == 0 && blockIdx.y == 0) {
    for (int kind = 0; kind < 2; ++kind) next.totals[kind * L::kOut + channel] = totals[kind];
  }
}

template <class L, class B = Backward<L>>
__device__ __forceinline__ void stage_gradient(const B& p, typename B::Shared& shared, int warpgroup,
                                               Corner corner) {
  using T = L::T;
  using Gradient = B::Gradient;
  Unit* const plane = shared.tiles[warpgroup];
  const Window<L::kOut> window(p.output, corner, 1, B::kBefore);
  const auto when_free = [&] {
    hopper::sync_warpgroup(warpgroup);
    if constexpr (L::kProjects) {
      typename B::Projected().copy(plane + Gradient::kUnits, p.grad_projected,
                                   Window<L::kOut>(p.output, corner));
    }
  };
  if (!p.next.x) {
    when_free();
    Gradient().copy(plane, p.next.grad, window);
    return;
  }
  const Gradient own;
  const int channel = own.chunk * 8;
  Line<8> line;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    line.gain[i] = shared.line.gain[channel + i];
    line.tilt[i] = shared.line.tilt[channel + i];
    line.offset[i] = shared.line.offset[channel + i];
  }
  const bool keeps = p.next.grad_x && blockIdx.x == 0;
  const auto finished = [&](const auto& units, int row, int column, bool in_tile) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float rest = fmaf(number<T>(units[1], i), line.tilt[i], line.offset[i]);
      values[i] = fmaf(number<T>(units[0], i), line.gain[i], rest);
    }
    if (!L::kProjects && p.next.skip) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] += number<T>(units[2], i);
    }
    const Unit grad = rounded<T, 4>([&](int i) { return values[i]; });
    if (keeps && in_tile) window.at(p.next.grad_x, row, column, channel) = grad;
    return grad;
  };
  constexpr int kInFlight = L::kProjects ? 6 : B::kWarpgroups < 4 ? 5 : B::kSlice < 64 ? 4 : 3;
  own.template stage<kInFlight>(plane, {p.next.grad, p.next.x, L::kProjects ? nullptr : p.next.skip}, window,
                                finished, when_free);
}

template <class L, class B = Backward<L>>
__global__ void __launch_bounds__(B::kThreads, 1) convolve_back(const __grid_constant__ B p) {
  using T = L::T;
  using S = Share<B::kSlice>;
  using Words = S::Words;
  constexpr int kStride = L::kStride, kSteps = L::kOut / 16;
  auto& shared = *dynamic_shared<typename B::Shared>();
  const int warpgroup = own_warpgroup(), slice = blockIdx.x * B::kSlice;
  const int first = warpgroup * gridDim.y + blockIdx.y, step = B::kWarpgroups * gridDim.y;

  copy_filters<L, 9>(shared.filters, p.filters.square);
  if constexpr (L::kProjects) copy_filters<L, 1>(shared.filters + 9 * B::kTapUnits, p.filters.projection);
  hopper::await_earlier_kernel();
  Affine<float> affine{};
  if (threadIdx.x < B::kSlice) affine = Affine<float>::load(p.affine + slice + threadIdx.x, L::kIn);
  if (p.next.x) settle_line<L>(p.next, shared);
  if (threadIdx.x < B::kSlice) shared.activation.set(threadIdx.x, affine, p.slope);
  hopper::publish_shared();
  __syncthreads();

  const Unit* const plane = shared.tiles[warpgroup];
  const auto gradient = operand<Major::kInner>(plane, B::Gradient::kPitch, B::Gradient::kRow);
  const auto projected =
      operand<Major::kInner>(plane, B::Projected::kPitch, B::Projected::kRow) + B::Gradient::kUnits;
  const auto filters = operand<Major::kOuter>(shared.filters, 8, L::kOut);
  float totals[2 * S::kOwn] = {};  // Of the gradient, and of the gradient times x.
  for (int tile = first; tile < p.tiling.count; tile += step) {
    const Corner corner = p.tiling[tile];
    const Window<L::kIn> input(p.input, corner, kStride);
    if (blockIdx.x == 0) {  // The registers have room for only a few of a tile's loads at a time.
      const Window<L::kOut> output(p.output, corner);
      for (const T* tensor : {p.next.grad, p.next.x, p.next.skip})
        output.prefetch(tensor, kPatch, B::kColumns);
      input.prefetch(p.x, kPatch * kStride, B::kColumns * kStride);
    }
    stage_gradient<L>(p, shared, warpgroup, corner);
    hopper::await_copies();
    hopper::publish_shared();
    hopper::sync_warpgroup(warpgroup);

#pragma unroll 1
    for (int left = 0; left < B::kColumns && input.holds(0, left * kStride); left += kPatch) {
      unrolled<kStride * kStride>([&](auto kind) {
        constexpr int kDown = kind / kStride, kRight = kind % kStride;
        // Calls body(pixel, a function that finds its words in a tensor) for those of the thread's two that
        // exist.
        const auto for_own = [&](int span, const auto& body) {
#pragma unroll
          for (int pixel = 0; pixel < 2; ++pixel) {
            const int row = S::row(pixel) * kStride + kDown, column = (left + S::column()) * kStride + kRight;
            if (!input.holds(row, column)) continue;
            body(pixel, [&](auto* tensor) -> auto& {
              return input.template at<Words>(tensor, row, column, slice + S::channel(span));
            });
          }
        };
        Words x[2][S::kSpans] = {};
#pragma unroll
        for (int span = 0; span < S::kSpans; ++span) {
          for_own(span, [&](int pixel, const auto& in) { x[pixel][span] = in(p.x); });
        }

        float sums[B::kSlice / 2];
        hopper::begin_products();
        unrolled<9 * kSteps>([&](auto i) {
          constexpr int kTap = i / kSteps, kStep = i % kSteps;
          constexpr int kRows = kDown + 1 - kTap / 3, kColumns = kRight + 1 - kTap % 3;
          constexpr int kFirstTap = (kDown + 1) % kStride * 3 + (kRight + 1) % kStride;
          if constexpr (kRows % kStride == 0 && kColumns % kStride == 0) {
            constexpr int kAt =
                B::Gradient::at(kRows / kStride + B::kBefore, kColumns / kStride + B::kBefore, 2 * kStep);
            hopper::multiply<T, i != kFirstTap * kSteps>(sums, gradient + (left + kAt),
                                                         filters + (kTap * B::kTapUnits + 16 * kStep));
          }
        });
        if constexpr (L::kProjects && kDown + kRight == 0) {
          unrolled<kSteps>([&](auto i) {
            hopper::multiply<T, true>(sums, projected + (left + B::Projected::at(0, 0, 2 * i)),
                                      filters + (9 * B::kTapUnits + 16 * i));
          });
        }
        hopper::commit_products();
        hopper::await_products(sums);

#pragma unroll
        for (int span = 0; span < S::kSpans; ++span) {
          const auto activation = shared.activation.template part<S::kNumbers>(S::channel(span));
          for_own(span, [&](int pixel, const auto& in) {
            in(p.grad_norm) = rounded<T, S::kWords>([&](int i) {
              const float value = number<T>(x[pixel][span], i), sum = sums[S::sum(pixel, span, i)];
              const float grad = activation.before_bend(i, value) > 0 ? sum : sum * p.slope;
              const int own = span * S::kNumbers + i;
              totals[own] += grad;
              totals[S::kOwn + own] = fmaf(grad, value, totals[S::kOwn + own]);
              return grad;
            });
          });
        }
      });
    }
  }

  if (threadIdx.x < B::kSlice) affine = Affine<float>::load(p.affine + slice + threadIdx.x, L::kIn);
  __syncthreads();
  S::add_over_warp(totals, shared.of_warp[threadIdx.x / 32]);
  __syncthreads();
  if (threadIdx.x < B::kSlice) {
    float plain = 0, weighted = 0;
#pragma unroll
    for (const auto& warp : shared.of_warp) plain += warp[0][threadIdx.x], weighted += warp[1][threadIdx.x];
    float* const sums = p.sums + blockIdx.y * 2 * L::kIn + slice + threadIdx.x;
    sums[0] = plain;
    sums[L::kIn] = fmaf(-affine.mean, plain, weighted) * affine.inverse_deviation;
  }
}

std::tuple<Tensor, Tensor, Tensor, Tensor> input_gradient(Tensor x, Tensor affine, double slope,
                                                          Tensor weight, Optional shortcut, int64_t stride,
                                                          Optional grad_projected, bool keep, int64_t place,
                                                          Tensor grad, Optional out, Optional skip,
                                                          Optional next_sums, Optional next_affine,
                                                          bool next_batch_statistics) {
  const Geometry g(x, size_of(weight, "weight", 0), stride, place);
  const bool unfinished = out && next_sums && next_affine;
  AATMATCH_CHECK(unfinished || !(out || skip || next_sums || next_affine || keep),
                 "out, next_sums and next_affine go together, and skip and keep need them");
  AATMATCH_CHECK(grad_projected.has_value() == g.projects(), "grad_projected goes with a change of shape");
  AATMATCH_CHECK(!skip || !g.projects(), "no skip connection starts after a change of shape");
  const Tensor grad_norm = norm_act::result(x, true), grad_out = g.new_output(x, keep);
  const Tensor totals = empty({unfinished ? 2 : 0, g.out}, ScalarType::Float, x);
  Tensor sums;
  dispatch_layer(x, g, [&]<class L>(L) {
    using T = L::T;
    using B = Backward<L>;
    B p{.next = {},
        .grad_projected = like_output<T>(grad_projected, "grad_projected", g, x),
        .x = packed<T>(x, "x", x.sizes(), x),
        .affine = norm_act::table<float>(affine, "affine", {4, g.in}, x),
        .filters = {weight, shortcut, g, x},
        .grad_norm = write<T>(grad_norm),
        .sums = nullptr,
        .input = g.input,
        .output = g.output,
        .tiling = decltype(B::tiling)(g),
        .slope = checked_slope(slope)};
    p.next.grad = like_output<T>(grad, "grad", g, x);
    if (unfinished) {
      p.next.x = like_output<T>(out, "out", g, x);
      p.next.skip = like_output<T>(skip, "skip", g, x);
      p.next.grad_x = keep ? write<T>(grad_out) : nullptr;
      p.next.affine = norm_act::table<float>(*next_affine, "next_affine", {4, g.out}, x);
      p.next.parts = norm_act::parts_of(*next_sums, "next_sums");
      p.next.sums = norm_act::table<float>(*next_sums, "next_sums", {p.next.parts, 2, g.out}, x);
      p.next.totals = write<float>(totals);
      p.next.share = next_batch_statistics ? 1.0 * g.out / grad.numel() : 0;
    }
    const Grid grid = sliced_grid(p, g.in, g, x);
    sums = empty({grid.blocks.y, 2, g.in}, ScalarType::Float, x);
    p.sums = write<float>(sums);
    hopper::launch(convolve_back<L>, x, grid, p);
  });
  return {grad_norm, sums, grad_out, totals};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CUDA, m) { m.impl("conv_input_gradient", TORCH_BOX(&input_gradient)); }

}  // namespace aatmatch::conv
