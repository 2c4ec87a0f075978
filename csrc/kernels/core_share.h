// Tells a helper thread when to step aside. One that shares its core is stopped for milliseconds at
// a time, often amid a piece of work that the whole team then waits for.
#pragma once

#include <algorithm>
#include <chrono>
#include <ctime>

namespace tenuto {

// Made and used by the thread that it watches.
class CoreShare {
 public:
  using Clock = std::chrono::steady_clock;

  // Time in which it did not want the core.
  void slept(Clock::duration time) { since_ += time; }

  // How long to stay away: 0 while it has its core, and longer each time that it still has not.
  Clock::duration absence() {
    const Clock::time_point now = Clock::now();
    if (now - since_ < kWindow) return {};
    const Clock::duration used = used_so_far();
    const bool crowded = used - used_ < (now - since_) * kLeastShare;
    since_ = now, used_ = used;
    absence_ =
        crowded ? std::clamp<Clock::duration>(2 * absence_, kWindow, kLongest) : absence_ / 4;
    return crowded ? absence_ : Clock::duration{};
  }

 private:
  static constexpr std::chrono::milliseconds kWindow{16}, kLongest{600};
  static constexpr double kLeastShare = 0.65;

  static Clock::duration used_so_far() {
#ifdef CLOCK_THREAD_CPUTIME_ID
    if (timespec time; clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time) == 0)
      return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
#endif
    return Clock::now().time_since_epoch();
  }

  Clock::time_point since_ = Clock::now();
  Clock::duration used_ = used_so_far(), absence_{};
};

}  // namespace tenuto
