// One sequence as both passes see it: where its rows lie, and the rules that its scores obey.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>

#include "attention/dropout.h"
#include "engines/attention/cpu_scores.h"
#include "engines/attention/cpu_task.h"
#include "engines/cpu/convert.h"

namespace treadle::engines::cpu {
TREADLE_BEGIN_VECTOR_CODE

template <class T>
struct Query {
  int token, head;
  T slope;
  attention::DropoutRow dropout;
};

template <class T>
class SequenceView {
 public:
  SequenceView(const AttentionCall& call, const attention::Sequence& sequence)
      : call_(call), problem_(call.problem), sequence_(sequence) {
    if (problem_.softcap) {
      // A cap outside this range acts like the range's end, and dividing by it could overflow.
      const double limit = std::sqrt(std::numeric_limits<T>::max());
      cap_ = static_cast<T>(std::clamp(*problem_.softcap, 1 / limit, limit));
    }
    scale_ = saturate<T>(problem_.scale / cap_);
  }

  /// 1 if there is none.
  [[nodiscard]] T cap() const { return cap_; }
  /// What Q K^T is multiplied by: the problem's scale over the cap.
  [[nodiscard]] T scale() const { return scale_; }

  [[nodiscard]] T silu_factor() const {
    return static_cast<T>(1 / problem_.silu_divisor.value_or(1));
  }

  [[nodiscard]] Elements row_of(const graph::Operand& operand, std::int64_t start,
                                std::int64_t head, std::int64_t row) const {
    return call_.elements(operand, start + head * operand.strides[1] + row * operand.strides[2]);
  }
  /// The rows of K or V that a query head reads.
  [[nodiscard]] Block block_of(const graph::Operand& operand, std::int64_t start, int query_head,
                               Range keys) const {
    return {row_of(operand, start, head_of(operand, query_head), sequence_.kv_first + keys.begin),
            operand.strides[2], keys.size(), operand.dims[3]};
  }
  /// The same in a pool of pages. The block refers to `offsets`, which has room for each key.
  [[nodiscard]] Block paged_block_of(const graph::Operand& pool, const attention::CacheRows& rows,
                                     int query_head, Range keys, std::int64_t* offsets) const {
    const int head = head_of(pool, query_head);
    const auto first = static_cast<int>(sequence_.kv_first + keys.begin);
    for (int i = 0; i < keys.size(); ++i)
      offsets[i] = rows.offset(sequence_.batch, head, first + i);
    return {call_.elements(pool, 0), 0, keys.size(), pool.dims[3], offsets};
  }

  /// What the K or V that a query head reads is multiplied by.
  [[nodiscard]] T descale(const std::optional<graph::Operand>& descales,
                          const graph::Operand& cache, int query_head) const {
    return descales ? per_head(*descales, head_of(cache, query_head)) : T{1};
  }

  [[nodiscard]] Query<T> query(int token, int head) const {
    Query<T> query = {token, head, 0, {}};
    if (problem_.alibi_slopes) query.slope = per_head(*problem_.alibi_slopes, head);
    if (problem_.dropout) {
      query.dropout = attention::dropout_row(
          call_.dropout.seed.at(0), call_.dropout.offset.at(0),
          static_cast<attention::u32>(sequence_.batch * problem_.heads() + head), token);
    }
    return query;
  }

  /// -inf if there are no sinks.
  [[nodiscard]] T sink(int head) const {
    const auto& sinks = problem_.sinks;
    return sinks ? read_one<T>(call_.elements(*sinks, head * sinks->strides[0])) : -kInfinity<T>;
  }

  /// The keys that at least one query from `first` to `last` sees.
  [[nodiscard]] Range visible_keys(std::int64_t first, std::int64_t last) const {
    return Range{diagonal(first) - left_, diagonal(last) + right_ + 1}.within(
        {0, sequence_.kv_length});
  }

