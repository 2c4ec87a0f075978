#include "sampling.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace tenuto {
namespace {

// SplitMix64's output function (Steele, Lea and Flood).
uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

uint64_t mix(uint64_t key, uint64_t counter) {
  return scramble(key + (counter + 1) * 0x9E3779B97F4A7C15);
}

// As std::ilogb for a positive number, without a call.
int exponent_of(double x) {
  uint64_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return int(bits >> 52) - 1023;
}

// The best so far in a Gumbel-max draw.
class Draw {
 public:
  Draw(uint64_t seed, uint64_t position) : key_(mix(mix(0, seed), position)) {}

  void offer(int32_t token, double score) {
    const double u = double(int64_t(mix(key_, token) >> 11 | 1)) * 0x1p-53;
    // With u uniform, the noise -log(-log(1 - u)) is below -log(u), which its exponent bounds.
    // That spares most tokens the logarithms.
    if (score - exponent_of(u) * 0.6932 < best_) return;
    const double noisy = score - std::log(-std::log1p(-u));
    if (noisy > best_) best_ = noisy, winner_ = token;
  }

  int32_t winner() const { return winner_; }

 private:
  uint64_t key_;
  double best_ = -INFINITY;
  int32_t winner_ = -1;
};

bool has_nan(Logits logits) {
  int found = 0;
  for (int32_t i = 0; i < logits.size; i++) found |= logits.values[i] != logits.values[i];
  return found;
}

// Probabilities at a temperature, up to a factor: the likeliest token has 1.
struct Tempered {
  Logits logits;
  float largest;
  double temperature;

  double score(int32_t token) const { return (logits.values[token] - largest) / temperature; }
  double weight(int32_t token) const { return std::exp(float(score(token))); }
};

// Cuts `tokens` after the one at which their weights reach `mass`, if they do.
bool cut_at_mass(const Tempered& tempered, std::vector<int32_t>& tokens, double mass) {
  for (size_t i = 0; i < tokens.size(); i++)
    if ((mass -= tempered.weight(tokens[i])) <= 0) return tokens.resize(i + 1), true;
  return false;
}

// The nucleus of the whole vocabulary is nearly always small, so no more of it is sorted than
// needed.
std::vector<int32_t> nucleus(const Tempered& tempered, float top_p) {
  double total = 0;
  for (int32_t token = 0; token < tempered.logits.size; token++) total += tempered.weight(token);
  for (int64_t count = 64;; count *= 16) {
    auto tokens = likeliest(tempered.logits, int32_t(std::min<int64_t>(count, INT32_MAX)));
    if (cut_at_mass(tempered, tokens, top_p * total) || count >= tempered.logits.size)
      return tokens;
  }
}

}  // namespace

std::vector<int32_t> likeliest(Logits logits, int32_t count) {
  const float* values = logits.values;
  const auto better = [=](int32_t a, int32_t b) {
    return values[a] > values[b] || (values[a] == values[b] && a < b);
  };
  std::vector<int32_t> heap(std::clamp(count, 0, logits.size));  // the worst of the best on top
  if (heap.empty()) return heap;
  std::iota(heap.begin(), heap.end(), 0);
  std::make_heap(heap.begin(), heap.end(), better);

  constexpr int32_t kStretch = 32;  // most hold nothing better, and a vector compare tells
  for (int32_t begin = int32_t(heap.size()); begin < logits.size; begin += kStretch) {
    const int32_t end = std::min(logits.size, begin + kStretch);
    const float bar = values[heap.front()];
    int promising = 0;
    for (int32_t token = begin; token < end; token++) promising |= values[token] > bar;
    for (int32_t token = begin; promising && token < end; token++) {
      if (!better(token, heap.front())) continue;
      std::pop_heap(heap.begin(), heap.end(), better);
      heap.back() = token;
      std::push_heap(heap.begin(), heap.end(), better);
    }
  }
  std::sort_heap(heap.begin(), heap.end(), better);
  return heap;
}

int32_t sample(Logits logits, const Truncation& truncation, uint64_t seed, uint64_t position) {
  if (!logits.size || has_nan(logits)) return -1;
  const bool greedy = truncation.temperature == 0;
  const bool has_top_k = truncation.top_k > 0 && truncation.top_k < logits.size;
  std::vector<int32_t> tokens = likeliest(logits, has_top_k && !greedy ? truncation.top_k : 1);
  const Tempered tempered{logits, logits.values[tokens[0]], truncation.temperature};
  if (std::isinf(tempered.largest)) return -1;
  if (greedy) return tokens[0];

  if (has_top_k && truncation.top_p < 1) {
    double total = 0;
    for (int32_t token : tokens) total += tempered.weight(token);
    cut_at_mass(tempered, tokens, truncation.top_p * total);
  } else if (truncation.top_p < 1) {
    tokens = nucleus(tempered, truncation.top_p);
  } else if (!has_top_k) {
    tokens.resize(logits.size);
    std::iota(tokens.begin(), tokens.end(), 0);
  }

  const double least_score = std::log(double(truncation.min_p));
  Draw draw(seed, position);
  for (int32_t token : tokens)
    if (const double score = tempered.score(token); score >= least_score) draw.offer(token, score);
  return draw.winner();
}

}  // namespace tenuto
