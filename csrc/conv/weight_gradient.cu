// The gradients of the filters, as products that sum over pixels.
//
// A block keeps its sums in registers: three warpgroups take a column of taps each, and a fourth the
// projection. A plane's rows follow each other as its chunks do, so one product spans the three rows of taps.
// In each round every warpgroup stages one tile, while all of them multiply the tiles of the round before. A
// second launch adds the blocks' parts in a fixed order.
#include "conv/tiles.cuh"

namespace aatmatch::conv {
namespace {

template <class L>
struct Learning {
  using T = L::T;
  static constexpr int kOutputs = std::min(L::kOut, 64), kInputs = std::min(L::kIn, L::kProjects ? 32 : 64);
  static constexpr int kSlices = L::kOut / kOutputs * (L::kIn / kInputs);
  // A product has 64 rows, which with 32 outputs are those of two rows of pixels. Each makes a part of its
  // own.
  static constexpr int kStacked = 64 / kOutputs;
  static constexpr int kRows = kPatch / L::kStride, kColumns = kPatch * kStacked;
  using Gradient = Plane<kRows, kColumns, kOutputs>;
  using Input = Plane<kRows * L::kStride, kColumns * L::kStride, kInputs, 1, 2 - L::kStride, L::kStride>;
  static constexpr int kTileUnits = Input::kUnits + (1 + L::kProjects) * Gradient::kUnits;
  static constexpr int kWarpgroups = 3 + L::kProjects, kThreads = kWarpgroups * kWarpgroup;
  static constexpr int kNumbers = L::kOut * L::kTaps * L::kIn;

  struct Shared {
    Unit tiles[2][kWarpgroups][kTileUnits];
    Activation<kInputs> activation;
  };

  const T* x;
  const float* affine;
  const T* grad;
  const T* grad_projected;
  float* parts;  // [parts, kNumbers]: the square filters, and then the projection.
  Size input, output;
  Tiling<kRows, kColumns> tiling;
  float slope, bend;
};

template <class L, class W = Learning<L>>
__global__ void __launch_bounds__(W::kThreads, 1) correlate(const __grid_constant__ W p) {
  using T = L::T;
  using Input = W::Input;
  using Gradient = W::Gradient;
  auto& shared = *dynamic_shared<typename W::Shared>();
  const int warpgroup = own_warpgroup(), step = W::kWarpgroups * gridDim.y;
  const int first_input = blockIdx.x % (L::kIn / W::kInputs) * W::kInputs;
  const int first_output = blockIdx.x / (L::kIn / W::kInputs) * W::kOutputs;
  hopper::await_earlier_kernel();
  if (threadIdx.x < W::kInputs) {
    const auto affine = norm_act::Affine<float>::load(p.affine + first_input + threadIdx.x, L::kIn);
    shared.activation.set(threadIdx.x, affine, p.slope);
  }
  __syncthreads();

  const bool projects = warpgroup == 3;
  const int tap_column = projects ? 1 : warpgroup;
  float sums[(2 + W::kStacked) * W::kInputs / 2] = {};
  // Starts the products of one round.
  const auto multiply = [&](const Unit* tiles) {
    auto grad = operand<Major::kOuter>(tiles, W::kStacked * Gradient::kRow, Gradient::kPitch) +
                (Input::kUnits + projects * Gradient::kUnits);
    auto input = operand<Major::kOuter>(tiles, W::kStacked * L::kStride * Input::kRow, Input::kPitch) +
                 Input::at(0, tap_column);
    hopper::begin_products();
#pragma unroll
    for (int tile = 0; tile < W::kWarpgroups; ++tile) {
#pragma unroll
      for (int row = 0; row < W::kRows; row += 2 * W::kStacked) {
#pragma unroll
        for (int left = 0; left < W::kColumns; left += kPatch) {
          hopper::multiply<T, true>(sums, grad + Gradient::at(row, left),
                                    input + Input::at(row * L::kStride, left * L::kStride));
        }
      }
      grad = grad + W::kTileUnits, input = input + W::kTileUnits;
    }
    hopper::commit_products();
  };
  // Stages the warpgroup's tile of the round whose first tile is `first`. One past the last is all zeros.
  const auto stage = [&](Unit* plane, int first, const auto& meanwhile) {
    const int tile = first + warpgroup * gridDim.y;
    const Corner corner = tile < p.tiling.count ? p.tiling[tile] : Corner{0, p.input.height + 1, 0};
    const Window<L::kOut> output(p.output, corner);
    Gradient().copy(plane + Input::kUnits, p.grad + first_output, output);
    if constexpr (L::kProjects) {
      Gradient().copy(plane + Input::kUnits + Gradient::kUnits, p.grad_projected + first_output, output);
    }
    Activation<8> activation;
    Input().template stage<Input::kTurns>(
        plane, {p.x + first_input}, Window<L::kIn>(p.input, corner, L::kStride, 1),
        [&](const auto& x, auto...) { return activation.template of<T>(x[0], p.bend); },
        [&] {
          if (tile + step < p.tiling.count && blockIdx.x == 0) {
            const Corner next = p.tiling[tile + step];
            const Window<L::kIn> input(p.input, next, L::kStride);
            input.prefetch(p.x, W::kRows * L::kStride, W::kColumns * L::kStride);
            for (const T* grad : {p.grad, p.grad_projected}) {
              Window<L::kOut>(p.output, next).prefetch(grad, W::kRows, W::kColumns);
            }
          }
          meanwhile();
          activation = shared.activation.template part<8>(Input().chunk * 8);
        });
    hopper::await_copies();
    hopper::publish_shared();
  };

  stage(shared.tiles[0][warpgroup], blockIdx.y, [] {});
  __syncthreads();
  int first = blockIdx.y, side = 0;
  for (; first + step < p.tiling.count; first += step, side ^= 1) {
    stage(shared.tiles[side ^ 1][warpgroup], first + step, [&] { multiply(shared.tiles[side][0]); });
    hopper::await_products(sums);
    __syncthreads();
  }
  multiply(shared.tiles[side][0]);
  hopper::await_products(sums);

  const int stacked = hopper::product_row(threadIdx.x, 0) / W::kOutputs;
  float* const part = p.parts + (blockIdx.y * W::kStacked + stacked) * W::kNumbers;
#pragma unroll
  for (int i = 0; i < (2 + W::kStacked) * W::kInputs / 2; i += 2) {
    const int output = first_output + hopper::product_row(threadIdx.x, i) % W::kOutputs;
    const int column = hopper::product_column(threadIdx.x % 4, i), tap_row = 2 * i / W::kInputs - stacked;
    if (projects ? tap_row != 1 : tap_row < 0 || tap_row > 2) continue;
    const int filter = projects ? 9 * L::kOut + output : output * 9 + tap_row * 3 + tap_column;
    *reinterpret_cast<Pack<float, 2>*>(part + filter * L::kIn + first_input + column % W::kInputs) = {
        sums[i], sums[i + 1]};
  }
}

constexpr int kMostAdders = 32, kPartsEach = 9;

// A block adds up 128 numbers, and its warps share the parts.
template <class T>
__global__ void __launch_bounds__(kMostAdders * 32)
    add_parts(const Pack<float, 4>* parts, int count, Pack<uint32_t, 2>* square, int square_blocks,
              Pack<uint32_t, 2>* projection) {
  __shared__ Pack<float, 4> of_warp[kMostAdders][32];
  const int adders = blockDim.x / 32;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, block = blockIdx.x;
  hopper::await_earlier_kernel();
  Pack<float, 4> sum{};
  const auto add = [&](Pack<float, 4> part) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum.at[i] += part.at[i];
  };
  in_batches<kPartsEach>(
      warp, count, adders, [&](int part) { return parts[(part * gridDim.x + block) * 32 + lane]; },
      [&](Pack<float, 4> part, int) { add(part); });
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp > 0) return;
  for (int other = 1; other < adders; ++other) add(of_warp[other][lane]);
  auto* const to = block < square_blocks ? square + block * 32 : projection + (block - square_blocks) * 32;
  to[lane] = rounded<T, 2>([&](int i) { return sum.at[i]; });
}

