// Choosing a token from logits. There is no generator state: each token's noise is a function of
// (seed, position, token), and the token with the largest logit / temperature + noise wins, which
// is a draw from the softmax (the Gumbel-max trick).
#pragma once

#include <cstdint>
#include <vector>

namespace tenuto {

struct Logits {
  const float* values;
  int32_t size;
};

// Applied in this order.
struct Truncation {
  float temperature;  // 0: the likeliest token
  int32_t top_k;      // 0: no limit
  float top_p;
  float min_p;
};

// The `count` likeliest tokens, best first. Of equals, the lower id is the better.
std::vector<int32_t> likeliest(Logits, int32_t count);

// -1 if the logits are no distribution: one is NaN or +inf, or all are -inf.
int32_t sample(Logits, const Truncation&, uint64_t seed, uint64_t position);

}  // namespace tenuto
