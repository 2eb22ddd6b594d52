// out = conv(leaky_relu(norm(x))) + residual, and the statistics of `out` for the next norm.
//
// There is one block per multiprocessor. It keeps the filters of up to 64 outputs in shared memory, and its
// warpgroups go through their tiles each at its own pace, so that one multiplies while another loads.
#include "conv/channels.cuh"

namespace aatmatch::conv {
namespace {

using norm_act::Moments;
using norm_act::Pool;

template <class L>
struct Forward {
  using T = L::T;
  static constexpr int kSlice = std::min(L::kOut, 64);
  static constexpr int kColumns = L::kStride == 2 ? kPatch : std::min(32, 1024 / L::kIn);
  using Input = Plane<kPatch * L::kStride, kColumns * L::kStride, L::kIn, 1, 2 - L::kStride, L::kStride>;
  static constexpr int kTapUnits = Input::kChunks * kSlice;
  static constexpr int kCommonUnits = L::kTaps * kTapUnits + sizeof(Activation<L::kIn>) / sizeof(Unit);
  static constexpr int kWarpgroups = warpgroups_that_fit(kCommonUnits, Input::kUnits);
  static constexpr int kThreads = kWarpgroups * kWarpgroup;

  struct Shared {
    Unit filters[L::kTaps * kTapUnits];  // [tap][eight inputs][column of the product]
    union {
      Unit tiles[kWarpgroups][Input::kUnits];
      float of_warp[kThreads / 32][4][kSlice];  // The fields of a Pool.
    };
    Activation<L::kIn> activation;
  };

  norm_act::Forward<T> norm;
  Filters<T> filters;
  const T* residual;
  T* out;
  T* projected;
  float* moments;  // [parts, 3, channels], or null.
  Size input, output;
  Tiling<kPatch, kColumns> tiling;
  float bend;
};

template <class L, int Taps, class F = Forward<L>>
__device__ __forceinline__ void copy_filters(Unit* to, const typename L::T* from) {
  constexpr int kUnitsEach = Taps * F::Input::kChunks;
  for (unsigned i = threadIdx.x; i < F::kSlice * kUnitsEach; i += F::kThreads) {
    const int column = i / 8 / kUnitsEach * 8 + i % 8, unit = i / 8 % kUnitsEach;
    const int output = blockIdx.x * F::kSlice + Share<F::kSlice>::channel_of_column(column);
    hopper::copy_async(to + unit * F::kSlice + column, from + (output * kUnitsEach + unit) * 8, true);
  }
}

// Every block pools the parts of the statistics for itself, which saves a launch.
template <class L, class F = Forward<L>>
__device__ __forceinline__ void settle_norm(const norm_act::Forward<typename L::T>& norm,
                                            typename F::Shared& shared) {
  const int channel = threadIdx.x % L::kIn;
  Pool<float> pool{0};
  if (norm.moments) {
    pool.pivot = norm.moments[L::kIn + channel];
    in_batches<17>(
        threadIdx.x / L::kIn, norm.parts, F::kThreads / L::kIn,
        [&](int part) { return Moments<float>::load(norm.moments + (part * 3 * L::kIn + channel), L::kIn); },
        [&](Moments<float> part, int) { pool.add(part); });
    float sums[] = {pool.count, pool.sum, pool.squares};
    add_over_block<F::kThreads, L::kIn>(sums, shared.tiles[0]);
    pool = {pool.pivot, sums[0], sums[1], sums[2]};
  }
  if (threadIdx.x < L::kIn) {
    const bool records = blockIdx.x == 0 && blockIdx.y == 0;
    shared.activation.set(channel, norm_act::settle(norm, channel, pool.moments(), records), norm.slope);
  }
}

// A thread's sums of its outputs' distances from the first pixel that its warp stored.
template <class T, int Channels>
struct Statistics {
  using S = Share<Channels>;
  typename S::Words pivots[S::kSpans] = {};
  float sums[2 * S::kOwn] = {};
  int count = 0;

  __device__ void choose_pivot(int span, typename S::Words value) {
#pragma unroll
    for (int i = 0; i < S::kWords; ++i) pivots[span].at[i] = __shfl_sync(~0u, value.at[i], threadIdx.x % 4);
  }

