#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace tenuto {

// Of all memory that kernels work in.
constexpr size_t kAlignment = 64;
inline std::byte* aligned(std::byte* memory) { return memory + -uintptr_t(memory) % kAlignment; }
inline size_t whole_lines(size_t bytes) { return bytes + -bytes % kAlignment; }

// Memory that one operation after another works in. Pages that none touches cost nothing.
class Scratch {
 public:
  std::byte* get(size_t bytes) {
    if (!memory_ || bytes > bytes_) {
      memory_.reset();
      memory_.reset(new std::byte[bytes + kAlignment]);
      bytes_ = bytes;
    }
    return aligned(memory_.get());
  }

  size_t bytes() const { return bytes_; }

 private:
  std::unique_ptr<std::byte[]> memory_;
  size_t bytes_ = 0;
};

}  // namespace tenuto
