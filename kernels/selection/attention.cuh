// Attention over the blocks that each query lists, taken block by block.
//
// Taken query by query, every visit would read 32 KB of K and V from L2, for 16 heads of size 128.
// Here a thread block holds 64 keys and streams the queries that visit them, so a visit reads 4 KB
// of Q and writes 4 KB of a partial result, which partials.cuh then joins. Rows of wgmma are also
// full whatever the size of a group, and the backward pass keeps dK and dV in registers.
//
// A block is one warpgroup, which copies ahead by cp.async. The SM's other blocks fill its
// gaps.
#pragma once

#include "selection/products.cuh"
#include "selection/sums.cuh"
#include "tile/warp.cuh"

namespace treadle::selection {

template <class Element, AttentionConfig kConfig>
class BlockAttention {
 public:
  __forceinline__ explicit BlockAttention(const AttentionParameters& p) : p_(p), o_(p.operands) {}

  /// Each warp copies its own rows of Q and takes them into registers, so the loop needs no
  /// barrier, nor a fence that would wait for its stores.
  __forceinline__ void forward() {
    if (!start()) return;
    const int first_row = tile::thread_index() / 32 * 16;
    const KeyTile q = {v()[1].address};
    // A lane looks up one row, and leaves it untouched for a step so as not to wait for it.
    const int own_row = first_row + tile::thread_index() % 16;
    Visit next = visit_of(1, own_row);
    Visitor own = visitor(0, own_row);
    load_warp_rows(q, first_row, own);
    await_copies();
#pragma unroll 1
    for (i32 step = 0; step < steps_; ++step) {
      const Visitor rows[2] = {own.of_lane(held_row(0) % 16), own.of_lane(held_row(1) % 16)};
      own = visitor(step + 1, own_row, next);
      next = visit_of(step + 2, own_row);
      tile::copy_wait<0>();
      tile::sync_warp();
      tile::RegisterTile<Element, kConfig.size> queries;
      tile::load(queries, q, first_row);
      Square scores;
      Multiply::run([&] { Multiply::transposed(scores, queries, k()); }, scores, queries);
      load_warp_rows(q, first_row, own);
      attend(rows, scores);
    }
    tile::copy_wait<0>();
  }

