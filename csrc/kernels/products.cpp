#include "kernels/products.h"

#include <algorithm>
#include <cstring>

namespace tenuto {
namespace {

using Weights = Products::Weights;

// The least work that is worth handing to a thread.
constexpr int64_t kPieceProducts = 32 * 1024, kPieceInputValues = 8 * 1024;

// Which inputs a thread's last piece had. The kernel still has them in that thread's scratch.
struct LastInputs {
  const std::byte* encoded;
  const Column* columns;
};

// Some rows of one of the weights, in all groups. The loop's units are their pairs of panels.
struct Band {
  const Weights* weights;
  const std::byte* encoded;
  Range shard, rows;  // those that a node owns, and the band's own among them
  int64_t pairs, first_unit;
};

// The first of the weights whose inputs are encoded like those of this one.
size_t first_alike(const std::vector<Weights>& all, size_t of) {
  size_t first = 0;
  while (all[first].encoding != all[of].encoding) first++;
  return first;
}

// Where the inputs of one of the weights lie. Past the last weights, where all inputs end.
size_t inputs_offset(const Products& products, size_t of) {
  const auto& all = products.weights;
  size_t bytes = 0;
  for (size_t i = 0, end = of < all.size() ? first_alike(all, of) : of; i < end; i++)
    if (first_alike(all, i) == i) bytes += whole_lines(all[i].input_bytes * products.inputs.size());
  return bytes;
}

size_t thread_bytes(const Products& products) {
  size_t bytes = 0;
  for (const Weights& weights : products.weights)
    if (weights.format)
      bytes =
          std::max(bytes, weights.format->scratch_bytes(products.depth, products.columns.size()));
  return kAlignment + whole_lines(bytes);
}

void encode(const Products& products, Team& team, std::byte* scratch) {
  team.share(products.inputs.size(), 1 + kPieceInputValues / products.depth, [&](Range range, int) {
    for (size_t w = 0; w < products.weights.size(); w++) {
      if (first_alike(products.weights, w) != w) continue;
      const Weights& weights = products.weights[w];
      std::byte* encoded = scratch + inputs_offset(products, w);
      for (int64_t i = range.begin; i < range.end; i++)
        weights.encoding(products.inputs[i], encoded + i * weights.input_bytes, products.depth);
    }
  });
}

void multiply_plain(const Piece& piece, const Weights& weights) {
  constexpr int64_t kRows = 16;  // stay in the cache while every column passes over them
  for (int64_t first = 0; first < piece.rows; first += kRows)
    for (const Column* column = piece.columns; column < piece.columns + piece.column_count;
         column++)
      for (int64_t row = first; row < std::min(piece.rows, first + kRows); row++)
        weights.dot(int(piece.depth), piece.out_of(*column) + row, 0,
                    piece.weights + row * piece.row_stride, 0,
                    piece.inputs + column->input * weights.input_bytes, 0, 1);
}

void multiply(const Products& products, const Band& band, const Products::Group& group, Range rows,
              std::byte* scratch) {
  const Weights& weights = *band.weights;
  Piece piece{weights.data.at(rows.begin, group.matrix[0], group.matrix[1]),
              weights.data.stride[0],
              rows.size(),
              products.depth,
              band.encoded,
              products.columns.data() + group.columns.begin,
              group.columns.size(),
              weights.out + rows.begin,
              weights.rows};
  if (!weights.format) return multiply_plain(piece, weights);
  if (!piece.row_stride) {
    const Packing packing{weights.format->layout, products.lanes, weights.rows, products.depth,
                          weights.matrices[0] * weights.matrices[1]};
    const int64_t matrix = group.matrix[1] * weights.matrices[0] + group.matrix[0];
    piece.weights += packing.offset(band.shard, matrix, rows.begin);
  }
  auto& last = *reinterpret_cast<LastInputs*>(scratch);
  const bool same_inputs = last.encoded == piece.inputs && last.columns == piece.columns;
  last = {piece.inputs, piece.columns};
  weights.format->multiply(piece, same_inputs, scratch + kAlignment);
}

}  // namespace

void Products::add_columns(int64_t matrix, int64_t outer_matrix, Range all) {
  const int count = int((all.size() + kGroupColumns - 1) / kGroupColumns);
  for (int i = 0; i < count; i++) {
    const Range part = Part{i, count}.of(all.size());
    groups.push_back({{matrix, outer_matrix}, {all.begin + part.begin, all.begin + part.end}});
  }
}

size_t Products::scratch_bytes(int threads) const {
  return inputs_offset(*this, weights.size()) + thread_bytes(*this) * threads;
}

void Products::compute(Team& team, std::byte* scratch) const {
  if (groups.empty()) return;
  encode(*this, team, scratch);

  // Node by node, as the threads are numbered.
  const int64_t pair = 2 * lanes, group_count = groups.size();
  std::vector<Band> bands;
  int64_t units = 0;
  for (int node = 0; node < team.topology().size(); node++)
    for (size_t w = 0; w < weights.size(); w++) {
      const Range shard = team.topology().part(node, weights[w].rows, pair);
      const auto add = [&](Range wanted) {
        const Range rows{std::max(wanted.begin, shard.begin), std::min(wanted.end, shard.end)};
        if (rows.size() <= 0) return;
        const int64_t pairs = (rows.size() + pair - 1) / pair;
        bands.push_back(
            {&weights[w], scratch + inputs_offset(*this, w), shard, rows, pairs, units});
        units += pairs * group_count;
      };
      if (const auto* only = weights[w].only)
        std::for_each(only->begin(), only->end(), add);
      else
        add(shard);
    }

  std::byte* const own = scratch + inputs_offset(*this, weights.size());
  const size_t own_bytes = thread_bytes(*this);
  for (int thread = 0; thread < team.size(); thread++)
    std::memset(own + thread * own_bytes, 0, sizeof(LastInputs));

  // Kernels are fastest on two pairs at once for one column, and some on three for more.
  const int64_t unit_products = pair * depth * int64_t(columns.size()) / group_count;
  const int64_t best = int64_t(columns.size()) == group_count ? 2 : 3;
  const int64_t step = units >= 8 * best * team.size() ? best : 1;
  team.share(
      units, (1 + kPieceProducts / (step * unit_products)) * step, [&](Range range, int thread) {
        for (const Band& band : bands) {
          const int64_t end = std::min(range.end - band.first_unit, band.pairs * group_count);
          for (int64_t at = std::max<int64_t>(range.begin - band.first_unit, 0), count; at < end;
               at += count) {
            count = std::min(end - at, band.pairs - at % band.pairs);
            const int64_t row = band.rows.begin + at % band.pairs * pair;
            multiply(*this, band, groups[at / band.pairs],
                     {row, std::min(band.rows.end, row + count * pair)}, own + thread * own_bytes);
          }
        }
      });
}

}  // namespace tenuto
