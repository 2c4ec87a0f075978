// What the kernels compute, in terms that owe nothing to ggml's structures.
//
// The invariant of every kernel: an output's bits depend on its own inputs and on the instruction
// set, and on nothing else: not on the batch, the number of threads or the order of the KV cells.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/layout.h"
#include "kernels/team.h"

namespace tenuto {

// The numbers that GGUF gives its types.
enum class Type : int32_t {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q4_1 = 3,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q2_K = 10,
  Q3_K = 11,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  IQ4_NL = 20,
  IQ4_XS = 23,
  BF16 = 30,
  MXFP4 = 39,
};

// out = weights x input, for every column of every group. A dense layer has one matrix. A mixture
// of experts has a group for each expert that was chosen, and their columns share inputs.
struct Product {
  struct Column {
    int64_t input;
    float* out;  // `rows` values
  };
  struct Group {
    const std::byte* weights;
    int64_t first_column, columns;
  };

  int64_t rows, depth;
  size_t row_stride;           // of weights that lie as in a file; 0 if they are packed
  const float* const* inputs;  // each has `depth` values
  int64_t input_count;
  const Group* groups;
  int64_t group_count;
  const Column* columns;
  int64_t column_count;
};

// The most in one group. Their inputs then stay in a core's own cache while the weights pass by.
constexpr int64_t kGroupColumns = 64;

// A weight format that has a tuned kernel. `encode` leaves the inputs in `encoded`, where they
// serve every product by any format with the same `encode`. Weights give the same bits whether they
// are packed or not.
struct Format {
  Type type;
  Layout layout;
  void (*pack)(const std::byte* matrix, size_t row_stride, int64_t rows, int64_t depth,
               std::byte* to);
  size_t (*encoded_bytes)(int64_t depth, int64_t inputs, int threads);
  void (*encode)(const Product&, const Team&, std::byte* encoded);
  size_t (*own_scratch_bytes)(int64_t depth, int64_t columns);  // for each thread
  void (*multiply)(const Product&, const Team&, std::byte* encoded, std::byte* own_scratch);
};

// An array of rows with three indices, and strides in bytes.
struct Rows {
  std::byte* data;
  size_t stride[3];

  std::byte* at(int64_t i, int64_t j, int64_t k) const {
    return data + i * stride[0] + j * stride[1] + k * stride[2];
  }
};

// out = softmax(cap(scale q.k) + slope mask) v. The batch is cut into slices of equal length. Each
// slice has its own mask columns, and `cells` says which KV cell a column stands for.
struct Attention {
  struct Cache {
    Rows rows;  // [cell, KV head, slice]
    Type type;
    int width;
    size_t row_bytes;
    void (*to_floats)(const void*, float*, int64_t);  // for all but F16 and Q8_0
  };

  int64_t slices, tokens, columns;  // tokens and columns of one slice
  int heads, kv_heads;
  Rows queries, out;  // F32 [token, head, slice]
  Cache keys, values;
  Rows mask;           // F16 [token, 0, slice]; if null, every column is visible
  Rows cells;          // int32 [0, 0, slice], -1 for padding; if null, column i is cell i
  const float* sinks;  // for each head, a score that takes weight and has no value; or null
  float scale;
  float soft_cap;  // 0: none
  float max_bias;  // ALiBi's; 0: none
};

// Of all memory that kernels work in.
constexpr size_t kAlignment = 64;
inline std::byte* aligned(std::byte* memory) { return memory + -uintptr_t(memory) % kAlignment; }

// All kernels for one instruction set.
struct KernelSet {
  const char* name;
  int lanes;
  const Format* formats;
  int format_count;
  size_t (*attention_scratch_bytes)(const Attention&, int threads);
  void (*attend)(const Attention&, const Team&, std::byte* scratch);

  const Format* format(Type type) const;  // or null
};

// Those that this processor can run, fastest first.
std::vector<const KernelSet*> usable_kernel_sets();

}  // namespace tenuto
