// How a warpgroup's tensor cores find a matrix in shared memory, and where they leave a product.
#pragma once

#include "common/numeric.h"

namespace aatmatch::hopper {

constexpr int kWarpgroup = 128;
constexpr int kSharedBytes = 227 << 10;

// Eight 16-bit numbers. Shared memory is counted in these.
using Unit = Pack<uint32_t, 4>;

// What a unit's numbers run along: the dimension that is summed over, or the one that the product keeps.
enum class Major { kInner, kOuter };

// A matrix of 8 x 8 blocks, each of which is eight units in a row. Blocks lie `inner` units apart along the
// summed dimension and `outer` units apart along the other. It may start at any unit.
template <Major>
struct Operand {
  uint32_t start, inner, outer;

  AATMATCH_HD Operand operator+(int units) const { return {start + units, inner, outer}; }
  AATMATCH_HD uint64_t descriptor() const { return uint64_t{outer} << 32 | (start + (inner << 16)); }
};

// Where a thread's sum `i` lies in the product.
AATMATCH_HD constexpr int product_row(int thread, int i) {
  return thread % kWarpgroup / 32 * 16 + i / 2 % 2 * 8 + thread % 32 / 4;
}
AATMATCH_HD constexpr int product_column(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

}  // namespace aatmatch::hopper
