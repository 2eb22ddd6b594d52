// How images reach the tensor cores. A warpgroup takes a tile of one image at a time, and stages it in shared
// memory with its border, applying the norm on the way. Eight pixels in a row are a block of a matrix
// wherever they start, so each tap of the filter reads the same copy at another offset, and a pixel is loaded
// and normalised once. One product covers a patch of 8 x 8 pixels.
#pragma once

#include "common/hopper.cuh"
#include "conv/layer.h"

namespace aatmatch::conv {

using hopper::kWarpgroup;
using hopper::Major;
using hopper::Operand;
using hopper::Unit;

constexpr int kPatch = 8;

// The shuffle tells the compiler that a warp's threads agree.
__device__ __forceinline__ int own_warpgroup() { return __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0); }

// As many warpgroups as have room for a tile each, up to the four that have enough registers.
constexpr int warpgroups_that_fit(int common_units, int units_each) {
  return std::min<int>(4, (hopper::kSharedBytes / sizeof(Unit) - common_units) / units_each);
}

template <Major Along>
__device__ __forceinline__ Operand<Along> operand(const Unit* start, uint32_t inner, uint32_t outer) {
  return {hopper::shared_address(start) / 16, inner, outer};
}

// Calls body(Index<0>{}) and so on, for loops whose index must be a constant.
template <int I>
using Index = std::integral_constant<int, I>;

template <int Count, int I = 0, class Body>
__device__ __forceinline__ void unrolled(const Body& body) {
  if constexpr (I < Count) {
    body(Index<I>{});
    unrolled<Count, I + 1>(body);
  }
}

// A tile's image, and its first pixel in the layer's output.
struct Corner {
  int image, y, x;
};

template <int Rows, int Columns>
struct Tiling {
  int across, down, count;
  bool reversed;

  explicit Tiling(const Geometry& g)
      : across(ceil_div(g.output.width, Columns)),
        down(ceil_div(g.output.height, Rows)),
        count(g.images * across * down),
        reversed(g.reversed) {}

  __device__ Corner operator[](int tile) const {
    const unsigned i = reversed ? count - 1 - tile : tile, row = i / across;
    return {int(row / down), int(row % down * Rows), int(i % across * Columns)};
  }
};

// One image of a tensor with Channels channels, seen from a pixel that may lie outside it.
template <int Channels>
struct Window {
  int64_t start;
  Size size;
  int y, x;

  __device__ Window(Size size, Corner corner, int stride = 1, int border = 0)
      : start(int64_t{corner.image} * (size.height * size.width * Channels)),
        size(size),
        y(corner.y * stride - border),
        x(corner.x * stride - border) {}

  __device__ bool holds(int row, int column) const {
    return unsigned(y + row) < unsigned(size.height) && unsigned(x + column) < unsigned(size.width);
  }
  __device__ int at(int row, int column) const { return ((y + row) * size.width + x + column) * Channels; }

  template <class T>
  __device__ void prefetch(const T* tensor, int rows, int columns) const {
    const int row = threadIdx.x % kWarpgroup;
    if (!tensor || row >= rows || !holds(row, 0)) return;
    hopper::prefetch(tensor + start + at(row, 0), minimum(columns, size.width - x) * Channels * sizeof(T));
  }
};

// Pixels in shared memory, as [row][eight channels][column]. With a stride of 2 the even columns come first.
template <int Rows, int Columns, int Channels, int Stride = 1>
struct Plane {
  static constexpr int kChunks = Channels / 8;
  // Eight threads write four chunks of two pixels at once, and with this pitch they meet different banks.
  static constexpr int kPitch = (Columns + 1) / 4 * 4 + 2;
  static constexpr int kRow = kChunks * kPitch, kUnits = Rows * kRow;

  static AATMATCH_HD constexpr int at(int row, int column, int chunk = 0) {
    return row * kRow + chunk * kPitch + column % Stride * ((Columns + 1) / 2) + column / Stride;
  }

  // A thread keeps to one chunk, so that its channels' numbers stay in registers.
  static constexpr int kLanes = kChunks < 4 ? kChunks : 4, kWarps = kChunks / kLanes;
  static constexpr int kPerTurn = kWarpgroup / kChunks, kTurns = ceil_div(Rows * Columns, kPerTurn);

  static __device__ int own_chunk() { return threadIdx.x / 32 % kWarps * kLanes + threadIdx.x % kLanes; }

