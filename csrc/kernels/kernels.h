// What the kernels compute, in terms that owe nothing to ggml's structures.
//
// The invariant of every kernel: an output's bits depend on its own inputs and on the instruction
// set, and on nothing else: not on the batch, the number of threads or the order of the KV cells.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/layout.h"
#include "kernels/scratch.h"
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
  IQ2_XXS = 16,
  IQ2_XS = 17,
  IQ3_XXS = 18,
  IQ1_S = 19,
  IQ4_NL = 20,
  IQ3_S = 21,
  IQ2_S = 22,
  IQ4_XS = 23,
  IQ1_M = 29,
  BF16 = 30,
  TQ2_0 = 35,
  MXFP4 = 39,
  NVFP4 = 40,
  Q1_0 = 41,
};

// A column of a product: which of the inputs it multiplies, and which of the outputs it gives.
struct Column {
  int32_t input, output;
};

// The most in one piece. Their inputs then stay in a core's own cache while the weights pass by.
constexpr int64_t kGroupColumns = 64;

// Some rows of one matrix, times some columns.
struct Piece {
  const std::byte* weights;
  size_t row_stride;  // of weights that lie as in a file; 0 if they are packed
  int64_t rows, depth;
  const std::byte* inputs;  // encoded
  const Column* columns;
  int64_t column_count;
  float* out;
  int64_t out_stride;

  float* out_of(Column column) const { return out + column.output * out_stride; }
};

// Turns an input into what a kernel multiplies by. It serves every format with the same encoding.
using Encoding = void (*)(const float* column, void* to, int64_t depth);

// A weight format that has a tuned kernel. Weights give the same bits, packed or not.
struct Format {
  Type type;
  Layout layout;  // when packed
  bool widened;   // its packed blocks are not the file's, and larger
  void (*pack)(const std::byte* matrix, size_t row_stride, int64_t rows, int64_t depth,
               std::byte* to);
  size_t (*input_bytes)(int64_t depth);
  Encoding encoding;
  size_t (*scratch_bytes)(int64_t depth, int64_t columns);
  // With `same_inputs`, the scratch memory is as a piece with these inputs and columns left it.
  void (*multiply)(const Piece&, bool same_inputs, std::byte* scratch);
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

// For each token in turn, a head's state, which is a square, becomes
//
//   state * decay + beta (value - (state * decay) key) x key,   and   out = state query /
//   sqrt(width)
struct DeltaNet {
  int64_t sequences, tokens, heads, key_heads;
  int64_t width;                                   // whole vectors
  Rows queries, keys, values, decays, betas, out;  // F32 [head, token, sequence]
  bool decays_per_head;                            // or else for each column of the state
  Rows states;                                     // F32 [head, sequence, 0]
  Rows new_states;    // F32 [head, sequence, tokens back]; may be `states`
  int64_t snapshots;  // how many tokens back are kept, from 0
};

// out[token][channel] = the sum of weights[channel][tap] * inputs[channel][token + tap]
struct Convolution {
  static constexpr int64_t kMostTaps = 16;

  int64_t sequences, tokens, taps;
  int64_t channels;      // whole vectors
  Rows inputs, weights;  // F32 [channel, sequence, 0]
  Rows out;              // F32 [token, sequence, 0]
};

// gate * sigmoid(linear gate + cubic gate^3) * (value + shift), once both are cut off at the limit
struct Gate {
  float linear, cubic, limit, shift;
};

// All kernels for one instruction set.
struct KernelSet {
  const char* name;
  int lanes;
  const Format* formats;
  int format_count;
  size_t (*attention_scratch_bytes)(const Attention&, int threads);
  void (*attend)(const Attention&, Team&, std::byte* scratch);
  void (*delta_net)(const DeltaNet&, Team&);
  void (*convolve)(const Convolution&, Team&);
  void (*rms_norm)(const float* from, float* to, int64_t width, float epsilon);
  void (*apply_gate)(const Gate&, const float* gates, const float* values, float* to,
                     int64_t width);

  const Format* format(Type type) const;  // or null
};

// Those that this processor can run, fastest first.
std::vector<const KernelSet*> usable_kernel_sets();

}  // namespace tenuto
