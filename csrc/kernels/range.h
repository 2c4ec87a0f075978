#pragma once

#include <cstdint>

namespace tenuto {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// One of `count` even parts.
struct Part {
  int index, count;

  Range of(int64_t units) const { return {units * index / count, units * (index + 1) / count}; }
};

}  // namespace tenuto
