#include "bridge/graphs.h"

#include <algorithm>
#include <iterator>
#include <new>

#include "bridge/nodes.h"
#include "bridge/tensors.h"

namespace tenuto {
namespace {

using ggml::api;
using ggml::Op;
using ggml::Tensor;

size_t compute_with_our_kernels(Accelerator& accelerator, Upcoming nodes) {
  switch (nodes[0].op) {
    case Op::MulMat:
      if (compute_mean(accelerator, nodes)) return 1;
      [[fallthrough]];
    case Op::MulMatId:
      return compute_products(accelerator, nodes);
    case Op::FlashAttention:
      return compute_attention(accelerator, nodes);
    case Op::DeltaNet:
      return compute_delta_net(accelerator, nodes);
    case Op::Convolution:
      return compute_convolution(accelerator, nodes);
    case Op::GetRows:
      return (is_packed(*nodes[0].src[0]) ? compute_lookup : skip_state_copy)(accelerator, nodes);
    case Op::Mul:
      return compute_scaling(accelerator, nodes);
    case Op::RmsNorm:
      return compute_norm(accelerator, nodes);
    case Op::Gate:
    case Op::Unary:
      return compute_gate(accelerator, nodes);
    case Op::Concat:
      return compute_concat(accelerator, nodes);
    case Op::Copy:
      return compute_short_copy(accelerator, nodes);
    default:
      return 0;
  }
}

// Where ggml's threads would not wait for each other, ours play their parts, in any order.
int compute_with_ggml(Accelerator& accelerator, Tensor* node) {
  const int64_t values = value_count(node->op == Op::SetRows ? *node->src[0] : *node);
  const int parts = int(std::clamp<int64_t>(values / kValuesOfPiece, 1, accelerator.team.size()));
  ggml::Graph alone{};
  alone.node_count = 1, alone.nodes = &node;
  ggml::Plan plan = api.graph_plan(&alone, parts, nullptr);
  plan.work_data = accelerator.scratch.get(plan.work_size);

  const auto forward = api.independent.find(node->op);
  if (forward == api.independent.end()) return api.graph_compute(&alone, &plan);
  accelerator.team.each_part(parts, [&](Part part) {
    const ggml::ComputeParams params{part.index,     parts,   plan.work_size,
                                     plan.work_data, nullptr, false};
    forward->second(&params, node);
  });
  return ggml::kSuccess;
}

// A softmax with a mask is attention done in pieces, which sums cells in the cache's order.
bool ggml_depends_on_batch(const Tensor& node) {
  return is_product(node) || node.op == Op::FlashAttention ||
         (node.op == Op::SoftMax && node.src[1]);
}

void note_misreading(Accelerator& accelerator, const Tensor& node, bool ours) {
  const bool unpacks = ours && (is_product(node) || node.op == Op::GetRows);
  for (const Tensor* source : node.src) {
    if (!source) continue;
    const bool understood = unpacks && source == node.src[0] && !source->view_src;
    if (!understood && is_packed(root_of(*source))) accelerator.misread = source->name;
  }
}

int compute_all(Accelerator& accelerator, const std::vector<Tensor*>& nodes) {
  for (size_t at = 0; at < nodes.size();) {
    if (accelerator.trail) accelerator.trail->note(*nodes[at]);
    const size_t ours = compute_with_our_kernels(accelerator, {&nodes[at], nodes.size() - at});
    for (size_t i = 0; i < ours; i++) note_misreading(accelerator, *nodes[at++], true);
    if (ours) continue;

    Tensor* node = nodes[at++];
    note_misreading(accelerator, *node, false);
    if (ggml_depends_on_batch(*node)) accelerator.declined = node->name;
    if (const int status = compute_with_ggml(accelerator, node); status != ggml::kSuccess)
      return status;
  }
  return ggml::kSuccess;
}

}  // namespace

void order_graph(ggml::Graph& graph) {
  constexpr int kReach = 64;  // about a layer
  Tensor** const end = graph.nodes + graph.node_count;
  for (Tensor** first = graph.nodes; first < end; first++) {
    if (!is_product(**first)) continue;
    const Tensor& inputs = root_of(*(*first)->src[1]);
    for (Tensor** later = first + 1; later < end && later - first < kReach; later++) {
      if ((*later)->view_src == &inputs && !ggml::is_view((*later)->op)) break;  // changes them
      if (share_inputs(**first, **later)) std::rotate(++first, later, later + 1);
    }
  }
}

int compute_node(Accelerator& accelerator, Tensor* node) {
  return compute_all(accelerator, {node});
}

int compute_graph(Accelerator& accelerator, const ggml::Graph& graph, int threads) try {
  std::vector<Tensor*> nodes;
  nodes.reserve(graph.node_count);
  std::copy_if(graph.nodes, graph.nodes + graph.node_count, std::back_inserter(nodes),
               [](Tensor* node) {
                 return !ggml::is_view(node->op) && node->flags & ggml::kComputeFlag &&
                        value_count(*node) > 0;
               });
  if (accelerator.pager)
    for (const Tensor* node : nodes) accelerator.pager->expect(*node);

  const Topology::Visit first_node(accelerator.team.topology(), 0);
  accelerator.team.resize(threads);
  accelerator.in_place = nullptr;
  if (accelerator.trail) accelerator.trail->begin_step();
  return compute_all(accelerator, nodes);
} catch (const std::bad_alloc&) {
  return ggml::kAllocationFailed;
}

}  // namespace tenuto
