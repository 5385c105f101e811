// The gradients of weighted scores. With X = Q K^T, and A = dS where X > 0 and else 0:
//
//   U = A K       dQ = weight * U       dWeight = Q . U       dK = (weight * A)^T Q
//
// A block is one warpgroup. It holds a tile of 64 rows and streams others through two buffers, by
// cp.async; a tile of Q has the heads of a few tokens. By queries it gives U, and by keys dK.
// Listed keys differ from token to token, so there the pass by queries adds each step's dK itself.
#pragma once

#include "selection/products.cuh"
#include "selection/sums.cuh"

namespace treadle::selection {

template <class Element, class Weight, ScoreGradientConfig kConfig>
class ScoreGradients {
 public:
  __forceinline__ explicit ScoreGradients(const ScoreGradientParameters& p)
      : p_(p), o_(p.operands) {
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
  }

  /// For fixed point. A warp takes one group of one query.
  __forceinline__ void find_bound() {
    const i64 task = grid_thread() / 32;
    if (task >= i64{o_.chunk.batches} * o_.sequences.queries * o_.groups) return;
    const int lane = tile::thread_index() % 32;
    const auto token = static_cast<i32>(task / o_.groups);
    const i32 row = token % o_.sequences.queries;
    group_ = static_cast<i32>(task % o_.groups);
    sequence_ = o_.sequences.of_query(token / o_.sequences.queries, row);
    const i32 visible = sequence_.visible(row);
    if (visible == 0) return;
    float total = 0;
    for (i32 slot = lane; slot < (kConfig.gathers ? o_.columns : visible); slot += 32) {
      if (key_at(row, slot, visible) >= 0) total += tile::absolute(*gradient_at(row, slot));
    }
    float largest = 0;
    for (int i = lane; i < kConfig.heads * kSize / 8; i += 32) {
      const int head = group_ * kConfig.heads + i / (kSize / 8);
      const float weight = value_in<Weight>(p_.weights, sequence_.batch, row, head);
      const auto q =
          Pack<Element, 8>::at(o_.q.data, o_.q.offset(sequence_.batch, row, head, i * 8 % kSize));
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        largest = tile::maximum_or_nan(largest, tile::absolute(weight * q.value(j)));
      }
    }
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) total += tile::shuffle_xor(total, mask);
    const u32 bits = tile::warp_maximum(tile::bits_of(total * largest * kConfig.heads));
    if (lane == 0) tile::atomic_maximum(p_.k_sums.bound, bits);
  }

  __forceinline__ void by_queries() {
    const i32 block = tile::block_count() - 1 - tile::block_index();
    group_ = block / kHeadTiles % o_.groups;
    const Run run =
        o_.sequences.run(o_.sequences.q_offsets, o_.chunk, kTokens, block / kHeadTiles / o_.groups);
    if (run.begin == run.end) return;
    sequence_ = run.sequence;
    const Queries queries = {run.begin, run.end, block % kHeadTiles * kTileRows};
    const i32 visible = sequence_.visible(run.end - 1);
    const i32 steps = visible == 0 ? 0 : tile::ceil_div(kConfig.gathers ? o_.columns : visible, 64);
    const auto load = [&](i32 step) {
      if (step < steps) {
        load_keys(streamed(step), run.begin, step * kTileRows, visible);
        load_gradients(notes(step), queries, step * kTileRows);
      }
      tile::copy_commit();
    };
    load_queries(held(), queries, visible > 0);
    load_weights(notes(0), queries, visible > 0);
    load(0);
    Rows sums = {};
#pragma unroll 1
    for (i32 step = 0; step < steps; ++step) {
      await_copies();
      load(step + 1);
      const Notes& now = notes(step);
      add_gated(sums, held(), streamed(step), true,
                [&](int row, int key) { return now.gradients[row / kTokenRows][key]; });
      if constexpr (kConfig.gathers) add_listed(streamed(step), now);
    }
    await_copies();
    write_query_gradients(queries, sums);
  }

  __forceinline__ void by_keys() {
    const i32 block = tile::block_index();
    group_ = block / p_.splits % o_.groups;
    const Chunk keys = {0, o_.chunk.batches, 0, o_.sequences.keys};
    const Run run =
        o_.sequences.run(o_.sequences.kv_offsets, keys, kTileRows, block / p_.splits / o_.groups);
    sequence_ = run.sequence;
    const i32 first_key = run.begin - sequence_.first_key;
    if (run.begin == run.end || first_key < 0 || first_key >= sequence_.keys) return;
    // The queries before these see none of the keys.
    const i32 count = sequence_.end_query - sequence_.first_query;
    const i64 blind = i64{first_key + 1} * sequence_.ratio - 1 - sequence_.position;
    const i32 share = tile::ceil_div(count, p_.splits);
    const i32 end = tile::lesser((block % p_.splits + 1) * share, count);
    const auto begin = static_cast<i32>(
        tile::lesser<i64>(tile::greater<i64>(blind, block % p_.splits * share), end));
    const i32 steps = tile::ceil_div(end - begin, kTokens) * kHeadTiles;
    if (steps == 0) return;
    const auto load = [&](i32 step) {
      if (step < steps) {
        const Queries queries = {sequence_.first_query + begin + step / kHeadTiles * kTokens,
                                 sequence_.first_query + end, step % kHeadTiles * kTileRows};
        load_queries(streamed(step), queries, true);
        load_gradients(notes(step), queries, first_key);
        load_weights(notes(step), queries, true);
      }
      tile::copy_commit();
    };
    load_keys(held(), 0, first_key, sequence_.keys);
    load(0);
    Rows sums = {};
#pragma unroll 1
    for (i32 step = 0; step < steps; ++step) {
      await_copies();
      load(step + 1);
      add_key_gradients(sums, held(), streamed(step), true, notes(step), notes(step));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first_key + held_row(half) < sequence_.keys) add(first_key + held_row(half), sums, half);
    }
  }

 private:
  static constexpr int kSize = kConfig.size;
  static constexpr int kTokens = kConfig.tokens();
  static constexpr int kTokenRows = kConfig.token_rows();
  static constexpr int kHeadTiles = kConfig.head_tiles();

  using Multiply = Multiplier<Element>;
  using Tile = tile::SharedTile<Element, kTileRows, kSize>;
  using Rows = tile::Accumulator<kSize>;

  /// What a step needs beside its tile.
  struct Notes {
    /// 0 where the key is hidden.
    float gradients[kTokens][kTileRows];
    float weights[kTileRows];
    /// Of listed keys: each one's number, or -1.
    i32 keys[kTileRows];
  };
  static_assert(3 * Tile::kBytes + 2 * sizeof(Notes) == kConfig.shared_bytes());

  /// A tile of Q.
  struct Queries {
    i32 begin, end, first_head;

    [[nodiscard]] __forceinline__ i32 token(int row) const { return begin + row / kTokenRows; }
    [[nodiscard]] __forceinline__ i32 head(int row) const { return first_head + row % kTokenRows; }
    [[nodiscard]] __forceinline__ bool has(int row) const {
      return token(row) < end && head(row) < kConfig.heads;
    }
  };

  static __forceinline__ Tile held() { return {tile::shared_address(tile::shared_memory())}; }
  static __forceinline__ Tile streamed(i32 step) { return held()[1 + (step & 1)]; }
  static __forceinline__ Notes& notes(i32 step) {
    return (&tile::shared_object<Notes>(held()[3].address))[step & 1];
  }

  template <class T>
  [[nodiscard]] __forceinline__ T* of_row(const Strided& tensor, Queries queries, int row) const {
    return tensor.at<T>(sequence_.batch, queries.token(row),
                        group_ * kConfig.heads + queries.head(row));
  }
  [[nodiscard]] __forceinline__ const float* gradient_at(i32 token, i32 slot) const {
    return p_.gradient.at<float>(sequence_.batch, token, group_, slot);
  }
  /// -1 if it is hidden.
  [[nodiscard]] __forceinline__ i32 key_at(i32 token, i32 slot, i32 visible) const {
    i32 key = slot;
    if constexpr (kConfig.gathers) {
      key = slot < o_.columns ? *o_.indices.at<i32>(sequence_.batch, token, group_, slot) : -1;
    }
    return static_cast<u32>(key) < static_cast<u32>(visible) ? key : -1;
  }

  /// Queries that see nothing may be padding, so they are not read.
  __forceinline__ void load_queries(Tile to, Queries queries, bool are_read) const {
    copy_tile(to, [&](int row) {
      return are_read && queries.has(row) ? of_row<Element>(o_.q, queries, row) : nullptr;
    });
  }

  __forceinline__ void load_weights(Notes& to, Queries queries, bool are_read) const {
    const int row = tile::thread_index();
    if (row >= kTileRows) return;
    to.weights[row] = are_read && queries.has(row)
                          ? of_row<Pack<Weight, 1>>(p_.weights, queries, row)->value(0)
                          : 0;
  }

  __forceinline__ void load_keys(Tile to, i32 token, i32 first_slot, i32 visible) const {
    copy_tile(to, [&](int row) {
      const i32 key = key_at(token, first_slot + row, visible);
      return key < 0 ? nullptr
                     : o_.k.at<Element>(sequence_.batch, sequence_.first_key + key, group_);
    });
  }

  __forceinline__ void load_gradients(Notes& to, Queries queries, i32 first_slot) const {
    const int row = tile::thread_index() % kTileRows;
    for (int i = tile::thread_index() / kTileRows; i < kTokens; i += 2) {
      const i32 token = queries.begin + i;
      const i32 key =
          token < queries.end ? key_at(token, first_slot + row, sequence_.visible(token)) : -1;
      if constexpr (kConfig.gathers) to.keys[row] = key;
      tile::copy_async<4>(tile::shared_address(&to.gradients[i][row]),
                          key < 0 ? p_.gradient.data : gradient_at(token, first_slot + row),
                          key < 0 ? 0 : 4);
    }
  }

  /// sums += A b, where A is `gate(row, column)` wherever a b^T is positive.
  template <class Gate>
  static __forceinline__ void add_gated(Rows& sums, Tile a, Tile b, bool accumulate,
                                        const Gate& gate) {
    tile::Accumulator<kTileRows> products;
    Multiply::run([&] { Multiply::transposed(products, a, b); }, products);
#pragma unroll
    for (int i = 0; i < products.kCount; ++i) {
      const float open = gate(held_row(products.half(i)), products.column(i) + held_column());
      products.values[i] = products.values[i] > 0 ? open : 0;
    }
    tile::RegisterTile<Element, kTileRows> gated;
    tile::convert<kTileRows>(gated, products);
    Multiply::run([&] { Multiply::accumulate(sums, gated, b, accumulate); }, sums, gated);
  }

  static __forceinline__ void add_key_gradients(Rows& sums, Tile k, Tile q, bool accumulate,
                                                const Notes& of_keys, const Notes& of_queries) {
    add_gated(sums, k, q, accumulate, [&](int key, int row) {
      // Says that a thread's two columns are of the token of their group of eight.
      return of_keys.gradients[(row & ~7) / kTokenRows][key] * of_queries.weights[row];
    });
  }

  __forceinline__ void add(i32 key, const Rows& sums, int half) const {
    add_row<kConfig.is_fixed_point>(p_.k_sums, sequence_.batch, sequence_.first_key + key, group_,
                                    sums, half);
  }

  __forceinline__ void add_listed(Tile k, const Notes& now) const {
    Rows sums;
    add_key_gradients(sums, k, held(), false, now, notes(0));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (const i32 key = now.keys[held_row(half)]; key >= 0) add(key, sums, half);
    }
  }

  __forceinline__ void write_query_gradients(Queries queries, const Rows& sums) const {
    tile::RegisterTile<Element, kSize> q;
    tile::load(q, held(), tile::thread_index() / 32 * 16);
    float products[2] = {};
#pragma unroll
    for (int i = 0; i < sums.kCount; ++i) {
      products[sums.half(i)] += sums.values[i] * Pack<Element, 2>{{q.values[i / 2]}}.value(i % 2);
    }
    const float scales[2] = {o_.scale * notes(0).weights[held_row(0)],
                             o_.scale * notes(0).weights[held_row(1)]};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = held_row(half);
      tile::store_scaled_row(of_row<Element>(p_.q_gradient, queries, row), sums, half, scales,
                             queries.has(row));
      const float gradient = o_.scale * tile::quad_sum(products[half]);
      if (queries.has(row) && held_column() == 0) {
        *of_row<Pack<Weight, 1>>(p_.weight_gradient, queries, row) = Pack<Weight, 1>::of(&gradient);
      }
    }
  }

  const ScoreGradientParameters& p_;
  const Operands& o_;
  Sequence sequence_;
  i32 group_;
};

}  // namespace treadle::selection
