// Lets Python have a word amid a long step, through the callback that ggml's scheduler offers
// between the nodes of a graph. It is native because it is asked about every node, and taking the
// GIL for each would be slow. ctypes would also swallow a KeyboardInterrupt.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <exception>
#include <utility>

#include "bridge/ggml.h"

namespace tenuto {

class Breaks {
 public:
  int attentions = 0;  // met so far, which tells how many layers are done

  void begin(nanobind::object pause, double seconds) {
    pause_ = std::move(pause), interval_ = Seconds(seconds);
    nodes_ = attentions = 0, since_ = Clock::now();
  }

  void end() {
    pause_.reset();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  // If `asking`, whether to be called again once this node is computed. Then, whether to go on.
  static bool on_node(const ggml::Tensor* node, bool asking, void* breaks) {
    Breaks& self = *static_cast<Breaks*>(breaks);
    if (asking) {
      self.attentions += node->op == ggml::Op::FlashAttention;
      return self.pause_.is_valid() && ++self.nodes_ % kNodes == 0;
    }
    if (!self.error_ && Clock::now() - self.since_ >= self.interval_) self.take();
    return !self.error_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  static constexpr int kNodes = 4;  // computed at once, which saves starting the threads for each

  void take() {
    // Not nanobind's guard: at exit, Python ends a daemon thread here, which noexcept would forbid.
    const PyGILState_STATE gil = PyGILState_Ensure();
    try {
      pause_();
    } catch (const nanobind::python_error&) {
      error_ = std::current_exception();
    }
    PyGILState_Release(gil);
    since_ = Clock::now();
  }

  nanobind::object pause_;
  std::exception_ptr error_;
  int nodes_ = 0;
  Seconds interval_{};
  Clock::time_point since_;
};

}  // namespace tenuto
