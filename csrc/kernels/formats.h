// Weight formats. Each is a rule that unpacks one block of a panel. A quantized block is runs of 16
// or 32 weights in every row, of the form
//
//   weight = scale(run) * (code - offset) + minimum(run)
//
// and `codes(block, step, i)` is four of them in each lane: word i of the 8 that make a step of 32.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace tenuto::TENUTO_ISA {

// All that the arithmetic knows of a format's runs. No |code - offset| exceeds `reach`.
template <int values, int offset, int reach, bool has_minimum = false>
struct Codes {
  static constexpr int kValues = values, kOffset = offset, kReach = reach;
  static constexpr bool kHasMinimum = has_minimum;
};
using WholeBytes = Codes<32, 128, 128>;
struct NoCodes {};

template <Type kind, class Runs>
struct RuleOf {
  static constexpr Type kType = kind;
  using Run = Runs;
};

// One block of a panel, as layout.h draws it.
struct Block {
  const std::byte *words, *fields;

  Words word(int i) const { return load<Words>(words + i * sizeof(Words)); }
  Floats half(int i) const { return load_halves(fields + i * 2 * kLanes); }
  Words half_bits(int i) const { return Words(load_shorts(fields + i * 2 * kLanes)); }

  // From each byte of a word, `count` bits that start at bit `from`, moved to start at bit `to`.
  Words bits(int i, int from, int count, int to = 0) const {
    const Words moved = from >= to ? word(i) >> (from - to) : word(i) << (to - from);
    return moved & (((1u << count) - 1) << to) * 0x01010101u;
  }

  // Word i of 32 codes, whose first half is in the low nibbles of four words.
  Words nibbles(int first_word, int i) const { return bits(first_word + i % 4, i / 4 * 4, 4); }
};

template <class Rule>
TENUTO_INLINE inline Block block_at(const std::byte* data) {
  return {data, data + Rule::kLayout.words * sizeof(Words)};
}

inline Floats unsigned_byte(Words word, int i) { return to_floats(Ints(word >> 8 * i & 0xFF)); }
inline Floats signed_byte(Words word, int i) { return to_floats(Ints(word << (24 - 8 * i)) >> 24); }

// From a bit for each of 32 weights, in order, to a byte for each of a word's four weights: bit
// 4 i + k moves to bit i / 2 + i % 2 * 4 of byte k.
inline Words by_bytes(Words bits) {
  const auto exchange = [&](int distance, uint32_t lower) {
    const Words difference = (bits ^ bits >> distance) & lower;
    bits ^= difference ^ difference << distance;
  };
  exchange(7, 0x00AA00AA), exchange(14, 0x0000CCCC);
  return bits;
}

// Q4_0, Q4_1, Q5_0 and Q5_1: one run. A word of fifth bits, if any, comes before the nibbles.
template <Type kind, int bits, bool has_minimum,
          int offset = (bits == 4 && has_minimum ? 0 : 1 << (bits - 1))>
struct OneRun : RuleOf<kind, Codes<32, offset, 16, has_minimum>> {
  static constexpr Layout kLayout{32, bits, 1 + has_minimum, 2, true};

  static Floats scale(Block block, int) { return block.half(0); }
  static Floats minimum(Block block, int) {
    return offset ? block.half(1) + block.half(0) * float(offset) : block.half(1);
  }
  static Words codes(Block block, int, int i) {
    if (bits == 4) return block.nibbles(0, i);
    const Words fifths = by_bytes(block.word(0));
    const int at = i / 2 + i % 2 * 4;
    return block.nibbles(1, i) | ((at < 4 ? fifths << (4 - at) : fifths >> (at - 4)) & 0x10101010);
  }
};
using Q4_0 = OneRun<Type::Q4_0, 4, false>;
using Q4_1 = OneRun<Type::Q4_1, 4, true>;
using Q5_0 = OneRun<Type::Q5_0, 5, false>;
using Q5_1 = OneRun<Type::Q5_1, 5, true>;

struct Q8_0 : RuleOf<Type::Q8_0, WholeBytes> {
  static constexpr Layout kLayout{32, 8, 1, 2, true};

  static Floats scale(Block block, int) { return block.half(0); }
  static Words codes(Block block, int, int i) { return block.word(i) ^ 0x80808080; }
};

