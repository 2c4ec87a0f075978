// The heart of a matrix product. A lane is a weight row, so nothing is summed across lanes:
//
//              a panel of weights            a tile of activations              sums
//   lane 0   [block 0][block 1] ...       [block 0: column 0, 1, ... n]     [column 0]
//   lane 1   [block 0][block 1] ...   x   [block 1: column 0, 1, ... n]  =  [column 1]
//    ...                                   ...                                ...
//
// A step of weights is unpacked into registers once, and meets every column of the tile there.
// Each sum takes its steps in order, whatever the tile holds, which makes it independent of
// batching.
#pragma once

#include <algorithm>

#include "kernels/arithmetic.h"

namespace tenuto::TENUTO_ISA {

constexpr int kPrefetchBytes = 2560;  // over all panels

template <class Rule>
constexpr int kBlockBytes = Rule::kLayout.bytes() * kLanes;  // in a panel
template <class Rule>
constexpr int kStepsOf = Rule::kLayout.values / Step<typename Rule::Run>::kValues;

// The panels that are multiplied together. They share the activations' loads, and memory delivers
// two streams faster than one.
struct Strip {
  const std::byte* data;
  int64_t panel_bytes;
  int64_t panel_stride;  // 0 if there is only one panel, which is then done twice
};

// One of `parts` even parts of the lines that hold `bytes`.
TENUTO_INLINE inline void prefetch_part(const std::byte* data, int bytes, int part, int parts) {
  const int lines = (bytes + kCacheLine - 1) / kCacheLine;
  TENUTO_UNROLL
  for (int line = lines * part / parts; line < lines * (part + 1) / parts; line++)
    __builtin_prefetch(data + line * kCacheLine);
}

template <class Rule>
TENUTO_INLINE inline Block block_at(const std::byte* data) {
  return {data, data + Rule::kLayout.words * sizeof(Words)};
}

// sums[column] += a block of a strip x tile[column]. Fetches the strip's block at `ahead`.
template <class Rule, int panels, class Activations>
TENUTO_INLINE inline void add_block(const std::byte* block, const std::byte* ahead, int64_t stride,
                                    const Activations* tile, int64_t columns,
                                    Floats (*__restrict sums)[panels]) {
  using Run = typename Rule::Run;
  Factors<Run, panels> factors[kStepsOf<Rule>];
  TENUTO_EACH_PANEL(p) {
    TENUTO_UNROLL
    for (int step = 0; step < kStepsOf<Rule>; step++)
      factors[step][p].template find<Rule>(block_at<Rule>(block + p * stride), step);
  }

  TENUTO_UNROLL
  for (int step = 0; step < kStepsOf<Rule>; step++, tile += columns) {
    Step<Run> steps[panels];
    TENUTO_EACH_PANEL(p) {
      prefetch_part(forgotten(ahead + p * stride), kBlockBytes<Rule>, step, kStepsOf<Rule>);
      steps[p].template unpack<Rule>(block_at<Rule>(forgotten(block + p * stride)), step);
    }
    int64_t c = 0;
    do {
      Floats updated[panels];
      TENUTO_EACH_PANEL(p) updated[p] = sums[c][p];
      ArithmeticFor<Rule>::add(steps, factors[step], tile[c], updated);
      TENUTO_EACH_PANEL(p) sums[c][p] = updated[p];
    } while (++c < columns);
  }
}

// sums[column] = strip x tile[column]. Known, if not 0, is the number of columns.
template <class Rule, int Known, int panels, class Activations>
__attribute__((flatten, noinline)) void multiply_strip(const Strip strip, const Activations* tile,
                                                       int64_t columns,
                                                       Floats (*__restrict sums)[panels]) {
  if (Known) columns = Known;
  std::memset(sums, 0, columns * sizeof *sums);
  const std::byte* const end = strip.data + strip.panel_bytes;
  for (const std::byte* block = strip.data; block < end; block += kBlockBytes<Rule>) {
    // At least a block, whose first step already needs the scales at its end.
    const std::byte* ahead = block + std::max(kBlockBytes<Rule>, kPrefetchBytes / panels);
    if (ahead >= end) ahead += (panels - 1) * strip.panel_bytes;
    add_block<Rule>(block, ahead, strip.panel_stride, tile, columns, sums);
    tile += kStepsOf<Rule> * columns;
  }
}

}  // namespace tenuto::TENUTO_ISA
