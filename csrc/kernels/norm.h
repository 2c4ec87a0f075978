// ggml's own adds up one square after another, which takes longer than a small product.
#pragma once

#include <cmath>

#include "kernels/vector.h"

namespace tenuto::TENUTO_ISA {

inline void rms_norm(const float* from, float* to, int64_t width, float epsilon) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes)
    for (int j = 0; j < 4; j++) {
      const Floats x = load<Floats>(from + i + j * kLanes);
      sums[j] = fma(x, x, sums[j]);
    }
  const Floats all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double total = 0;
  for (int lane = 0; lane < kLanes; lane++) total += all[lane];
  for (; i < width; i++) total += from[i] * from[i];

  const float scale = 1 / std::sqrt(float(total / double(width)) + epsilon);
  for (i = 0; i < width; i++) to[i] = from[i] * scale;
}

}  // namespace tenuto::TENUTO_ISA
