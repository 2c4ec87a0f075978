#include "kernels/layout.h"

#include <algorithm>
#include <cstring>

namespace tenuto {
namespace {

// Calls move(offset in a row, offset of lane 0 in a panel, a value of the field's size) for each
// field.
template <class Move>
void for_each_field(const Packing packing, Move move) {
  const Layout block = packing.block;
  const size_t first_word = block.halves_first ? 2 * block.halves : 0;
  const size_t first_half = block.halves_first ? 0 : 4 * block.words;
  size_t packed = 0;
  for (size_t plain = 0, end = packing.row_bytes(); plain < end; plain += block.bytes()) {
    for (int i = 0; i < block.words; i++, packed += 4 * packing.lanes)
      move(plain + first_word + 4 * i, packed, uint32_t{});
    for (int i = 0; i < block.halves; i++, packed += 2 * packing.lanes)
      move(plain + first_half + 2 * i, packed, uint16_t{});
  }
}

}  // namespace

void Packing::pack(const std::byte* matrix, std::byte* packed) const {
  if (rows % lanes) std::memset(packed + bytes() - panel_bytes(), 0, panel_bytes());
  for (int64_t row = 0; row < rows;
       row += lanes, matrix += panel_bytes(), packed += panel_bytes()) {
    const size_t count = std::min<int64_t>(lanes, rows - row), stride = row_bytes();
    for_each_field(*this, [=](size_t from, size_t to, auto field) {
#pragma GCC unroll 8
      for (size_t lane = 0; lane < count; lane++)
        std::memcpy(packed + to + lane * sizeof field, matrix + from + lane * stride, sizeof field);
    });
  }
}

void Packing::unpack_row(const std::byte* packed, int64_t row, std::byte* plain) const {
  const std::byte* panel = packed + row / lanes * panel_bytes();
  const size_t lane = row % lanes;
  for_each_field(*this, [=](size_t to, size_t from, auto field) {
    std::memcpy(plain + to, panel + from + lane * sizeof field, sizeof field);
  });
}

}  // namespace tenuto
