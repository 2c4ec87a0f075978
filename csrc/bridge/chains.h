// ggml's threads meet after every node, and most nodes of a short step take less time than the
// meeting. So neighbouring small nodes are chained: one thread runs ggml's own code for them all,
// in order, and ggml is told to skip all but the first.
//
//   product | add  norm  multiply | product          | the threads meet
#pragma once

#include "bridge/ggml.h"

namespace tenuto {

// While planning, for each node in order. `ours` if another of our kernels takes it.
void plan_chain(ggml::Tensor& node, bool ours);

// The next node that this thread plans belongs to another graph.
void end_chain();

// While computing, on every thread. False if the node begins no chain.
bool compute_chain(const ggml::ComputeParams&, ggml::Tensor& node);

}  // namespace tenuto
