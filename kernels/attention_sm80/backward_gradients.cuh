// The second half of a step: the products of P and dS, which all warps read from shared memory.
#pragma once

#include "attention/score.cuh"
#include "attention_sm80/backward_products.cuh"
#include "attention_sm80/backward_shared.cuh"

namespace treadle::attention::sm80_backward {

/// A warp's share of one gradient of the held rows.
template <Config kConfig>
class Gradients {
  using Memory = Shared<kConfig>;
  using Element = typename Memory::Element;

 public:
  __forceinline__ void clear() {
#pragma unroll
    for (float& sum : sums_) sum = 0;
  }

  __forceinline__ void add(u32 warp, int stage) {
    const bool is_second = is_of_second(warp);
    const u32 streamed =
        is_second ? Memory::streamed_v(stage).address : Memory::streamed_qk(stage).address;
    with_size(is_second, [&]<int kSize>() {
      constexpr TeamShare kShare = share<kSize>();
      multiply<Element, kConfig.block>(
          Operand<Element, Side::kLeft, Over::kColumns, kShare.rows>(
              Memory::terms(), first_row(kShare, warp), is_second ? kConfig.block : 0),
          ColumnShare<Element, kSize, kShare.column_warps>(
              typename Memory::template Tile<kConfig.block, kSize>{streamed},
              first_column(kShare, warp)),
          [&](int row, int column) { return sums_ + 8 * (row * kShare.columns + column); });
    });
  }

  __forceinline__ void write(const Parameters& p, const Work& work) const {
    // Taken anew, or the columns would be worked out once and held in registers.
    const u32 warp = tile::warp_index();
    const bool is_second = is_of_second(warp);
    const Gradient& gradient = is_second ? p.second : p.first;
    const float scale =
        is_second ? output_scale<kConfig.score>(p.score, work.batch, work.first_head) : p.scale;
    const int shift = Memory::pack_shift(p);
    with_size(is_second, [&]<int kSize>() {
      constexpr TeamShare kShare = share<kSize>();
#pragma unroll
      for (int i = 0; i < 2 * kShare.rows; ++i) {
        const ThreadRows rows(shift,
                              work.first_token + ((first_row(kShare, warp) + i / 2 * 16) >> shift));
        const int token = rows.token[i % 2];
        if (kConfig.by_keys && gradient.parts != nullptr) {
          write_row<kSize>(gradient.parts + (work.part_row + token) * kSize, warp, i, scale,
                           token < work.visibility.rows);
        } else {
          const i64 start = is_second ? work.second_start : work.first_start;
          write_row<kSize>(static_cast<Element*>(gradient.data) + start +
                               gradient.rows.offset(rows.head[i % 2], token),
                           warp, i, scale,
                           token < (is_second ? work.second_rows : work.first_rows));
        }
      }
    });
  }

 private:
  template <int kSize>
  static constexpr TeamShare share() {
    return TeamShare::of(kConfig.team_warps(), kConfig.rows, kSize);
  }

  /// With equal head sizes, both teams run the same instructions.
  template <class Body>
  static __forceinline__ void with_size(bool is_second, Body body) {
    if constexpr (kConfig.by_keys && kConfig.v_size != kConfig.qk_size) {
      if (is_second) return body.template operator()<kConfig.v_size>();
    }
    body.template operator()<kConfig.qk_size>();
  }

  static constexpr bool is_of_second(u32 warp) {
    return kConfig.by_keys && warp >= kConfig.team_warps();
  }
  static constexpr int first_row(TeamShare share, u32 warp) {
    return warp % kConfig.team_warps() / share.column_warps * 16 * share.rows;
  }
  static constexpr int first_column(TeamShare share, u32 warp) {
    return warp % share.column_warps * 16;
  }

  /// `index` counts through the thread's rows.
  template <int kSize, class Stored>
  __forceinline__ void write_row(Stored* row, u32 warp, int index, float scale, bool wanted) const {
    constexpr TeamShare kShare = share<kSize>();
    store_squares<kShare.columns, 16 * kShare.column_warps>(row, first_column(kShare, warp), kSize,
                                                            sums_ + index / 2 * 8 * kShare.columns,
                                                            index % 2, scale, wanted);
  }

  float sums_[kConfig.gradient_registers()];
};

/// Adds a step's share of dQ to the sums in the workspace. It is computed transposed, so that the
/// lanes of one addition fill whole sectors, or since Hopper whole lines.
template <Config kConfig>
__forceinline__ void add_to_query_sums(const Parameters& p, const Work& work, Step step, u32 warp) {
  using Memory = Shared<kConfig>;
  using Element = typename Memory::Element;
  constexpr int kPanel = QuerySums::kPanelColumns;
  constexpr int kPanels = tile::ceil_div(kConfig.qk_size, kPanel);
  constexpr int kQueries = kPanels * (kConfig.block / 32) >= kConfig.warps ? 32 : 16;
  // Two panels at a time read a quarter less, if they leave most warps a piece.
  constexpr bool kFillsWarps = 4 * (kPanels / 2) * (kConfig.block / 32) >= 3 * kConfig.warps;
  constexpr int kAtOnce = sizeof(Element) == 2 && kPanels % 2 == 0 && kFillsWarps ? 2 : 1;
  constexpr int kAcross = kPanels / kAtOnce;
  constexpr int kPieces = kAcross * kConfig.block / kQueries;
  const u32 lane = tile::lane_index();
  float* const first =
      p.query_sums.data +
      (work.statistics_start + step.head * p.statistics.rows + step.column) * (kPanels * kPanel);
  const int count = work.column_end - step.column;

  const auto add_piece = [&](u32 piece) {
    const int column = piece % kAcross * kAtOnce * kPanel;
    const int first_query = piece / kAcross * kQueries;
    if (first_query >= count) return;
    tile::Accumulator<kQueries> sums[2 * kAtOnce] = {};
    multiply<Element, kConfig.rows>(
        Operand<Element, Side::kLeft, Over::kRows, 2 * kAtOnce>(Memory::held_qk(), column),
        Operand<Element, Side::kRight, Over::kRows, kQueries / 16>(Memory::terms(), first_query),
        [&](int row, int group) { return sums[row].values + 8 * group; });

    const int own_query = first_query + lane % 4 * 2;
    float* const own =
        first + (own_query * kPanels * kPanel + column) + lane / 4 * (kConfig.since_hopper ? 4 : 1);
    const auto add = [&](bool is_whole) {
#pragma unroll
      for (int i = 0; i < kQueries / 4; ++i) {
        const int query = i / 2 * 8 + i % 2;
        if (!is_whole && own_query + query >= count) continue;
#pragma unroll
        for (int panel = 0; panel < kAtOnce; ++panel) {
          tile::Floats<4> four;
#pragma unroll
          for (int j = 0; j < 4; ++j)
            four.values[j] = sums[2 * panel + j / 2].values[sums[0].index(j % 2, i)];
          float* const to = own + (query * kPanels + panel) * kPanel;
          if constexpr (kConfig.since_hopper) {
            tile::atomic_accumulate(to, four);
          } else {
#pragma unroll
            for (int j = 0; j < 4; ++j) tile::atomic_accumulate(to + 8 * j, four.values[j]);
          }
        }
      }
    };
    if (count >= kConfig.block) {
      add(true);
    } else {
      add(false);
    }
  };
  if constexpr (kPieces == kConfig.warps) {
    add_piece(warp);
  } else {
#pragma unroll 1
    for (u32 piece = warp; piece < kPieces; piece += kConfig.warps) add_piece(piece);
  }
}

}  // namespace treadle::attention::sm80_backward
