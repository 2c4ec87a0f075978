// How a step of weights meets a column of activations. Each way has the same members:
//
//   Activations                        a step's values of a column, as it multiplies by them
//   encode(column, depth, blocks)      makes them, and returns a factor for the column's outputs
//   add(steps, factors, blocks, sums)  sums += step x block, for each panel and each column
//   kMostColumns                       for `add` at once, where that is better than one by one
//   kMostPanels                        in a strip: 3 where that has proved faster, or else 2
//
// Vector operations for 32 weights in each lane:
//
//   Dots 11      Pairs 19 (22 in runs of 16)      Quartets 22      FloatProducts 32
#pragma once

#include "kernels/activations.h"
#include "kernels/steps.h"

namespace tenuto::TENUTO_ISA {

struct FloatProducts {
  static constexpr int kValues = Step<NoCodes>::kValues;
  static constexpr int kMostPanels = kRegisters < 32 ? 2 : 3;
  static constexpr int kMostColumns = kRegisters < 32 ? 4 : 1;

  struct Activations {
    float values[kValues];
  };

  static float encode(const float* column, int64_t depth, Activations* blocks) {
    std::memcpy(blocks, column, depth * sizeof(float));
    return 1;
  }

  template <int panels, int columns>
  TENUTO_INLINE static void add(const Step<NoCodes> (&steps)[panels],
                                const Factors<NoCodes, panels>&, const Activations* blocks,
                                Floats (&sums)[columns][panels]) {
    if constexpr (columns == 1) {
      TENUTO_EACH_PANEL(p) {
        const float* values =
            forgotten(blocks->values);  // each product then does its own broadcast
        TENUTO_UNROLL
        for (int i = 0; i < kValues; i++)
          sums[0][p] = fma(steps[p].weights[i], splat(values[i]), sums[0][p]);
      }
    } else {
      TENUTO_UNROLL
      for (int i = 0; i < kValues; i++) {
        TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) {
          sums[c][p] = computed(fma(steps[p].weights[i], splat(blocks[c].values[i]), sums[c][p]));
        }
      }
    }
  }
};

// sum + a run of weights x activations, from the products of their codes and the activations' sum.
template <class Run>
TENUTO_INLINE inline Floats add_run(Floats sum, Floats products, float activations,
                                    const typename Step<Run>::Factors& factors, int run) {
  sum = fma(products, factors.scale[run], sum);
  return Run::kHasMinimum ? fma(splat(activations), factors.minimum[run], sum) : sum;
}

#ifdef TENUTO_DOT_PRODUCTS

// One instruction adds four products to 32 bits, which nothing can overflow.
template <class Run>
struct Dots {
  static constexpr int kValues = kBlockValues, kRuns = Step<Run>::kRuns, kWords = 8 / kRuns;
  // Each dot product waits for the one before it, so a processor needs several sums under way.
  static constexpr int kMostPanels = 2, kMostColumns = kLanes > 4 ? 4 : 2;
  static constexpr bool kCancelsOffset = Run::kOffset && !kSignedCodes;

  struct Activations {
    int8_t codes[kBlockValues];
    float multiplier;
    int32_t start[kRuns];  // cancels the weights' offset
    float sum[kRuns];      // of multiplier * code, for weights with a minimum
  };

  TENUTO_INLINE static void encode_block(const float* values, float per_unit, Activations& block) {
    const EvenCodes even(values, per_unit, block.codes);
    block.multiplier = float(even.multiplier);
    for (int run = 0; run < kRuns; run++) {
      const int total = sum_of_lanes(even.of_run(run, Run::kValues));
      block.start[run] = -Run::kOffset * total;
      block.sum[run] = float(even.multiplier * total);
    }
  }

  static float encode(const float* column, int64_t depth, Activations* blocks) {
    return quantize(column, depth, EvenCodes::kRange, blocks, encode_block);
  }

