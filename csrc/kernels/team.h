// The threads that compute a step. The caller leads: it runs the step as ordinary code, and shares
// out the loops that are worth it.
//
// Each thread is dealt an even stretch of a loop, and works through it from the front, which
// streams well from memory. Whoever runs out takes from the back of another's:
//
//   thread 0   [ done | done | doing | left ........ | taken by 1 ]
//   thread 1   [ done | done | done | done ]
//
// A loop is over when its work is done, whoever has turned up. So a thread that is slow, asleep or
// kept from its core delays the others only by the piece that it holds. One that keeps losing
// its core to other programs stays away for a while.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "kernels/range.h"
#include "kernels/topology.h"

namespace tenuto {

// Used by one leader at a time.
class Team {
 public:
  explicit Team(Topology = Topology());
  ~Team();

  const Topology& topology() const { return topology_; }

  // The number of threads, with the leader.
  int size() const { return size_; }
  void resize(int threads);

  // Calls work(Range, thread) until `count` units are done. `grain` of them are worth handing to a
  // thread, and pieces are whole grains where possible. `work` must not throw.
  template <class Work>
  void share(int64_t count, int64_t grain, Work work) {
    if (count <= 0) return;
    if (size_ == 1 || count < 2 * grain) return work(Range{0, count}, 0);
    share(count, grain, &work, [](void* closure, Range range, int thread) {
      (*static_cast<Work*>(closure))(range, thread);
    });
  }

  // Calls work(Part) for each of `parts`.
  template <class Work>
  void each_part(int parts, Work work) {
    share(parts, 1, [&](Range range, int) {
      for (int64_t i = range.begin; i < range.end; i++) work(Part{int(i), parts});
    });
  }

 private:
  class Helpers;

  void share(int64_t count, int64_t grain, void* closure, void (*call)(void*, Range, int));
  void dismiss();

  const Topology topology_;
  int size_ = 1;
  std::unique_ptr<Helpers> helpers_;  // started when they are first needed
};

}  // namespace tenuto
