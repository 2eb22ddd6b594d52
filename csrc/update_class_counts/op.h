// Checks the arguments and hands them to a device's Kernel::run.
#pragma once

#include "update_class_counts/math.h"

namespace aatmatch::update_class_counts {

template <class Kernel>
void op(Tensor logits, Tensor index, Tensor table, Tensor counts, double tau) {
  logits = dense_logits(logits);
  AATMATCH_CHECK(logits.size(0) < 1 << 30, "logits must have fewer than 2^30 rows");
  AATMATCH_CHECK(table.dim() == 1, "table must have shape [images], not ", describe(table.sizes()));
  AATMATCH_CHECK(0 <= tau && tau <= 1, "tau must be from 0 to 1, not ", tau);
  dispatch_floats(logits, "logits", [&]<class T>(T) {
    const Params<T> p{.logits = Logits<T>(logits),
                      .index = Integers(index, "index", logits.size(0), logits),
                      .table = Integers(table, "table", table.size(0), logits),
                      .counts = Integers(counts, "counts", logits.size(1), logits),
                      .pool = table.size(0),
                      .tau = static_cast<Wide<T>>(tau)};
    AATMATCH_CHECK((p.table.stride != 0 || p.pool <= 1) && (p.counts.stride != 0 || p.logits.classes == 1),
                   "table and counts are written in place, so they must not be expanded views");
    Kernel::run(logits, p);
  });
}

}  // namespace aatmatch::update_class_counts
