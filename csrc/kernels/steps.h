// A step: the weights that are unpacked into registers together, 8 vectors for each panel.
#pragma once

#include "kernels/formats.h"

namespace tenuto::TENUTO_ISA {

#define TENUTO_EACH_PANEL(p) TENUTO_UNROLL for (int p = 0; p < panels; p++)
#define TENUTO_EACH_COLUMN(c) TENUTO_UNROLL for (int c = 0; c < columns; c++)

template <class Run>
struct Step {
  static constexpr int kValues = 32, kRuns = kValues / Run::kValues;

  // Found for a whole block at once, since its steps share most of that work.
  struct Factors {
    Floats scale[kRuns], minimum[kRuns];

    template <class Rule>
    TENUTO_INLINE void find(Block block, int step) {
      TENUTO_UNROLL
      for (int run = 0; run < kRuns; run++) {
        scale[run] = Rule::scale(block, step * kRuns + run);
        if constexpr (Run::kHasMinimum) minimum[run] = Rule::minimum(block, step * kRuns + run);
      }
    }
  };

  template <class Rule>
  TENUTO_INLINE void unpack(Block block, int step) {
    Ints found[8];  // a store to `codes` might change the block, for all that the compiler knows
    TENUTO_UNROLL
    for (int i = 0; i < 8; i++) found[i] = Ints(Rule::codes(block, step, i));
    TENUTO_UNROLL
    for (int i = 0; i < 8; i++) codes[i] = found[i];
  }

  Ints codes[8];
};

template <>
struct Step<NoCodes> {
  static constexpr int kValues = 8;

  struct Factors {
    template <class Rule>
    void find(Block, int) {}
  };

  template <class Rule>
  TENUTO_INLINE void unpack(Block block, int) {
    TENUTO_UNROLL
    for (int i = 0; i < 8; i++) weights[i] = Rule::weight(block, i);
  }

  Floats weights[8];
};

template <class Run, int panels>
using Factors = typename Step<Run>::Factors[panels];

}  // namespace tenuto::TENUTO_ISA
