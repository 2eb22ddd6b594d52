// Batch norm and leaky ReLU on the CPU. The matrix is read as lines of several rows, against per-channel
// tables repeated to a line's length, so the inner loops are long and flat however few the channels are.
// Memory bounds it: each direction reads its inputs twice, and eval mode's forward reads them once.
#include <vector>

#include "common/parallel.h"
#include "norm_act/op.h"

namespace aatmatch::norm_act {
namespace {

constexpr int64_t kLine = 512;       // Elements: a few tables of this length stay in the L1 cache.
constexpr int64_t kPartLines = 256;  // Enough to outweigh pooling a part's sums.

struct Lines {
  int64_t elements, width, count;

  template <class Params>
  explicit Lines(const Params& p)
      : elements(p.rows * p.channels),
        width(std::max<int64_t>(kLine / p.channels, 1) * p.channels),
        count(ceil_div(elements, width)) {}

  // Only the last line may be short.
  int64_t length(int64_t line) const { return std::min(width, elements - line * width); }

  // Calls body(element, slot) for every element of some lines, where the slot is its place in its line.
  template <class Body>
  void each(int64_t begin, int64_t end, const Body body) const {
    for (int64_t line = begin; line < end; ++line) {
      const int64_t start = line * width, slots = length(line);
#pragma omp simd
      for (int64_t slot = 0; slot < slots; ++slot) body(start + slot, slot);
    }
  }

  // Calls body(part, first line, end line, scratch) on torch's threads, with three zeroed lines of scratch.
  template <class Real, class Body>
  void each_part(int64_t parts, const Tensor& like, const Body& body) const {
    const Tensor scratch = empty({parts, 3, width}, dtype_of<Real>(), like);
    Real* const all = write<Real>(scratch);
    parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        std::fill_n(all + part * 3 * width, 3 * width, Real(0));
        body(part, part * kPartLines, std::min(count, (part + 1) * kPartLines), all + part * 3 * width);
      }
    });
  }

  // A [fields, channels] table as [fields, width].
  template <class Real>
  Tensor repeated(const Real* table, int64_t fields, int64_t channels, const Tensor& like) const {
    const Tensor wide = empty({fields, width}, dtype_of<Real>(), like);
    Real* const to = write<Real>(wide);
    for (int64_t at = 0; at < fields * width; at += channels) {
      std::copy_n(table + at / width * channels, channels, to + at);
    }
    return wide;
  }
};

