// Matrix products. A lane is a weight row, so nothing is ever summed across lanes:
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
#include <utility>

#include "kernels/arithmetic.h"
#include "kernels/encoded.h"
#include "kernels/pack.h"

namespace tenuto::TENUTO_ISA {

constexpr int kPrefetchBytes = 2560 / kStripPanels;
constexpr int64_t kPieceBytes = 32 * 1024;  // the least work that is worth handing to a thread

template <class Rule>
constexpr int kBlockBytes = Rule::kLayout.bytes() * kLanes;  // in a panel
template <class Rule>
constexpr int kStepsOf = Rule::kLayout.values / Step<typename Rule::Run>::kValues;

struct Strip {
  const std::byte* data;
  int64_t panel_bytes;
  int64_t panel_stride;  // 0 in a last strip that lacks a panel: its one panel is done twice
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
template <class Rule, class Activations>
TENUTO_INLINE inline void add_block(const std::byte* block, const std::byte* ahead, int64_t stride,
                                    const Activations* tile, int64_t columns,
                                    StripSums* __restrict sums) {
  using Run = typename Rule::Run;
  Factors<Run> factors[kStepsOf<Rule>];
  TENUTO_EACH_PANEL(p) {
    TENUTO_UNROLL
    for (int step = 0; step < kStepsOf<Rule>; step++)
      factors[step][p].template find<Rule>(block_at<Rule>(block + p * stride), step);
  }

  TENUTO_UNROLL
  for (int step = 0; step < kStepsOf<Rule>; step++, tile += columns) {
    Steps<Run> steps;
    TENUTO_EACH_PANEL(p) {
      prefetch_part(forgotten(ahead + p * stride), kBlockBytes<Rule>, step, kStepsOf<Rule>);
      steps[p].template unpack<Rule>(block_at<Rule>(forgotten(block + p * stride)), step);
    }
    int64_t c = 0;
    do {
      StripSums updated;
      TENUTO_EACH_PANEL(p) updated[p] = sums[c][p];
      ArithmeticFor<Rule>::add(steps, factors[step], tile[c], updated);
      TENUTO_EACH_PANEL(p) sums[c][p] = updated[p];
    } while (++c < columns);
  }
}

// sums[column] = strip x tile[column]. Known, if not 0, is the number of columns.
template <class Rule, int Known, class Activations>
__attribute__((flatten)) void multiply_strip(const Strip strip, const Activations* tile,
                                             int64_t columns, StripSums* __restrict sums) {
  if (Known) columns = Known;
  std::memset(sums, 0, columns * sizeof(StripSums));
  const std::byte* const end = strip.data + strip.panel_bytes;
  for (const std::byte* block = strip.data; block < end; block += kBlockBytes<Rule>) {
    // At least a block, whose first step already needs the scales at its end.
    const std::byte* ahead = block + std::max(kBlockBytes<Rule>, kPrefetchBytes);
    if (ahead >= end) ahead += (kStripPanels - 1) * strip.panel_bytes;
    add_block<Rule>(block, ahead, strip.panel_stride, tile, columns, sums);
    tile += kStepsOf<Rule> * columns;
  }
}

// One thread's part in a product. Its scratch memory holds a tile, and then a strip.
template <class Rule>
class Multiplication {
 public:
  using Inputs = Encoded<ArithmeticFor<Rule>>;
  using Activations = typename Inputs::Activations;

  static size_t scratch_bytes(int64_t depth, int64_t columns) {
    return tile_bytes(depth, columns) + kStripPanels * panel_bytes(depth) + kAlignment;
  }

  static void run(const Product& product, const Team& team, std::byte* inputs, std::byte* scratch) {
    Multiplication self(product, Inputs(product, team, inputs), scratch);
    const int64_t strips = (product.rows + kStripRows - 1) / kStripRows;
    const int64_t strip_work = kStripPanels * self.panel_bytes_ * product.column_count;
    const int64_t grain = 1 + kPieceBytes * product.group_count / strip_work;
    team.share(product.group_count * strips, grain, [&](Range range) {
      for (int64_t next = range.begin; next < range.end; next++)
        self.multiply(product.groups[next / strips], next % strips * kStripRows);
    });
  }

 private:
  static size_t panel_bytes(int64_t depth) {
    return Packing{Rule::kLayout, kLanes, kLanes, depth}.panel_bytes();
  }

  static size_t tile_bytes(int64_t depth, int64_t columns) {
    return std::min(columns, kGroupColumns) * depth / ArithmeticFor<Rule>::kValues *
           sizeof(Activations);
  }

  Multiplication(const Product& product, Inputs inputs, std::byte* scratch)
      : product_(product),
        inputs_(inputs),
        panel_bytes_(panel_bytes(product.depth)),
        tile_(reinterpret_cast<Activations*>(scratch)),
        strip_(aligned(scratch + tile_bytes(product.depth, product.column_count))) {}

  void multiply(const Product::Group& group, int64_t row) {
    const Product::Column* columns = product_.columns + group.first_column;
    for (int64_t c = 0; c < group.columns; c++)  // or storing the sums waits for each line in turn
      for (int p = 0; p < kStripPanels; p++)
        __builtin_prefetch(columns[c].out + row + p * kLanes, 1, 2);

    const int64_t rows = std::min<int64_t>(product_.rows - row, kStripRows);
    const Strip strip{panels_of(group, row, rows), panel_bytes_, rows > kLanes ? panel_bytes_ : 0};
    StripSums sums[kGroupColumns];
    if (group.columns == 1)
      multiply_strip<Rule, 1>(strip, inputs_.blocks(columns->input), 1, sums);
    else
      multiply_strip<Rule, 0>(strip, tile_of(group), group.columns, sums);

    for (int64_t c = 0; c < group.columns; c++)
      for (int p = 0; p < kStripPanels && p * kLanes < rows; p++)
        store_first(columns[c].out + row + p * kLanes,
                    sums[c][p] * inputs_.factor(columns[c].input), rows - p * kLanes);
  }

  const std::byte* panels_of(const Product::Group& group, int64_t row, int64_t rows) const {
    const size_t stride = product_.row_stride;
    if (!stride) return group.weights + row / kLanes * panel_bytes_;
    pack<Rule>(group.weights + row * stride, stride, rows, product_.depth, strip_);
    return strip_;
  }

  const Activations* tile_of(const Product::Group& group) {
    if (std::exchange(tiled_, &group) == &group) return tile_;
    const int64_t columns = group.columns, blocks = product_.depth / ArithmeticFor<Rule>::kValues;
    for (int64_t c = 0; c < columns; c++) {
      const Activations* from = inputs_.blocks(product_.columns[group.first_column + c].input);
      for (int64_t block = 0; block < blocks; block++) tile_[block * columns + c] = from[block];
    }
    return tile_;
  }

  const Product& product_;
  const Inputs inputs_;
  const int64_t panel_bytes_;
  Activations* const tile_;
  std::byte* const strip_;
  const Product::Group* tiled_ = nullptr;
};

template <class Rule, class Inputs = typename Multiplication<Rule>::Inputs>
constexpr Format tuned{Rule::kType,
                       Rule::kLayout,
                       pack<Rule>,
                       Inputs::bytes,
                       Inputs::encode,
                       Multiplication<Rule>::scratch_bytes,
                       Multiplication<Rule>::run};

}  // namespace tenuto::TENUTO_ISA
