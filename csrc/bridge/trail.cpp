#include "bridge/trail.h"

#include <algorithm>
#include <stdexcept>

#include "bridge/graphs.h"
#include "bridge/nodes.h"
#include "bridge/tensors.h"

namespace tenuto {
namespace {

using ggml::Op;
using ggml::Tensor;

// libllama's layout: magic, sequence, 1, position, 0, 0, layers. Then come the convolutions' rows
// and the scans', layer by layer. Each is a type of 4 bytes, a size of 8, and its data.
constexpr size_t kPosition = 12, kFirstRow = 28, kRowHeader = 12;

// Of a scan's sources: which is the state, which has a value for each output, and the dimension
// that counts the tokens in each (0 for none).
struct Roles {
  size_t state, values;
  std::vector<int> token_dimensions;
};

const Roles& roles_of(const Tensor& node) {
  static const Roles delta_net{5, 2, {2, 2, 2, 2, 2, 0}}, mamba{0, 1, {0, 2, 1, 0, 2, 2, 0}};
  return node.op == Op::DeltaNet ? delta_net : mamba;
}

bool stores_window(const Tensor& node) {
  return node.op == Op::Copy && root_of(*node.src[0]).op == Op::Concat &&
         std::strncmp(root_of(node).name, "cache_r", 7) == 0;
}

void require(bool holds) {
  if (!holds) throw std::runtime_error("this recurrent state cannot be replayed");
}

void make_dense(Tensor& tensor) {
  tensor.nb[0] = sizeof(float);
  for (int i = 1; i < 4; i++) tensor.nb[i] = tensor.nb[i - 1] * tensor.ne[i - 1];
}

}  // namespace

void Trail::note(const Tensor& node) {
  Step& step = steps_.back();
  if (stores_window(node)) {
    const Tensor &cache = root_of(node), &inputs = root_of(*node.src[0]);
    const int64_t width = node.src[0]->ne[0];
    step.layers += std::exchange(step.last_cache, &cache) != &cache;
    step.tokens = inputs.ne[0] - width;
    step.windows.push_back(
        {keep(inputs), width, step.layers - 1, size_t(node.data - cache.data) % cache.nb[1]});
  } else if (node.op == Op::DeltaNet || node.op == Op::Scan) {
    const Roles& roles = roles_of(node);
    Scan& scan = step.scans.emplace_back(Scan{node, {}});
    for (size_t i = 0; i < roles.token_dimensions.size(); i++) {
      const Tensor& source = *node.src[i];
      const bool is_input = i != roles.state && source.type == Type::F32;
      scan.sources.push_back(is_input ? keep(source) : Kept{source, 0});
    }
    step.tokens = node.src[roles.values]->ne[2];
  }
}

void Trail::replay(Accelerator& accelerator, std::byte* state, size_t size, int64_t tokens,
                   int32_t position) {
  std::vector<Row> rows;
  for (uint64_t at = kFirstRow, bytes; at < size; at += kRowHeader + bytes) {
    require(size - at >= kRowHeader);
    std::memcpy(&bytes, state + at + kRowHeader - sizeof bytes, sizeof bytes);
    require(bytes <= size - at - kRowHeader);
    if (bytes) rows.push_back({state + at + kRowHeader, bytes});
  }
  for (auto step = steps_.begin(); tokens > 0; tokens -= step++->tokens) {
    require(step != steps_.end() && step->tokens &&
            step->layers + step->scans.size() == rows.size());
    const int64_t count = std::min(tokens, step->tokens);
    for (const Window& window : step->windows) slide(window, count, rows[window.layer]);
    for (size_t i = 0; i < step->scans.size(); i++)
      scan(accelerator, step->scans[i], count, rows[step->layers + i]);
  }
  std::memcpy(state + kPosition, &position, sizeof position);
}

Trail::Kept Trail::keep(const Tensor& tensor) {
  Kept kept{tensor, values_.size()};
  make_dense(kept.tensor);
  const auto add = [&](const float* from, int64_t count) {
    values_.insert(values_.end(), from, from + count);
  };
  if (has_dense_floats(tensor))
    add(floats_at(tensor, 0, 0, 0), value_count(tensor));
  else
    for (int64_t n = 0; n < row_count(tensor); n++)
      add(floats_at(tensor, n % tensor.ne[1], n / tensor.ne[1], 0), tensor.ne[0]);
  return kept;
}

void Trail::slide(const Window& window, int64_t tokens, Row row) const {
  const int64_t channels = window.inputs.tensor.ne[1], stride = window.inputs.tensor.ne[0];
  require(window.offset + channels * window.width * sizeof(float) <= row.size);
  const float* from = &values_[window.inputs.start + tokens];
  float* to = reinterpret_cast<float*>(row.data + window.offset);
  for (int64_t i = 0; i < window.width; i++)
    for (int64_t channel = 0; channel < channels; channel++)
      to[channel * window.width + i] = from[channel * stride + i];
}

// Its result is its outputs, and then the new state.
void Trail::scan(Accelerator& accelerator, const Scan& recorded, int64_t tokens, Row row) {
  const Roles& roles = roles_of(recorded.node);
  Tensor node = recorded.node, sources[7];
  int32_t first_cell = 0;
  for (size_t i = 0; i < recorded.sources.size(); i++) {
    Tensor& source = *(node.src[i] = &(sources[i] = recorded.sources[i].tensor));
    void* data = &values_[recorded.sources[i].start];
    source.data = static_cast<std::byte*>(source.type == Type::F32 ? data : &first_cell);
    source.view_src = nullptr, source.buffer = nullptr;
    if (const int dimension = roles.token_dimensions[i]) source.ne[dimension] = tokens;
  }
  Tensor& state = sources[roles.state];
  state.ne[3] = 1, state.data = row.data;
  require(value_count(state) * sizeof(float) == row.size);

  const size_t outputs = value_count(sources[roles.values]) * sizeof(float);
  node.ne[0] = (outputs + row.size) / sizeof(float), node.ne[1] = node.ne[2] = node.ne[3] = 1;
  node.data = result_.get(outputs + row.size);
  if (node.op == Op::DeltaNet && compute_delta_net_in_place(accelerator, node)) return;
  require(compute_node(accelerator, &node) == ggml::kSuccess);
  std::memcpy(row.data, node.data + outputs, row.size);
}

}  // namespace tenuto
