// Matrix products: how one is cut into strips of weights and tiles of activations, and shared out.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/encoded.h"
#include "kernels/pack.h"
#include "kernels/strip.h"

namespace tenuto::TENUTO_ISA {

constexpr int64_t kPieceBytes = 32 * 1024;  // the least work that is worth handing to a thread

// One thread's part in a product. Its scratch memory holds a tile, and then a strip.
template <class Rule>
class Multiplication {
 public:
  using Inputs = Encoded<ArithmeticFor<Rule>>;
  using Activations = typename Inputs::Activations;

  static size_t scratch_bytes(int64_t depth, int64_t columns) {
    return tile_bytes(depth, columns) + kMostPanels * panel_bytes(depth) + kAlignment;
  }

  // Threads take pairs of panels, and three pairs at once if there are plenty.
  static void run(const Product& product, const Team& team, std::byte* inputs, std::byte* scratch) {
    Multiplication self(product, Inputs(product, team, inputs), scratch);
    const int64_t pairs = (product.rows + 2 * kLanes - 1) / (2 * kLanes);
    const int64_t all_pairs = product.group_count * pairs;
    const int64_t pair_work = 2 * self.panel_bytes_ * product.column_count / product.group_count;
    const int64_t least = kMostPanels == 3 && all_pairs >= 12 * team.size ? 3 : 1;
    team.share(all_pairs, std::max(least, 1 + kPieceBytes / pair_work), [&](Range range) {
      for (int64_t next = range.begin, count; next < range.end; next += count) {
        const int64_t first = next % pairs;
        count = std::min(range.end - next, pairs - first);
        const int64_t end = std::min(product.rows, (first + count) * 2 * kLanes);
        self.multiply_rows(product.groups[next / pairs], {first * 2 * kLanes, end});
      }
    });
  }

 private:
  static constexpr int kMostPanels = ArithmeticFor<Rule>::kMostPanels;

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

  void multiply_rows(const Product::Group& group, Range rows) {
    int64_t row = rows.begin;
    if (group.columns == 1) {
      for (; row < rows.end; row += 2 * kLanes) multiply<2, 1>(group, row);
      return;
    }
    for (; row + 2 * kMostPanels * kLanes <= rows.end; row += 2 * kMostPanels * kLanes)
      for (int half = 0; half < 2; half++)
        multiply<kMostPanels, 0>(group, row + half * kMostPanels * kLanes);
    for (; row < rows.end; row += 2 * kLanes) multiply<2, 0>(group, row);
  }

  template <int panels, int Known>
  void multiply(const Product::Group& group, int64_t row) {
    const Product::Column* columns = product_.columns + group.first_column;
    for (int64_t c = 0; c < group.columns; c++)  // or storing the sums waits for each line in turn
      for (int p = 0; p < panels; p++) __builtin_prefetch(columns[c].out + row + p * kLanes, 1, 2);

    const int64_t rows = std::min<int64_t>(product_.rows - row, panels * kLanes);
    const Strip strip{panels_of(group, row, rows), panel_bytes_, rows > kLanes ? panel_bytes_ : 0};
    const Activations* tile = Known == 1 ? inputs_.blocks(columns->input) : tile_of(group);
    Floats sums[kGroupColumns][panels];
    multiply_strip<Rule, Known>(strip, tile, group.columns, sums);

    for (int64_t c = 0; c < group.columns; c++)
      for (int p = 0; p < panels && p * kLanes < rows; p++)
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
