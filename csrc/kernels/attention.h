// Attention. A row is one query head of one token. The rows of a KV head, over its query heads and
// a few neighbouring tokens, share each block of cells that is read from the cache:
//
//              cells, in any order                       values
//   row 0   [ scores, then weights ]      cell 0  [ . . . . . . ]       row 0 [ integer sums ]
//   row 1   [                      ]  x   cell 1  [ . . . . . . ]   =   row 1 [              ]
//
// Cells are out of position order once the cache has been reused, and float sums would follow that
// order. So every sum over cells is of integers: the weights in 64 bits, and each weight * value,
// scaled so that the total cannot overflow, in 32. Threads can then split the cells freely, too.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cache_blocks.h"
#include "kernels/rounded_sums.h"
#include "kernels/visibility.h"

namespace tenuto::TENUTO_ISA {

constexpr int kRowsAtOnce = 64;        // unless one KV head alone has more
constexpr float kFullScale = 0x1p30f;  // stands for a weight of 1, and for a value at its bound
constexpr float kUsualBound = 1024;    // rows that see a larger |value| are summed again
constexpr int kScoresAhead = 32;       // each row is a stream, and they are too many to be foreseen
constexpr int64_t kColumnsToSplit = 512;  // even if there are heads enough for all threads
constexpr int64_t kColumnsOfPart = 64;

struct Row {
  float largest_score;
  int64_t total_weight;
  float bound;  // on |value|
};

// The memory of one part of the cells. The other parts read `rows` and `sums`.
struct Workspace {
  int max_rows;
  int64_t key_width, value_width;  // in whole vectors
  Visibility visible;
  float *queries, *scores, *block, *factors;
  int32_t* sums;
  Row *rows, *all_rows;
  bool* exceeded;
  size_t bytes = 0;

  Workspace(const Attention& op, std::byte* memory) {
    const auto carve = [&](auto*& pointer, int64_t count) {
      pointer = reinterpret_cast<decltype(+pointer)>(uintptr_t(memory) + bytes);
      bytes += (count * sizeof(*pointer) / kCacheLine + 1) * kCacheLine;
    };
    const int64_t tokens = std::min<int64_t>(op.tokens, Visibility::kMaxTokens);
    const int64_t rows_of_head = tokens * (op.heads / op.kv_heads);
    max_rows = int(std::clamp<int64_t>(kRowsAtOnce, rows_of_head, tokens * op.heads));
    key_width = whole_vectors(op.keys.width), value_width = whole_vectors(op.values.width);
    visible.stride =
        whole_vectors(op.columns) + kLanes;  // not a power of two, for the cache's sake

    carve(visible.seen, visible.stride);
    carve(visible.columns, visible.stride);
    carve(visible.cells, visible.stride + Visibility::kCellsAhead);
    carve(visible.biases, tokens * visible.stride);
    carve(queries, max_rows * key_width);
    carve(scores, max_rows * visible.stride);
    carve(block, kLanes * std::max(key_width, value_width));
    carve(factors, max_rows);
    carve(sums, max_rows * value_width);
    carve(rows, max_rows);
    carve(all_rows, max_rows);
    carve(exceeded, 1);
  }
};

// One part of the cells, for the rows of some KV heads and the visible tokens. Each phase needs
// what all parts have found in the one before.
class Pass {
 public:
  Pass(const Attention& op, const Workspace& space, Part part, Range kv_heads)
      : op_(op),
        space_(space),
        visible_(space.visible),
        part_(part),
        kv_heads_(kv_heads),
        group_(op.heads / op.kv_heads),
        rows_of_head_(group_ * visible_.tokens),
        rows_(int(kv_heads.size()) * rows_of_head_) {}

  void find_scores() const {
    load_queries();
    for_each_block(op_.keys, [&](int row, int64_t cell, float, Lookahead& lookahead)
                                 TENUTO_INLINE { score(row, cell, lookahead); });
    for (int row = 0; row < rows_; row++) finish_scores(row);
  }

  void find_weights() const {
    for (int row = 0; row < rows_; row++) weigh(row);
  }

  void sum_usual_values() const {
    for (int row = 0; row < rows_; row++) total_weights(row);
    *space_.exceeded = !(sum_values() <= kUsualBound);
  }

