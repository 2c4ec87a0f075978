// The codebooks of the IQ1, IQ2 and IQ3 types. An entry stands for 8 weights, or in IQ3 for 4. We
// keep each weight as the rank of its level, in a nibble:
//
//   byte      0       1       2       3
//   nibble  lo  hi  lo  hi  lo  hi  lo  hi
//   weight   0   4   1   5   2   6   3   7
#pragma once

#include "kernels/kernels.h"

namespace tenuto {

struct Codebooks {
  uint32_t iq1[2048], iq2_xxs[256], iq2_xs[512], iq2_s[1024], iq3_xxs[256], iq3_s[512];
};
extern Codebooks codebooks;

// Fills `codebooks` by having ggml decode a block with each entry, so they cannot differ from its.
void learn_codebooks(void (*decode_block)(Type, const void* block, float* values));

}  // namespace tenuto
