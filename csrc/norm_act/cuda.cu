// Batch norm and leaky ReLU on a GPU. There is one block per multiprocessor. A block takes a tile of up to 64
// channels, and a thread keeps to 16 bytes of it, so its per-channel numbers stay in registers. Memory bounds
// it.
//
// Each direction is two launches, and eval mode's forward is one. The first leaves one part of the statistics
// per block. Every block of the second pools the parts for itself, which needs no atomics and no launch in
// between. The first sweeps from the last row, where the kernel before it has just written, and the second
// from the first row, so that each starts on what the L2 cache still holds.
#include <bit>

#include "common/reduce.cuh"
#include "norm_act/op.h"

namespace aatmatch::norm_act {
namespace {

constexpr int kThreads = 512;
constexpr int kTile = 64;

// A thread's place. `lanes` threads, a power of two up to a warp, cover the tile's part of one row.
template <int N>
struct Place {
  int lanes, width, height;
  int64_t tile;     // The tile's first channel.
  int64_t channel;  // The thread's first channel.

  __device__ explicit Place(int lanes)
      : lanes(lanes),
        width(lanes * N),
        height(kThreads / lanes),
        tile(int64_t{blockIdx.x} * width),
        channel(tile + threadIdx.x % lanes * N) {}
};

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, class T>
__device__ __forceinline__ void store(T* to, Pack<T, N> pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

template <int N, class T>
__device__ __forceinline__ Pack<T, N> added(Pack<T, N> a, Pack<T, N> b) {
#pragma unroll
  for (int j = 0; j < N; ++j) a.at[j] = add(a.at[j], b.at[j]);
  return a;
}

// Calls body(element, packs) for each of the thread's rows, with a pack of each input that is not null.
template <bool Reversed, int N, class Params, class T, int Inputs, class Body>
__device__ __forceinline__ void sweep(const Params& p, Place<N> place, const T* const (&inputs)[Inputs],
                                      Body body) {
  constexpr int kInFlight = Inputs < 3 ? 4 : 3;  // Rows that a thread asks for before it uses one.
  if (place.channel >= p.channels) return;
  const int64_t stride = int64_t{gridDim.y} * place.height;
  const int64_t step = (Reversed ? -stride : stride) * p.channels;
  for (int64_t row = blockIdx.y * place.height + threadIdx.x / place.lanes; row < p.rows;
       row += kInFlight * stride) {
    const int64_t first = (Reversed ? p.rows - 1 - row : row) * p.channels + place.channel;
    Pack<T, N> packs[kInFlight][Inputs];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
      for (int input = 0; input < Inputs; ++input) {
        if (row + k * stride < p.rows && inputs[input]) {
          packs[k][input] = load<N>(inputs[input] + first + k * step);
        }
      }
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (row + k * stride < p.rows) body(first + k * step, packs[k]);
    }
  }
}

// Waits for the block, then gives thread t < width the sum of column t of a [rows, width] shared array.
template <class Real>
__device__ __forceinline__ Real column_sum(const Real* shared, int rows, int width) {
  __syncthreads();
  Real sum = 0;
  if (static_cast<int>(threadIdx.x) < width) {
    for (int row = 0; row < rows; ++row) sum += shared[row * width + threadIdx.x];
  }
  __syncthreads();  // The next call writes the array again.
  return sum;
}

// Gives thread t < width the block's sum for the tile's channel t, from each thread's N channels.
template <class Real, int N>
__device__ __forceinline__ Real sum_of_rows(const Real (&values)[N], Place<N> place) {
  __shared__ Real of_warp[kThreads / kWarp * kTile];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
#pragma unroll
  for (int j = 0; j < N; ++j) {
    Real value = values[j];
    for (int distance = kWarp / 2; distance >= place.lanes; distance /= 2) {
      value += __shfl_xor_sync(0xffffffff, value, distance);
    }
    if (lane < place.lanes) of_warp[warp * place.width + lane * N + j] = value;
  }
  return column_sum(of_warp, kThreads / kWarp, place.width);
}

// The same, where thread t holds a value for the tile's channel t % width.
template <class Real>
__device__ __forceinline__ Real sum_of_parts(Real value, int width) {
  __shared__ Real of_thread[kThreads];
  of_thread[threadIdx.x] = value;
  return column_sum(of_thread, kThreads / width, width);
}

template <class T, int N, class Real = Wide<T>>
__global__ void __launch_bounds__(kThreads, 1) gather_forward(const Forward<T> p, int lanes) {
  const Place<N> place(lanes);
  const int64_t first_row = int64_t{blockIdx.y} * place.height;
  // The pivot is the first row that the block reads.
  __shared__ Real pivot_of_channel[kTile];
  const int64_t at = (p.rows - 1 - first_row) * p.channels + minimum(place.channel, p.channels - N);
  const Pack<T, N> row = p.residual ? added(load<N>(p.x + at), load<N>(p.residual + at)) : load<N>(p.x + at);
  Real pivot[N], sum[N] = {}, squares[N] = {};
#pragma unroll
  for (int j = 0; j < N; ++j) {
    pivot[j] = widen(row.at[j]);
    if (static_cast<int>(threadIdx.x) < lanes) pivot_of_channel[threadIdx.x * N + j] = pivot[j];
  }

  sweep<true>(p, place, {p.x, p.residual}, [&](int64_t i, const auto& packs) {
    Pack<T, N> x = packs[0];
    if (p.residual) store(p.total + i, x = added(x, packs[1]));
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const Real distance = widen(x.at[j]) - pivot[j];
      sum[j] += distance;
      squares[j] += distance * distance;
    }
  });