  // Each row's bound comes from the cells that it sees itself, whatever its neighbours see.
  void find_bounds() const {
    float peaks[kLanes];
    for_each_block(op_.values, [&](int row, int64_t cell, float, Lookahead&) {
      for (int lane = 0; lane < kLanes && row % rows_of_head_ == 0; lane++) {
        Ints largest{};
        for (int64_t i = 0; i < space_.value_width; i += kLanes)
          largest = max(largest, magnitude(load<Floats>(space_.block + (i + lane) * kLanes)));
        peaks[lane] = largest_magnitude(largest);
      }
      float& bound = space_.rows[row].bound;
      for (int lane = 0; lane < kLanes; lane++)
        if (biases_of(row)[cell + lane] != kHidden) bound = wider(bound, peaks[lane]);
    });
  }

  void sum_large_values() const {
    for (int row = 0; row < rows_; row++) agree_on_bound(row);
    sum_values();
  }

  void write_outputs() const {
    const Range mine = part_.of(rows_);
    for (int64_t row = mine.begin; row < mine.end; row++) write_output(int(row));
  }

 private:
  // Rows are ordered by head, then by token.
  int head_of(int row) const { return int(kv_heads_.begin) * group_ + row / visible_.tokens; }
  int token_of(int row) const { return row % visible_.tokens; }
  float* scores_of(int row) const { return space_.scores + row * visible_.stride; }
  const float* biases_of(int row) const {
    return visible_.biases + token_of(row) * visible_.stride;
  }

  std::byte* locate(const Rows& array, int row) const {
    return array.at(visible_.first_token + token_of(row), head_of(row), visible_.slice);
  }

  // Another part's copy of something in our workspace.
  template <class T>
  const T* of(int other, const T* ours) const {
    const ptrdiff_t distance = (other - part_.index) * ptrdiff_t(space_.bytes);
    return reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(ours) + distance);
  }

  void load_queries() const {
    for (int row = 0; row < rows_; row++) {
      float* query = space_.queries + row * space_.key_width;
      std::memcpy(query, locate(op_.queries, row), op_.keys.width * sizeof(float));
      std::fill(query + op_.keys.width, query + space_.key_width, 0.0f);
    }
  }

  // Calls use(row, first cell, peak, lookahead) with each block in space_.block. All heads of a
  // cell are neighbours in memory, so they are the inner loop. If Measure, `peak` is the block's
  // largest magnitude, and the largest of all is returned.
  template <bool Measure = false, class Use>
  float for_each_block(const Attention::Cache& cache, Use use) const {
    float largest = 0;
    Lookahead lookahead(cache, cache.rows.at(0, kv_heads_.begin, visible_.slice),
                        kv_heads_.end - kv_heads_.begin, rows_of_head_);
    for (int64_t cell = 0; cell < visible_.count; cell += kLanes) {
      const int32_t* cells = visible_.cells + cell;
      lookahead.aim(cells + kLanes);
      int row = 0;
      for (int64_t head = kv_heads_.begin; head < kv_heads_.end; head++) {
        const std::byte* base = cache.rows.at(0, head, visible_.slice);
        const float peak = read_block<Measure>(cache, base, cells, space_.block, lookahead);
        largest = wider(largest, peak);
        for (const int end = row + rows_of_head_; row < end; row++) use(row, cell, peak, lookahead);
      }
    }
    return largest;
  }

  TENUTO_INLINE void score(int row, int64_t cell, Lookahead& lookahead) const {
    const float* query = space_.queries + row * space_.key_width;
    const float* keys = space_.block;
    Floats products[kLanes];
    TENUTO_UNROLL
    for (int lane = 0; lane < kLanes; lane++)
      products[lane] = load<Floats>(query) * load<Floats>(keys + lane * kLanes);
    for (int64_t i = kLanes; i < space_.key_width; i += kLanes) {
      lookahead.fetch_some();
      TENUTO_UNROLL
      for (int lane = 0; lane < kLanes; lane++)
        products[lane] =
            fma(load<Floats>(query + i), load<Floats>(keys + (i + lane) * kLanes), products[lane]);
    }
    lookahead.fetch_some();
    store(scores_of(row) + cell, sum_each(products));
    __builtin_prefetch(scores_of(row) + cell + kScoresAhead);
  }

