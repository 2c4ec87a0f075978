// Nodes that work row by row, where ggml's own code is slow or cannot read our weights.
#include <cmath>

#include "bridge/nodes.h"
#include "bridge/tensors.h"

namespace tenuto {
namespace {

using ggml::Tensor;

// Calls visit(i, j, k, thread) with the indices of each row.
template <class Visit>
void for_each_row(const Tensor& node, Team& team, Visit visit) {
  team.share(row_count(node), 1 + kValuesOfPiece / node.ne[0], [&](Range range, int thread) {
    for (int64_t n = range.begin; n < range.end; n++)
      visit(n % node.ne[1], n / node.ne[1] % node.ne[2], n / node.ne[1] / node.ne[2], thread);
  });
}

// Into rows of `to` that begin at column `first`. It goes down the columns of a few rows at a time,
// which suits rows that are very short, and rows that are transposed.
void copy_by_columns(const Tensor& from, const Rows& to, int64_t first, Team& team) {
  constexpr int64_t kRows = 32;
  const int64_t bands = (from.ne[1] + kRows - 1) / kRows, width = from.ne[0];
  const int64_t grain = 1 + 2 * kValuesOfPiece / (kRows * width);
  team.share(bands * from.ne[2] * from.ne[3], grain, [&](Range range, int) {
    const size_t step = from.nb[0], from_row = from.nb[1], to_row = to.stride[0];
    for (int64_t n = range.begin; n < range.end; n++) {
      const int64_t i = n % bands * kRows, j = n / bands % from.ne[2], k = n / bands / from.ne[2];
      const int64_t rows = std::min(kRows, from.ne[1] - i);
      const std::byte* source = rows_of(&from).at(i, j, k);
      std::byte* target = to.at(i, j, k) + first * sizeof(float);
      for (int64_t column = 0; column < width; column++, source += step, target += sizeof(float))
#pragma GCC unroll 8
        for (int64_t row = 0; row < rows; row++)
          std::memcpy(target + row * to_row, source + row * from_row, sizeof(float));
    }
  });
}

constexpr int64_t kShortRow = 8;  // such as a convolution's memory of a channel

}  // namespace

size_t compute_lookup(Accelerator& accelerator, Upcoming nodes) {
  const Tensor &node = nodes[0], &table = *node.src[0], &indices = *node.src[1];
  if (!has_float_rows(node) || format_of(accelerator.kernels, table)->widened) return 0;
  Team& team = accelerator.team;
  const Packing packing = packing_of(accelerator.kernels, table);
  const auto to_floats = table.type == Type::F32 ? copy_floats<void, float>
                                                 : ggml::api.type_traits(table.type)->to_float;
  std::byte* scratch = accelerator.scratch.get(table.nb[1] * team.size());
  for_each_row(node, team, [&](int64_t i, int64_t j, int64_t k, int thread) {
    const int64_t row = int_at(indices, i, j, k), pair = packing.pair();
    const Topology& topology = team.topology();
    const Range shard = topology.part(topology.owner(row, packing.rows, pair), packing.rows, pair);
    std::byte* plain = scratch + thread * table.nb[1];
    packing.unpack_row(table.data + packing.offset(shard, k * table.ne[2] + j, row), row, plain);
    to_floats(plain, floats_at(node, i, j, k), table.ne[0]);
  });
  return 1;
}

// As experts' outputs are weighted. ggml makes a call for every value.
size_t compute_scaling(Accelerator& accelerator, Upcoming nodes) {
  const Tensor &node = nodes[0], &rows = *node.src[0], &factors = *node.src[1];
  if (!has_float_rows(node) || !has_float_rows(rows) || factors.type != Type::F32 ||
      node.ne[0] == 1 || factors.ne[0] != 1 || row_count(factors) != row_count(node))
    return 0;
  for_each_row(node, accelerator.team, [&](int64_t i, int64_t j, int64_t k, int) {
    const float *from = floats_at(rows, i, j, k), factor = *floats_at(factors, i, j, k);
    float* to = floats_at(node, i, j, k);
    for (int64_t at = 0, width = node.ne[0]; at < width; at++) to[at] = from[at] * factor;
  });
  return 1;
}

// llama.cpp pools a text's tokens by a product with weights, which are 0 for other texts' tokens.
// Summed one by one, the result does not depend on where the text lies in the step.
size_t compute_mean(Accelerator& accelerator, Upcoming nodes) {
  const Tensor &node = nodes[0], &states = *node.src[0], &weights = *node.src[1];
  if (std::strcmp(weights.name, "mean") || !has_float_rows(states) || !has_float_rows(weights))
    return 0;
  for_each_row(node, accelerator.team, [&](int64_t text, int64_t, int64_t, int) {
    const float* shares = floats_at(weights, text, 0, 0);
    float* mean = floats_at(node, text, 0, 0);
    std::fill_n(mean, node.ne[0], 0.0f);
    for (int64_t token = 0; token < states.ne[0]; token++)
      for (int64_t i = 0; shares[token] != 0 && i < node.ne[0]; i++)
        mean[i] += floats_at(states, i, 0, 0)[token] * shares[token];
  });
  return 1;
}

size_t compute_norm(Accelerator& accelerator, Upcoming nodes) {
  const Tensor &node = nodes[0], &rows = *node.src[0];
  if (!has_float_rows(node) || !has_float_rows(rows)) return 0;
  for_each_row(node, accelerator.team, [&](int64_t i, int64_t j, int64_t k, int) {
    accelerator.kernels.rms_norm(floats_at(rows, i, j, k), floats_at(node, i, j, k), node.ne[0],
                                 float_parameter(node, 0));
  });
  return 1;
}

// Gemma's, gpt-oss's and the encoders'. ggml has vectors for the usual one.
size_t compute_gate(Accelerator& accelerator, Upcoming nodes) {
  const Tensor &node = nodes[0], *gates = node.src[0], *values = node.src[1];
  const int kind = node.op_params[0];
  const bool is_alone = node.op == ggml::Op::Unary;
  const bool is_gelu = kind == (is_alone ? ggml::kGelu : ggml::kGeluGate);
  const bool is_known = is_alone ? is_gelu : values && (is_gelu || kind == ggml::kLimitedGate);
  if (!is_known || !has_float_rows(node) || !has_float_rows(*gates) ||
      (values && !has_float_rows(*values)) || node.ne[0] % accelerator.kernels.lanes)
    return 0;
  constexpr float kSlope = 1.59576912f;  // 2 sqrt(2 / pi)
  const Gate op = is_gelu ? Gate{kSlope, kSlope * 0.044715f, INFINITY, 0}
                          : Gate{float_parameter(node, 2), 0, float_parameter(node, 3), 1};
  for_each_row(node, accelerator.team, [&](int64_t i, int64_t j, int64_t k, int) {
    accelerator.kernels.apply_gate(op, floats_at(*gates, i, j, k),
                                   values ? floats_at(*values, i, j, k) : nullptr,
                                   floats_at(node, i, j, k), node.ne[0]);
  });
  return 1;
}

size_t compute_concat(Accelerator& accelerator, Upcoming nodes) {
  const Tensor &node = nodes[0], &left = *node.src[0], &right = *node.src[1];
  if (node.op_params[0] != 0 || !has_float_rows(node) || left.ne[0] == 0 || right.ne[0] == 0 ||
      left.ne[0] > kShortRow)
    return 0;
  copy_by_columns(left, rows_of(&node), 0, accelerator.team);
  copy_by_columns(right, rows_of(&node), left.ne[0], accelerator.team);
  return 1;
}

size_t compute_short_copy(Accelerator& accelerator, Upcoming nodes) {
  const Tensor &node = nodes[0], &from = *node.src[0];
  if (from.type != Type::F32 || from.ne[0] > kShortRow || !has_dense_floats(node)) return 0;
  const size_t row = from.ne[0] * sizeof(float), plane = row * from.ne[1];
  copy_by_columns(from, {node.data, {row, plane, plane * from.ne[2]}}, 0, accelerator.team);
  return 1;
}

}  // namespace tenuto
