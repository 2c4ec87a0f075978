#include "kernels/team.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/core_share.h"

#if __has_include(<unistd.h>)
#include <unistd.h>
#else
#include <process.h>
#endif

namespace tenuto {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A thread that waits first spins, then offers its core to others, and at last sleeps.
constexpr auto kSpin = 20us;
constexpr auto kHelperStaysAwake = 1ms;  // covers the sampling between two steps
constexpr auto kLeaderStaysAwake = 300us;

void relax() {
#if defined __x86_64__
  __builtin_ia32_pause();
#elif defined __aarch64__
  asm volatile("isb");
#endif
}

template <class Condition>
bool soon(Clock::duration limit, Condition holds) {
  for (const auto start = Clock::now();;) {
    for (int i = 0; i < 16; i++, relax())
      if (holds()) return true;
    const auto waited = Clock::now() - start;
    if (waited > limit) return false;
    if (waited > kSpin) std::this_thread::yield();
  }
}

// What is left of one thread's stretch. It is empty between loops, so whoever takes from it has a
// part in the current loop, which cannot end before that part does.
class alignas(128) Stretch {
 public:
  void deal(Range range) { left_.store(packed(range), std::memory_order_release); }
  bool has_work() const { return unpacked(left_.load(std::memory_order_relaxed)).size() > 0; }

  // A quarter of what is left: few pieces, and small ones at the end.
  bool take(bool from_front, int64_t grain, Range& piece) {
    uint64_t seen = left_.load(std::memory_order_relaxed);
    for (Range rest; (piece = rest = unpacked(seen)).size() > 0;) {
      const int64_t size = std::min(rest.size(), (rest.size() / 4 / grain + 1) * grain);
      if (from_front)
        piece.end = rest.begin += size;
      else
        piece.begin = rest.end -= size;
      if (left_.compare_exchange_weak(seen, packed(rest), std::memory_order_acquire,
                                      std::memory_order_relaxed))
        return true;
    }
    return false;
  }

 private:
  static uint64_t packed(Range range) { return uint64_t(range.begin) << 32 | uint64_t(range.end); }
  static Range unpacked(uint64_t bits) { return {int64_t(bits >> 32), int64_t(bits & UINT32_MAX)}; }

  std::atomic<uint64_t> left_{0};
};

}  // namespace

class Team::Helpers {
 public:
  Helpers(const Topology& topology, int size) : stretches_(size), absent_(size) {
    for (int thread = 0; thread < size; thread++) nodes_.push_back(topology.owner(thread, size));
    try {
      for (int thread = 1; thread < size; thread++)
        threads_.emplace_back([this, &topology, thread] {
          const Topology::Visit visit(topology, nodes_[thread]);
          help(thread);
        });
    } catch (const std::system_error&) {  // the others take over the stretches of those missing
    }
  }

  ~Helpers() {
    ending_ = true;
    wake();
    ended_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  bool are_of_this_process() const { return process_ == getpid(); }

  void share(int64_t count, int64_t grain, void* closure, void (*call)(void*, Range, int)) {
    present_.clear();
    for (size_t thread = 0; thread < absent_.size(); thread++)
      if (!absent_[thread].load(std::memory_order_relaxed)) present_.push_back(int(thread));
    const int dealt = int(std::min<int64_t>(present_.size(), count / grain));
    if (dealt == 1) return call(closure, {0, count}, 0);

    closure_ = closure, call_ = call;
    grain_.store(grain, std::memory_order_relaxed);
    pending_.store(count, std::memory_order_relaxed);
    for (int i = dealt - 1; i >= 0; i--) stretches_[present_[i]].deal(Part{i, dealt}.of(count));
    if (some_sleep_.load(std::memory_order_relaxed)) wake();  // who is missed, comes next time

    work(0);
    // A helper may have lost its core. If ours falls idle, the system moves the helper here.
    const auto is_done = [&] { return pending_.load(std::memory_order_acquire) == 0; };
    if (soon(kLeaderStaysAwake, is_done)) return;
    while (!is_done()) std::this_thread::sleep_for(kSpin);
  }

 private:
  // Its own stretch, then those of its node, then the rest.
  void work(int thread) {
    const int size = int(stretches_.size());
    int64_t done = 0;
    for (const bool same_node : {true, false})
      for (int i = 0, owner = thread; i < size; i++, owner = owner + 1 < size ? owner + 1 : 0) {
        if ((nodes_[owner] == nodes_[thread]) != same_node) continue;
        Range piece;
        while (stretches_[owner].take(i == 0, grain_.load(std::memory_order_relaxed), piece)) {
          call_(closure_, piece, thread);
          done += piece.size();
        }
      }
    if (done) pending_.fetch_sub(done, std::memory_order_release);
  }

  void help(int thread) {
    for (CoreShare core; wait_for_work(thread, core);) {
      work(thread);
      if (const Clock::duration absence = core.absence(); absence.count()) {
        const Clock::time_point start = Clock::now();
        absent_[thread] = true;
        std::unique_lock lock(mutex_);
        ended_.wait_for(lock, absence, [&] { return ending_.load(); });
        absent_[thread] = false;
        core.slept(Clock::now() - start);
      }
    }
  }

  bool wait_for_work(int thread, CoreShare& core) {
    const auto is_wanted = [&] { return stretches_[thread].has_work() || ending_; };
    while (!soon(kHelperStaysAwake, is_wanted)) {
      const Clock::time_point start = Clock::now();
      std::unique_lock lock(mutex_);
      some_sleep_ = true;
      awakening_.wait(lock, [&, seen = awakenings_] { return awakenings_ != seen || ending_; });
      core.slept(Clock::now() - start);
    }
    return !ending_;
  }

  void wake() {
    {
      const std::lock_guard lock(mutex_);
      some_sleep_ = false, awakenings_++;
    }
    awakening_.notify_all();
  }

  std::vector<Stretch> stretches_;
  std::vector<std::atomic<bool>> absent_;
  std::vector<int> nodes_;  // of each thread
  std::vector<std::thread> threads_;
  const int process_ = getpid();
  std::atomic<bool> ending_{false}, some_sleep_{false};
  std::mutex mutex_;
  std::condition_variable awakening_, ended_;
  uint64_t awakenings_ = 0;

  alignas(128) std::vector<int> present_;  // only the leader looks

  // The current loop.
  alignas(128) void* closure_ = nullptr;
  void (*call_)(void*, Range, int) = nullptr;
  std::atomic<int64_t> grain_{1};
  alignas(128) std::atomic<int64_t> pending_{0};
};

Team::Team(Topology topology) : topology_(std::move(topology)) {}
Team::~Team() { dismiss(); }

void Team::resize(int threads) {
  threads = std::max(threads, 1);
  if (std::exchange(size_, threads) != threads || (helpers_ && !helpers_->are_of_this_process()))
    dismiss();
}

// A forked child has none of the threads, and could wait for ever for their lock.
void Team::dismiss() {
  if (helpers_ && !helpers_->are_of_this_process()) (void)helpers_.release();
  helpers_.reset();
}

void Team::share(int64_t count, int64_t grain, void* closure, void (*call)(void*, Range, int)) {
  if (!helpers_) helpers_ = std::make_unique<Helpers>(topology_, size_);
  helpers_->share(count, grain, closure, call);
}

}  // namespace tenuto
