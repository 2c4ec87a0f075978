// Matrix products, dense and of experts.
#include <cmath>
#include <optional>
#include <utility>

#include "bridge/nodes.h"
#include "bridge/tensors.h"

namespace tenuto {
namespace {

using ggml::api;
using ggml::Tensor;

std::optional<Products::Weights> weights_of(const KernelSet& kernels, const Tensor& node) {
  const Tensor& matrices = *node.src[0];
  if (!has_float_rows(*node.src[1]) || !has_dense_floats(node)) return {};
  Products::Weights weights{};
  weights.data = is_packed(matrices) ? Rows{matrices.data, {}} : rows_of(&matrices);
  weights.rows = matrices.ne[1], weights.out = floats_at(node, 0, 0, 0);
  weights.matrices[0] = matrices.ne[2], weights.matrices[1] = matrices.ne[3];
  if ((weights.format = format_of(kernels, matrices))) {
    weights.encoding = weights.format->encoding;
    weights.input_bytes = weights.format->input_bytes(matrices.ne[0]);
    return weights;
  }
  const ggml::CpuTypeTraits* traits = api.cpu_type_traits(matrices.type);
  const Type wanted = traits->vec_dot_type;
  weights.dot = traits->vec_dot, weights.input_bytes = ggml::row_bytes(wanted, matrices.ne[0]);
  weights.encoding =
      wanted == Type::F32 ? copy_floats<float, void> : api.cpu_type_traits(wanted)->from_float;
  if (!weights.dot || !weights.encoding) return {};
  return weights;
}

// A matrix serves as many consecutive planes of the input as there are planes for each.
void list_dense(Products& products, const Tensor& node) {
  const Tensor& weights = *node.src[0];
  const int64_t columns = row_count(node), outer = node.ne[3] / weights.ne[3];
  for (int32_t i = 0; i < columns; i++) products.columns.push_back({i, i});
  if (weights.ne[2] * weights.ne[3] == 1) return products.add_columns(0, 0, {0, columns});

  const int64_t of_matrix = node.ne[1] * node.ne[2] / weights.ne[2];
  for (int64_t n = 0; n < columns / of_matrix; n++)
    products.add_columns(n % weights.ne[2], n / weights.ne[2] / outer,
                         {n * of_matrix, (n + 1) * of_matrix});
}

// A counting sort of the (slot, token) pairs by the expert that was chosen for each. A slot that
// has none gets zeros.
void list_experts(Products& products, const Tensor& node) {
  const Tensor &in = *node.src[1], &chosen = *node.src[2];
  const auto for_each_choice = [&](auto visit) {
    for (int64_t token = 0; token < chosen.ne[1]; token++)
      for (int64_t slot = 0; slot < chosen.ne[0]; slot++)
        visit(int_at(chosen, slot, token), Column{int32_t(token * in.ne[1] + slot % in.ne[1]),
                                                  int32_t(token * node.ne[1] + slot)});
  };
  std::vector<int64_t> next_column(node.src[0]->ne[2]);
  for_each_choice([&](int32_t expert, Column) {
    if (expert >= 0) next_column.at(expert)++;
  });

  int64_t total = 0;
  for (size_t expert = 0; expert < next_column.size(); expert++) {
    const int64_t count = std::exchange(next_column[expert], total);
    if (count) products.add_columns(expert, 0, {total, total + count});
    total += count;
  }
  products.columns.resize(total);
  for_each_choice([&](int32_t expert, Column column) {
    if (expert >= 0)
      products.columns[next_column[expert]++] = column;
    else
      for (const Products::Weights& weights : products.weights)
        std::fill_n(weights.out + column.output * weights.rows, weights.rows, 0.0f);
  });
}

bool gives_logits(const Tensor& weights) {
  return !std::strcmp(weights.name, "output.weight") ||
         !std::strcmp(weights.name, "token_embd.weight");
}

// It waits for no other node, and no other node's result is given its memory.
bool is_lasting(const Tensor& weights) {
  return weights.op == ggml::Op::None && weights.buffer &&
         weights.buffer->usage != ggml::kComputeUsage;
}

}  // namespace

bool share_inputs(const Tensor& product, const Tensor& other) {
  if (other.op != product.op || other.src[1] != product.src[1] || other.src[2] != product.src[2])
    return false;
  const Tensor &ours = *product.src[0], &theirs = *other.src[0];
  return is_lasting(ours) && is_lasting(theirs) && theirs.ne[2] == ours.ne[2] &&
         theirs.ne[3] == ours.ne[3];
}

size_t compute_products(Accelerator& accelerator, Upcoming nodes) {
  const Tensor &node = nodes[0], &in = *node.src[1];
  Products& products = accelerator.products;
  products.lanes = accelerator.kernels.lanes, products.depth = in.ne[0];
  products.weights.clear(), products.inputs.clear();
  products.groups.clear(), products.columns.clear();
  for (size_t i = 0; i < nodes.count && (i == 0 || share_inputs(node, nodes[i])); i++) {
    const auto weights = weights_of(accelerator.kernels, nodes[i]);
    if (!weights) break;
    products.weights.push_back(*weights);
  }
  if (products.weights.empty()) return 0;
  if (!accelerator.shortlist.empty() && gives_logits(*node.src[0])) {
    std::fill_n(products.weights[0].out, value_count(node), -INFINITY);
    products.weights[0].only = &accelerator.shortlist;
  }

  for (int64_t k = 0; k < in.ne[3]; k++)
    for (int64_t j = 0; j < in.ne[2]; j++)
      for (int64_t i = 0; i < in.ne[1]; i++) products.inputs.push_back(floats_at(in, i, j, k));
  (node.op == ggml::Op::MulMat ? list_dense : list_experts)(products, node);

  Team& team = accelerator.team;
  for (size_t i = 0; accelerator.pager && i < products.weights.size(); i++)
    accelerator.pager->fetch(*nodes[i].src[0], products.groups, team);
  products.compute(team, accelerator.scratch.get(products.scratch_bytes(team.size())));
  return products.weights.size();
}

}  // namespace tenuto
