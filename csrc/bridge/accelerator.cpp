#include "bridge/accelerator.h"

#include <atomic>
#include <cstring>
#include <utility>

#include "bridge/buffers.h"
#include "bridge/graphs.h"
#include "kernels/codebooks.h"

namespace tenuto {
namespace {

thread_local Accelerator* entered = nullptr;

// ggml's CPU back end takes weights in another buffer type only if an extension vouches for them.
class PackedWeights final : public ggml::Extension {
  bool supports_op(void*, const ggml::Tensor*) override { return true; }  // or `misread` tells
  void* get_tensor_traits(const ggml::Tensor*) override { return nullptr; }
};

ggml::Backend* (*stock_init)(ggml::Device*, const char*);
std::atomic<decltype(ggml::Backend::graph_compute)> stock_compute;

ggml::Backend* init_backend(ggml::Device* device, const char* options) {
  ggml::Backend* backend = stock_init(device, options);
  if (!backend || !entered) return backend;
  backend->graph_optimize = [](ggml::Backend*, ggml::Graph* graph, void*) { order_graph(*graph); };
  stock_compute = backend->graph_compute;
  backend->graph_compute = [](ggml::Backend* self, ggml::Graph* graph) {
    if (!entered) return stock_compute.load()(self, graph);
    return compute_graph(*entered, *graph, self->context->threads);
  };
  return backend;
}

// BLAS, which Apple's builds have, would take the products of long steps, and round them its own
// way.
std::map<ggml::Device*, decltype(ggml::Device::supports_op)> stock_supports;

bool supports_op(ggml::Device* device, const ggml::Tensor* node) {
  return !entered && stock_supports.at(device)(device, node);
}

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
  populating = {}, populated = nullptr;
}
Accelerator* Accelerator::current() { return entered; }

void attach(const ggml::FindSymbol& find) {
  ggml::connect(find);
  learn_codebooks([](Type type, const void* block, float* values) {
    ggml::api.type_traits(type)->to_float(block, values, 256);
  });
  install_buffers();
  stock_init = std::exchange(ggml::api.cpu_device->init_backend, init_backend);
  for (ggml::Device* device : ggml::api.helper_devices)
    stock_supports[device] = std::exchange(device->supports_op, supports_op);
  stock_lookup = std::exchange(ggml::api.cpu_registry->get_proc_address, lookup);
  ggml::BufferType* type = packed_buffer_type();
  type->context = static_cast<ggml::Extension*>(new PackedWeights);  // for as long as ggml lives
  auto& extensions = ggml::api.extensions();
  extensions.insert(extensions.begin(), type);
}

}  // namespace tenuto
