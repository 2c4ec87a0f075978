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
// the last row that fill the last panel. Only the types of widened.h change their blocks first.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/range.h"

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

// Where the bytes of a tensor lie when packed. Its matrices (its experts) follow each other. On
// several NUMA nodes their rows are cut into shards, so that each node has one stretch of memory:
//
//   [shard 0: matrix 0, matrix 1 ...][shard 1: matrix 0, matrix 1 ...]
struct Packing {
  Layout block;
  int lanes;
  int64_t rows, depth, matrices = 1;

  int64_t pair() const { return 2 * lanes; }  // of panels, in rows: a shard has whole ones
  int64_t panels(int64_t of_rows) const { return (of_rows + lanes - 1) / lanes; }
  size_t row_bytes() const { return depth / block.values * block.bytes(); }
  size_t panel_bytes() const { return lanes * row_bytes(); }
  size_t bytes() const { return matrices * panels(rows) * panel_bytes(); }

  // Of the panel that has `row`.
  size_t offset(Range shard, int64_t matrix, int64_t row) const {
    const int64_t before = panels(shard.begin) * matrices + matrix * panels(shard.size());
    return (before + (row - shard.begin) / lanes) * panel_bytes();
  }

  void unpack_row(const std::byte* panel, int64_t row, std::byte* to) const;
};

}  // namespace tenuto
