#include "kernels/layout.h"

#include <cstring>

namespace tenuto {

void Packing::unpack_row(const std::byte* from, int64_t row, std::byte* to) const {
  const auto take = [&](int offset, int count, int bytes) {
    for (int i = 0; i < count; i++, from += lanes * bytes)
      std::memcpy(to + offset + i * bytes, from + row % lanes * bytes, bytes);
  };
  for (const std::byte* end = to + row_bytes(); to < end; to += block.bytes()) {
    take(block.first_word(), block.words, 4);
    take(block.first_field(), block.fields, block.field_bytes);
  }
}

}  // namespace tenuto