  float alibi_slope(int head) const {
    if (op_.max_bias <= 0) return 1;
    const int power_of_two = 1 << std::ilogb(float(op_.heads));
    const float rank = head < power_of_two ? head + 1.0f : head - power_of_two + 0.5f;
    return std::exp2(-op_.max_bias * rank / float(power_of_two));
  }

  // Applies the scale, the cap and the mask, and finds the largest score.
  void finish_scores(int row) const {
    const float cap = op_.soft_cap, scale = cap ? op_.scale / cap : op_.scale;
    const Floats slope = splat(alibi_slope(head_of(row)));
    const float* biases = biases_of(row);
    float* scores = scores_of(row);
    Floats largest = splat(op_.sinks ? op_.sinks[head_of(row)] : -__FLT_MAX__);
    for (int64_t i = 0, end = visible_.count; i < end; i += kLanes) {
      const Floats bias = load<Floats>(biases + i);
      Floats score = load<Floats>(scores + i) * scale;
      if (cap) score = tanh(score) * cap;
      score = bias == kHidden ? bias : fma(bias, slope, score);
      store(scores + i, score);
      largest = max(score, largest);
    }
    float result = largest[0];
    for (int lane = 1; lane < kLanes; lane++) result = std::max(result, largest[lane]);
    space_.rows[row].largest_score = result;
  }

  void weigh(int row) const {
    using Longs = int64_t __attribute__((vector_size(sizeof(Ints))));
    float largest = -__FLT_MAX__;
    for (int other = 0; other < part_.count; other++)
      largest = std::max(largest, of(other, space_.rows)[row].largest_score);
    space_.all_rows[row].largest_score = largest;

    float* scores = scores_of(row);
    Longs totals{};
    Ints worst{};
    for (int64_t i = 0, end = visible_.count; i < end; i += kLanes) {
      const Floats weights = exp_negative(load<Floats>(scores + i) - largest);
      store(scores + i, weights);
      const Longs pairs = Longs(nearest(weights * kFullScale));
      totals += (pairs & UINT32_MAX) + (pairs >> 32);
      worst = max(worst, magnitude(weights));
    }
    int64_t total = 0;
    for (int lane = 0; lane < kLanes / 2; lane++) total += totals[lane];
    space_.rows[row].total_weight = total;
    space_.rows[row].bound = std::isnan(largest_magnitude(worst)) ? NAN : kUsualBound;
  }

  void total_weights(int row) const {
    Row& all = space_.all_rows[row];
    const float sink = op_.sinks ? std::exp(op_.sinks[head_of(row)] - all.largest_score) : 0;
    all.total_weight = std::llrint(sink * kFullScale);
    for (int other = 0; other < part_.count; other++)
      all.total_weight += of(other, space_.rows)[row].total_weight;
    agree_on_bound(row);
  }

  // A bound of NaN stays NaN, and so makes the output NaN: integers could not carry that.
  static float wider(float a, float b) { return a < b || std::isnan(b) ? b : a; }

  void agree_on_bound(int row) const {
    Row& all = space_.all_rows[row];
    all.bound = 0;
    for (int other = 0; other < part_.count; other++)
      all.bound = wider(all.bound, of(other, space_.rows)[row].bound);
    const float total = float(all.total_weight) / kFullScale;
    space_.factors[row] = total > 0 ? kFullScale / (all.bound * total) : 0;
  }

  // Returns the largest |value| met.
  float sum_values() const {
    std::fill_n(space_.sums, rows_ * space_.value_width, 0);
    return for_each_block<true>(op_.values,
                                [&](auto&&... block) TENUTO_INLINE { add_values(block...); });
  }

  TENUTO_INLINE void add_values(int row, int64_t cell, float peak, Lookahead& lookahead) const {
    __builtin_prefetch(scores_of(row) + cell + kScoresAhead);
    add_rounded(load<Floats>(scores_of(row) + cell) * space_.factors[row], space_.block, peak,
                space_.sums + row * space_.value_width, space_.value_width, lookahead);
  }