std::tuple<Tensor, Tensor> weight_gradient(Tensor x, Tensor affine, double slope, int64_t stride, Tensor grad,
                                           Optional grad_projected, int64_t place) {
  const Geometry g(x, size_of(grad, "grad", 1), stride, place);
  AATMATCH_CHECK(grad_projected.has_value() == g.projects(), "grad_projected goes with a change of shape");
  const Tensor square = empty({g.out, g.in, 3, 3}, x.scalar_type(), x, MemoryFormat::ChannelsLast);
  const Tensor projection =
      empty({g.projects() ? g.out : 0, g.in, 1, 1}, x.scalar_type(), x, MemoryFormat::ChannelsLast);
  dispatch_layer(x, g, [&]<class L>(L) {
    using T = L::T;
    using W = Learning<L>;
    W p{.x = packed<T>(x, "x", x.sizes(), x),
        .affine = norm_act::table<float>(affine, "affine", {4, g.in}, x),
        .grad = like_output<T>(grad, "grad", g, x),
        .grad_projected = like_output<T>(grad_projected, "grad_projected", g, x),
        .parts = nullptr,
        .input = g.input,
        .output = g.output,
        .tiling = decltype(W::tiling)(g),
        .slope = checked_slope(slope),
        .bend = bend_of(slope)};
    const int rounds =
        ceil_div(p.tiling.count, W::kWarpgroups * std::max(multiprocessors(x) / W::kSlices, 1));
    const int blocks = ceil_div(p.tiling.count, W::kWarpgroups * rounds);
    const Tensor parts = empty({blocks * W::kStacked, W::kNumbers}, ScalarType::Float, x);
    p.parts = write<float>(parts);
    hopper::launch(correlate<L>, x,
                   {dim3(W::kSlices, blocks), dim3(W::kThreads), sizeof(typename W::Shared), g.early}, p);
    const int adders = std::min<int>(ceil_div(parts.size(0), kPartsEach), kMostAdders);
    using Rounded = Pack<uint32_t, 2>;
    aatmatch::launch(add_parts<T>, x, {dim3(W::kNumbers / 128), dim3(adders * 32), 0, true},
                     reinterpret_cast<const Pack<float, 4>*>(p.parts), blocks * W::kStacked,
                     reinterpret_cast<Rounded*>(write<T>(square)), 9 * L::kOut * L::kIn / 128,
                     reinterpret_cast<Rounded*>(write<T>(projection)));
  });
  return {square, projection};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CUDA, m) { m.impl("conv_weight_gradient", TORCH_BOX(&weight_gradient)); }

}  // namespace aatmatch::conv
