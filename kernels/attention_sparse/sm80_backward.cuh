// The two kernels of sparse attention's backward pass that multiply, for Ampere and later GPUs.
// Their tiles and results are those of backward_terms.cuh and backward_queries.cuh. All eight warps
// copy and multiply, through two stages of 48 KB.
#pragma once

#include "attention/softmax.cuh"
#include "attention/values.cuh"
#include "attention_sm80/backward_config.h"
#include "attention_sm80/backward_products.cuh"
#include "attention_sm80/copies.cuh"
#include "attention_sparse/sm80_parameters.h"

namespace treadle::attention::sparse_backward {

template <Config kConfig>
class PlainKernels {
  using Element = typename ScalarType<kConfig.element>::Type;
  template <int kRows, int kColumns>
  using Tile = tile::SharedTile<Element, kRows, kColumns>;
  template <sm80_backward::Side kSide, sm80_backward::Over kOver, int kCount>
  using Operand = sm80_backward::Operand<Element, kSide, kOver, kCount>;
  using Side = sm80_backward::Side;
  using Over = sm80_backward::Over;
  using Share = CopyShare<kPlainThreads>;
  static constexpr int kHeads = kConfig.heads;
  static constexpr int kThird = kPlainStageBytes / 3;

 public:
  __forceinline__ explicit PlainKernels(const PlainParameters& p)
      : p_(p), selection_(p.selection) {}

  /// A block has 128 slots of a query. The panels of Q and dO pass twice.
  __forceinline__ void write_terms() const {
    constexpr int kPanels = tile::panel_count(kConfig.qk_size);
    const int token = tile::block_index() / selection_.tiles();
    const int first_slot = tile::block_index() % selection_.tiles() * kTileRows;
    const int length = selection_.length(token);
    if (first_slot >= length) return;
    const Keys<kTileRows> keys(selection_, token, first_slot, length);
    const auto load = [&](int step) {
      if (step == 2 * kPanels) return;
      const int column = step % kPanels * kStep;
      const auto copy_heads = [&](u32 to, const Rows& rows, int size) {
        copy_panel<kHeads>(to, column, size, [&](int head, int /*pass*/) {
          return head < p_.heads ? rows.at(selection_.first_token + token, head) : nullptr;
        });
      };
      if (step < kPanels) copy_panel<kTileRows>(stage(step), column, kConfig.qk_size, keys);
      copy_heads(stage(step) + kThird, p_.q, kConfig.qk_size);
      if (column < kConfig.v_size) {
        copy_heads(stage(step) + 2 * kThird, p_.output_gradient, kConfig.v_size);
      }
    };

    tile::Accumulator<kHeads> scores = {};
    tile::Accumulator<kHeads> gradients = {};
    load(0);
#pragma unroll 1
    for (int step = 0; step < kPanels; ++step) {
      await();
      load(step + 1);
      const auto add = [&](tile::Accumulator<kHeads>& sums, int at) {
        sm80_backward::multiply<Element, kStep>(
            Operand<Side::kLeft, Over::kColumns, 1>(Tile<kTileRows, kStep>{stage(step)},
                                                    16 * warp_),
            Operand<Side::kRight, Over::kColumns, kHeads / 16>(
                Tile<kHeads, kStep>{stage(step) + at}, 0),
            sm80_backward::squares_of(sums));
      };
      add(scores, kThird);
      if (step * kStep < kConfig.v_size) add(gradients, 2 * kThird);
    }

    const int own_slot = first_slot + 16 * warp_ + tile::fragment_row(0);
    const i64 own_row = i64{token} * selection_.tiles() * kTileRows + own_slot;
    differentiate(scores, gradients, token, own_slot, length);
    tile::RegisterTile<Element, kHeads> weights;
    tile::RegisterTile<Element, kHeads> score_gradients;
    tile::convert<kHeads>(weights, scores);
    tile::convert<kHeads>(score_gradients, gradients);
    store_rows<kHeads>(p_.score_gradients + own_row * kHeads, 0, kHeads, gradients);

#pragma unroll 1
    for (int step = kPanels; step < 2 * kPanels; ++step) {
      await();
      load(step + 1);
      const int column = (step - kPanels) * kStep;
      tile::Accumulator<kStep> terms = {};
      const auto add = [&](const tile::RegisterTile<Element, kHeads>& factors, int at) {
        sm80_backward::multiply<Element, kHeads>(sm80_backward::HeldOperand{factors.values},
                                                 Operand<Side::kRight, Over::kRows, kStep / 16>(
                                                     Tile<kHeads, kStep>{stage(step) + at}, 0),
                                                 sm80_backward::squares_of(terms));
      };
      add(score_gradients, kThird);
      if (column < kConfig.v_size) add(weights, 2 * kThird);
      store_rows<kStep>(p_.terms + own_row * kConfig.qk_size, column, kConfig.qk_size, terms);
    }
  }

