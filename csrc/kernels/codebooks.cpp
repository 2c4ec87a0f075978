#include "kernels/codebooks.h"

#include <algorithm>
#include <iterator>
#include <set>

namespace tenuto {

Codebooks codebooks;

namespace {

// In all these types a block begins with its scale, and then the low byte of the first index.
template <size_t entries, class Decode>
void learn(uint32_t (&book)[entries], Type type, int weights, int high_byte, Decode decode) {
  std::vector<float> values;
  for (size_t entry = 0; entry < entries; entry++) {
    alignas(4) uint8_t block[128] = {0x00, 0x3C, uint8_t(entry)};  // a scale of 1
    block[high_byte] = uint8_t(entry >> 8);
    float decoded[256];
    decode(type, block, decoded);
    values.insert(values.end(), decoded, decoded + weights);
  }
  const std::set<float> levels(values.begin(), values.end());
  std::fill_n(book, entries, 0);
  for (size_t i = 0; i < values.size(); i++) {
    const auto rank = uint32_t(std::distance(levels.begin(), levels.find(values[i])));
    book[i / weights] |= rank << (i % 4 * 8 + i % weights / 4 * 4);
  }
}

}  // namespace

void learn_codebooks(void (*decode)(Type, const void*, float*)) {
  learn(codebooks.iq1, Type::IQ1_S, 8, 34, decode);
  learn(codebooks.iq2_xxs, Type::IQ2_XXS, 8, 3, decode);
  learn(codebooks.iq2_xs, Type::IQ2_XS, 8, 3, decode);
  learn(codebooks.iq2_s, Type::IQ2_S, 8, 66, decode);
  learn(codebooks.iq3_xxs, Type::IQ3_XXS, 4, 3, decode);
  learn(codebooks.iq3_s, Type::IQ3_S, 4, 66, decode);
}

}  // namespace tenuto