  const int64_t stride = int64_t{gridDim.y} * place.height;
  const Real count =
      p.rows / stride * place.height + clamp<int64_t>(p.rows % stride - first_row, 0, place.height);
  const Real block_sum = sum_of_rows(sum, place), block_squares = sum_of_rows(squares, place);
  const int64_t channel = place.tile + threadIdx.x;
  if (static_cast<int>(threadIdx.x) < place.width && channel < p.channels) {
    const Pool<Real> pool{pivot_of_channel[threadIdx.x], count, block_sum, block_squares};
    pool.moments().store(p.moments + blockIdx.y * 3 * p.channels + channel, p.channels);
  }
}

template <class T, int N, class Real = Wide<T>>
__global__ void __launch_bounds__(kThreads, 1) apply_forward(const Forward<T> p, int lanes) {
  __shared__ Affine<Real> of_channel[kTile];
  const Place<N> place(lanes);
  const int64_t channel = place.tile + threadIdx.x % place.width;
  Pool<Real> pool{0};
  if (p.moments) {
    if (channel < p.channels) {
      pool.pivot = p.moments[p.channels + channel];
#pragma unroll 8
      for (int64_t part = threadIdx.x / place.width; part < p.parts; part += kThreads / place.width) {
        pool.add(Moments<Real>::load(p.moments + part * 3 * p.channels + channel, p.channels));
      }
    }
    pool.count = sum_of_parts(pool.count, place.width);
    pool.sum = sum_of_parts(pool.sum, place.width);
    pool.squares = sum_of_parts(pool.squares, place.width);
  }
  if (static_cast<int>(threadIdx.x) < place.width) {
    of_channel[threadIdx.x] =
        channel < p.channels ? settle(p, channel, pool.moments(), blockIdx.y == 0) : Affine<Real>{};
  }
  __syncthreads();
  Affine<Real> affine[N];
#pragma unroll
  for (int j = 0; j < N; ++j) affine[j] = of_channel[place.channel - place.tile + j];

  sweep<false>(p, place, {p.x, p.residual}, [&](int64_t i, const auto& packs) {
    Pack<T, N> x = packs[0];
    if (p.residual) store(p.total + i, x = added(x, packs[1]));
#pragma unroll
    for (int j = 0; j < N; ++j) x.at[j] = narrow<T>(affine[j].activated(widen(x.at[j]), p.slope));
    store(p.activated + i, x);
  });
}

template <class T, class Real = Wide<T>>
__device__ __forceinline__ Affine<Real> affine_of(const Backward<T>& p, int64_t channel) {
  return channel < p.channels ? Affine<Real>::load(p.affine + channel, p.channels) : Affine<Real>{};
}

template <class T, int N, class Real = Wide<T>>
__global__ void __launch_bounds__(kThreads, 1) gather_backward(const Backward<T> p, int lanes) {
  const Place<N> place(lanes);
  Affine<Real> affine[N];
  Real plain[N] = {}, weighted[N] = {};
#pragma unroll
  for (int j = 0; j < N; ++j) affine[j] = affine_of(p, place.channel + j);

  sweep<true>(p, place, {p.x, p.grad}, [&](int64_t, const auto& packs) {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const Real x = widen(packs[0].at[j]), grad = widen(packs[1].at[j]) * affine[j].gate(x, p.slope);
      plain[j] += grad;
      weighted[j] += grad * (x - affine[j].mean);
    }
  });

  const Real plain_sum = sum_of_rows(plain, place), weighted_sum = sum_of_rows(weighted, place);
  const int64_t channel = place.tile + threadIdx.x;
  if (static_cast<int>(threadIdx.x) < place.width && channel < p.channels) {
    Real* const sums = p.sums + blockIdx.y * 2 * p.channels + channel;
    sums[0] = plain_sum;
    sums[p.channels] = weighted_sum * affine_of(p, channel).inverse_deviation;
  }
}

