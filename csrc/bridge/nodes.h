// Translates ggml's graph nodes into calls of our kernels. Each function takes the next node of a
// graph, and those after it that it can do in the same go. It returns how many it has computed:
// 0 if the node is not of a form that it knows.
#pragma once

#include "bridge/accelerator.h"

namespace tenuto {

// What is still to be computed of a graph, without its views and its empty nodes.
struct Upcoming {
  ggml::Tensor* const* nodes;
  size_t count;

  ggml::Tensor& operator[](size_t i) const { return *nodes[i]; }
};

size_t compute_products(Accelerator&, Upcoming);     // MUL_MAT and MUL_MAT_ID
size_t compute_attention(Accelerator&, Upcoming);    // FLASH_ATTN_EXT
size_t compute_delta_net(Accelerator&, Upcoming);    // GATED_DELTA_NET
size_t compute_convolution(Accelerator&, Upcoming);  // SSM_CONV
size_t skip_state_copy(Accelerator&, Upcoming);      // GET_ROWS of states that can stay in place
size_t compute_lookup(Accelerator&, Upcoming);       // GET_ROWS of a packed table
size_t compute_scaling(Accelerator&, Upcoming);      // MUL by a number for each row
size_t compute_mean(Accelerator&, Upcoming);         // MUL_MAT that pools texts
size_t compute_norm(Accelerator&, Upcoming);         // RMS_NORM
size_t compute_gate(Accelerator&, Upcoming);         // GLU, and GELU by itself
size_t compute_concat(Accelerator&, Upcoming);       // CONCAT of rows
size_t compute_short_copy(Accelerator&, Upcoming);   // CPY of very short rows

// Into the states that it reads. False if it is not of a form that we know.
bool compute_delta_net_in_place(Accelerator&, const ggml::Tensor&);

// Whether `compute_products` can do the two in one go.
bool share_inputs(const ggml::Tensor& product, const ggml::Tensor& other);

// A node with fewer values takes less time than sharing it out.
constexpr int64_t kValuesOfPiece = 8192;

}  // namespace tenuto
