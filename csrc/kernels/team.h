// The threads that compute one operation together. All of them make the same calls.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace tenuto {

struct Range {
  int64_t begin, end;
};

struct Team {
  int index, size;
  void (*barrier)(void* pool);
  void* pool;
  std::atomic<int64_t>* tickets;  // shared by the team; 0 between operations

  void wait() const {
    if (size > 1) barrier(pool);
  }

  Team alone() const { return {0, 1, nullptr, nullptr, nullptr}; }

  // This thread's even part of `count` units.
  Range part(int64_t count) const { return {count * index / size, count * (index + 1) / size}; }

  // Calls work(Range) until the team has done `count` units; once in an operation, at most.
  // Each thread begins with one long run, which streams well from memory. The rest goes in pieces
  // of whole `grain`s to whoever is free, so a slow or interrupted core delays nobody for long.
  template <class Work>
  void share(int64_t count, int64_t grain, Work work) const {
    const int64_t fair = count / size;
    if (size == 1 || fair < 4 * grain) return work(part(count));

    const int64_t opening = fair / 2, piece = std::max<int64_t>(1, fair / 16 / grain) * grain;
    const int64_t pieces = (count - opening * size + piece - 1) / piece;
    work(Range{opening * index, opening * (index + 1)});
    int64_t ticket;
    while ((ticket = tickets->fetch_add(1, std::memory_order_relaxed)) < pieces) {
      const int64_t begin = opening * size + ticket * piece;
      work(Range{begin, std::min(count, begin + piece)});
    }
    // Every thread draws one ticket too many, so this is the last to be drawn.
    if (ticket == pieces + size - 1) tickets->store(0, std::memory_order_relaxed);
  }
};

}  // namespace tenuto