  // Calls body(row, column) for the thread's pixel in this turn, if it has one.
  template <class Body>
  static __device__ __forceinline__ void own_pixel(int turn, const Body& body) {
    const unsigned thread = threadIdx.x % kWarpgroup;
    const unsigned pixel = turn * kPerTurn + thread / 32 / kWarps * (32 / kLanes) + thread % 32 / kLanes;
    if (pixel < Rows * Columns) body(int(pixel / Columns), int(pixel % Columns));
  }

  // Starts a plain copy.
  template <class T, int Stored>
  static __device__ __forceinline__ void copy(Unit* plane, const T* tensor, Window<Stored> window) {
    const T* const image = tensor + window.start + own_chunk() * 8;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      own_pixel(turn, [&](int row, int column) {
        const bool inside = window.holds(row, column);
        hopper::copy_async(plane + at(row, column, own_chunk()),
                           image + (inside ? window.at(row, column) : 0), inside);
      });
    }
  }

  // Writes made(units, row, column), from a unit of each tensor that is not null, and zeros outside the
  // image. InFlight turns are loaded before one is used, and meanwhile() runs while the first ones are on
  // their way.
  template <int InFlight, class T, int Tensors, int Stored, class Made, class Meanwhile>
  static __device__ __forceinline__ void stage(Unit* plane, const T* const (&tensors)[Tensors],
                                               Window<Stored> window, const Made& made,
                                               const Meanwhile& meanwhile) {
    constexpr int kRounds = ceil_div(kTurns, InFlight), kEach = ceil_div(kTurns, kRounds);
    const int64_t start = window.start + own_chunk() * 8;
#pragma unroll 1
    for (int first = 0; first < kTurns; first += kEach) {
      Unit units[kEach][Tensors];
#pragma unroll
      for (int turn = 0; turn < kEach; ++turn) {
#pragma unroll
        for (int i = 0; i < Tensors; ++i) units[turn][i] = {};
        own_pixel(first + turn, [&](int row, int column) {
#pragma unroll
          for (int i = 0; i < Tensors; ++i) {
            if (!window.holds(row, column) || (i > 0 && !tensors[i])) continue;
            units[turn][i] = *reinterpret_cast<const Unit*>(tensors[i] + start + window.at(row, column));
          }
        });
      }
      if (first == 0) meanwhile();
#pragma unroll
      for (int turn = 0; turn < kEach; ++turn) {
        own_pixel(first + turn, [&](int row, int column) {
          plane[at(row, column, own_chunk())] =
              window.holds(row, column) ? made(units[turn], row, column) : Unit{};
        });
      }
    }
  }
};

// Words of two numbers each, from value(0), value(1) and so on.
template <class T, int Words, class Value>
__device__ __forceinline__ Pack<uint32_t, Words> rounded(const Value& value) {
  Pack<uint32_t, Words> words;
#pragma unroll
  for (int i = 0; i < Words; ++i) {
    const float first = value(2 * i), second = value(2 * i + 1);
    words.at[i] = narrow_pair<T>(first, second);
  }
  return words;
}

template <class T, int Words>
__device__ __forceinline__ float number(const Pack<uint32_t, Words>& words, int i) {
  return widen_half<T>(words.at[i / 2], i % 2);
}

// The norm and the leaky ReLU of each channel in two multiply-adds: z = x * scale + shift, and z + bend *
// |z|.
template <int Channels>
struct alignas(16) Activation {
  float scale[Channels], shift[Channels];

  __device__ void set(int channel, norm_act::Affine<float> affine, float slope) {
    scale[channel] = affine.scale * ((1 + slope) / 2);
    shift[channel] = fmaf(-affine.mean, affine.scale, affine.bias) * ((1 + slope) / 2);
  }

  template <int Count>
  __device__ Activation<Count> part(int first) const {
    Activation<Count> own;
    using Floats = Pack<float, 4>;
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const Floats scales = reinterpret_cast<const Floats&>(scale[first + i]);
      const Floats shifts = reinterpret_cast<const Floats&>(shift[first + i]);
#pragma unroll
      for (int j = 0; j < 4; ++j) own.scale[i + j] = scales.at[j], own.shift[i + j] = shifts.at[j];
    }
    return own;
  }

  __device__ float before_bend(int channel, float x) const { return fmaf(x, scale[channel], shift[channel]); }

  template <class T>
  __device__ Unit of(const Unit& x, float bend) const {
    return rounded<T, 4>([&](int i) {
      const float z = before_bend(i, number<T>(x, i));
      return fmaf(fabsf(z), bend, z);
    });
  }
};

inline float bend_of(float slope) { return (1 - slope) / (1 + slope); }

}  // namespace aatmatch::conv
