#include "kernels/layout.h"

#include <cstring>

namespace tenuto {
namespace {

// Calls move(offset in the row, offset in the packed matrix, size) for each field of one row.
template <class Move>
void for_each_field(const Packing packing, int64_t row, Move move) {
  const Layout block = packing.block;
  const size_t lanes = packing.lanes, lane = row % lanes;
  const size_t first_word = block.halves_first ? 2 * block.halves : 0;
  const size_t first_half = block.halves_first ? 0 : 4 * block.words;
  size_t packed = row / lanes * packing.panel_bytes();
  for (size_t plain = 0, end = packing.row_bytes(); plain < end; plain += block.bytes()) {
    for (int i = 0; i < block.words; i++, packed += 4 * lanes)
      move(plain + first_word + 4 * i, packed + 4 * lane, 4);
    for (int i = 0; i < block.halves; i++, packed += 2 * lanes)
      move(plain + first_half + 2 * i, packed + 2 * lane, 2);
  }
}

}  // namespace

void Packing::pack(const std::byte* matrix, std::byte* packed) const {
  if (rows % lanes) std::memset(packed + bytes() - panel_bytes(), 0, panel_bytes());
  for (int64_t row = 0; row < rows; row++, matrix += row_bytes())
    for_each_field(*this, row, [=](size_t from, size_t to, size_t size) {
      std::memcpy(packed + to, matrix + from, size);
    });
}

void Packing::unpack_row(const std::byte* packed, int64_t row, std::byte* plain) const {
  for_each_field(*this, row, [=](size_t to, size_t from, size_t size) {
    std::memcpy(plain + to, packed + from, size);
  });
}

}  // namespace tenuto
