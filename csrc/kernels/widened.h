// The IQ1, IQ2 and IQ3 types. A file has indices into a codebook, which are slow to look up. But
// their weights have few levels, so packing widens them, without loss, to a sign and a rank each:
//
//   in the file   [index index index index | signs | scale]       1.6 to 3.4 bits a weight
//   widened       [8 weights][8 weights][8 weights][8 weights]    a nibble each, as in codebooks.h
//
// Where 3 bits are enough, a step's fourth word hides in the top bits of the other three's nibbles.
// After the steps come the scales, a nibble s for each run: scale = half * unit * (2 s + 1).
#pragma once

#include "kernels/codebooks.h"
#include "kernels/formats.h"

namespace tenuto::TENUTO_ISA {

inline Words byte_of(Words word, int i) { return word >> 8 * i & 0xFF; }

// Four fields of 7 signs, each in a byte. The eighth sign makes the number of minuses even.
inline Words with_eighth_signs(Words sevens) {
  Words parity = sevens ^ sevens << 4;
  parity ^= parity << 2;
  parity ^= parity << 1;
  return sevens | (parity & 0x80808080);
}

// The signs and the scale of a step of IQ2_XXS and IQ3_XXS share a word.
template <int first_word, int stride>
struct SignsWithScale {
  static Words signs(Block block, int step) {
    const Words word = block.word(first_word + stride * step);
    return with_eighth_signs((word & 0x7F) | (word << 1 & 0x7F00) | (word << 2 & 0x7F0000) |
                             (word << 3 & 0x7F000000));
  }
  static Words scales(Block block, int) {
    Words all{};
    for (int step = 0; step < 8; step++)
      all |= block.word(first_word + stride * step) >> 28 << 4 * step;
    return all;
  }
};

// A block as the file has it. `index` is one of a step's 4 or 8, `signs` has a bit for each of its
// 32 weights, and `scales` is a word of the widened block.
template <int words, int weights_of_entry, int halves = 1>
struct Indexed {
  static constexpr Layout kLayout{256, words, halves, 2, true};
  static constexpr int kIndices = 32 / weights_of_entry;