  TENUTO_INLINE static Ints operand(Ints codes) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
    if (!kSignedCodes) return codes;
    if (Run::kOffset == 128) return Ints(Words(codes) ^ 0x80808080);  // which undoes Q8_0's
    return Ints(Bytes(codes) - uint8_t(Run::kOffset));
  }

  template <int panels, int columns>
  TENUTO_INLINE static void add_words(const Step<Run> (&steps)[panels], const Activations* blocks,
                                      int first, Ints (&dots)[columns][panels]) {
#ifdef TENUTO_MATRIX_PRODUCTS
    if constexpr (columns == 2) {
      TENUTO_EACH_PANEL(p) {
        Squares squares;
        TENUTO_UNROLL
        for (int i = first; i < first + kWords; i += 2)
          squares.add(operand(steps[p].codes[i]), operand(steps[p].codes[i + 1]),
                      blocks[0].codes + 4 * i, blocks[1].codes + 4 * i);
        TENUTO_EACH_COLUMN(c) dots[c][p] += squares.of_column(c);
      }
      return;
    }
#endif
    TENUTO_UNROLL
    for (int i = first; i < first + kWords; i++) {
      TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) {
        dots[c][p] =
            add_dot(dots[c][p], operand(steps[p].codes[i]), blocks[c].codes + i / 4 * 16, i % 4);
      }
    }
  }

  template <int panels, int columns>
  TENUTO_INLINE static void add(const Step<Run> (&steps)[panels],
                                const Factors<Run, panels>& factors, const Activations* blocks,
                                Floats (&sums)[columns][panels]) {
    TENUTO_UNROLL
    for (int run = 0; run < kRuns; run++) {
      Ints dots[columns][panels];
      TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) {
        dots[c][p] = kCancelsOffset ? splat(blocks[c].start[run]) : Ints{};
      }
      add_words(steps, blocks, run * kWords, dots);
      TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) {
        const Floats products = to_floats(dots[c][p]) * blocks[c].multiplier;
        sums[c][p] = add_run<Run>(sums[c][p], products, blocks[c].sum[run], factors[p], run);
      }
    }
  }
};

template <class Run>
auto fastest_arithmetic(Run) -> Dots<Run>;

#else

inline int32_t pair(int low, int high) { return int32_t(uint16_t(low) | uint32_t(high) << 16); }
inline Ints word_of(const int8_t* codes, int i) { return splat(load<int32_t>(codes + 4 * i)); }

// For small codes: all products of a run go into a pair of 16-bit sums. Where those could
// overflow, the activations get a multiplier with which the codes of each sum average `kMeanCode`.
template <class Run>
struct Pairs {
  static constexpr int kInSum = Run::kValues / 2;
  static constexpr int kMeanCode =
      (INT16_MAX / Run::kReach - kInSum / 2) / kInSum;  // rounding adds
  static constexpr bool kMayOverflow = kInSum * Run::kReach * 127 > INT16_MAX;
  static constexpr int kValues = kBlockValues, kRuns = Step<Run>::kRuns, kWords = 8 / kRuns;
  static constexpr int kMostPanels = kRegisters < 32 || kRuns > 1 ? 2 : 3;
  static constexpr int kMostColumns = kRegisters < 32 ? 4 : 1;

  struct Activations {
    int8_t codes[kBlockValues];
    int32_t multiplier;    // in both halves
    int32_t start[kRuns];  // a pair of sums that cancels the weights' offset
    float sum[kRuns];      // of multiplier * code, for weights with a minimum
  };

  // The largest mean magnitude of the values that share a sum.
  TENUTO_INLINE static float largest_mean(const float* values, float per_unit) {
    Ints largest{};
    for (int run = 0; run < kRuns; run++) {
      Floats sums{};
      for (int i = 0; i < Run::kValues; i += kLanes)
        sums += Floats(magnitude(load<Floats>(values + run * Run::kValues + i) * per_unit));
      sums += swap_lanes<1>(sums);
      sums += swap_lanes<4>(sums);
      if constexpr (kLanes > 8) sums += swap_lanes<8>(sums);
      largest = max(largest, Ints(sums));
    }
    return largest_magnitude(largest) / kInSum;
  }

  TENUTO_INLINE static void encode_block(const float* values, float per_unit, Activations& block) {
    Words side;  // which of the pair a code's product goes to
    for (int lane = 0; lane < kLanes; lane++) side[lane] = lane % 4 / 2 * 16;

    const float at_least = kMayOverflow ? largest_mean(values, per_unit) / kMeanCode : 0;
    const EvenCodes even(values, per_unit, block.codes, at_least);
    block.multiplier = pair(even.multiplier, even.multiplier);
    for (int run = 0; run < kRuns; run++) {
      const int both = sum_of_lanes(Ints(Words(even.of_run(run, Run::kValues)) << side));
      const int low = int16_t(both), high = (both - low) >> 16;
      block.start[run] = pair(-Run::kOffset * low, -Run::kOffset * high);
      block.sum[run] = float(even.multiplier * (low + high));
    }
  }

  static float encode(const float* column, int64_t depth, Activations* blocks) {
    const float range = kMayOverflow ? kMeanCode * (INT16_MAX - 1.0f) : EvenCodes::kRange;
    return quantize(column, depth, range, blocks, encode_block);
  }