template <class T, int N, class Real = Wide<T>>
__global__ void __launch_bounds__(kThreads, 1) apply_backward(const Backward<T> p, int lanes) {
  __shared__ Correction<Real> of_channel[kTile];
  const Place<N> place(lanes);
  const int64_t channel = place.tile + threadIdx.x % place.width;
  Real grad_bias = 0, grad_weight = 0;
  if (channel < p.channels) {
#pragma unroll 8
    for (int64_t part = threadIdx.x / place.width; part < p.parts; part += kThreads / place.width) {
      grad_bias += p.sums[part * 2 * p.channels + channel];
      grad_weight += p.sums[(part * 2 + 1) * p.channels + channel];
    }
  }
  grad_bias = sum_of_parts(grad_bias, place.width);
  grad_weight = sum_of_parts(grad_weight, place.width);
  if (static_cast<int>(threadIdx.x) < place.width) {
    of_channel[threadIdx.x] = Correction<Real>::of(affine_of(p, channel), grad_bias, grad_weight, p.share);
    if (blockIdx.y == 0 && channel < p.channels) {
      p.totals[channel] = grad_bias;
      p.totals[p.channels + channel] = grad_weight;
    }
  }
  __syncthreads();
  Affine<Real> affine[N];
  Correction<Real> correction[N];
#pragma unroll
  for (int j = 0; j < N; ++j) {
    affine[j] = affine_of(p, place.channel + j);
    correction[j] = of_channel[place.channel - place.tile + j];
  }

  sweep<false>(p, place, {p.x, p.grad, p.skip}, [&](int64_t i, const auto& packs) {
    Pack<T, N> grad_x;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const Real grad =
          correction[j].grad_x(affine[j], widen(packs[0].at[j]), widen(packs[1].at[j]), p.slope);
      grad_x.at[j] = narrow<T>(p.skip ? grad + widen(packs[2].at[j]) : grad);
    }
    store(p.grad_x + i, grad_x);
  });
}

template <class T>
constexpr int kPack = 16 / sizeof(T);

// How a launch covers the matrix. Threads move single numbers where the rows are not aligned to 16 bytes.
struct Cover {
  bool packed;
  int lanes;
  Grid grid;

  template <class T>
  Cover(const Tensor& on, const Forward<T>& p) : Cover(on, p, p.x, p.residual) {}
  template <class T>
  Cover(const Tensor& on, const Backward<T>& p) : Cover(on, p, p.x, p.grad, p.skip) {}

  template <class Params, class T, class... Others>
  Cover(const Tensor& on, const Params& p, const T* x, const Others*... others)
      : packed(p.channels % kPack<T> == 0 && aligned_for<Pack<T, kPack<T>>>(x, others...)) {
    const int pack = packed ? kPack<T> : 1;
    lanes = std::bit_ceil<uint64_t>(std::min<int64_t>({p.channels / pack, kTile / pack, kWarp}));
    const int64_t tiles = ceil_div(p.channels, lanes * pack);
    const int64_t parts = std::min(multiprocessors(on) / tiles, ceil_div(p.rows, kThreads / lanes));
    grid = {dim3(tiles, std::max<int64_t>(parts, 1)), dim3(kThreads)};
  }
};

struct Cuda {
  template <class Params>
  static int64_t parts(const Tensor& on, const Params& p) {
    return Cover(on, p).grid.blocks.y;
  }

  template <class T>
  static void gather(const Tensor& on, const Forward<T>& p) {
    run(gather_forward<T, kPack<T>>, gather_forward<T, 1>, on, p);
  }
  template <class T>
  static void apply(const Tensor& on, const Forward<T>& p) {
    run(apply_forward<T, kPack<T>>, apply_forward<T, 1>, on, p);
  }
  template <class T>
  static void gather(const Tensor& on, const Backward<T>& p) {
    run(gather_backward<T, kPack<T>>, gather_backward<T, 1>, on, p);
  }
  template <class T>
  static void apply(const Tensor& on, const Backward<T>& p) {
    run(apply_backward<T, kPack<T>>, apply_backward<T, 1>, on, p);
  }

  template <class Kernel, class Params>
  static void run(Kernel packed, Kernel single, const Tensor& on, const Params& p) {
    const Cover cover(on, p);
    launch(cover.packed ? packed : single, on, cover.grid, p, cover.lanes);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CUDA, m) {
  m.impl("norm_act", TORCH_BOX(&forward<Cuda>));
  m.impl("norm_moments", TORCH_BOX(&moments<Cuda>));
  m.impl("norm_act_backward", TORCH_BOX(&backward<Cuda>));
}

}  // namespace aatmatch::norm_act