// Calls body with a flag as a constant, so that the loops inside it have no branch.
template <class Body>
void with_constant(bool flag, const Body& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// An element of the norm's input. With a residual, it is also stored.
template <bool Adds, class T>
Wide<T> input(const Forward<T>& p, int64_t i) {
  if constexpr (!Adds) return widen(p.x[i]);
  const T total = add(p.x[i], p.residual[i]);
  p.total[i] = total;
  return widen(total);
}

struct Cpu {
  template <class Params>
  static int64_t parts(const Tensor&, const Params& p) {
    return std::max<int64_t>(ceil_div(Lines(p).count, kPartLines), 1);
  }

  template <class T, class Real = Wide<T>>
  static void gather(const Tensor& on, const Forward<T>& p) {
    const Lines lines(p);
    with_constant(p.residual, [&](auto adds) {
      lines.each_part<Real>(p.parts, on, [&](int64_t part, int64_t begin, int64_t end, Real* pivot) {
        Real *const sum = pivot + lines.width, *const squares = sum + lines.width;
        lines.each(begin, begin + 1, [=](int64_t i, int64_t slot) { pivot[slot] = input<adds>(p, i); });
        lines.each(begin + 1, end, [=](int64_t i, int64_t slot) {
          const Real distance = input<adds>(p, i) - pivot[slot];
          sum[slot] += distance;
          squares[slot] += distance * distance;
        });
        for (int64_t channel = 0; channel < p.channels; ++channel) {
          Pool<double> pool{pivot[channel]};
          for (int64_t slot = channel; slot < lines.length(begin); slot += p.channels) {
            const double count = end - begin - (slot >= lines.length(end - 1));
            pool.add(Pool<double>{pivot[slot], count, sum[slot], squares[slot]}.moments());
          }
          pool.moments().store(p.moments + part * 3 * p.channels + channel, p.channels);
        }
      });
    });
  }

  template <class T, class Real = Wide<T>>
  static void apply(const Tensor& on, const Forward<T>& p) {
    for (int64_t channel = 0; channel < p.channels; ++channel) {
      Pool<double> pool{p.moments ? p.moments[p.channels + channel] : 0};
      for (int64_t part = 0; part < p.parts; ++part) {
        pool.add(Moments<double>::load(p.moments + part * 3 * p.channels + channel, p.channels));
      }
      settle(p, channel, pool.moments(), true);
    }
    const Lines lines(p);
    const Tensor table = lines.repeated(p.affine, 4, p.channels, on);
    const Real* const affine = read<Real>(table);
    with_constant(p.residual, [&](auto adds) {
      parallel_for(lines.count, grain_for(lines.width), [&](int64_t begin, int64_t end) {
        lines.each(begin, end, [=](int64_t i, int64_t slot) {
          const Real x = input<adds>(p, i);
          p.activated[i] = narrow<T>(Affine<Real>::load(affine + slot, lines.width).activated(x, p.slope));
        });
      });
    });
  }

  template <class T, class Real = Wide<T>>
  static void gather(const Tensor& on, const Backward<T>& p) {
    const Lines lines(p);
    const Tensor table = lines.repeated(p.affine, 4, p.channels, on);
    const Real* const affines = read<Real>(table);
    lines.each_part<Real>(p.parts, on, [&](int64_t part, int64_t begin, int64_t end, Real* plain) {
      Real* const weighted = plain + lines.width;
      lines.each(begin, end, [=](int64_t i, int64_t slot) {
        const auto affine = Affine<Real>::load(affines + slot, lines.width);
        const Real x = widen(p.x[i]), grad = widen(p.grad[i]) * affine.gate(x, p.slope);
        plain[slot] += grad;
        weighted[slot] += grad * (x - affine.mean);
      });
      Real* const sums = p.sums + part * 2 * p.channels;
      for (int64_t channel = 0; channel < p.channels; ++channel) {
        const Real inverse_deviation = p.affine[p.channels + channel];
        sums[channel] = strided_sum(plain, channel, lines.width, p.channels);
        sums[p.channels + channel] =
            strided_sum(weighted, channel, lines.width, p.channels) * inverse_deviation;
      }
    });
  }

  template <class T, class Real = Wide<T>>
  static void apply(const Tensor& on, const Backward<T>& p) {
    const int64_t fields = 2 * p.channels;
    for (int64_t i = 0; i < fields; ++i) p.totals[i] = strided_sum(p.sums, i, p.parts * fields, fields);
    std::vector<Real> narrow_table(p.affine, p.affine + 4 * p.channels);
    narrow_table.resize(6 * p.channels);
    for (int64_t channel = 0; channel < p.channels; ++channel) {
      const auto correction =
          Correction<Real>::of(Affine<Real>::load(p.affine + channel, p.channels), p.totals[channel],
                               p.totals[p.channels + channel], p.share);
      narrow_table[4 * p.channels + channel] = correction.offset;
      narrow_table[5 * p.channels + channel] = correction.tilt;
    }
    const Lines lines(p);
    const Tensor table = lines.repeated(narrow_table.data(), 6, p.channels, on);
    const Real *const affine = read<Real>(table), *const offset = affine + 4 * lines.width;
    with_constant(p.skip, [&](auto adds) {
      parallel_for(lines.count, grain_for(lines.width), [&](int64_t begin, int64_t end) {
        lines.each(begin, end, [=](int64_t i, int64_t slot) {
          const Real grad = Correction<Real>{offset[slot], offset[lines.width + slot]}.grad_x(
              Affine<Real>::load(affine + slot, lines.width), widen(p.x[i]), widen(p.grad[i]), p.slope);
          p.grad_x[i] = narrow<T>(adds ? grad + widen(p.skip[i]) : grad);
        });
      });
    });
  }

  template <class Real>
  static double strided_sum(const Real* values, int64_t begin, int64_t end, int64_t stride) {
    double sum = 0;
    for (int64_t i = begin; i < end; i += stride) sum += values[i];
    return sum;
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(aatmatch, m) {
  m.def(
      "norm_act(Tensor x, Tensor? residual, Tensor? moments, Tensor weight, Tensor bias, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches, "
      "float momentum, float eps, float slope, bool batch_statistics) -> (Tensor, Tensor, Tensor)");
  m.def("norm_moments(Tensor x) -> Tensor");
  m.def(
      "norm_act_backward(Tensor grad, Tensor x, Tensor? skip, Tensor? sums, Tensor affine, "
      "bool batch_statistics, float slope) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CPU, m) {
  m.impl("norm_act", TORCH_BOX(&forward<Cpu>));
  m.impl("norm_moments", TORCH_BOX(&moments<Cpu>));
  m.impl("norm_act_backward", TORCH_BOX(&backward<Cpu>));
}

}  // namespace aatmatch::norm_act
