// Weight formats. Each is a rule that unpacks one block of a panel into steps, and a step is a run
// of 16 or 32 weights in every row, of the form
//
//   weight = scale * (code - offset) + minimum
//
// Products with 8-bit activations are summed in 16 bits, half a step's in each of two sums. So a
// rule must keep |code - offset| within 16 for a run of 32, and within 32 for a run of 16.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace tenuto::TENUTO_ISA {

struct Step {
  Words codes[8];  // four bytes for each row
  Floats scale, minimum;
  int position;  // in the block
  bool offset_applies;
};

template <Type kind, int run_values, int offset, bool has_minimum>
struct RuleOf {
  static constexpr Type kType = kind;
  static constexpr int kRunValues = run_values, kOffset = offset;
  static constexpr bool kHasMinimum = has_minimum;
};

// One block of a panel, as layout.h draws it.
struct Block {
  const std::byte* data;
  int words;

  Words word(int i) const { return load<Words>(data + i * sizeof(Words)); }
  Floats half(int i) const { return load_halves(data + words * sizeof(Words) + i * 2 * kLanes); }

  // From each byte of a word, `count` bits that start at bit `from`, moved to start at bit `to`.
  Words bits(int i, int from, int count, int to = 0) const {
    const Words moved = from >= to ? word(i) >> (from - to) : word(i) << (to - from);
    return moved & (((1u << count) - 1) << to) * 0x01010101u;
  }
};

inline Floats unsigned_byte(Words word, int i) { return to_floats(Ints(word >> 8 * i & 0xFF)); }
inline Floats signed_byte(Words word, int i) { return to_floats(Ints(word << (24 - 8 * i)) >> 24); }

// Q4_0, Q4_1, Q5_0 and Q5_1: one run. A word of fifth bits, if any, comes before the nibbles.
template <Type kind, int bits, bool has_minimum>
struct OneRun : RuleOf<kind, 32, bits == 4 && has_minimum ? 0 : 1 << (bits - 1), has_minimum> {
  static constexpr Layout kLayout{32, bits, 1 + has_minimum, true};
  static constexpr int kSteps = 1;

  TENUTO_INLINE static Step step(Block block, int) {
    Step step{{}, block.half(0), {}, 0, true};
    if (has_minimum) step.minimum = block.half(1);
    if (has_minimum && bits == 5) step.minimum += step.scale * float(OneRun::kOffset);
    TENUTO_UNROLL
    for (int i = 0; i < 8; i++) {
      step.codes[i] = block.bits(bits - 4 + i % 4, i / 4 * 4, 4);
      // The factor spreads four bits over four bytes.
      if (bits == 5) step.codes[i] |= (block.word(0) >> 4 * i & 15) * 0x02040810 & 0x10101010;
    }
    return step;
  }
};
using Q4_0 = OneRun<Type::Q4_0, 4, false>;
using Q4_1 = OneRun<Type::Q4_1, 4, true>;
using Q5_0 = OneRun<Type::Q5_0, 5, false>;
using Q5_1 = OneRun<Type::Q5_1, 5, true>;

// Products of whole bytes would overflow, so a signed byte is two steps: 16 (high - 8) + low.
struct Q8_0 : RuleOf<Type::Q8_0, 32, 8, false> {
  static constexpr Layout kLayout{32, 8, 1, true};
  static constexpr int kSteps = 2;

  TENUTO_INLINE static Step step(Block block, int index) {
    const bool high = index == 0;
    Step step{{}, high ? block.half(0) * 16.0f : block.half(0), {}, 0, high};
    TENUTO_UNROLL
    for (int i = 0; i < 8; i++)
      step.codes[i] = high ? block.bits(i, 4, 4) ^ 0x08080808 : block.bits(i, 0, 4);
    return step;
  }
};

// Q4_K and Q5_K: eight runs. Words 0 to 2 hold a 6-bit scale and minimum for each. Then come the
// fifth bits, if any, bit r for run r, and the nibbles, 8 words for each two runs.
template <Type kind, int bits>
struct EightRuns : RuleOf<kind, 32, bits == 4 ? 0 : 16, true> {
  static constexpr int kNibbles = bits == 4 ? 3 : 11;
  static constexpr Layout kLayout{256, kNibbles + 32, 2, true};
  static constexpr int kSteps = 8;

  // which: 0 for the scale, 1 for the minimum.
  TENUTO_INLINE static Floats factor(Block block, int which, int run) {
    const Words bytes = run < 4 ? block.bits(which, 0, 6)
                                : block.bits(2, 4 * which, 4) | block.bits(which, 6, 2, 4);
    return block.half(which) * unsigned_byte(bytes, run % 4);
  }

  TENUTO_INLINE static Step step(Block block, int run) {
    Step step{{}, factor(block, 0, run), -factor(block, 1, run), 32 * run, true};
    if (bits == 5) step.minimum += step.scale * float(EightRuns::kOffset);
    TENUTO_UNROLL
    for (int i = 0; i < 8; i++) {
      step.codes[i] = block.bits(kNibbles + run / 2 * 8 + i, run % 2 * 4, 4);
      if (bits == 5) step.codes[i] |= block.bits(3 + i, run, 1, 4);
    }
    return step;
  }
};
using Q4_K = EightRuns<Type::Q4_K, 4>;
using Q5_K = EightRuns<Type::Q5_K, 5>;

// Sixteen runs of 16. Each half of the block has 16 words of nibbles (from word 0) and 8 words of
// top bits (from word 32). Words 48 to 51 hold a signed scale for each run.
struct Q6_K : RuleOf<Type::Q6_K, 16, 32, false> {
  static constexpr Layout kLayout{256, 52, 1, false};
  static constexpr int kSteps = 16;

  TENUTO_INLINE static Step step(Block block, int run) {
    const int half = run / 8, in_half = run % 8;
    const Floats scale = block.half(0) * signed_byte(block.word(48 + run / 4), run % 4);
    Step step{{}, scale, {}, 16 * run, true};
    TENUTO_UNROLL
    for (int i = 0; i < 4; i++)
      step.codes[i] = block.bits(16 * half + run % 4 * 4 + i, in_half / 4 * 4, 4) |
                      block.bits(32 + 8 * half + run % 2 * 4 + i, in_half / 2 * 2, 2, 4);
    return step;
  }
};

}  // namespace tenuto::TENUTO_ISA
