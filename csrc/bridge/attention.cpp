// Attention, when llama.cpp has it as one node.
#include "bridge/nodes.h"
#include "bridge/tensors.h"

namespace tenuto {
namespace {

using ggml::api;
using ggml::Tensor;

// A dimension of size 1 serves every index.
Rows broadcast_rows(const Tensor* tensor) {
  Rows rows = rows_of(tensor);
  if (tensor && tensor->ne[3] == 1) rows.stride[2] = 0;
  return rows;
}

Attention::Cache cache_of(const Tensor& tensor) {
  return {broadcast_rows(&tensor), tensor.type, int(tensor.ne[0]),
          ggml::row_bytes(tensor.type, tensor.ne[0]), api.type_traits(tensor.type)->to_float};
}

Attention attention_of(const Tensor& node) {
  const Tensor &queries = *node.src[0], &keys = *node.src[1], &values = *node.src[2];
  const Tensor *mask = node.src[3], *sinks = node.src[4], *cells = node.src[5];
  Attention op{};
  op.slices = queries.ne[3], op.tokens = queries.ne[1];
  op.columns = cells ? cells->ne[0] : keys.ne[1];
  op.heads = int(queries.ne[2]), op.kv_heads = int(keys.ne[2]);
  op.queries = rows_of(&queries);
  op.out = {node.data, {node.nb[2], node.nb[1], node.nb[3]}};
  op.keys = cache_of(keys), op.values = cache_of(values);
  op.mask = broadcast_rows(mask);
  if (cells) op.cells = {cells->data, {0, 0, cells->nb[1]}};
  if (sinks) op.sinks = reinterpret_cast<const float*>(sinks->data);
  op.scale = float_parameter(node, 0), op.max_bias = float_parameter(node, 1);
  op.soft_cap = float_parameter(node, 2);
  return op;
}

bool is_known(const Tensor& node) {
  const Tensor &queries = *node.src[0], &keys = *node.src[1], &values = *node.src[2];
  const Tensor* mask = node.src[3];
  const auto fits_slices = [&](const Tensor& t) {
    return t.ne[3] == 1 || t.ne[3] == queries.ne[3];
  };
  const auto is_cache = [&](const Tensor& t) {
    return fits_slices(t) && api.type_traits(t.type)->to_float;
  };
  return has_float_rows(queries) && has_float_rows(node) && is_cache(keys) && is_cache(values) &&
         keys.ne[2] == values.ne[2] &&
         (!mask || (mask->type == Type::F16 && mask->ne[2] == 1 && fits_slices(*mask)));
}

}  // namespace

size_t compute_attention(Accelerator& accelerator, Upcoming nodes) {
  if (!is_known(nodes[0])) return 0;
  const Attention op = attention_of(nodes[0]);
  const size_t bytes = accelerator.kernels.attention_scratch_bytes(op, accelerator.team.size());
  accelerator.kernels.attend(op, accelerator.team, accelerator.scratch.get(bytes));
  return 1;
}

}  // namespace tenuto
