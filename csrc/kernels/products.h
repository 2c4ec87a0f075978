// Matrix products with the same inputs, such as gate and up of all chosen experts, as one loop:
// the inputs are encoded once, and the threads meet once.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace tenuto {

// out = weights x input, for every column of every group, and for each of the `weights`. A dense
// layer has one matrix. A mixture of experts has a group for each expert that was chosen.
struct Products {
  // ggml's, for a type that has no tuned kernel. Its faster ways depend on the batch.
  using Dot = void (*)(int values, float* out, size_t, const void* row, size_t, const void* column,
                       size_t, int rows);

  struct Weights {
    const Format* format;  // or else `dot`
    Dot dot;
    Encoding encoding;
    size_t input_bytes;  // once encoded
    Rows data;           // [row, matrix, outer matrix]; if they are packed, the strides are 0
    int64_t rows, matrices[2];
    float* out;
    const std::vector<Range>* only;  // if set, the rows to compute, in whole pairs of panels
  };
  struct Group {
    int64_t matrix[2];
    Range columns;
  };

  int lanes;
  int64_t depth;
  std::vector<Weights> weights;
  std::vector<const float*> inputs;
  std::vector<Group> groups;
  std::vector<Column> columns;

  // Cuts them into groups of nearly equal size.
  void add_columns(int64_t matrix, int64_t outer_matrix, Range);

  size_t scratch_bytes(int threads) const;
  void compute(Team&, std::byte* scratch) const;
};

}  // namespace tenuto
