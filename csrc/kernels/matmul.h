// One thread's piece of a matrix product: how it is cut into strips of weights, which each meet a
// tile of activations.
#pragma once

#include <algorithm>

#include "kernels/pack.h"
#include "kernels/strip.h"

namespace tenuto::TENUTO_ISA {

// An input in the form that an arithmetic wants: a line with its factor, and then its blocks.
template <class Arithmetic>
struct Encoded {
  using Activations = typename Arithmetic::Activations;

  static size_t bytes(int64_t depth) {
    return kCacheLine + whole_lines(depth / Arithmetic::kValues * sizeof(Activations));
  }

  static void encode(const float* column, void* to, int64_t depth) {
    auto* blocks = reinterpret_cast<Activations*>(static_cast<std::byte*>(to) + kCacheLine);
    store(to, Arithmetic::encode(column, depth, blocks));
  }

  float factor() const { return load<float>(data); }
  const Activations* blocks() const {
    return reinterpret_cast<const Activations*>(data + kCacheLine);
  }

  const std::byte* data;
};

// Its scratch memory holds a tile, and then a strip.
template <class Rule>
class Multiplication {
 public:
  using Input = Encoded<ArithmeticFor<Rule>>;

  static size_t scratch_bytes(int64_t depth, int64_t columns) {
    return tile_bytes(depth, columns) + kMostPanels * panel_bytes(depth);
  }

  static void run(const Piece& piece, bool same_inputs, std::byte* scratch) {
    Multiplication self(piece, scratch);
    int64_t row = 0;
    if (piece.column_count == 1) {
      for (; !piece.row_stride && row + 4 * kLanes <= piece.rows; row += 4 * kLanes)
        self.multiply<4, 1>(row);
      for (; row < piece.rows; row += 2 * kLanes) self.multiply<2, 1>(row);
      return;
    }
    if (!same_inputs) self.fill_tile();
    for (; row + 2 * kMostPanels * kLanes <= piece.rows; row += 2 * kMostPanels * kLanes)
      for (int half = 0; half < 2; half++)
        self.multiply<kMostPanels, 0>(row + half * kMostPanels * kLanes);
    for (; row < piece.rows; row += 2 * kLanes) self.multiply<2, 0>(row);
  }

 private:
  using Activations = typename Input::Activations;
  static constexpr int kMostPanels = ArithmeticFor<Rule>::kMostPanels;

  static size_t panel_bytes(int64_t depth) {
    return Packing{Rule::kLayout, kLanes, kLanes, depth}.panel_bytes();
  }

  static size_t tile_bytes(int64_t depth, int64_t columns) {
    const int64_t blocks = std::min(columns, kGroupColumns) * depth / ArithmeticFor<Rule>::kValues;
    return whole_lines(blocks * sizeof(Activations));
  }

  Multiplication(const Piece& piece, std::byte* scratch)
      : piece_(piece),
        panel_bytes_(panel_bytes(piece.depth)),
        input_bytes_(Input::bytes(piece.depth)),
        tile_(reinterpret_cast<Activations*>(scratch)),
        strip_(scratch + tile_bytes(piece.depth, piece.column_count)) {}

  Input input(int64_t c) const { return {piece_.inputs + piece_.columns[c].input * input_bytes_}; }
  float* out(int64_t c) const { return piece_.out_of(piece_.columns[c]); }

  void fill_tile() const {
    const int64_t columns = piece_.column_count;
    const int64_t blocks = piece_.depth / ArithmeticFor<Rule>::kValues;
    for (int64_t c = 0; c < columns; c++) {
      const Activations* from = input(c).blocks();
      for (int64_t block = 0; block < blocks; block++) tile_[block * columns + c] = from[block];
    }
  }

  template <int panels, int Known>
  void multiply(int64_t row) const {
    const int64_t columns = Known ? Known : piece_.column_count;
    for (int64_t c = 0; c < columns; c++)  // or storing the sums waits for each line in turn
      for (int p = 0; p < panels; p++) __builtin_prefetch(out(c) + row + p * kLanes, 1, 2);

    const int64_t rows = std::min<int64_t>(piece_.rows - row, panels * kLanes);
    const Strip strip{panels_of(row, rows), panel_bytes_, rows > kLanes ? panel_bytes_ : 0};
    Floats sums[kGroupColumns][panels];
    if (Known || ArithmeticFor<Rule>::kMostColumns == 1 || columns < kManyColumns)
      multiply_few<Rule, Known>(strip, Known == 1 ? input(0).blocks() : tile_, columns, sums);
    else if constexpr (!Known && ArithmeticFor<Rule>::kMostColumns > 1)
      multiply_many<Rule>(strip, tile_, columns, sums);

    for (int64_t c = 0; c < columns; c++)
      for (int p = 0; p < panels && p * kLanes < rows; p++)
        store_first(out(c) + row + p * kLanes, sums[c][p] * input(c).factor(), rows - p * kLanes);
  }

  const std::byte* panels_of(int64_t row, int64_t rows) const {
    const size_t stride = piece_.row_stride;
    if (!stride) return piece_.weights + row / kLanes * panel_bytes_;
    pack<Rule>(piece_.weights + row * stride, stride, rows, piece_.depth, strip_);
    return strip_;
  }

  const Piece piece_;
  const int64_t panel_bytes_;
  const size_t input_bytes_;
  Activations* const tile_;
  std::byte* const strip_;
};

template <class Rule, class Input = typename Multiplication<Rule>::Input>
constexpr Format tuned{Rule::kType,
                       Rule::kLayout,
                       kIsWidened<Rule>,
                       pack<Rule>,
                       Input::bytes,
                       Input::encode,
                       Multiplication<Rule>::scratch_bytes,
                       Multiplication<Rule>::run};

}  // namespace tenuto::TENUTO_ISA
