// Light work on one row, where ggml's own code takes one value after another.
#pragma once

#include <cmath>

#include "kernels/kernels.h"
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

inline Floats sigmoid(Floats x) {
  const Floats decay = exp_negative(-Floats(magnitude(x)));
  return (x < 0.0f ? decay : splat(1.0f)) / (1.0f + decay);
}

inline void apply_gate(const Gate& op, const float* gates, const float* values, float* to,
                       int64_t width) {
  const Floats limit = splat(op.limit);
  const auto at_most = [&](Floats x) { return x > limit ? limit : x; };  // keeps a NaN
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats gate = at_most(load<Floats>(gates + i));
    const Floats value =
        values ? -at_most(-at_most(load<Floats>(values + i))) + op.shift : splat(1.0f);
    store(to + i, gate * sigmoid(gate * fma(gate * op.cubic, gate, splat(op.linear))) * value);
  }
}

}  // namespace tenuto::TENUTO_ISA
