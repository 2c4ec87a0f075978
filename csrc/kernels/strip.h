// The heart of a matrix product. A lane is a weight row, so nothing is summed across lanes:
//
//              a panel of weights            a tile of activations              sums
//   lane 0   [block 0][block 1] ...       [block 0: column 0, 1, ... n]     [column 0]
//   lane 1   [block 0][block 1] ...   x   [block 1: column 0, 1, ... n]  =  [column 1]
//    ...                                   ...                                ...
//
// A step of weights is unpacked once, and meets every column of the tile. With few columns it stays
// in registers. With many, eight steps go to memory, and one small loop takes several columns at
// once: that needs fewer loads, and fits the processor's cache of decoded instructions.
//
// Each sum takes its steps in order either way, which makes it independent of batching.
#pragma once

#include <algorithm>

#include "kernels/arithmetic.h"

namespace tenuto::TENUTO_ISA {

constexpr int kPrefetchBytes = 1280;  // in each panel
constexpr int kManyColumns = kRegisters < 32 ? 8 : 16;

template <class Rule>
constexpr int kBlockBytes = Rule::kLayout.bytes() * kLanes;  // in a panel
template <class Rule>
constexpr int kStepsOf = Rule::kLayout.values / Step<typename Rule::Run>::kValues;

// The panels that are multiplied together. They share the activations' loads, and memory delivers
// several streams faster than one.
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

// Finds the factors of a strip's block, and then calls use(unpack, factors) for each step,
// where unpack(steps) gives its codes. Fetches a later block meanwhile.
template <class Rule, int panels, class Use>
TENUTO_INLINE inline void for_each_step(const Strip& strip, const std::byte* block, Use use) {
  // At least a block, whose first step already needs the scales at its end.
  const std::byte* ahead = block + std::max(kBlockBytes<Rule>, kPrefetchBytes);
  if (ahead >= strip.data + strip.panel_bytes) ahead += (panels - 1) * strip.panel_bytes;
  const int64_t stride = strip.panel_stride;

  Factors<typename Rule::Run, panels> factors[kStepsOf<Rule>];
  TENUTO_EACH_PANEL(p) {
    TENUTO_UNROLL
    for (int step = 0; step < kStepsOf<Rule>; step++)
      factors[step][p].template find<Rule>(block_at<Rule>(block + p * stride), step);
  }

  TENUTO_UNROLL
  for (int step = 0; step < kStepsOf<Rule>; step++) {
    const auto unpack = [&](auto& steps) TENUTO_INLINE {
      TENUTO_EACH_PANEL(p) {
        prefetch_part(forgotten(ahead + p * stride), kBlockBytes<Rule>, step, kStepsOf<Rule>);
        steps[p].template unpack<Rule>(block_at<Rule>(forgotten(block + p * stride)), step);
      }
    };
    use(unpack, factors[step]);
  }
}

// sums[column] += a step x tile[column], for the first `columns`.
template <class Arithmetic, int columns, class Steps, class StepFactors, int panels>
TENUTO_INLINE inline void add_columns(const Steps& steps, const StepFactors& factors,
                                      const typename Arithmetic::Activations* tile,
                                      Floats (*__restrict sums)[panels]) {
  Floats updated[columns][panels];
  TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) updated[c][p] = sums[c][p];
  Arithmetic::add(steps, factors, tile, updated);
  TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) sums[c][p] = updated[c][p];
}

// sums[column] = strip x tile[column]. Known, if not 0, is the number of columns.
template <class Rule, int Known, int panels, class Activations>
__attribute__((flatten, noinline)) void multiply_few(const Strip strip, const Activations* tile,
                                                     int64_t columns,
                                                     Floats (*__restrict sums)[panels]) {
  if (Known) columns = Known;
  std::memset(sums, 0, columns * sizeof *sums);
  const std::byte* const end = strip.data + strip.panel_bytes;
  for (const std::byte* block = strip.data; block < end; block += kBlockBytes<Rule>)
    for_each_step<Rule, panels>(strip, block, [&](auto unpack, auto& factors) TENUTO_INLINE {
      Step<typename Rule::Run> steps[panels];
      unpack(steps);
      int64_t c = 0;
      do add_columns<ArithmeticFor<Rule>, 1>(steps, factors, tile++, sums + c);
      while (++c < columns);
    });
}

template <class Run, int panels>
struct Unpacked {
  Step<Run> steps[panels];
  Factors<Run, panels> factors;
};

// Takes `columns` at a time, and then half as many for those that are left.
template <class Arithmetic, int columns, class Run, int panels>
TENUTO_INLINE inline void add_step(const Unpacked<Run, panels>* step,
                                   const typename Arithmetic::Activations* tile, int64_t count,
                                   Floats (*__restrict sums)[panels]) {
  constexpr bool kStepFitsRegisters = kRegisters >= 32;
  for (; count >= columns; count -= columns, tile += columns, sums += columns) {
    const auto* read = kStepFitsRegisters ? step : forgotten(step);
    add_columns<Arithmetic, columns>(read->steps, read->factors, tile, sums);
  }
  if constexpr (columns > 1) add_step<Arithmetic, columns / 2>(step, tile, count, sums);
}

template <class Arithmetic, class Run, int panels>
__attribute__((flatten, noinline)) void add_steps(const Unpacked<Run, panels>* __restrict steps,
                                                  int count,
                                                  const typename Arithmetic::Activations* tile,
                                                  int64_t columns,
                                                  Floats (*__restrict sums)[panels]) {
  for (int i = 0; i < count; i++)
    add_step<Arithmetic, Arithmetic::kMostColumns>(steps + i, tile + i * columns, columns, sums);
}

// sums[column] = strip x tile[column]
template <class Rule, int panels, class Activations>
__attribute__((flatten, noinline)) void multiply_many(const Strip strip, const Activations* tile,
                                                      int64_t columns, Floats (*sums)[panels]) {
  constexpr int kSteps = 8;
  std::memset(sums, 0, columns * sizeof *sums);
  const std::byte* const end = strip.data + strip.panel_bytes;
  for (const std::byte* block = strip.data; block < end; tile += kSteps * columns) {
    Unpacked<typename Rule::Run, panels> unpacked[kSteps], *next = unpacked;
    do {
      for_each_step<Rule, panels>(strip, block, [&](auto unpack, auto& factors) TENUTO_INLINE {
        unpack(next->steps);
        TENUTO_EACH_PANEL(p) next->factors[p] = factors[p];
        next++;
      });
      block += kBlockBytes<Rule>;
    } while (kStepsOf<Rule> < kSteps && next < unpacked + kSteps && block < end);
    add_steps<ArithmeticFor<Rule>>(unpacked, int(next - unpacked), tile, columns, sums);
  }
}

}  // namespace tenuto::TENUTO_ISA