  /// The part of `keys`, which lie in one block, that these queries of a head may see.
  [[nodiscard]] Range visible_keys(std::int64_t first, std::int64_t last, int head,
                                   Range keys) const {
    keys = visible_keys(first, last).within(keys);
    if (!problem_.mask || keys.empty()) return keys;
    const attention::CellRows rows = cells_of(head);
    const auto word = static_cast<int>(keys.begin / attention::kWordColumns);
    attention::u32 seen = 0;
    for (std::int64_t row = first / attention::kCell; row <= last / attention::kCell; ++row) {
      seen |= rows.at(static_cast<int>(row), word).any;
    }
    seen &=
        attention::CellWord::of({static_cast<int>(keys.begin), static_cast<int>(keys.end)}, word)
            .any;
    const std::int64_t origin = std::int64_t{word} * attention::kWordColumns;
    return keys.within({origin + std::int64_t{attention::kCell} * std::countr_zero(seen),
                        origin + std::int64_t{attention::kCell} * (32 - std::countl_zero(seen))});
  }

  /// The queries that see at least one of the keys.
  [[nodiscard]] Range queries_that_see(Range keys) const {
    return Range{keys.begin - diagonal(0) - right_, keys.end - diagonal(0) + left_}.within(
        {0, sequence_.q_length});
  }

  /// Applies the score function to `scores`, whose first is of `keys.begin`.
  void modify_scores(ScoreRow<T> scores, Range keys, const Query<T>& query,
                     std::byte* scratch) const {
    const auto& [evaluator, offset] = call_.score_function[0];
    evaluator.run(call_.addresses, scratch + offset, run_of(scores, keys, query), scores.scores,
                  nullptr, scores.scores);
  }

  /// Takes gradients back through the score function, which was given `scores`.
  void modify_gradients(ScoreRow<T> gradients, const T* scores, Range keys, const Query<T>& query,
                        std::byte* scratch) const {
    const auto& [evaluator, offset] = call_.score_function[1];
    evaluator.run(call_.addresses, scratch + offset, run_of(gradients, keys, query), scores,
                  gradients.scores, gradients.scores);
  }

  /// Applies what follows the cap: the bias, ALiBi and the masks. The first score is of
  /// `keys.begin`.
  void adjust_scores(ScoreRow<T> scores, Range keys, const Query<T>& query) const {
    std::array<T, kBlockKeys> bias;
    const bool is_mask = problem_.bias && problem_.bias->type == DataType::kBool;
    if (const auto& operand = problem_.bias) {
      const std::int64_t start =
          sequence_.batch * operand->strides[0] + keys.begin * operand->strides[3];
      read(row_of(*operand, start, query.head, query.token), keys.size(), bias.data());
      if (!is_mask) scores.add(bias.data());
    }
    if (problem_.alibi_slopes) scores.add_alibi(query.slope, keys.begin - diagonal(query.token));
    if (is_mask) scores.keep_where(bias.data());
    const Range visible = visible_keys(query.token, query.token);
    scores.keep_between(visible.begin - keys.begin, visible.end - keys.begin);
    if (problem_.mask) apply_plan(scores, static_cast<int>(keys.begin), query);
  }

  /// Gives 0 for each weight that is dropped, and 1 / (1 - probability) for the rest.
  void dropout_factors(const Query<T>& query, std::int64_t first_key, int count, T* factors) const {
    const auto kept = static_cast<T>(1 / (1 - problem_.dropout->probability));
    const attention::DropoutRow row = query.dropout;
    const attention::u32 threshold = call_.dropout.threshold;
    const auto first = static_cast<attention::u32>(first_key);
    for (int i = 0; i < count; ++i) factors[i] = row.keeps(first + i, threshold) ? kept : T{0};
  }

 private:
  static constexpr std::int64_t kUnbounded = std::int64_t{1} << 32;