  static Words half_bits(Block block) { return block.half_bits(0); }
};

struct IQ2_XXS_Stored : Indexed<16, 8>, SignsWithScale<1, 2> {
  static constexpr const uint32_t* kBook = codebooks.iq2_xxs;
  static Words index(Block block, int step, int i) { return byte_of(block.word(2 * step), i); }
};

// Each half of a word has 9 bits of index and 7 signs.
struct IQ2_XS_Stored : Indexed<18, 8> {
  static constexpr const uint32_t* kBook = codebooks.iq2_xs;
  static Words index(Block block, int step, int i) {
    return block.word(2 * step + i / 2) >> i % 2 * 16 & 511;
  }
  static Words signs(Block block, int step) {
    const Words a = block.word(2 * step), b = block.word(2 * step + 1);
    return with_eighth_signs((a >> 9 & 0x7F) | (a >> 17 & 0x7F00) | (b << 7 & 0x7F0000) |
                             (b >> 1 & 0x7F000000));
  }
  static Words scales(Block block, int i) { return block.word(16 + i); }
};

// 8 words of low bytes, 8 of signs, 2 of high bits, 2 of scales.
struct IQ2_S_Stored : Indexed<20, 8> {
  static constexpr const uint32_t* kBook = codebooks.iq2_s;
  static Words index(Block block, int step, int i) {
    return byte_of(block.word(step), i) | (block.word(16 + step / 4) >> (step % 4 * 8 + 2 * i) & 3)
                                              << 8;
  }
  static Words signs(Block block, int step) { return block.word(8 + step); }
  static Words scales(Block block, int i) { return block.word(18 + i); }
};

struct IQ3_XXS_Stored : Indexed<24, 4>, SignsWithScale<16, 1> {
  static constexpr const uint32_t* kBook = codebooks.iq3_xxs;
  static Words index(Block block, int step, int i) {
    return byte_of(block.word(2 * step + i / 4), i % 4);
  }
};

// 16 words of low bytes, 2 of high bits, 8 of signs, 1 of scales.
struct IQ3_S_Stored : Indexed<27, 4> {
  static constexpr const uint32_t* kBook = codebooks.iq3_s;
  static Words index(Block block, int step, int i) {
    return byte_of(block.word(2 * step + i / 4), i % 4) |
           (block.word(16 + step / 4) >> (step % 4 * 8 + i) & 1) << 8;
  }
  static Words signs(Block block, int step) { return block.word(18 + step); }
  static Words scales(Block block, int) { return block.word(26); }
};

// IQ1's weights are -1, 0 or 1, and then moved up or down by an eighth. Down counts as a sign.
// After 8 words of low bytes, each step has 16 bits: 4 x 3 high bits, 3 of scale, and the sign.
struct IQ1_S_Stored : Indexed<12, 8> {
  static constexpr const uint32_t* kBook = codebooks.iq1;
  static Words rest(Block block, int step) { return block.word(8 + step / 2) >> step % 2 * 16; }
  static Words index(Block block, int step, int i) {
    return byte_of(block.word(step), i) | (rest(block, step) >> 3 * i & 7) << 8;
  }
  static Words signs(Block block, int step) { return Words(Ints(rest(block, step) << 16) >> 31); }
  static Words scales(Block block, int) {
    Words all{};
    for (int step = 0; step < 8; step++) all |= (rest(block, step) >> 12 & 7) << 4 * step;
    return all;
  }
};

// Here each index has a nibble: 3 high bits and a sign. In words 12 and 13, each 16 bits have four
// scales of 3 bits, and a nibble of the half.
struct IQ1_M_Stored : Indexed<14, 8, 0> {
  static constexpr const uint32_t* kBook = codebooks.iq1;
  static Words nibble(Block block, int step, int i) {
    return block.word(8 + step / 2) >> (step % 2 * 16 + 4 * i);
  }
  static Words index(Block block, int step, int i) {
    return byte_of(block.word(step), i) | (nibble(block, step, i) & 7) << 8;
  }
  static Words signs(Block block, int step) {
    Words all{};
    for (int i = 0; i < 4; i++)
      all |= Words(Ints(nibble(block, step, i) << 28) >> 31) & 0xFFu << 8 * i;
    return all;
  }
  static Words scales(Block block, int i) {
    Words all{};
    for (int run = 0; run < 8; run++)
      all |= (block.word(12 + i) >> (run / 4 * 16 + run % 4 * 3) & 7) << 4 * run;
    return all;
  }
  static Words half_bits(Block block) {
    const Words a = block.word(12), b = block.word(13);
    return (a >> 12 & 0xF) | (a >> 24 & 0xF0) | (b >> 4 & 0xF00) | (b >> 16 & 0xF000);
  }
};

struct IQ1Levels {
  static constexpr int kBits = 3, kReach = 9;
  static constexpr float kUnit = 1.0f / 8;
  static constexpr int8_t kLevels[] = {-7, 1, 9, 0, -9, -1, 7, 0, -7, 1, 9, 0, -9, -1, 7, 0};
};
struct IQ2Levels {
  static constexpr int kBits = 3, kReach = 43;
  static constexpr float kUnit = 1.0f / 8;
  static constexpr int8_t kLevels[] = {8, 25, 43, 0, -8, -25, -43, 0,
                                       8, 25, 43, 0, -8, -25, -43, 0};
};
struct IQ3_XXS_Levels {
  static constexpr int kBits = 4, kReach = 31;
  static constexpr float kUnit = 1.0f / 2;
  static constexpr int8_t kLevels[] = {2,  6,  10,  14,  18,  22,  26,  31,
                                       -2, -6, -10, -14, -18, -22, -26, -31};
};
struct IQ3_S_Levels {
  static constexpr int kBits = 4, kReach = 15;
  static constexpr float kUnit = 1;
  static constexpr int8_t kLevels[] = {1,  3,  5,  7,  9,  11,  13,  15,
                                       -1, -3, -5, -7, -9, -11, -13, -15};
};

template <Type kind, class InFile, class Levels, int run_values>
struct Widened : RuleOf<kind, Codes<run_values, Levels::kReach, Levels::kReach>>, Levels {
  using Stored = InFile;
  static constexpr int kBits = Levels::kBits, kScales = 8 * kBits, kScaleWords = 32 / run_values;
  static constexpr Layout kLayout{256, kScales + kScaleWords, 1, 2, false};

