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

// Calls use(load(i), i) for i = first, first + step and so on below `end`, with Count loads in flight.
template <int Count, class Load, class Use>
__device__ __forceinline__ void in_batches(int first, int end, int step, const Load& load, const Use& use) {
#pragma unroll 1
  for (; first < end; first += Count * step) {
    decltype(load(0)) loaded[Count];
#pragma unroll
    for (int k = 0; k < Count; ++k) loaded[k] = load(minimum(first + k * step, end - 1));
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      if (first + k * step < end) use(loaded[k], first + k * step);
    }
  }
}

// One image of a tensor with Channels channels, seen from a pixel that may lie outside it.
template <int Channels>
struct Window {
  Size size;
  int y, x;
  unsigned origin;

  __device__ Window(Size size, Corner corner, int stride = 1, int border = 0)
      : size(size),
        y(corner.y * stride - border),
        x(corner.x * stride - border),
        origin((corner.image * size.height + y) * size.width + x) {}

  __device__ bool holds(int row, int column) const {
    return (unsigned(y + row) < unsigned(size.height)) & (unsigned(x + column) < unsigned(size.width));
  }

  // The Packed numbers that start at this channel of a pixel. One 32-bit index serves every tensor.
  template <class Packed = Unit, class T>
  __device__ auto& at(T* tensor, int row, int column, unsigned channel) const {
    constexpr unsigned kNumbers = sizeof(Packed) / sizeof(T), kEach = Channels / kNumbers;
    using Target = std::conditional_t<std::is_const_v<T>, const Packed, Packed>;
    return reinterpret_cast<Target*>(
        tensor)[(origin + row * size.width + column) * kEach + channel / kNumbers];
  }

  template <class T>
  __device__ void prefetch(const T* tensor, int rows, int columns) const {
    const int row = threadIdx.x % kWarpgroup;
    if (!tensor || row >= rows || !holds(row, 0)) return;
    hopper::prefetch(&at(tensor, row, 0, 0), minimum(columns, size.width - x) * Channels * sizeof(T));
  }
};

// A tile with a border Before and After it, in shared memory as [row][eight channels][column]. With a stride
// of 2 the even columns come first.
template <int TileRows, int TileColumns, int Channels, int Before = 0, int After = 0, int Stride = 1>
struct Plane {
  static constexpr int kEdges = Before + After, kRows = TileRows + kEdges, kColumns = TileColumns + kEdges;
  static constexpr int kChunks = Channels / 8;
  // Eight threads write four chunks of two pixels at once, and with this pitch they meet different banks.
  static constexpr int kPitch = (kColumns + 1) / 4 * 4 + 2;
  static constexpr int kRow = kChunks * kPitch, kUnits = kRows * kRow;

  static AATMATCH_HD constexpr int at(unsigned row, unsigned column, unsigned chunk = 0) {
    return row * kRow + chunk * kPitch + column % Stride * (kPitch - kColumns / 2) + column / Stride;
  }

  // A thread keeps to one chunk, so that its channels' numbers stay in registers. It goes down one of the
  // tile's columns, and then takes its turns at the border's.
  static constexpr int kLanes = kChunks < 4 ? kChunks : 4, kWarps = kChunks / kLanes;
  static constexpr int kPerTurn = kWarpgroup / kChunks, kRowsPerTurn = kPerTurn / TileColumns;
  static constexpr int kTileTurns = ceil_div(kRows, kRowsPerTurn);
  static constexpr int kTurns = kTileTurns + ceil_div(kEdges * kRows, kPerTurn);

  unsigned chunk, pixel;

  __device__ Plane() {
    const unsigned thread = hopper::fresh_thread_index() % kWarpgroup;
    chunk = thread / 32 % kWarps * kLanes + thread % kLanes;
    pixel = thread / 32 / kWarps * (32 / kLanes) + thread % 32 / kLanes;
  }

  // Calls body(row, column, whether that is in the tile itself) if the thread has a pixel in this turn.
  template <class Body>
  __device__ __forceinline__ void in_turn(int turn, const Body& body) const {
    if (turn < kTileTurns) {
      const int row = turn * kRowsPerTurn + (kRowsPerTurn > 1 ? pixel / TileColumns : 0);
      if (row < kRows) body(row, Before + pixel % TileColumns, unsigned(row - Before) < TileRows);
    } else if constexpr (kEdges > 0) {
      const unsigned edge = (turn - kTileTurns) * kPerTurn + pixel;
      if (edge < kEdges * kRows) body(edge / kEdges, Before && edge % kEdges == 0 ? 0 : kColumns - 1, false);
    }
  }

  // Starts a plain copy.
  template <class T, int Stored>
  __device__ __forceinline__ void copy(Unit* plane, const T* tensor, Window<Stored> window) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      in_turn(turn, [&](int row, int column, bool) {
        hopper::copy_async(plane + at(row, column, chunk), &window.at(tensor, row, column, 8 * chunk),
                           window.holds(row, column));
      });
    }
  }

  // Writes made(units, row, column, whether in the tile), from a unit of each tensor, of which a third may be
  // null, and zeros outside the image. The loads run InFlight turns ahead, and meanwhile() runs while the
  // first are on their way.
  template <int InFlight, class T, int Tensors, int Stored, class Made, class Meanwhile>
  __device__ __forceinline__ void stage(Unit* plane, const T* const (&tensors)[Tensors],
                                        Window<Stored> window, const Made& made,
                                        const Meanwhile& meanwhile) const {
    Unit units[InFlight][Tensors] = {};
    const auto load = [&](int turn) {
      in_turn(turn, [&](int row, int column, bool) {
#pragma unroll
        for (int i = 0; i < Tensors; ++i) {
          if (!window.holds(row, column) || (i > 1 && !tensors[i])) continue;
          units[turn % InFlight][i] = window.at(tensors[i], row, column, 8 * chunk);
        }
      });
    };
#pragma unroll
    for (int turn = 0; turn < InFlight; ++turn) load(turn);
    meanwhile();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      in_turn(turn, [&](int row, int column, bool in_tile) {
        Unit& place = plane[at(row, column, chunk)];
        if (window.holds(row, column)) {
          place = made(units[turn % InFlight], row, column, in_tile);
        } else {
          place = {};
        }
      });
      if (turn + InFlight < kTurns) load(turn + InFlight);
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