  void write_output(int row) const {
    const float unit = space_.all_rows[row].bound / kFullScale;
    float* out = reinterpret_cast<float*>(locate(op_.out, row));
    for (int i = 0; i < op_.values.width; i += kLanes) {
      Words sum{};
      for (int other = 0; other < part_.count; other++)
        sum += load<Words>(of(other, space_.sums) + row * space_.value_width + i);
      store_first(out + i, to_floats(Ints(sum)) * unit, op_.values.width - i);
    }
  }

  const Attention& op_;
  const Workspace& space_;
  const Visibility& visible_;
  const Part part_;
  const Range kv_heads_;
  const int group_, rows_of_head_, rows_;
};

// each(work) calls work(Part) for all `parts` of the cells, which have a workspace each.
template <class Each>
void attend_tokens(const Attention& op, Workspace* spaces, int parts, Each each, int64_t slice,
                   Range tokens, Range kv_heads) {
  for (; tokens.size() > 0; tokens.begin += spaces->visible.tokens) {
    for (Range heads{kv_heads.begin, kv_heads.begin}; heads.end < kv_heads.end;) {
      const auto next_heads = [&](const Workspace& space) {
        const int64_t most = space.max_rows / (space.visible.tokens * (op.heads / op.kv_heads));
        return Range{heads.end, std::min(kv_heads.end, heads.end + most)};
      };
      each([&](Part part) {
        Workspace& space = spaces[part.index];
        if (heads.end == kv_heads.begin) space.visible.find(op, slice, tokens, part);
        Pass(op, space, part, next_heads(space)).find_scores();
      });
      heads = next_heads(*spaces);

      const auto phase = [&](void (Pass::*method)() const) {
        each([&](Part part) { (Pass(op, spaces[part.index], part, heads).*method)(); });
      };
      phase(&Pass::find_weights);
      phase(&Pass::sum_usual_values);
      if (std::any_of(spaces, spaces + parts, [](Workspace& space) { return *space.exceeded; })) {
        phase(&Pass::find_bounds);
        phase(&Pass::sum_large_values);
      }
      phase(&Pass::write_outputs);
    }
  }
}

inline size_t attention_scratch_bytes(const Attention& op, int threads) {
  return Workspace(op, nullptr).bytes * threads;
}

inline void split_cells(const Attention& op, Team& team, int parts, std::byte* scratch) {
  std::vector<Workspace> spaces;
  for (int i = 0; i < parts; i++) spaces.emplace_back(op, scratch + attention_scratch_bytes(op, i));
  const auto each = [&](auto work) { team.each_part(parts, work); };
  for (int64_t slice = 0; slice < op.slices; slice++)
    attend_tokens(op, spaces.data(), parts, each, slice, {0, op.tokens}, {0, op.kv_heads});
}

// Threads split the rows, unless those are few and the cells are many.
inline void attend(const Attention& op, Team& team, std::byte* scratch) {
  constexpr int64_t kTile = Visibility::kMaxTokens;
  const int64_t tiles = (op.tokens + kTile - 1) / kTile, units = op.slices * tiles * op.kv_heads;
  const int parts = int(std::min<int64_t>(team.size(), op.columns / kColumnsOfPart));
  const bool few = op.slices * tiles == 1 || units < 2 * team.size();
  if (parts > units || (few && op.columns >= kColumnsToSplit))
    return split_cells(op, team, parts, scratch);

  // A token's heads are neighbours in the cache, and share the list of its cells.
  const int64_t grain =
      op.tokens > 1 ? 1 : std::clamp<int64_t>(units / team.size(), 1, op.kv_heads);
  team.share(units, grain, [&](Range range, int thread) {
    Workspace space(op, scratch + attention_scratch_bytes(op, thread));
    const auto alone = [](auto work) { work(Part{0, 1}); };
    for (int64_t next = range.begin, heads; next < range.end; next += heads) {
      const int64_t tile = next / op.kv_heads, head = next % op.kv_heads;
      const int64_t token = tile % tiles * kTile;
      heads = std::min(range.end - next, op.kv_heads - head);
      attend_tokens(op, &space, 1, alone, tile / tiles, {token, std::min(op.tokens, token + kTile)},
                    {head, head + heads});
    }
  });
}

}  // namespace tenuto::TENUTO_ISA