  /// A block has a query's heads, by a piece of the columns.
  __forceinline__ void write_query_gradient() const {
    constexpr wide_backward::Pieces kPieces = kConfig.pieces();
    constexpr int kWidth = kPieces.width();
    constexpr int kRows = kHeads <= 32 ? kHeads : tile::round_up(kHeads, 64);
    constexpr auto kShare = sm80_backward::TeamShare::of(kPlainThreads / 32, kRows, kWidth);
    const int token = tile::block_index() / kPieces.count();
    const int first_column = tile::block_index() % kPieces.count() * kWidth;
    const int length = selection_.length(token);
    const auto load = [&](int step) {
      if (step * kStep >= length) return;
      const i64 first_row = i64{token} * selection_.tiles() * kTileRows + step * kStep;
#pragma unroll
      for (int head = 0; head < kRows; head += kStep) {
        copy_panel<kStep>(stage(step) + tile::tile_bytes(kStep, head), head, kHeads,
                          [&](int slot, int /*pass*/) {
                            return p_.score_gradients + (first_row + slot) * kHeads;
                          });
      }
      const Keys<kStep> keys(selection_, token, step * kStep, length);
#pragma unroll
      for (int column = 0; column < kWidth; column += kStep) {
        copy_panel<kStep>(stage(step) + kThird + tile::tile_bytes(kStep, column),
                          first_column + column, kConfig.qk_size, keys);
      }
    };

    const int own_head = warp_ / kShare.column_warps * 16 * kShare.rows;
    const int own_column = warp_ % kShare.column_warps * 16;
    tile::Accumulator<16 * kShare.columns> sums[kShare.rows] = {};
    load(0);
#pragma unroll 1
    for (int step = 0; step * kStep < length; ++step) {
      await();
      load(step + 1);
      sm80_backward::multiply<Element, kStep>(
          Operand<Side::kLeft, Over::kRows, kShare.rows>(Tile<kStep, kRows>{stage(step)}, own_head),
          sm80_backward::ColumnShare<Element, kWidth, kShare.column_warps>(
              Tile<kStep, kWidth>{stage(step) + kThird}, own_column),
          [&](int row, int square) { return sums[row].values + 8 * square; });
    }
#pragma unroll
    for (int i = 0; i < 2 * kShare.rows; ++i) {
      const int head = own_head + i / 2 * 16 + tile::fragment_row(i % 2);
      tile::u16* const row = p_.q_gradient.at(selection_.first_token + token, head) + first_column;
      sm80_backward::store_squares<kShare.columns, 16 * kShare.column_warps>(
          reinterpret_cast<Element*>(row), own_column,
          tile::lesser(int{kWidth}, kConfig.qk_size - first_column), sums[i / 2].values, i % 2, 1,
          head < p_.heads);
    }
  }

 private:
  /// The rows of KV that a thread copies, of `kRows` slots.
  template <int kRows>
  struct Keys {
    const tile::u16* rows[kRows / Share::kPassRows];

    __forceinline__ Keys(const Selection& selection, int token, int first_slot, int length) {
#pragma unroll
      for (int pass = 0; pass < kRows / Share::kPassRows; ++pass) {
        const int slot = first_slot + pass * Share::kPassRows + Share().row;
        const i32 key = selection.index(token, slot, length);
        rows[pass] = selection.has(key) ? selection.kv.at(key) : nullptr;
      }
    }
    __forceinline__ const tile::u16* operator()(int /*row*/, int pass) const { return rows[pass]; }
  };

  static __forceinline__ u32 stage(int step) {
    return tile::shared_address(tile::shared_memory()) + (step & 1) * kPlainStageBytes;
  }

  static __forceinline__ void await() {
    tile::copy_commit();
    tile::copy_wait<0>();
    tile::sync_block();
  }

  /// 64 columns from `column`. A null row, and what lies past `size`, gets zeros.
  template <int kRows, class RowOf>
  static __forceinline__ void copy_panel(u32 to, int column, int size, const RowOf& row_of) {
    const Share own;
    column += 8 * own.chunk;
    to = Tile<kRows, kStep>{to}.chunk(own.row, 8 * own.chunk);
#pragma unroll
    for (int first = 0; first < kRows; first += Share::kPassRows) {
      if (first + own.row >= kRows) break;
      const tile::u16* const row = row_of(first + own.row, first / Share::kPassRows);
      tile::copy_async_or_zeros(to + first * tile::kPanelRowBytes, row + column,
                                row != nullptr && column < size);
    }
  }

  /// The thread's two rows, which have `size` columns each.
  template <int kColumns>
  static __forceinline__ void store_rows(tile::u16* first, int column, int size,
                                         const tile::Accumulator<kColumns>& from) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sm80_backward::store_squares<kColumns / 16, 16>(
          reinterpret_cast<Element*>(first + 8 * half * size), column, size, from.values, half, 1,
          true);
    }
  }

  /// Turns the scores into P and dP into dS, and marks the slots' keys.
  __forceinline__ void differentiate(tile::Accumulator<kHeads>& scores,
                                     tile::Accumulator<kHeads>& gradients, int token, int own_slot,
                                     int length) const {
    const QueryStatistics* const heads =
        p_.statistics + i64{selection_.first_token + token} * kHeads + tile::fragment_column();
    bool counts[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i32 key = selection_.index(token, own_slot + 8 * half, length);
      counts[half] = selection_.has(key);
      if (!counts[half] || tile::fragment_column() != 0) continue;
      Mark& mark = p_.marks.data[i64{key} * p_.marks.pitch + token];
      tile::atomic_add(&mark.count, 1);
      tile::atomic_maximum(&mark.slot, own_slot + 8 * half);
    }
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      const QueryStatistics head = heads[scores.column(i)];
      const float exponent = tile::multiply_add(scores.values[i], p_.scale * kLog2E, -head.lse);
      scores.values[i] = counts[scores.half(i)] ? tile::fast_exp2(exponent) : 0;
      gradients.values[i] = scores.values[i] * p_.scale * (gradients.values[i] - head.delta);
    }
  }

  const PlainParameters& p_;
  const Selection& selection_;
  const u32 warp_ = tile::warp_index();
};

}  // namespace treadle::attention::sparse_backward
