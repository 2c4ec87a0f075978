// The recurrent layers of hybrid models.
//
// llama.cpp copies each sequence's state out of the cache, computes a new one, and copies that
// back: a megabyte or two for every layer and token. Usually it returns to the place it came from,
// and then we update it there:
//
//   GET_ROWS (skipped) ... GATED_DELTA_NET (in the cache)   CPY (skipped)
#include <cmath>

#include "bridge/nodes.h"
#include "bridge/tensors.h"

namespace tenuto {
namespace {

using ggml::Op;
using ggml::Tensor;

constexpr size_t kReach = 48;  // nodes between the copy and its delta net

bool is_known_delta_net(const Tensor& node, int lanes) {
  return node.op == Op::DeltaNet && node.src[2]->ne[0] % lanes == 0 &&
         node.src[0]->ne[1] == node.src[1]->ne[1] && node.src[0]->ne[3] == node.src[2]->ne[3] &&
         node.src[1]->ne[3] == node.src[2]->ne[3];
}

// A delta net's result is its outputs, and then its new states.
std::byte* new_states_of(const Tensor& net) {
  return net.data + value_count(*net.src[2]) * sizeof(float);
}

bool reads(const Tensor& node, const Tensor& tensor) {
  for (const Tensor* source : node.src)
    if (source && &root_of(*source) == &root_of(tensor)) return true;
  return false;
}

bool returns_in_place(const Tensor& gather, const Tensor& net, const Tensor& copy) {
  const Tensor &cache = *gather.src[0], &cells = *gather.src[1], &states = *net.src[5];
  if (net.op_params[0] != 1 || states.data != gather.data ||
      value_count(states) != value_count(gather) || value_count(cells) != cells.ne[0] ||
      !has_dense_floats(cache) || copy.op != Op::Copy || !has_dense_floats(copy) ||
      copy.src[0]->data != new_states_of(net) || !has_dense_floats(*copy.src[0]) ||
      value_count(copy) != value_count(states))
    return false;
  for (int64_t i = 0; i < cells.ne[0]; i++)
    if (cache.data + int_at(cells, i, 0) * cache.nb[1] != copy.data + i * cache.nb[1]) return false;
  return true;
}

// The graph has their logarithms.
Rows decays_of(const Tensor& logarithms, Scratch& scratch) {
  const int64_t count = value_count(logarithms);
  Rows decays = rows_of(&logarithms);
  decays.data = scratch.get(count * sizeof(float));
  for (int64_t i = 0; i < count; i++)
    reinterpret_cast<float*>(decays.data)[i] = std::exp(floats_at(logarithms, 0, 0, 0)[i]);
  return decays;
}

DeltaNet delta_net_of(const Tensor& node, Scratch& scratch) {
  const Tensor &values = *node.src[2], &decays = *node.src[3];
  DeltaNet op{};
  op.width = values.ne[0], op.heads = values.ne[1], op.key_heads = node.src[1]->ne[1];
  op.tokens = values.ne[2], op.sequences = values.ne[3], op.snapshots = node.op_params[0];
  op.queries = rows_of(node.src[0]), op.keys = rows_of(node.src[1]), op.values = rows_of(&values);
  op.decays = decays_of(decays, scratch), op.decays_per_head = decays.ne[0] == 1;
  op.betas = rows_of(node.src[4]);
  const size_t row = op.width * sizeof(float), square = op.width * row, state = op.heads * square;
  op.out = {node.data, {row, op.heads * row, op.tokens * op.heads * row}};
  op.states = {node.src[5]->data, {square, state, 0}};
  op.new_states = {new_states_of(node), {square, state, op.sequences * state}};
  return op;
}

}  // namespace

size_t skip_state_copy(Accelerator& accelerator, Upcoming nodes) {
  const Tensor& gather = nodes[0];
  for (size_t at = 1; at < kReach && at + 1 < nodes.count && !accelerator.in_place; at++) {
    const Tensor& node = nodes[at];
    if (reads(node, *gather.src[0])) break;
    if (!reads(node, gather)) continue;
    if (!is_known_delta_net(node, accelerator.kernels.lanes) ||
        !returns_in_place(gather, node, nodes[at + 1]))
      break;
    accelerator.in_place = &node;
    return 1;
  }
  return 0;
}

size_t compute_delta_net(Accelerator& accelerator, Upcoming nodes) {
  const Tensor& node = nodes[0];
  if (!is_known_delta_net(node, accelerator.kernels.lanes)) return 0;
  DeltaNet op = delta_net_of(node, accelerator.scratch);

  const bool in_place = accelerator.in_place == &node;
  if (in_place) op.states.data = op.new_states.data = nodes[1].data, accelerator.in_place = nullptr;
  accelerator.kernels.delta_net(op, accelerator.team);
  return 1 + in_place;
}

bool compute_delta_net_in_place(Accelerator& accelerator, const Tensor& node) {
  if (!is_known_delta_net(node, accelerator.kernels.lanes)) return false;
  DeltaNet op = delta_net_of(node, accelerator.scratch);
  op.new_states.data = op.states.data;
  accelerator.kernels.delta_net(op, accelerator.team);
  return true;
}

size_t compute_convolution(Accelerator& accelerator, Upcoming nodes) {
  const Tensor &node = nodes[0], &inputs = *node.src[0], &weights = *node.src[1];
  if (!has_float_rows(inputs) || !has_float_rows(weights) || !has_float_rows(node) ||
      weights.ne[0] > Convolution::kMostTaps || node.ne[0] % accelerator.kernels.lanes)
    return 0;
  const Rows for_all_sequences{weights.data, {weights.nb[1], 0, 0}};
  accelerator.kernels.convolve({node.ne[2], node.ne[1], weights.ne[0], node.ne[0], rows_of(&inputs),
                                for_all_sequences, rows_of(&node)},
                               accelerator.team);
  return 1;
}

}  // namespace tenuto