  __device__ void add(int span, typename S::Words value) {
#pragma unroll
    for (int i = 0; i < S::kNumbers; ++i) {
      const float distance = number<T>(value, i) - number<T>(pivots[span], i);
      const int own = span * S::kNumbers + i;
      sums[own] += distance;
      sums[S::kOwn + own] = fmaf(distance, distance, sums[S::kOwn + own]);
    }
  }

  template <int Warps>
  __device__ void store(float (&of_warp)[Warps][4][Channels], float* moments, int channels) {
    auto& own = of_warp[threadIdx.x / 32];
    for (int distance = 4; distance < 32; distance *= 2) count += __shfl_xor_sync(~0u, count, distance);
    __syncthreads();
    S::add_over_warp(sums, own + 2);
    if (threadIdx.x % 32 < 4) {
#pragma unroll
      for (int i = 0; i < S::kOwn; ++i) {
        const int channel = S::channel(i / S::kNumbers) + i % S::kNumbers;
        own[0][channel] = number<T>(pivots[i / S::kNumbers], i % S::kNumbers);
        own[1][channel] = count;
      }
    }
    __syncthreads();
    if (const int channel = threadIdx.x; channel < Channels) {
      Pool<float> block{of_warp[0][0][channel]};
#pragma unroll
      for (const auto& warp : of_warp) {
        block.add(Pool<float>{warp[0][channel], warp[1][channel], warp[2][channel], warp[3][channel]});
      }
      block.moments().store(moments + channel, channels);
    }
  }
};

template <class L, class F = Forward<L>>
__global__ void __launch_bounds__(F::kThreads, 1) convolve(const __grid_constant__ F p) {
  using T = L::T;
  using Input = F::Input;
  using S = Share<F::kSlice>;
  using Words = S::Words;
  auto& shared = *dynamic_shared<typename F::Shared>();
  const int warpgroup = own_warpgroup(), slice = blockIdx.x * F::kSlice;
  const int first = warpgroup * gridDim.y + blockIdx.y, step = F::kWarpgroups * gridDim.y;

  copy_filters<L, 9>(shared.filters, p.filters.square);
  if constexpr (L::kProjects) copy_filters<L, 1>(shared.filters + 9 * F::kTapUnits, p.filters.projection);
  hopper::await_earlier_kernel();
  settle_norm<L>(p.norm, shared);
  hopper::await_copies();
  hopper::publish_shared();
  __syncthreads();

  Unit* const plane = shared.tiles[warpgroup];
  const auto pixels = operand<Major::kInner>(plane, Input::kPitch, L::kStride * Input::kRow);
  const auto filters = operand<Major::kInner>(shared.filters, F::kSlice, 8);
  Statistics<T, F::kSlice> statistics;
  for (int tile = first; tile < p.tiling.count; tile += step) {
    const Corner corner = p.tiling[tile];
    const Window<L::kOut> output(p.output, corner);

    if (blockIdx.x == 0) output.prefetch(p.residual, kPatch, F::kColumns);
    const Input own;
    const auto activation = shared.activation.template part<8>(own.chunk * 8);
    own.template stage<(Input::kTurns < 10 ? Input::kTurns : 10)>(
        plane, {p.norm.x}, Window<L::kIn>(p.input, corner, L::kStride, 1),
        [&](const auto& x, auto...) { return activation.template of<T>(x[0], p.bend); },
        [&] { hopper::sync_warpgroup(warpgroup); });
    hopper::publish_shared();
    hopper::sync_warpgroup(warpgroup);

#pragma unroll 1
    for (int left = 0; left < F::kColumns && output.holds(0, left); left += kPatch) {
      // Calls body(pixel, span, whether the pixel exists, a function that finds its words in a tensor).
      const auto for_own = [&](const auto& body) {
#pragma unroll
        for (int pixel = 0; pixel < 2; ++pixel) {
          const int row = S::row(pixel), column = left + S::column();
#pragma unroll
          for (int span = 0; span < S::kSpans; ++span) {
            body(pixel, span, output.holds(row, column), [&](auto* tensor) -> auto& {
              return output.template at<Words>(tensor, row, column, slice + S::channel(span));
            });
          }
        }
      };
      float sums[F::kSlice / 2];
      const auto multiply = [&](auto first_tap, auto taps) {
        hopper::begin_products();
        unrolled<taps * Input::kChunks / 2>([&](auto i) {
          constexpr int kTap = decltype(first_tap)::value + i / (Input::kChunks / 2);
          constexpr int kChunk = i % (Input::kChunks / 2) * 2, kPlace = kTap < 9 ? kTap : 4;
          hopper::multiply<T, (i > 0)>(sums, pixels + (left + Input::at(kPlace / 3, kPlace % 3, kChunk)),
                                       filters + (kTap * F::kTapUnits + kChunk * F::kSlice));
        });
        hopper::commit_products();
        hopper::await_products(sums);
      };

      Words residual[2][S::kSpans] = {};
      if (!L::kProjects && p.residual) {
        for_own([&](int pixel, int span, bool exists, const auto& in) {
          if (exists) residual[pixel][span] = in(p.residual);
        });
      }
      multiply(Index<0>{}, Index<9>{});
      const bool fresh = __shfl_sync(~0u, statistics.count, 0) == 0;
      for_own([&](int pixel, int span, bool exists, const auto& in) {
        const Words value = rounded<T, S::kWords>([&](int i) {
          const float sum = sums[S::sum(pixel, span, i)];
          return L::kProjects ? sum : sum + number<T>(residual[pixel][span], i);
        });
        if (pixel == 0 && fresh) statistics.choose_pivot(span, value);
        if (!exists) return;
        in(p.out) = value;
        if (p.moments) statistics.add(span, value);
        statistics.count += span == 0;
      });
      if constexpr (L::kProjects) {
        multiply(Index<9>{}, Index<1>{});
        for_own([&](int pixel, int span, bool exists, const auto& in) {
          if (!exists) return;
          in(p.projected) = rounded<T, S::kWords>([&](int i) { return sums[S::sum(pixel, span, i)]; });
        });
      }
    }
  }
  if (p.moments) statistics.store(shared.of_warp, p.moments + blockIdx.y * 3 * L::kOut + slice, L::kOut);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> forward(Tensor x, Optional moments, Tensor norm_weight,
                                                   Tensor norm_bias, Optional running_mean,
                                                   Optional running_var, Optional batches, double momentum,
                                                   double eps, double slope, Tensor weight, Optional shortcut,
                                                   int64_t stride, Optional residual, bool gather,
                                                   int64_t place) {
  const Geometry g(x, size_of(weight, "weight", 0), stride, place);
  AATMATCH_CHECK(!residual || !g.projects(), "a layer that changes the shape takes no residual");
  const Tensor out = g.new_output(x), projected = g.new_output(x, g.projects());
  const Tensor affine = empty({4, g.in}, ScalarType::Float, x);
  Tensor gathered;
  dispatch_layer(x, g, [&]<class L>(L) {
    using T = L::T;
    using F = Forward<L>;
    F p{.norm = norm_act::layer<T>(x, norm_weight, norm_bias, running_mean, running_var, batches,
                                   moments.has_value(), momentum, eps, checked_slope(slope), affine),
        .filters = {weight, shortcut, g, x},
        .residual = like_output<T>(residual, "residual", g, x),
        .out = write<T>(out),
        .projected = write<T>(projected),
        .moments = nullptr,
        .input = g.input,
        .output = g.output,
        .tiling = decltype(F::tiling)(g),
        .bend = bend_of(slope)};
    p.norm.x = packed<T>(x, "x", x.sizes(), x);
    if (moments) norm_act::give_moments(p.norm, *moments, x);
    const Grid grid = sliced_grid(p, g.out, g, x);
    gathered = empty({gather ? grid.blocks.y : 0, 3, g.out}, ScalarType::Float, x);
    if (gather) p.moments = write<float>(gathered);
    hopper::launch(convolve<L>, x, grid, p);
  });
  return {out, projected, gathered, affine};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CUDA, m) { m.impl("conv_forward", TORCH_BOX(&forward)); }

}  // namespace aatmatch::conv
