// Computes a graph in place of ggml's CPU back end. There, all threads meet after every node, and
// most nodes of a short step take less time than the meeting. Here the caller runs small nodes by
// itself, and shares only the large ones with its team:
//
//   leader    norm  mul  [ q k v ]  rope  rope  store  [ attention ]  [ output ]  add  norm ...
//   helpers              [ q k v ]                     [ attention ]  [ output ]
#pragma once

#include "bridge/accelerator.h"

namespace tenuto {

// Before memory is given to the nodes: puts products with the same inputs next to each other.
void order_graph(ggml::Graph&);

// Returns ggml's status.
int compute_graph(Accelerator&, const ggml::Graph&, int threads);

// With as many threads as the latest graph had.
int compute_node(Accelerator&, ggml::Tensor*);

}  // namespace tenuto