// Sixteen runs of 16. Words 0 to 3 have a byte for each: a scale and a minimum of 4 bits. Each half
// of the block then has 8 words of codes, in which a byte serves four steps.
struct Q2_K : RuleOf<Type::Q2_K, Codes<16, 0, 3, true>> {
  static constexpr Layout kLayout{256, 20, 2, 2, false};

  static Floats factor(Block block, int which, int run) {
    return to_floats(Ints(block.word(run / 4) >> (run % 4 * 8 + 4 * which) & 15));
  }
  static Floats scale(Block block, int run) { return block.half(0) * factor(block, 0, run); }
  static Floats minimum(Block block, int run) { return -block.half(1) * factor(block, 1, run); }
  static Words codes(Block block, int step, int i) {
    return block.bits(4 + step / 4 * 8 + i, step % 4 * 2, 2);
  }
};

// Sixteen runs of 16: 8 words of third bits, codes as in Q2_K, and from word 24 the scales' low
// nibbles and then their top two bits.
struct Q3_K : RuleOf<Type::Q3_K, Codes<16, 4, 4>> {
  static constexpr Layout kLayout{256, 27, 1, 2, false};

  static Floats scale(Block block, int run) {
    const Words four =
        block.bits(24 + run / 4 % 2, run / 8 * 4, 4) | block.bits(26, run / 4 * 2, 2, 4);
    return block.half(0) * (unsigned_byte(four, run % 4) - 32.0f);
  }
  static Words codes(Block block, int step, int i) {
    return block.bits(8 + step / 4 * 8 + i, step % 4 * 2, 2) | block.bits(i, step, 1, 2);
  }
};

// Q4_K and Q5_K: eight runs. Words 0 to 2 hold a 6-bit scale and minimum for each. Then come the
// fifth bits, if any, bit r for run r, and the nibbles, 8 words for each two runs.
template <Type kind, int bits, int offset = (bits == 4 ? 0 : 16)>
struct EightRuns : RuleOf<kind, Codes<32, offset, 16, true>> {
  static constexpr int kNibbles = bits == 4 ? 3 : 11;
  static constexpr Layout kLayout{256, kNibbles + 32, 2, 2, true};

  static Floats factor(Block block, int which, int run) {
    const Words four = run < 4 ? block.bits(which, 0, 6)
                               : block.bits(2, 4 * which, 4) | block.bits(which, 6, 2, 4);
    return unsigned_byte(four, run % 4);
  }
  static Floats scale(Block block, int run) { return block.half(0) * factor(block, 0, run); }
  static Floats minimum(Block block, int run) {
    const Floats least = -block.half(1) * factor(block, 1, run);
    return offset ? least + scale(block, run) * float(offset) : least;
  }
  static Words codes(Block block, int step, int i) {
    const Words low = block.bits(kNibbles + step / 2 * 8 + i, step % 2 * 4, 4);
    return bits == 4 ? low : low | block.bits(3 + i, step, 1, 4);
  }
};
using Q4_K = EightRuns<Type::Q4_K, 4>;
using Q5_K = EightRuns<Type::Q5_K, 5>;

// Sixteen runs of 16. Each half of the block has 16 words of nibbles (from word 0) and 8 words of
// top bits (from word 32). Words 48 to 51 hold a signed scale for each run.
struct Q6_K : RuleOf<Type::Q6_K, Codes<16, 32, 32>> {
  static constexpr Layout kLayout{256, 52, 1, 2, false};

  static Floats scale(Block block, int run) {
    return block.half(0) * signed_byte(block.word(48 + run / 4), run % 4);
  }
  static Words codes(Block block, int step, int i) {
    return block.bits(step / 4 * 16 + step % 2 * 8 + i, step % 4 / 2 * 4, 4) |
           block.bits(32 + step / 4 * 8 + i, step % 4 * 2, 2, 4);
  }
};

// For formats in which a nibble stands for one of 16 levels.
template <class Rule>
inline Words codes_of_levels(Words nibbles) {
  using Table = uint8_t __attribute__((vector_size(16)));
  const Table codes = load<Table>(Rule::kLevels) + uint8_t(Rule::Run::kOffset);
  return Words(look_up(&codes, Ints(nibbles)));
}

