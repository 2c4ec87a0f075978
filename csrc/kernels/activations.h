// A column of activations as 8-bit codes:
//
//   value = unit * multiplier * code       unit: one float for the column
//                                          multiplier: one integer for a few values
//
// The multiplier is as good as a float scale, and an instruction that widens sums applies it for
// free. Nothing here depends on any other column.
#pragma once

#include <algorithm>

#include "kernels/vector.h"

namespace tenuto::TENUTO_ISA {

constexpr int kBlockValues = 32;
constexpr int kBlockVectors = kBlockValues / kLanes;

inline float largest_magnitude(const float* values, int64_t count) {
  Ints largest{};
  for (int64_t i = 0; i < count; i += kLanes)
    largest = max(largest, magnitude(load<Floats>(values + i)));
  return largest_magnitude(largest);
}

// Calls encode(values, 1 / unit, block) for each block, with a unit that brings all values within
// `range` units. Returns the unit: NaN if a value is not finite.
template <class Activations, class Encode>
TENUTO_INLINE inline float quantize(const float* column, int64_t depth, float range,
                                    Activations* blocks, Encode encode) {
  const float unit = largest_magnitude(column, depth) / range;
  if (!(unit > 1e-36f && unit < __builtin_inff())) {
    std::fill_n(blocks, depth / kBlockValues, Activations{});
    return unit * 0;
  }
  for (int64_t i = 0; i < depth; i += kBlockValues) encode(column + i, 1 / unit, *blocks++);
  return unit;
}

// A block with one multiplier, whose codes reach 127 unless `at_least` units call for a larger one.
struct EvenCodes {
  static constexpr float kRange = 127.0f * INT16_MAX;

  int multiplier;
  Ints codes[kBlockVectors];

  TENUTO_INLINE EvenCodes(const float* values, float per_unit, int8_t* bytes, float at_least = 0) {
    const float needed = largest_magnitude(values, kBlockValues) * per_unit * (1.0f / 127);
    multiplier = std::min(int(std::max(needed, at_least)) + 1, INT16_MAX);
    const Floats factor = splat(per_unit / float(multiplier));
    for (int i = 0; i < kBlockVectors; i++) {
      codes[i] = nearest(load<Floats>(values + i * kLanes) * factor);
      store_bytes(bytes + i * kLanes, codes[i]);
    }
  }

  // The vectors of one run, added up.
  Ints of_run(int run, int run_values) const {
    Ints sums{};
    for (int i = 0; i < run_values / kLanes; i++) sums += codes[run * run_values / kLanes + i];
    return sums;
  }
};

}  // namespace tenuto::TENUTO_ISA