  /// The scores are held transposed, with the keys as rows.
  __forceinline__ void backward() {
    if (!start()) return;
    const auto q = [](i32 step) { return KeyTile{v()[1].address}[step & (backward_stages() - 1)]; };
    const auto gradient = [&](i32 step) {
      return ValueTile{q(1)[1].address}[step & (backward_stages() - 1)];
    };
    const SquareTile shared_gradients = {gradient(1)[1].address};
    Notes* const notes = &tile::shared_object<Notes>(shared_gradients[1].address);
    const auto load = [&](i32 step) {
      if (step < steps_) {
        load_visitors(q(step), o_.q, step);
        load_visitors(gradient(step), p_.gradient, step);
        load_notes(notes[step & 1], step);
      }
      tile::copy_commit();
    };
    load(0);
    tile::Accumulator<kConfig.size> k_sums = {};
    tile::Accumulator<kConfig.value_size> v_sums = {};
#pragma unroll 1
    for (i32 step = 0; step < steps_; ++step) {
      await_copies();
      if constexpr (backward_stages() == 2) load(step + 1);
      Square scores;
      Square products;
      Multiply::run(
          [&] {
            Multiply::transposed(scores, k(), q(step));
            Multiply::transposed(products, v(), gradient(step));
          },
          scores, products);
      Operand weights;
      Operand gradients;
      differentiate(notes[step & 1], scores, products);
      tile::convert<kTileRows>(weights, scores);
      tile::convert<kTileRows>(gradients, products);
      Multiply::store(shared_gradients, gradients);
      Multiply::run(
          [&] {
            Multiply::accumulate(v_sums, weights, gradient(step));
            Multiply::accumulate(k_sums, gradients, q(step));
          },
          v_sums, k_sums, weights, gradients);
      const Visitor rows[2] = {visitor(step, held_row(0)), visitor(step, held_row(1))};
      tile::sync_block();
      if constexpr (backward_stages() == 1) load(step + 1);
#pragma unroll
      for (int panel = 0; panel < KeyTile::kPanels; ++panel) {
        Square part;
        const SquareTile keys = {k().panel(panel)};
        Multiply::run([&] { Multiply::along_rows(part, shared_gradients, keys); }, part);
        store_partials<kConfig.size>(rows, panel * tile::kPanelColumns, part, {o_.scale, o_.scale});
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (held_row(half) >= item_.keys) continue;
      const i32 key = item_.first_key + held_row(half);
      add_row<false>(p_.k_sums, item_.batch, key, item_.group, k_sums, half);
      add_row<false>(p_.v_sums, item_.batch, key, item_.group, v_sums, half);
    }
  }

 private:
  static constexpr u32 kHeads = kConfig.heads;

  using Multiply = Multiplier<Element>;
  using KeyTile = tile::SharedTile<Element, kTileRows, kConfig.size>;
  using ValueTile = tile::SharedTile<Element, kTileRows, kConfig.value_size>;
  using SquareTile = tile::SharedTile<Element, kTileRows, kTileRows>;
  using Square = tile::Accumulator<kTileRows>;
  using Operand = tile::RegisterTile<Element, kTileRows>;

  /// One head of a visit: a row of a step's tiles.
  struct Visitor {
    i32 row, head;
    /// Among the rows of partial results. It is -1 past the item's end.
    i32 partial;
    /// Of the item's keys.
    i32 visible;

    [[nodiscard]] __forceinline__ Visitor of_lane(int lane) const {
      return {0, 0, tile::shuffle(partial, lane), tile::shuffle(visible, lane)};
    }
  };

  struct alignas(8) Notes {
    float lse[kTileRows], deltas[kTileRows];
    i32 visible[kTileRows];
  };

  static __forceinline__ KeyTile k() { return {tile::shared_address(tile::shared_memory())}; }
  static __forceinline__ ValueTile v() { return {k()[1].address}; }

  __forceinline__ bool start() {
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    const i32 room = p_.lists.item_room;
    if (tile::block_index() % room >= p_.lists.counts[tile::block_index() / room].items)
      return false;
    item_ = p_.lists.items[tile::block_index()];
    steps_ = tile::ceil_div<i32>(item_.visits * kHeads, kTileRows);
    const auto rows_of = [&](const Strided& tensor) {
      return [&](int row) {
        return row < item_.keys
                   ? tensor.at<Element>(item_.batch, item_.first_key + row, item_.group)
                   : nullptr;
      };
    };
    copy_tile(k(), rows_of(o_.k));
    copy_tile(v(), rows_of(p_.v));
    return true;
  }

  [[nodiscard]] __forceinline__ Visit visit_of(i32 step, int row) const {
    const auto number = static_cast<i32>((step * kTileRows + row) / kHeads);
    return p_.lists.visits[item_.first_visit + tile::lesser(number, item_.visits - 1)];
  }

  [[nodiscard]] __forceinline__ Visitor visitor(i32 step, int row) const {
    return visitor(step, row, visit_of(step, row));
  }
  [[nodiscard]] __forceinline__ Visitor visitor(i32 step, int row, const Visit& visit) const {
    const u32 place = step * kTileRows + row;
    const auto head = static_cast<i32>(place % kHeads);
    const bool exists = static_cast<i32>(place / kHeads) < item_.visits;
    return {visit.row, item_.group * kConfig.heads + head,
            exists ? (visit.choice * p_.pieces + item_.piece) * kConfig.heads + head : -1,
            exists ? tile::lesser(visit.visible - item_.piece * kTileRows, item_.keys) : 0};
  }

  template <class Tile>
  __forceinline__ void load_visitors(Tile to, const Strided& tensor, i32 step) const {
    copy_tile(to, [&](int row) {
      const Visitor one = visitor(step, row);
      return one.partial < 0 ? nullptr : tensor.at<Element>(item_.batch, one.row, one.head);
    });
  }

  /// Lane i has the visitor of row i among the warp's 16.
  __forceinline__ void load_warp_rows(KeyTile to, int first_row, const Visitor& own) const {
    const int lane = tile::lane_index();
    const Element* const start =
        own.partial < 0 ? nullptr : o_.q.at<Element>(item_.batch, own.row, own.head);
#pragma unroll
    for (int row = lane / 8, pass = 0; pass < 4; ++pass, row += 4) {
      const auto* const from = static_cast<const Element*>(tile::shuffle_pointer(start, row));
#pragma unroll
      for (int panel = 0; panel < KeyTile::kPanels; ++panel) {
        const int column = panel * tile::kPanelColumns + lane % 8 * 8;
        tile::copy_async_or_zeros(to.chunk(first_row + row, column), from + column,
                                  from != nullptr && column < kConfig.size);
      }
    }
    tile::copy_commit();
  }

  __forceinline__ void load_notes(Notes& to, i32 step) const {
    const int row = tile::thread_index();
    if (row >= kTileRows) return;
    const Visitor one = visitor(step, row);
    const auto copy = [&](float& place, const Strided& from) {
      tile::copy_async<4>(tile::shared_address(&place),
                          from.at<float>(item_.batch, one.row, one.head));
    };
    copy(to.lse[row], p_.lse);
    copy(to.deltas[row], p_.deltas);
    to.visible[row] = one.visible;
  }

  /// Turns the scores into weights, and their products with dO into the scores' gradients.
  __forceinline__ void differentiate(const Notes& notes, Square& scores, Square& products) const {
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      const int column = scores.column(i) + held_column();
      const float exponent =
          tile::multiply_add(scores.values[i], o_.scale * kLog2E, -kLog2E * notes.lse[column]);
      const bool is_seen = held_row(scores.half(i)) < notes.visible[column];
      scores.values[i] = tile::fast_exp2(is_seen ? exponent : minus_infinity());
      products.values[i] = scores.values[i] * (products.values[i] - notes.deltas[column]);
    }
  }