struct IQ4_NL : RuleOf<Type::IQ4_NL, WholeBytes> {
  static constexpr Layout kLayout{32, 4, 1, 2, true};
  static constexpr int8_t kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                       1,    13,   25,  38,  53,  69,  89,  113};

  static Floats scale(Block block, int) { return block.half(0); }
  static Words codes(Block block, int, int i) {
    return codes_of_levels<IQ4_NL>(block.nibbles(0, i));
  }
};

// Eight runs of IQ4_NL's levels. Word 0 has the scales' low nibbles, and half 1 their top two bits.
struct IQ4_XS : RuleOf<Type::IQ4_XS, WholeBytes> {
  static constexpr Layout kLayout{256, 33, 2, 2, true};

  static Floats scale(Block block, int run) {
    const Words six = (block.word(0) >> 4 * run & 15) | (block.half_bits(1) << 4 >> 2 * run & 48);
    return block.half(0) * to_floats(Ints(six) - 32);
  }
  static Words codes(Block block, int step, int i) {
    return codes_of_levels<IQ4_NL>(block.nibbles(1 + 4 * step, i));
  }
};

// The levels are twice those of a 4-bit float, and the scale is a byte that is a float's exponent.
struct MXFP4 : RuleOf<Type::MXFP4, Codes<32, 12, 12>> {
  static constexpr Layout kLayout{32, 4, 1, 1, true};
  static constexpr int8_t kLevels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  static Floats scale(Block block, int) {
    return Floats(max((load_bytes(block.fields) & 0xFF) - 1, Ints{}) << 23);
  }
  static Words codes(Block block, int, int i) {
    return codes_of_levels<MXFP4>(block.nibbles(0, i));
  }
};

// Four runs of MXFP4's levels. Word 0 has their scales: floats of 8 bits, E4M3 without a sign.
struct NVFP4 : RuleOf<Type::NVFP4, Codes<16, 12, 12>> {
  static constexpr Layout kLayout{64, 9, 0, 2, false};

  static Floats scale(Block block, int run) {
    const Ints bits = Ints(block.word(0) >> 8 * run & 0x7F);
    const Floats tiny = to_floats(bits) * 0x1p-10f, usual = Floats((bits + (119 << 3)) << 20);
    return bits == 0x7F ? Floats{} : bits < 8 ? tiny : usual;  // as in ggml, NaN counts as 0
  }
  static Words codes(Block block, int step, int i) {
    return codes_of_levels<MXFP4>(block.bits(1 + 4 * step + i / 4 * 2 + i % 2, i % 4 / 2 * 4, 4));
  }
};

// One scale for all. The codes lie as in Q2_K.
struct TQ2_0 : RuleOf<Type::TQ2_0, Codes<32, 1, 2>> {
  static constexpr Layout kLayout{256, 16, 1, 2, false};

  static Floats scale(Block block, int) { return block.half(0); }
  static Words codes(Block block, int step, int i) {
    return block.bits(step / 4 * 8 + i, step % 4 * 2, 2);
  }
};

// A bit for each weight, in order: 1 or -1.
struct Q1_0 : RuleOf<Type::Q1_0, Codes<32, 1, 1>> {
  static constexpr Layout kLayout{128, 4, 1, 2, true};

  static Floats scale(Block block, int) { return block.half(0); }
  static Words codes(Block block, int step, int i) {
    return (block.word(step) >> 4 * i & 15) * 0x00408102 & 0x02020202;
  }
};

// F32, F16 and BF16 have no blocks of their own, so any 8 weights make one.
template <Type kind, int words, int halves>
struct Unquantized : RuleOf<kind, NoCodes> {
  static constexpr Layout kLayout{8, words, halves, 2, false};

  static Floats weight(Block block, int i) {
    if (kind == Type::F16) return block.half(i);
    if (kind == Type::F32) return Floats(block.word(i));
    return Floats(i % 2 ? block.word(i / 2) & 0xFFFF0000 : block.word(i / 2) << 16);
  }
};
using F32 = Unquantized<Type::F32, 8, 0>;
using F16 = Unquantized<Type::F16, 0, 8>;
using BF16 = Unquantized<Type::BF16, 4, 0>;

}  // namespace tenuto::TENUTO_ISA
