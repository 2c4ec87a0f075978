// Where our kernels attach to ggml's CPU back end: we hold its weights, and compute its graphs.
//
// Opting in is by thread. What a thread has ggml load, allocate or compute while it is inside an
// Accelerator is ours; everything else is stock, so both kinds of model can share a process.
#pragma once

#include <future>
#include <optional>
#include <string>
#include <utility>

#include "bridge/ggml.h"
#include "bridge/pager.h"
#include "bridge/trail.h"

namespace tenuto {

// One for each model, used by one thread at a time.
struct Accelerator {
  Accelerator(const KernelSet& kernel_set, bool mapped, Topology topology)
      : kernels(kernel_set), team(std::move(topology)) {
    if (mapped) pager.emplace();
  }

  void enter();
  void leave();
  static Accelerator* current();  // of this thread, or null

  const KernelSet& kernels;
  std::optional<Pager> pager;    // if its weights stay in a mapping of their file
  std::future<void> populating;  // new memory for weights; over when the accelerator is left
  const ggml::Buffer* populated = nullptr;  // the last that was given all its memory
  Team team;
  Scratch scratch;
  Products products;                       // the latest, whose lists' memory serves the next
  const ggml::Tensor* in_place = nullptr;  // a delta net that is to find its states in the cache
  Trail* trail = nullptr;                  // which records the steps for now
  std::vector<Range> shortlist;            // the tokens that get logits for now; empty for all

  // Found while computing; each is a node's name, or empty.
  std::string declined;  // runs on stock code whose result depends on the batch
  std::string misread;   // reads packed weights as if they were plain: wrong results
};

// Registers with ggml. Call once, before any graph runs. Throws if that cannot be done.
void attach(const ggml::FindSymbol& find);

}  // namespace tenuto