  [[nodiscard]] attention::CellRows cells_of(int head) const {
    return call_.mask.cells.of(sequence_.batch, call_.mask.query_heads.divide(head), first_query_);
  }

  /// A bit for each of the 32 keys from `first`, by a row of the plan's detail.
  [[nodiscard]] attention::u32 visible_run(const int* row, int first) const {
    const attention::MaskDetail& detail = call_.mask.detail;
    if (call_.mask_form == attention::MaskForm::kBits) return detail.bits(row, first);
    attention::u32 bits = call_.mask_form == attention::MaskForm::kCells ? ~0U : 0;
    for (int i = 0; i < detail.intervals(); ++i) {
      const attention::ColumnRange keys = detail.interval(row, i);
      bits |= attention::bits_between(keys.begin, keys.end, first);
    }
    return bits;
  }

  void apply_plan(ScoreRow<T> scores, int first_key, const Query<T>& query) const {
    const attention::MaskDetail& detail = call_.mask.detail;
    const attention::CellWord cells =
        cells_of(query.head)
            .at(query.token / attention::kCell, first_key / attention::kWordColumns);
    const attention::DetailStart start =
        detail.start(sequence_.batch, call_.mask.query_heads.divide(query.head), first_query_);
    const int end = first_key + scores.count;
    for (int run = first_key / 32 * 32; run < end; run += 32) {
      const attention::u32 cell = 1U << run / attention::kCell % 32;
      if ((cells.any & cells.all & cell) != 0) continue;
      const attention::u32 visible =
          (cells.any & cell) == 0 ? 0 : visible_run(detail.row(start, query.token), run);
      for (int key = std::max(run, first_key); key < std::min(run + 32, end); ++key) {
        if ((visible >> (key - run) & 1) == 0) scores.scores[key - first_key] = -kInfinity<T>;
      }
    }
  }

  [[nodiscard]] int head_of(const graph::Operand& k_or_v, int query_head) const {
    return static_cast<int>(query_head / (problem_.heads() / k_or_v.dims[1]));
  }

  [[nodiscard]] ScoreRun run_of(ScoreRow<T> scores, Range keys, const Query<T>& query) const {
    return {{sequence_.batch, query.head, query.token, static_cast<int>(keys.begin)},
            static_cast<int>(keys.size()),
            scores.count};
  }

  /// From a tensor of dims (B or 1, H or 1).
  [[nodiscard]] T per_head(const graph::Operand& values, int head) const {
    return read_one<T>(
        call_.elements(values, sequence_.batch * values.strides[0] + head * values.strides[1]));
  }

  [[nodiscard]] std::int64_t diagonal(std::int64_t token) const {
    const bool shifted = problem_.diagonal == Diagonal::kBottomRight;
    return token + (shifted ? sequence_.kv_length - sequence_.q_length : 0);
  }

  const AttentionCall& call_;
  const graph::AttentionProblem& problem_;
  const attention::Sequence& sequence_;
  std::int64_t left_ = problem_.window_left.value_or(kUnbounded);
  std::int64_t right_ = problem_.window_right.value_or(kUnbounded);
  int first_query_ = attention::packed_start(call_.mask.q_offsets, sequence_.batch);
  T cap_ = 1;
  T scale_ = 1;
};

/// Widens a range to whole vectors, counted from `origin`.
template <class T>
Range whole_vectors(Range range, std::int64_t origin) {
  return {(range.begin - origin) / kLanes<T> * kLanes<T>,
          tile::round_up<std::int64_t>(range.end - origin, kLanes<T>)};
}

/// Calls `body(part)` for the part of `keys` in each block, started back at a whole vector.
template <class T, class Body>
void for_each_block(Range keys, const Body& body) {
  for (std::int64_t begin = keys.begin; begin < keys.end;) {
    const std::int64_t end = std::min(keys.end, (begin / kBlockKeys + 1) * kBlockKeys);
    body(Range{begin - begin % kLanes<T>, end});
    begin = end;
  }
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
