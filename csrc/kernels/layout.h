// Packed weights. A file stores a matrix row by row, each row a run of blocks. We store panels of
// as many rows as a vector has lanes, and interleave the rows' blocks, so that one load gives each
// lane the same four bytes of its own row:
//
//   in the file   row 0: [h w0 w1 w2 w3] [h w0 ...      h: an F16 scale
//                 row 1: [h w0 w1 w2 w3] [h w0 ...      w: a word of 4 bytes
//
//   in a panel    [w0 w0 .. | w1 w1 .. | w2 w2 .. | w3 w3 .. | h h ..] [w0 w0 .. | ...
//                  row 0, 1
//
// Bytes only move, so packing knows nothing of their meaning, and costs no memory but the zero rows
// that fill the last panel.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tenuto {

// One block of a weight format.
struct Layout {
  int values;
  int words;
  int halves;
  bool halves_first;  // in the file

  constexpr int bytes() const { return 4 * words + 2 * halves; }
};

// Where the bytes of one matrix lie when packed.
struct Packing {
  Layout block;
  int lanes;
  int64_t rows, depth;

  int64_t blocks() const { return depth / block.values; }
  int64_t panels() const { return (rows + lanes - 1) / lanes; }
  size_t row_bytes() const { return blocks() * block.bytes(); }
  size_t panel_bytes() const { return lanes * row_bytes(); }
  size_t bytes() const { return panels() * panel_bytes(); }

  void pack(const std::byte* matrix, std::byte* packed) const;
  void unpack_row(const std::byte* packed, int64_t row, std::byte* to) const;
};

}  // namespace tenuto
