#include "bridge/accelerator.h"

#include <cstring>
#include <utility>

#include "bridge/buffers.h"
#include "bridge/chains.h"
#include "bridge/nodes.h"
#include "bridge/products.h"

namespace tenuto {
namespace {

thread_local Accelerator* entered = nullptr;

// ggml does not say where a graph ends, but it plans all of one before it computes any.
void end_planning() {
  end_chain();
  forget_encoded();
}

class Hook final : public ggml::Extension, ggml::NodeHandler {
  bool supports_op(void*, const ggml::Tensor*) override { return true; }  // or `misread` tells
  NodeHandler* get_tensor_traits(const ggml::Tensor*) override { return this; }

  // Worker threads cannot see `entered`, so a node that we take carries its accelerator in `extra`,
  // which the CPU back end uses on weights only.
  bool work_size(int threads, const ggml::Tensor* node, size_t& bytes) override {
    if (!entered) return false;
    auto& marked = const_cast<ggml::Tensor&>(*node);
    const std::optional<size_t> scratch = plan_node(*entered, marked, threads);
    plan_chain(marked, scratch.has_value());
    if (!scratch) return false;
    marked.extra = entered;
    bytes = *scratch + kAlignment;
    return true;
  }

  bool compute_forward(ggml::ComputeParams* params, ggml::Tensor* node) override {
    if (params->ith == 0) end_planning();
    if (compute_chain(*params, *node)) return true;
    if (!node->extra) return false;
    auto& accelerator = *static_cast<Accelerator*>(node->extra);
    const Team team{params->ith, params->nth, ggml::api.barrier, params->threadpool,
                    &accelerator.tickets};
    std::byte* scratch = aligned(params->wdata);
    compute_node(accelerator, *node, team, scratch);
    return true;
  }
};

// llama.cpp reads all of a file as it maps it, and has the system read ahead in it from then on.
// Only on a NUMA machine does it do neither, so a model that we page is told that it is on one.
void* (*stock_lookup)(ggml::Registry*, const char*);

bool always() { return true; }

void* lookup(ggml::Registry* registry, const char* name) {
  if (!entered || !entered->pager || std::strcmp(name, "ggml_backend_cpu_is_numa"))
    return stock_lookup(registry, name);
  return reinterpret_cast<void*>(&always);
}

}  // namespace

void Accelerator::enter() { entered = this; }
void Accelerator::leave() {
  entered = nullptr;
  end_planning();
  populating = {};
}
Accelerator* Accelerator::current() { return entered; }

void attach(const ggml::FindSymbol& find) {
  ggml::connect(find);
  install_buffers();
  stock_lookup = std::exchange(ggml::api.cpu_registry->get_proc_address, lookup);
  ggml::BufferType* type = packed_buffer_type();
  type->context = static_cast<ggml::Extension*>(new Hook);  // for as long as ggml lives
  auto& extensions = ggml::api.extensions();
  extensions.insert(extensions.begin(), type);
}

}  // namespace tenuto
