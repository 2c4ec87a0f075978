// A column of activations as 8-bit codes, in blocks of 32:
//
//   value = unit * multiplier * code       unit: one float for the column
//                                          multiplier: one 15-bit integer for each block
//
// A block's scale is thus as good as a float of its own, but the kernel applies it for free, in the
// instruction that widens its 16-bit sums. Nothing here depends on any other column.
#pragma once

#include <algorithm>

#include "kernels/vector.h"

namespace tenuto::TENUTO_ISA {

constexpr int kBlockValues = 32;

struct Activations {
  int8_t codes[kBlockValues];
  int32_t start[2];    // for each run: two 16-bit sums that cancel the weights' offset
  int32_t multiplier;  // in both halves
  float sum;           // multiplier * the sum of the codes, for weights with a minimum
};

inline int32_t pair(int low, int high) { return int32_t(uint16_t(low) | uint32_t(high) << 16); }

inline float largest_magnitude(const float* values, int64_t count) {
  Ints largest{};
  for (int64_t i = 0; i < count; i += kLanes)
    largest = max(largest, magnitude(load<Floats>(values + i)));
  return largest_magnitude(largest);
}

// Fills a block for weights of one format. `values * per_unit` must be within 127 * INT16_MAX.
template <class Rule>
TENUTO_INLINE inline void quantize_block(const float* values, float per_unit, Activations& block) {
  const float needed = largest_magnitude(values, kBlockValues) * per_unit * (1.0f / 127);
  const int multiplier = std::min(int(needed) + 1, INT16_MAX);
  const Floats factor = splat(per_unit / float(multiplier));

  Ints side;  // which of the two 16-bit sums a code's product goes to
  for (int lane = 0; lane < kLanes; lane++) side[lane] = lane % 4 / 2 * 16;

  int total = 0;
  for (int run = 0; run < kBlockValues / Rule::kRunValues; run++) {
    Ints sums{};
    for (int i = run * Rule::kRunValues; i < (run + 1) * Rule::kRunValues; i += kLanes) {
      const Ints codes = nearest(load<Floats>(values + i) * factor);
      store_bytes(block.codes + i, codes);
      sums += codes;
    }
    const int both = sum_of_lanes(Ints(Words(sums) << Words(side)));
    const int low = int16_t(both), high = (both - low) >> 16;
    block.start[run] = pair(-Rule::kOffset * low, -Rule::kOffset * high);
    total += low + high;
  }
  block.multiplier = pair(multiplier, multiplier);
  block.sum = float(multiplier * total);
}

// Writes a column's blocks `stride` apart, and returns its unit: NaN if a value is not finite.
template <class Rule>
float quantize(const float* column, int64_t depth, Activations* blocks, int64_t stride) {
  const float unit = largest_magnitude(column, depth) / (127.0f * INT16_MAX);
  const bool usable = unit > 1e-36f && unit < __builtin_inff();
  for (int64_t i = 0; i < depth; i += kBlockValues, blocks += stride) {
    if (usable)
      quantize_block<Rule>(column + i, 1 / unit, *blocks);
    else
      *blocks = {};
  }
  return usable ? unit : unit * 0;
}

}  // namespace tenuto::TENUTO_ISA
