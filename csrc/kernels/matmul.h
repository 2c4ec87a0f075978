// Quantized matrix products. A lane is a weight row, so nothing is ever summed across lanes:
//
//              a panel of weights            a tile of activations              sums
//   lane 0   [block 0][block 1] ...       [block 0: column 0, 1, ... n]     [column 0]
//   lane 1   [block 0][block 1] ...   x   [block 1: column 0, 1, ... n]  =  [column 1]
//    ...                                   ...                                ...
//
// A block of weights is unpacked into registers once, and meets every column of the tile there.
// Each sum takes its blocks in order, whatever the tile holds, which makes it independent of
// batching.
#pragma once

#include <algorithm>

#include "kernels/activations.h"
#include "kernels/formats.h"

namespace tenuto::TENUTO_ISA {

// A strip is the panels that are multiplied together: as many as the registers can hold unpacked.
// They share the activations' loads, and memory delivers two streams faster than one.
constexpr int kStripPanels = kRegisters / 16;
constexpr int kStripRows = kStripPanels * kLanes;
constexpr int64_t kTileColumns = 32;
constexpr int64_t kStripsPerPass = 64 / kStripRows;  // stay in L2 while every tile passes over them
constexpr int64_t kPrefetchBytes = 2048 / kStripPanels;
constexpr int64_t kPieceBytes = 32 * 1024;  // the least work that is worth handing to a thread

// Up to this many columns, quantizing them on every thread costs less than waiting for each other.
constexpr int64_t kPrivateColumns = 1;

struct Strip {
  const std::byte* data;
  int64_t panel_bytes;
  int64_t panel_stride;  // 0 in a last strip that lacks a panel: its one panel is done twice
};

using StripSums = Floats[kStripPanels];

template <class Rule>
TENUTO_INLINE inline void add_steps(const Step (&steps)[kStripPanels], const Activations& block,
                                    StripSums& sums) {
  const int position = steps[0].position % kBlockValues;
  const bool has_offset = Rule::kOffset && steps[0].offset_applies;
  Ints pairs[kStripPanels];
  for (Ints& pair : pairs)
    pair = has_offset ? splat(block.start[position / Rule::kRunValues]) : Ints{};
  TENUTO_UNROLL
  for (int i = 0; i < Rule::kRunValues / 4; i++) {
    const Ints four = splat(load<int32_t>(block.codes + position + 4 * i));
    for (int p = 0; p < kStripPanels; p++)
      pairs[p] = add_byte_products(pairs[p], Ints(steps[p].codes[i]), four);
  }
  const Ints multiplier = splat(block.multiplier);
  const Floats block_sum = splat(block.sum);
  for (int p = 0; p < kStripPanels; p++) {
    sums[p] = fma(to_floats(dot_pairs(pairs[p], multiplier)), steps[p].scale, sums[p]);
    if (Rule::kHasMinimum) sums[p] = fma(block_sum, steps[p].minimum, sums[p]);
  }
}

// sums[column] = strip x tile[column]. Known, if not 0, is the number of columns.
template <class Rule, int Known>
void multiply_strip(const Strip strip, const Activations* tile, int64_t columns,
                    StripSums* __restrict sums) {
  constexpr int kBytes = kLanes * Rule::kLayout.bytes(), kStepBytes = kBytes / Rule::kSteps;
  if (Known) columns = Known;
  std::memset(sums, 0, columns * sizeof(StripSums));

  for (int64_t at = 0; at < strip.panel_bytes; at += kBytes) {
    TENUTO_UNROLL
    for (int index = 0; index < Rule::kSteps; index++) {
      // From the block's end, since its first step already needs the scales that lie there.
      int64_t ahead = at + kBytes + index * kStepBytes + kPrefetchBytes;
      if (ahead >= strip.panel_bytes) ahead += (kStripPanels - 1) * strip.panel_bytes;

      Step steps[kStripPanels];
      TENUTO_UNROLL
      for (int p = 0; p < kStripPanels; p++) {
        const std::byte* panel = strip.data + p * strip.panel_stride;
        for (int byte = 0; byte < kStepBytes; byte += kCacheLine)
          __builtin_prefetch(panel + ahead + byte);
        steps[p] = Rule::step(Block{panel + at, Rule::kLayout.words}, index);
      }

      const Activations* blocks = tile + steps[0].position / kBlockValues * columns;
      for (int64_t c = 0; c < columns; c++) add_steps<Rule>(steps, blocks[c], sums[c]);
    }
    tile += Rule::kLayout.values / kBlockValues * columns;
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

    const int64_t strip_work = kStripPanels * self.panel_bytes_ * product.column_count;
    const int64_t grain = 1 + kPieceBytes * product.group_count / strip_work;
    team.share(product.group_count * self.strips_, grain,
               [&](Range strips) { self.multiply_strips(strips); });
  }

 private:
  Multiplication(const Product& product, std::byte* scratch)
      : product_(product),
        panel_bytes_(Packing{Rule::kLayout, kLanes, product.rows, product.depth}.panel_bytes()),
        strips_((product.rows + kStripRows - 1) / kStripRows),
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
          units_[c] =
              quantize<Rule>(product_.columns[c].in, product_.depth, tile + (c - first), columns);
      });
  }

  // The range counts strips through all groups.
  void multiply_strips(Range range) const {
    for (int64_t next = range.begin, count; next < range.end; next += count) {
      const Product::Group& group = product_.groups[next / strips_];
      const int64_t first_strip = next % strips_;
      count = std::min({kStripsPerPass, range.end - next, strips_ - first_strip});
      for_each_tile(group, [&](int64_t first, int64_t columns) {
        for (int64_t strip = first_strip; strip < first_strip + count; strip++)
          multiply_tile(group.weights, strip * kStripRows, first, columns);
      });
    }
  }

  void multiply_tile(const std::byte* weights, int64_t row, int64_t first, int64_t columns) const {
    const int64_t rows_left = product_.rows - row;
    const Strip strip{weights + row / kLanes * panel_bytes_, panel_bytes_,
                      rows_left > kLanes ? panel_bytes_ : 0};
    for (int64_t c = 0; c < columns; c++)  // or storing the sums waits for each line in turn
      for (int p = 0; p < kStripPanels; p++)
        __builtin_prefetch(product_.columns[first + c].out + row + p * kLanes, 1, 2);

    StripSums sums[kTileColumns];
    const auto kernel = columns == 1 ? multiply_strip<Rule, 1> : multiply_strip<Rule, 0>;
    kernel(strip, blocks_ + first * blocks_per_column_, columns, sums);

    for (int64_t c = 0; c < columns; c++)
      for (int p = 0; p < kStripPanels && p * kLanes < rows_left; p++)
        store_first(product_.columns[first + c].out + row + p * kLanes,
                    sums[c][p] * units_[first + c], rows_left - p * kLanes);
  }

  const Product& product_;
  const int64_t panel_bytes_, strips_, blocks_per_column_;
  Activations* const blocks_;  // tile after tile
  float* const units_;
};

template <class Rule>
constexpr Format tuned{Rule::kType, Rule::kLayout, Multiplication<Rule>::scratch_bytes,
                       Multiplication<Rule>::run};

}  // namespace tenuto::TENUTO_ISA