  static Floats scale(Block block, int run) {
    const Floats unit = block.half(0) * Levels::kUnit;
    const Words nibble = block.word(kScales + run / 8) >> run % 8 * 4 & 15;
    return fma(to_floats(Ints(nibble)), unit + unit, unit);
  }

  static Words codes(Block block, int step, int i) {
    const auto word = [&](int n) { return block.word(kBits * step + n); };
    const Words nibbles = i / 2 < kBits ? word(i / 2)
                                        : (word(0) >> 3 & kOnes) | (word(1) >> 2 & kOnes * 2) |
                                              (word(2) >> 1 & kOnes * 4);
    return codes_of_levels<Widened>(nibbles >> i % 2 * 4 & 0x0F0F0F0F);
  }

  // From a panel of blocks as the file has them.
  TENUTO_INLINE static void widen(Block block, std::byte* to) {
    constexpr int kIndices = Stored::kIndices;
    alignas(kCacheLine) uint32_t entries[8 * kIndices * kLanes];
    TENUTO_UNROLL
    for (int step = 0; step < 8; step++) {
      TENUTO_UNROLL
      for (int i = 0; i < kIndices; i++)
        store(entries + (step * kIndices + i) * kLanes, Stored::index(block, step, i));
    }
    // One by one: gather instructions are no faster, and far slower under some microcode.
    TENUTO_UNROLL
    for (uint32_t& entry : entries) entry = unvectorized(Stored::kBook[entry]);

    TENUTO_UNROLL
    for (int step = 0; step < 8; step++)
      widen_step(entries + step * kIndices * kLanes, Stored::signs(block, step),
                 to + kBits * step * sizeof(Words));
    for (int i = 0; i < kScaleWords; i++)
      store(to + (kScales + i) * sizeof(Words), Stored::scales(block, i));
    store_shorts(to + kLayout.words * sizeof(Words), Ints(Stored::half_bits(block)));
  }

 private:
  static constexpr uint32_t kOnes = 0x11111111;  // the lowest bit of each nibble

  TENUTO_INLINE static void widen_step(const uint32_t* entries, Words signs, std::byte* to) {
    const auto entry = [&](int i) { return load<Words>(entries + i * kLanes); };
    Words words[4];
    TENUTO_UNROLL
    for (int n = 0; n < 4; n++) {
      Words spread = byte_of(signs, n) << (kBits - 1);  // signs k and k + 4 both move by 7 k
      spread |= spread << 7;
      spread |= spread << 14;
      words[n] = Stored::kIndices == 4 ? entry(n) : entry(2 * n) | entry(2 * n + 1) << 4;
      words[n] |= spread & kOnes << (kBits - 1);
    }
    TENUTO_UNROLL
    for (int n = 0; n < kBits; n++) {
      if (kBits == 3) words[n] |= words[3] << (3 - n) & kOnes * 8;
      store(to + n * sizeof(Words), words[n]);
    }
  }
};

using IQ1_S = Widened<Type::IQ1_S, IQ1_S_Stored, IQ1Levels, 32>;
using IQ1_M = Widened<Type::IQ1_M, IQ1_M_Stored, IQ1Levels, 16>;
using IQ2_XXS = Widened<Type::IQ2_XXS, IQ2_XXS_Stored, IQ2Levels, 32>;
using IQ2_XS = Widened<Type::IQ2_XS, IQ2_XS_Stored, IQ2Levels, 16>;
using IQ2_S = Widened<Type::IQ2_S, IQ2_S_Stored, IQ2Levels, 16>;
using IQ3_XXS = Widened<Type::IQ3_XXS, IQ3_XXS_Stored, IQ3_XXS_Levels, 32>;
using IQ3_S = Widened<Type::IQ3_S, IQ3_S_Stored, IQ3_S_Levels, 32>;

}  // namespace tenuto::TENUTO_ISA
