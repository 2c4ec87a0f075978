// Quantized matrix products. A lane is a weight row, so nothing is ever summed across lanes:
//
//              a panel of weights            a tile of activations              sums
//   lane 0   [block 0][block 1] ...       [block 0: column 0, 1, ... n]     [column 0]
//   lane 1   [block 0][block 1] ...   x   [block 1: column 0, 1, ... n]  =  [column 1]
//    ...                                   ...                                ...
//
// A block of weights is unpacked into registers once, and meets every column of the tile there.
// Each sum takes its blocks in order, whatever the tile holds, which makes it independent of batching.
#pragma once

#include <algorithm>

#include "kernels/activations.h"
#include "kernels/formats.h"

namespace tenuto::TENUTO_ISA {

constexpr int64_t kTileColumns = 32;
constexpr int64_t kPanelsPerPass = 64 / kLanes;  // stay in L2 while every tile passes over them
constexpr int64_t kPrefetchBytes = 2048;
constexpr int64_t kPieceBytes = 32 * 1024;  // the least work that is worth handing to a thread

// Up to this many columns, quantizing them on every thread costs less than waiting for each other.
constexpr int64_t kPrivateColumns = 1;

template <class Run>
TENUTO_INLINE inline Floats add_step(const Run& step, const Activations& block, int position,
                                     Floats sum) {
  Ints pairs = Run::kOffset ? splat(block.start[position / Run::kValues]) : Ints{};
  TENUTO_UNROLL
  for (int i = 0; i < Run::kValues / 4; i++)
    pairs = add_byte_products(pairs, Ints(step.codes[i]),
                              splat(load<int32_t>(block.codes + position + 4 * i)));
  sum = fma(to_floats(dot_pairs(pairs, splat(block.multiplier))), step.scale, sum);
  return Run::kHasMinimum ? fma(splat(block.sum), step.minimum, sum) : sum;
}

// sums[column] = panel x tile[column]. Known, if not 0, is the number of columns.
template <class Rule, int Known>
void multiply_panel(const std::byte* panel, const Activations* tile, int64_t depth, int64_t columns,
                    Floats* __restrict sums) {
  static constexpr Layout kLayout = Rule::kLayout;
  constexpr int kBytes = kLanes * kLayout.bytes();
  constexpr int kBytesPerStep = kBytes * Rule::Run::kValues / kLayout.values;
  if (Known) columns = Known;
  for (int64_t column = 0; column < columns; column++) sums[column] = Floats{};

  for (int64_t done = 0; done < depth; done += kLayout.values) {
    Rule::unpack(Block{panel, kLayout.words}, [&](int position, const auto& step) TENUTO_INLINE {
      const std::byte* ahead = panel + kPrefetchBytes + position * kBytes / kLayout.values;
      TENUTO_UNROLL
      for (int byte = 0; byte < kBytesPerStep; byte += kCacheLine) __builtin_prefetch(ahead + byte);

      const Activations* blocks = tile + position / kBlockValues * columns;
#pragma GCC unroll 2
      for (int64_t column = 0; column < columns; column++)
        sums[column] = add_step(step, blocks[column], position % kBlockValues, sums[column]);
    });
    panel += kBytes;
    tile += kLayout.values / kBlockValues * columns;
  }
}

template <class Rule>
class Multiplication {
 public:
  static size_t scratch_bytes(int64_t depth, int64_t columns, int threads) {
    return copy_bytes(depth, columns) * (columns <= kPrivateColumns ? threads : 1);
  }

  static void run(const Product& product, const Team& team, std::byte* scratch) {
    const bool in_private = product.column_count <= kPrivateColumns;
    if (in_private) scratch += team.index * copy_bytes(product.depth, product.column_count);
    const Multiplication self(product, scratch);

    const Team quantizers = in_private ? team.alone() : team;
    self.quantize_columns(quantizers.part(product.column_count));
    quantizers.wait();

    const int64_t panel_work = self.packing_.panel_bytes() * product.column_count;
    const int64_t grain = 1 + kPieceBytes * product.group_count / panel_work;
    team.share(product.group_count * self.packing_.panels(), grain,
               [&](Range panels) { self.multiply_panels(panels); });
  }

 private:
  Multiplication(const Product& product, std::byte* scratch)
      : product_(product),
        packing_{Rule::kLayout, kLanes, product.rows, product.depth},
        blocks_per_column_(product.depth / kBlockValues),
        blocks_(reinterpret_cast<Activations*>(scratch)),
        units_(reinterpret_cast<float*>(blocks_ + blocks_per_column_ * product.column_count)) {}

  static size_t copy_bytes(int64_t depth, int64_t columns) {
    const size_t bytes = columns * (depth / kBlockValues * sizeof(Activations) + sizeof(float));
    return (bytes / kCacheLine + 1) * kCacheLine;
  }

  // Calls visit(first column, columns) for tiles of nearly equal size.
  template <class Visit>
  static void for_each_tile(const Product::Group& group, Visit visit) {
    const int64_t tiles = (group.columns + kTileColumns - 1) / kTileColumns;
    const int64_t size = (group.columns + tiles - 1) / tiles;
    for (int64_t done = 0; done < group.columns; done += size)
      visit(group.first_column + done, std::min(size, group.columns - done));
  }

  void quantize_columns(Range mine) const {
    for (int64_t g = 0; g < product_.group_count; g++)
      for_each_tile(product_.groups[g], [&](int64_t first, int64_t columns) {
        Activations* tile = blocks_ + first * blocks_per_column_;
        for (int64_t c = std::max(first, mine.begin); c < std::min(first + columns, mine.end); c++)
          units_[c] = quantize<typename Rule::Run>(product_.columns[c].in, product_.depth,
                                                   tile + (c - first), columns);
      });
  }

  // The range counts panels through all groups.
  void multiply_panels(Range range) const {
    const int64_t panels = packing_.panels();
    for (int64_t next = range.begin, count; next < range.end; next += count) {
      const Product::Group& group = product_.groups[next / panels];
      const int64_t first_panel = next % panels;
      count = std::min({kPanelsPerPass, range.end - next, panels - first_panel});
      for_each_tile(group, [&](int64_t first, int64_t columns) {
        for (int64_t panel = first_panel; panel < first_panel + count; panel++)
          multiply_tile(group.weights, panel, first, columns);
      });
    }
  }

  void multiply_tile(const std::byte* weights, int64_t panel, int64_t first, int64_t columns) const {
    Floats sums[kTileColumns];
    const auto kernel = columns == 1 ? multiply_panel<Rule, 1> : multiply_panel<Rule, 0>;
    kernel(weights + panel * packing_.panel_bytes(), blocks_ + first * blocks_per_column_,
           product_.depth, columns, sums);

    const int64_t row = panel * kLanes, rows_left = product_.rows - row;
    for (int64_t c = 0; c < columns; c++) {
      const Floats result = sums[c] * units_[first + c];
      float* out = product_.columns[first + c].out + row;
      if (rows_left >= kLanes)
        store(out, result);
      else
        std::memcpy(out, &result, rows_left * sizeof(float));
    }
  }

  const Product& product_;
  const Packing packing_;
  const int64_t blocks_per_column_;
  Activations* const blocks_;  // tile after tile
  float* const units_;
};

template <class Rule>
constexpr Format tuned{Rule::kType, Rule::kLayout, Multiplication<Rule>::scratch_bytes,
                       Multiplication<Rule>::run};

}  // namespace tenuto::TENUTO_ISA
