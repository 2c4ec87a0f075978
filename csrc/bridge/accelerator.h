// Where our kernels attach to ggml's CPU back end, which offers every node of a graph to a list of
// extensions: first on the calling thread, to plan its scratch memory, then on all threads, to run
// it.
//
// Opting in is by thread. What a thread has ggml load, allocate or plan while it is inside an
// Accelerator is ours; everything else is stock, so both kinds of model can share a process.
#pragma once

#include <atomic>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "bridge/ggml.h"
#include "bridge/pager.h"

namespace tenuto {

// One for each model, used by one thread at a time.
struct Accelerator {
  Accelerator(const KernelSet& kernel_set, bool mapped) : kernels(kernel_set) {
    if (mapped) pager.emplace();
  }

  void enter();
  void leave();
  static Accelerator* current();  // of this thread, or null

  const KernelSet& kernels;
  std::optional<Pager> pager;      // if its weights stay in a mapping of their file
  std::future<void> populating;    // new memory for weights; over when the accelerator is left
  std::vector<std::byte> encoded;  // the last product's inputs
  alignas(64) std::atomic<int64_t> tickets{0};

  // Found while planning; each is a node's name, or empty.
  alignas(64) std::string declined;  // runs on stock code whose result depends on the batch
  std::string misread;               // reads packed weights as if they were plain: wrong results
};

// Registers with ggml. Call once, before any graph runs. Throws if that cannot be done.
void attach(const ggml::FindSymbol& find);

}  // namespace tenuto
