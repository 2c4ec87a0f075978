// The recurrent layers of hybrid models. Both kernels take one token after another, so their bits
// do not depend on where a batch ends.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/kernels.h"
#include "kernels/vector.h"

namespace tenuto::TENUTO_ISA {

// The rows of a delta net's state do not depend on each other. So a few of them stay in the
// nearest cache while all tokens pass, and each gives one lane of the output:
//
//   state row j   [ . . . . . . . . ]  . key   -> what it remembers   -> change[j]
//                 [ . . . . . . . . ]  + change[j] * key,  . query    -> out[j]
class DeltaRows {
 public:
  DeltaRows(const DeltaNet& op, int64_t sequence, int64_t head, int64_t row)
      : op_(op), sequence_(sequence), head_(head), row_(row) {}

  void run() const {
    const float* from = floats(op_.states.at(head_, sequence_, 0)) + row_ * op_.width;
    for (int64_t token = 0; token < op_.tokens; token++) {
      const int64_t snapshot = std::min(op_.tokens - 1 - token, op_.snapshots - 1);
      float* to = floats(op_.new_states.at(head_, sequence_, snapshot)) + row_ * op_.width;
      token ? advance<false>(token, from, to) : advance<true>(token, from, to);
      from = to;
    }
  }

 private:
  static float* floats(std::byte* data) { return reinterpret_cast<float*>(data); }

  template <bool first>
  void advance(int64_t token, const float* from, float* to) const {
    const auto of = [&](const Rows& rows, int64_t head) {
      return floats(rows.at(head, token, sequence_));
    };
    const int64_t width = op_.width;
    const float *key = of(op_.keys, head_ % op_.key_heads),
                *query = of(op_.queries, head_ % op_.key_heads), *decays = of(op_.decays, head_);
    const auto decay = [&, per_head = op_.decays_per_head](int64_t i) {
      return per_head ? splat(*decays) : load<Floats>(decays + i);
    };

    Floats sums[kLanes] = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats keys = load<Floats>(key + i) * decay(i);
      TENUTO_UNROLL
      for (int j = 0; j < kLanes; j++)
        sums[j] = fma(load<Floats>(from + j * width + i), keys, sums[j]);
      for (int at = 0; first && at < kLanes * kLanes; at += kCacheLine / sizeof(float))
        __builtin_prefetch(from + (width + i) * kLanes + at);  // the next rows
    }
    float changes[kLanes];
    store(changes,
          (load<Floats>(of(op_.values, head_) + row_) - sum_each(sums)) * *of(op_.betas, head_));

    Floats outs[kLanes] = {};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats keys = load<Floats>(key + i), queries = load<Floats>(query + i), kept = decay(i);
      const float* change = forgotten(+changes);
      TENUTO_UNROLL
      for (int j = 0; j < kLanes; j++) {
        const Floats state = fma(splat(change[j]), keys, load<Floats>(from + j * width + i) * kept);
        store(to + j * width + i, state);
        outs[j] = fma(state, queries, outs[j]);
      }
    }
    store(of(op_.out, head_) + row_, sum_each(outs) * (1 / std::sqrt(float(width))));
  }

  const DeltaNet& op_;
  const int64_t sequence_, head_, row_;
};

inline void delta_net(const DeltaNet& op, Team& team) {
  const int64_t of_head = op.width / kLanes, unit_values = op.tokens * op.width * kLanes;
  team.share(op.sequences * op.heads * of_head, 1 + 8192 / unit_values, [&](Range range, int) {
    for (int64_t i = range.begin; i < range.end; i++)
      DeltaRows(op, i / of_head / op.heads, i / of_head % op.heads, i % of_head * kLanes).run();
  });
}

// A lane is a channel. Channels are rows in memory, so they are turned a stretch at a time.
inline void convolve_channels(const Convolution& op, int64_t sequence, int64_t channel) {
  constexpr int64_t kTokens = 64;
  const auto turn = [&](const Rows& rows, int64_t first, int64_t count, Floats* to) {
    const std::byte* starts[kLanes];
    for (int lane = 0; lane < kLanes; lane++) starts[lane] = rows.at(channel + lane, sequence, 0);
    int64_t i = 0;
#ifdef TENUTO_PRODUCTS
    for (Ints four[4]; i + 4 <= count; i += 4) {
      transpose_words(starts, (first + i) * sizeof(float), four);
      for (int j = 0; j < 4; j++) to[i + j] = Floats(four[j]);
    }
#endif
    for (; i < count; i++)
      for (int lane = 0; lane < kLanes; lane++)
        to[i][lane] = load<float>(starts[lane] + (first + i) * sizeof(float));
  };

  Floats weights[Convolution::kMostTaps], window[Convolution::kMostTaps + kTokens];
  turn(op.weights, 0, op.taps, weights);
  for (int64_t first = 0; first < op.tokens; first += kTokens) {
    const int64_t tokens = std::min(kTokens, op.tokens - first);
    turn(op.inputs, first, tokens + op.taps - 1, window);
    for (int64_t token = 0; token < tokens; token++) {
      Floats sum{};
      for (int64_t tap = 0; tap < op.taps; tap++) sum = fma(window[token + tap], weights[tap], sum);
      store(op.out.at(first + token, sequence, 0) + channel * sizeof(float), sum);
    }
  }
}

inline void convolve(const Convolution& op, Team& team) {
  const int64_t vectors = op.channels / kLanes, unit_values = (op.tokens + op.taps) * kLanes;
  team.share(op.sequences * vectors, 4 + 16384 / unit_values, [&](Range range, int) {
    for (int64_t i = range.begin; i < range.end; i++)
      convolve_channels(op, i / vectors, i % vectors * kLanes);
  });
}

}  // namespace tenuto::TENUTO_ISA
