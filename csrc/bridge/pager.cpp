#include "bridge/pager.h"

#include <algorithm>
#include <string_view>

#if __has_include(<sys/mman.h>)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "bridge/buffers.h"

namespace tenuto {
namespace {

using ggml::Tensor;

bool is_mapped(const Tensor& tensor) {
  return tensor.buffer && tensor.buffer->usage == ggml::kWeightsUsage && !is_packed(tensor);
}

// The "blk.7" of "blk.7.ffn_up_exps.weight".
std::string layer_name(std::string_view tensor) {
  return std::string(tensor.substr(0, tensor.find('.', tensor.find('.') + 1)));
}

}  // namespace

void read_ahead([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_WILLNEED
  // Linux cuts a longer one to the disk's largest request, and says nothing.
  constexpr uintptr_t kRequestBytes = 1 << 20;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t end = uintptr_t(data) + bytes;
  for (uintptr_t at = uintptr_t(data) / page * page; at < end; at += kRequestBytes)
    madvise(reinterpret_cast<void*>(at), std::min(kRequestBytes, end - at), MADV_WILLNEED);
#endif
}

void Pager::expect(const Tensor& node) {
  const Tensor* weights = node.src[0];
  // A view lives only as long as its graph.
  if (node.op != ggml::Op::MulMatId || weights->view_src || !is_mapped(*weights)) return;
  if (layer_of_.count(weights)) return;
  Tensors& layer = experts_of_layer_[layer_name(weights->name)];
  layer.push_back(weights);
  layer_of_[weights] = &layer;
}

void Pager::fetch(const Tensor& node, const Product& product, const Team& team) const {
  const Tensor& weights = *node.src[0];
  if (!is_mapped(weights)) return;
  const Range mine = team.part(product.group_count);
  const auto known = layer_of_.find(&weights);
  if (known == layer_of_.end()) {
    const Range rows = team.part(product.rows);
    for (int64_t g = 0; g < product.group_count; g++)
      read_ahead(product.groups[g].weights + rows.begin * weights.nb[1],
                 (rows.end - rows.begin) * weights.nb[1]);
  } else if (known->second->front() == &weights) {
    for (const Tensor* experts : *known->second)
      for (int64_t g = mine.begin; g < mine.end; g++) {
        const int64_t expert = (product.groups[g].weights - weights.data) / weights.nb[2];
        if (expert < experts->ne[2])
          read_ahead(experts->data + expert * experts->nb[2], experts->nb[2]);
      }
  }
}

}  // namespace tenuto