  template <int kSize, int kColumns>
  __forceinline__ void store_partials(const Visitor (&rows)[2], int first_column,
                                      const tile::Accumulator<kColumns>& from,
                                      const float (&scales)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 first = partial_start(rows[half].partial, kHeads, kSize) + 4 * held_column();
#pragma unroll
      for (int column = 0; column < kColumns; column += kPartialColumns) {
        Pack<Element, 8> pack;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pack.words[i] = tile::pack_scaled<Element>(from, column / 4 + 2 * i + half, scales);
        }
        if (rows[half].partial >= 0 && first_column + column < kSize) {
          tile::store_streaming(
              static_cast<Element*>(p_.partials) + first + (first_column + column) * kHeads,
              pack.words);
        }
      }
    }
  }

  /// The rest of a forward step.
  __forceinline__ void attend(const Visitor (&rows)[2], Square& scores) const {
    float to_log2 = o_.scale * kLog2E;
    if (tile::any_lane(tile::lesser(rows[0].visible, rows[1].visible) < kTileRows ||
                       to_log2 <= 0)) {
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) {
        const bool is_seen = scores.column(i) < rows[scores.half(i)].visible - held_column();
        scores.values[i] = is_seen ? scores.values[i] * to_log2 : minus_infinity();
      }
      to_log2 = 1;
    }
    attention::Softmax<false> softmax;
    float unused[2];
    softmax.raise_peak<kTileRows>(scores, to_log2, unused);
    softmax.exponentiate<kTileRows, 0, Square::kCount>(scores, to_log2);
    const attention::RowResult results[2] = {softmax.finish(0), softmax.finish(1)};
    Operand weights;
    tile::convert<kTileRows>(weights, scores);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows[half].partial >= 0 && held_column() == 0) {
        p_.partial_lse[rows[half].partial] = results[half].lse;
      }
    }
    tile::Accumulator<kConfig.value_size> output;
    Multiply::run([&] { Multiply::accumulate(output, weights, v(), false); }, output, weights);
    store_partials<kConfig.value_size>(rows, 0, output,
                                       {results[0].normaliser, results[1].normaliser});
  }

  const AttentionParameters& p_;
  const Operands& o_;
  Item item_;
  i32 steps_;
};

}  // namespace treadle::selection
