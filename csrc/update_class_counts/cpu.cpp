// The class counts on the CPU. Threads split the rows to predict them, which the exponentials bound. One
// thread then writes the table in the rows' order. Everything is checked first, so an error changes nothing.
#include "common/parallel.h"
#include "update_class_counts/op.h"

namespace aatmatch::update_class_counts {
namespace {

struct Cpu {
  template <class T>
  static void run(const Tensor&, const Params<T>& p) {
    const int64_t rows = p.logits.rows;
    check_range(p.index, "index", rows, p.pool);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t image = p.index[row];
      AATMATCH_CHECK(is_entry(p.table[image], p.logits.classes), "table[", image, "] is ", p.table[image],
                     ", which is out of range [-1, ", p.logits.classes, ")");
    }
    std::vector<int> predicted(rows);
    parallel_for(rows, grain_for(p.logits.classes), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) predicted[row] = predict(VectorTeam{p.logits.data}, p, row);
    });
    for (int64_t row = 0; row < rows; ++row) {
      int64_t& entry = p.table[p.index[row]];
      if (entry != kUnsure) --p.counts[entry];
      entry = predicted[row];
      if (entry != kUnsure) ++p.counts[entry];
    }
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(aatmatch, m) {
  m.def(
      "update_class_counts(Tensor logits, Tensor index, Tensor(a!) table, Tensor(b!) counts, float tau) -> "
      "()");
}

STABLE_TORCH_LIBRARY_IMPL(aatmatch, CPU, m) { m.impl("update_class_counts", TORCH_BOX(&op<Cpu>)); }

}  // namespace aatmatch::update_class_counts
