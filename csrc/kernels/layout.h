// Packed weights. A file stores a matrix row by row, each row a run of blocks. We store panels of
// as many rows as a vector has lanes, and interleave the rows' blocks, so that one load gives each
// lane the same four bytes of its own row:
//
//   in the file   row 0: [h w0 w1 w2 w3] [h w0 ...      h: a half, such as an F16 scale
//                 row 1: [h w0 w1 w2 w3] [h w0 ...      w: a word of 4 bytes
//
//   in a panel    [w0 w0 .. | w1 w1 .. | w2 w2 .. | w3 w3 .. | h h ..] [w0 w0 .. | ...
//                  row 0, 1
//
// Bytes only move, so packing knows nothing of their meaning, and costs no memory but the copies of
// the last row that fill the last panel.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tenuto {

// One block of a weight format: its words, and smaller fields, all of one size.
struct Layout {
  int values;
  int words;
  int fields, field_bytes;
  bool fields_first;  // in the file

  constexpr int bytes() const { return 4 * words + fields * field_bytes; }
  constexpr int first_word() const { return fields_first ? fields * field_bytes : 0; }
  constexpr int first_field() const { return fields_first ? 0 : 4 * words; }
};

// Where the bytes of one matrix lie when packed.
struct Packing {
  Layout block;
  int lanes;
  int64_t rows, depth;

  int64_t panels() const { return (rows + lanes - 1) / lanes; }
  size_t row_bytes() const { return depth / block.values * block.bytes(); }
  size_t panel_bytes() const { return lanes * row_bytes(); }
  size_t bytes() const { return panels() * panel_bytes(); }

  void unpack_row(const std::byte* packed, int64_t row, std::byte* to) const;
};

}  // namespace tenuto
