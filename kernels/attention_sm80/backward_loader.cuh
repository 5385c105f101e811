// Requests the rows of a tile and of a step, with the statistics of whichever are queries.
#pragma once

#include "attention_sm80/backward_shared.cuh"

namespace treadle::attention::sm80_backward {

template <Config kConfig>
struct Loader {
  /// Lands with the first step.
  static __forceinline__ void held(const Parameters& p, const Work& work) {
    const int shift = Memory::pack_shift(p);
    const int real_rows = tile::lesser(work.visibility.rows - work.first_token, kConfig.rows)
                          << shift;
    const auto offset = [&](const TensorRows& rows, int row) {
      return rows.offset(row & ((1 << shift) - 1), work.first_token + (row >> shift));
    };
    const auto* const qk = static_cast<const Element*>(p.held_qk_data) + work.planned.held_qk_start;
    const auto* const v = static_cast<const Element*>(p.held_v_data) + work.planned.held_v_start;
    copy_tile<kConfig.threads(), kConfig.qk_size>(
        Memory::held_qk(), real_rows, [&](int row) { return qk + offset(p.held_qk, row); });
    copy_tile<kConfig.threads(), kConfig.v_size>(
        Memory::held_v(), real_rows, [&](int row) { return v + offset(p.held_v, row); });
    if constexpr (!kConfig.by_keys) {
      const int row = tile::thread_index();
      statistics(p, work.statistics_start + offset({p.statistics.rows, {1}}, row), real_rows, 0);
    }
  }

  /// Past the last step it brings zeros, which spares the callers a branch.
  static __forceinline__ void streamed(const Parameters& p, const Work& work, Step step,
                                       int stage) {
    const int end = step.column < 0 ? step.column : work.column_end;
    const i64 head = kConfig.by_keys ? step.head : 0;
    copy_tile<kConfig.threads(), kConfig.qk_size>(
        Memory::streamed_qk(stage),
        static_cast<const Element*>(p.streamed_qk_data) + work.streamed_qk_start +
            head * p.streamed_qk.head_stride,
        p.streamed_qk.window.row_stride, step.column, end);
    copy_tile<kConfig.threads(), kConfig.v_size>(Memory::streamed_v(stage),
                                                 static_cast<const Element*>(p.streamed_v_data) +
                                                     work.streamed_v_start +
                                                     head * p.streamed_v.head_stride,
                                                 p.streamed_v.window.row_stride, step.column, end);
    if constexpr (kConfig.by_keys) {
      const i64 first = work.statistics_start + head * p.statistics.rows + step.column;
      statistics(p, first + tile::thread_index(), end - step.column, stage);
    }
    tile::copy_commit();
  }

 private:
  using Memory = Shared<kConfig>;
  using Element = typename Memory::Element;
  static_assert(kConfig.queries() <= kConfig.threads());

  /// Each thread brings those of one query, from `at`. Queries from `count` on get zeros.
  static __forceinline__ void statistics(const Parameters& p, i64 at, int count, int stage) {
    const int query = tile::thread_index();
    if (query >= kConfig.queries()) return;
    const bool is_real = query < count;
    const auto copy = [&]<class T>(T* all, const T* from) {
      tile::copy_async<sizeof(T)>(tile::shared_address(all + Memory::Queries::place(query)), from,
                                  is_real ? sizeof(T) : 0);
    };
    if (!is_real) at = 0;
    auto& queries = Memory::queries(stage);
    copy(queries.lse, &p.statistics.queries[at].lse);
    copy(queries.delta, &p.statistics.queries[at].delta);
    if constexpr (kConfig.score.dropout) copy(queries.dropout, p.statistics.dropout + at);
  }
};

}  // namespace treadle::attention::sm80_backward
