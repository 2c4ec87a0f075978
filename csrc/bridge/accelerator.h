// Where our kernels attach to ggml's CPU back end, which offers every node of a graph to a list of
// extensions: first on the calling thread, to plan its scratch memory, then on all threads, to run
// it.
//
// Opting in is by thread. What a thread has ggml load, allocate or plan while it is inside an
// Accelerator is ours; everything else is stock, so both kinds of model can share a process.
#pragma once

#include <atomic>
#include <future>
#include <string>

#include "bridge/ggml.h"

namespace tenuto {

// One for each model, used by one thread at a time.
struct Accelerator {
  explicit Accelerator(const KernelSet& kernel_set) : kernels(kernel_set) {}

  void enter();
  void leave();
  static Accelerator* current();  // of this thread, or null

  const KernelSet& kernels;
  std::future<void> populating;  // new memory for weights; over when the accelerator is left
  alignas(64) std::atomic<int64_t> tickets{0};

  // Found while planning; each is a node's name, or empty.
  alignas(64) std::string declined;  // runs on stock code whose result depends on the batch
  std::string misread;               // reads packed weights as if they were plain: wrong results
};

// Registers with ggml. Call once, before any graph runs. Throws if that cannot be done.
void attach(const ggml::FindSymbol& find);

}  // namespace tenuto