  template <int panels, int columns>
  TENUTO_INLINE static void add(const Step<Run> (&steps)[panels],
                                const Factors<Run, panels>& factors, const Activations* blocks,
                                Floats (&sums)[columns][panels]) {
    TENUTO_UNROLL
    for (int run = 0; run < kRuns; run++) {
      Ints pairs[columns][panels];
      TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) {
        pairs[c][p] = Run::kOffset ? splat(blocks[c].start[run]) : Ints{};
      }
      TENUTO_UNROLL
      for (int i = run * kWords; i < (run + 1) * kWords; i++) {
        TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) {
          pairs[c][p] =
              add_byte_products(pairs[c][p], steps[p].codes[i], word_of(blocks[c].codes, i));
        }
      }
      TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) {
        const Floats products = to_floats(dot_pairs(pairs[c][p], splat(blocks[c].multiplier)));
        sums[c][p] = add_run<Run>(sums[c][p], products, blocks[c].sum[run], factors[p], run);
      }
    }
  }
};

// For whole bytes, of which 16 bits hold only one product at its largest. So we make room in the
// activations: the four that share a sum have a multiplier of their own, such that their positive
// codes add up to at most 128, and their negative ones likewise. That is as precise as one scale
// for 32, which wastes as much on the largest of them.
//
//   values        0  1  2  3  4  5  6  7
//   quartet       a  a  b  b  a  a  b  b
struct Quartets {
  static constexpr int kValues = kBlockValues;
  static constexpr int kMostPanels = 2, kMostColumns = kRegisters < 32 ? 4 : 1;
  static constexpr float kSide = 124;  // rounding adds up to 2, and equal values divide it evenly
  static constexpr int kLargestMultiplier = INT32_MAX / (kBlockValues / 4 * 128 * 255);

  struct Activations {
    int8_t codes[kBlockValues];
    int32_t multipliers[kBlockValues / 8];  // a's and b's
    int32_t start;                          // cancels the weights' offset
  };

  TENUTO_INLINE static Floats quartet_sums(Floats x) {
    x += swap_lanes<1>(x);
    return x + swap_lanes<4>(x);
  }

  TENUTO_INLINE static void encode_block(const float* values, float per_unit, Activations& block) {
    Floats total{};
    for (int i = 0; i < kBlockValues; i += kLanes) {
      const Floats x = load<Floats>(values + i) * per_unit;
      const Floats side = max(quartet_sums(max(x, Floats{})), quartet_sums(max(-x, Floats{})));
      const Ints multipliers = __builtin_convertvector(side * (1 / kSide), Ints) + 1;
      const Ints codes = nearest(x / to_floats(multipliers));
      store_bytes(block.codes + i, codes);
      for (int lane = 0; lane < kLanes; lane += 8)
        block.multipliers[(i + lane) / 8] = pair(multipliers[lane], multipliers[lane + 2]);
      total = fma(to_floats(codes), to_floats(multipliers), total);  // is exact
    }
    block.start = -WholeBytes::kOffset * sum_of_lanes(nearest(total));
  }

  static float encode(const float* column, int64_t depth, Activations* blocks) {
    return quantize(column, depth, kSide / 4 * (kLargestMultiplier - 2), blocks, encode_block);
  }

  template <int panels, int columns>
  TENUTO_INLINE static void add(const Step<WholeBytes> (&steps)[panels],
                                const Factors<WholeBytes, panels>& factors,
                                const Activations* blocks, Floats (&sums)[columns][panels]) {
    Words dots[columns][panels];
    TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) dots[c][p] = Words(splat(blocks[c].start));
    TENUTO_UNROLL
    for (int i = 0; i < 8; i += 2) {
      TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) {
        Ints pairs = add_byte_products(Ints{}, steps[p].codes[i], word_of(blocks[c].codes, i));
        pairs = add_byte_products(pairs, steps[p].codes[i + 1], word_of(blocks[c].codes, i + 1));
        dots[c][p] =
            computed(dots[c][p] + Words(dot_pairs(pairs, splat(blocks[c].multipliers[i / 2]))));
      }
    }
    TENUTO_EACH_COLUMN(c) TENUTO_EACH_PANEL(p) {
      sums[c][p] = fma(to_floats(Ints(dots[c][p])), factors[p].scale[0], sums[c][p]);
    }
  }
};

template <int values, int offset, int reach, bool has_minimum>
auto fastest_arithmetic(Codes<values, offset, reach, has_minimum> run) -> Pairs<decltype(run)>;
auto fastest_arithmetic(WholeBytes) -> Quartets;

#endif

auto fastest_arithmetic(NoCodes) -> FloatProducts;

template <class Rule>
using ArithmeticFor = decltype(fastest_arithmetic(typename Rule::Run{}));

}  // namespace tenuto::TENUTO_ISA
