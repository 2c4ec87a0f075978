// Sums of round(weight * value) over a block of cells, as integers.
//
// Between 2^23 and 2^24, floats are the integers. While a sum stays there, a fused multiply-add
// rounds the exact product and adds it, all in one operation. Only a tie would be rounded by what
// the sum was before, and so by the order of the cells. But a weight whose last bit is set makes no
// tie below 2^22. Blocks with larger products take a slower way to the same integers.
#pragma once

#include "kernels/cache_blocks.h"

namespace tenuto::TENUTO_ISA {

// The middles of the ranges in which floats are 1 and 512 apart.
constexpr float kFine = 0x1.8p23f, kCoarse = 0x1.8p32f;

// For products of any size up to 2^30: first to the nearest 512, and then what is left.
inline void add_rounded_in_two(const float* weights, const float* block, int32_t* sums,
                               int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Words coarse_sum{}, fine_sum{};
    for (int cell = 0; cell < kLanes; cell++) {
      if (weights[cell] == 0) continue;  // a hidden cell may hold anything, even NaN
      const Floats weight = splat(weights[cell]), value = load<Floats>(block + (i + cell) * kLanes);
      const Floats coarse = fma(weight, value, splat(kCoarse));
      const Floats fine = fma(weight, value, (kCoarse + kFine) - coarse);
      coarse_sum += Words(coarse) - Words(splat(kCoarse));
      fine_sum += Words(fine) - Words(splat(kFine));
    }
    store(sums + i, load<Words>(sums + i) + coarse_sum * 512 + fine_sum);
  }
}

// A weight for each cell, none negative. No |value| in the block exceeds `peak`.
TENUTO_INLINE inline void add_rounded(Floats of_cells, const float* block, float peak,
                                      int32_t* sums, int64_t width, Lookahead& lookahead) {
  of_cells = of_cells > 0.0f ? Floats(Ints(of_cells) | 1) : Floats{};
  float odd_weights[kLanes];
  store(odd_weights, of_cells);
  asm("" : "+m"(odd_weights));  // broadcasts from memory are free; between lanes they are not
  const float most = float(sum_of_lanes(nearest(of_cells)) + kLanes) * peak;
  if (!(kFusesProducts && most < 0x1p22f - kLanes))
    return add_rounded_in_two(odd_weights, block, sums, width);

  Floats weights[kLanes];
  TENUTO_UNROLL
  for (int cell = 0; cell < kLanes; cell++) weights[cell] = splat(odd_weights[cell]);
  for (int64_t i = 0; i < width; i += kLanes, block += kLanes * kLanes) {
    lookahead.fetch_some();
    Floats halves[] = {splat(kFine), splat(kFine)};
    TENUTO_UNROLL
    for (int cell = 0; cell < kLanes; cell++)
      halves[cell % 2] = fma(weights[cell], load<Floats>(block + cell * kLanes), halves[cell % 2]);
    const Words both = Words(halves[0]) + Words(halves[1]) - 2 * Words(splat(kFine));
    store(sums + i, load<Words>(sums + i) + both);
  }
}

}  // namespace tenuto::TENUTO_ISA
