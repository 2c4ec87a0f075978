#include "kernels/plain.h"

namespace tenuto {

void multiply_plain(const Product& product, const PlainFormat& format, const Team& team,
                    std::byte* scratch) {
  const Range mine = team.part(product.input_count);
  for (int64_t i = mine.begin; i < mine.end; i++)
    format.convert(product.inputs[i], scratch + i * format.input_bytes, product.depth);
  team.wait();

  constexpr int64_t kBandRows = 16;  // stay in the cache while every column passes over them
  const int64_t bands = (product.rows + kBandRows - 1) / kBandRows;
  team.share(product.group_count * bands, 2, [&](Range range) {
    for (int64_t band = range.begin; band < range.end; band++) {
      const Product::Group& group = product.groups[band / bands];
      const int64_t first = band % bands * kBandRows,
                    end = std::min(product.rows, first + kBandRows);
      for (int64_t c = group.first_column; c < group.first_column + group.columns; c++)
        for (int64_t row = first; row < end; row++)
          format.dot(int(product.depth), product.columns[c].out + row, 0,
                     group.weights + row * product.row_stride, 0,
                     scratch + product.columns[c].input * format.input_bytes, 0, 1);
    }
  });
}

}  // namespace tenuto
