// Two loops over a whole vocabulary, which every load makes. For 250,000 tokens, Python would take
// a third of a second.
#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <string_view>
#include <utility>

namespace tenuto {

// Of GGUF's strings, each a length and that many bytes. Returns the bytes skipped, and the strings
// left.
inline std::pair<uint64_t, uint64_t> skip_strings(std::string_view data, uint64_t count) {
  uint64_t at = 0;
  for (uint64_t length; count && at <= data.size() && data.size() - at >= sizeof length; count--) {
    std::memcpy(&length, data.data() + at, sizeof length);
    at += sizeof length;
    at = length > UINT64_MAX - at ? UINT64_MAX : at + length;
  }
  return {at, count};
}

inline std::map<int32_t, int> tokens_with(int wanted, uintptr_t get_attributes,
                                          uintptr_t vocabulary, int32_t size) {
  const auto attributes_of = reinterpret_cast<int (*)(uintptr_t, int32_t)>(get_attributes);
  std::map<int32_t, int> found;
  for (int32_t token = 0; token < size; token++)
    if (const int attributes = attributes_of(vocabulary, token); attributes & wanted)
      found[token] = attributes;
  return found;
}

}  // namespace tenuto
