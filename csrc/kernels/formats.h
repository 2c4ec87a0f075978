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

template <int Values, int Offset, bool HasMinimum = false>
struct Step {
  static constexpr int kValues = Values, kOffset = Offset;
  static constexpr bool kHasMinimum = HasMinimum;

  Words codes[Values / 4];  // four bytes for each row
  Floats scale, minimum;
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

  // 32 codes in four words: the first 16 in the low nibbles, the others in the high ones.
  TENUTO_INLINE void nibbles(int first_word, Words (&codes)[8]) const {
    TENUTO_UNROLL
    for (int i = 0; i < 8; i++) codes[i] = bits(first_word + i % 4, i / 4 * 4, 4);
  }

  // Bit i of a word is the fifth bit of code i. The factor spreads four bits over four bytes.
  TENUTO_INLINE void fifth_bits(int from_word, Words (&codes)[8]) const {
    TENUTO_UNROLL
    for (int i = 0; i < 8; i++)
      codes[i] |= (word(from_word) >> 4 * i & 15) * 0x02040810 & 0x10101010;
  }
};

inline Floats unsigned_byte(Words word, int i) { return to_floats(Ints(word >> 8 * i & 0xFF)); }
inline Floats signed_byte(Words word, int i) { return to_floats(Ints(word << (24 - 8 * i)) >> 24); }

// In each rule, `take(position, step)` is given the steps with their places in the block.

struct Q4_0 {
  static constexpr Type kType = Type::Q4_0;
  static constexpr Layout kLayout{32, 4, 1, true};
  using Run = Step<32, 8>;

  template <class Take>
  TENUTO_INLINE static void unpack(Block block, Take take) {
    Run run{{}, block.half(0), {}};
    block.nibbles(0, run.codes);
    take(0, run);
  }
};

struct Q4_1 {
  static constexpr Type kType = Type::Q4_1;
  static constexpr Layout kLayout{32, 4, 2, true};
  using Run = Step<32, 0, true>;

  template <class Take>
  TENUTO_INLINE static void unpack(Block block, Take take) {
    Run run{{}, block.half(0), block.half(1)};
    block.nibbles(0, run.codes);
    take(0, run);
  }
};

struct Q5_0 {
  static constexpr Type kType = Type::Q5_0;
  static constexpr Layout kLayout{32, 5, 1, true};
  using Run = Step<32, 16>;

  template <class Take>
  TENUTO_INLINE static void unpack(Block block, Take take) {
    Run run{{}, block.half(0), {}};
    block.nibbles(1, run.codes);
    block.fifth_bits(0, run.codes);
    take(0, run);
  }
};

struct Q5_1 {
  static constexpr Type kType = Type::Q5_1;
  static constexpr Layout kLayout{32, 5, 2, true};
  using Run = Step<32, 16, true>;

  template <class Take>
  TENUTO_INLINE static void unpack(Block block, Take take) {
    Run run{{}, block.half(0), block.half(1) + block.half(0) * float(Run::kOffset)};
    block.nibbles(1, run.codes);
    block.fifth_bits(0, run.codes);
    take(0, run);
  }
};

// Products of whole bytes would overflow, so a signed byte is taken as 16 (high - 8) + low.
struct Q8_0 {
  static constexpr Type kType = Type::Q8_0;
  static constexpr Layout kLayout{32, 8, 1, true};
  using Run = Step<32, 8>;

  template <class Take>
  TENUTO_INLINE static void unpack(Block block, Take take) {
    Run high{{}, block.half(0) * 16.0f, {}};
    TENUTO_UNROLL
    for (int i = 0; i < 8; i++) high.codes[i] = block.bits(i, 4, 4) ^ 0x08080808;
    take(0, high);

    Step<32, 0> low{{}, block.half(0), {}};
    TENUTO_UNROLL
    for (int i = 0; i < 8; i++) low.codes[i] = block.bits(i, 0, 4);
    take(0, low);
  }
};

// Q4_K and Q5_K: eight runs. Words 0 to 2 hold a 6-bit scale and minimum for each. Then come the
// fifth bits, if any, bit r for run r, and the nibbles, 8 words for each two runs.
template <int Bits>
struct QK {
  static constexpr Type kType = Bits == 4 ? Type::Q4_K : Type::Q5_K;
  static constexpr int kNibbles = Bits == 4 ? 3 : 11;
  static constexpr Layout kLayout{256, kNibbles + 32, 2, true};
  using Run = Step<32, Bits == 4 ? 0 : 16, true>;

  // which: 0 for the scale, 1 for the minimum.
  static Floats factor(Block block, int which, int run) {
    const Words bytes = run < 4 ? block.bits(which, 0, 6)
                                : block.bits(2, 4 * which, 4) | block.bits(which, 6, 2, 4);
    return block.half(which) * unsigned_byte(bytes, run % 4);
  }

  template <class Take>
  TENUTO_INLINE static void unpack(Block block, Take take) {
    TENUTO_UNROLL
    for (int r = 0; r < 8; r++) {
      Run run{{}, factor(block, 0, r), -factor(block, 1, r)};
      if (Bits == 5) run.minimum += run.scale * float(Run::kOffset);
      TENUTO_UNROLL
      for (int i = 0; i < 8; i++) {
        run.codes[i] = block.bits(kNibbles + r / 2 * 8 + i, r % 2 * 4, 4);
        if (Bits == 5) run.codes[i] |= block.bits(3 + i, r, 1, 4);
      }
      take(32 * r, run);
    }
  }
};
using Q4_K = QK<4>;
using Q5_K = QK<5>;

// Sixteen runs of 16. Each half of the block has 16 words of nibbles (from word 0) and 8 words of
// top bits (from word 32). Words 48 to 51 hold a signed scale for each run.
struct Q6_K {
  static constexpr Type kType = Type::Q6_K;
  static constexpr Layout kLayout{256, 52, 1, false};
  using Run = Step<16, 32>;

  template <class Take>
  TENUTO_INLINE static void unpack(Block block, Take take) {
    TENUTO_UNROLL
    for (int r = 0; r < 16; r++) {
      const int half = r / 8, in_half = r % 8;
      Run run{{}, block.half(0) * signed_byte(block.word(48 + r / 4), r % 4), {}};
      TENUTO_UNROLL
      for (int i = 0; i < 4; i++)
        run.codes[i] = block.bits(16 * half + r % 4 * 4 + i, in_half / 4 * 4, 4) |
                       block.bits(32 + 8 * half + r % 2 * 4 + i, in_half / 2 * 2, 2, 4);
      take(16 * r, run);
    }
  }
};

}  // namespace tenuto::TENUTO_ISA
