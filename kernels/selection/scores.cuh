// Scores of keys, summed over the heads of a group.
//
// The keys are wgmma's rows and (token, head) its columns, so most of a sum lies in one thread, and
// each column's factor stays in a register. A warpgroup holds its tokens' Q in shared memory, and
// alternates between a product and its sums. The SM's other warpgroups fill the gaps, and its other
// block covers the start.
//
// All keys:    warpgroups share a ring of stages. One thread refills it by TMA; every warp
// releases. Listed keys: one warpgroup has one token, and gathers by cp.async.
//
// For the engine sm80 there is one warpgroup and it copies all keys that way.
#pragma once

#include "selection/products.cuh"
#include "tile/pipeline.cuh"
#include "tile/ptx/wgmma_float8.cuh"

namespace treadle::selection {

template <class Element, class Factor, ScoreConfig kConfig>
class Scores {
 public:
  __forceinline__ explicit Scores(const ScoreParameters& p) : p_(p), o_(p.operands) {}

  __forceinline__ void run() {
    tile::wait_for_previous_grid();
    tile::allow_next_grid();
    // Under a causal mask the last tokens cost the most, so they go first.
    const i32 block = tile::block_count() - 1 - tile::block_index();
    const i32 split = p_.splits - 1 - block % p_.splits;
    group_ = block / p_.splits % o_.groups;
    run_ = o_.sequences.run(o_.sequences.q_offsets, o_.chunk, kConfig.warpgroups * kTokens,
                            block / p_.splits / o_.groups);
    if (run_.begin == run_.end) return;
    first_token_ = run_.begin + warpgroup_ * kTokens;
    const i32 keys = kConfig.gathers ? o_.columns : run_.sequence.visible(run_.end - 1);
    first_step_ = split * p_.split_steps;
    steps_ = tile::clamp(tile::ceil_div(keys, kTileRows) - first_step_, 0, p_.split_steps);
    steps_ = tile::shuffle(steps_, 0);
    if (steps_ > 0) start();
    if (p_.lengths.data == nullptr) {
      fill_hidden();
    } else if (split == 0) {
      write_lengths();
    }
    if (steps_ > 0) stream_keys();
  }

 private:
  static constexpr int kTokens = kConfig.tokens;
  static constexpr int kPairs = tile::ceil_div(kTokens, 2);
  static constexpr int kHeads = kConfig.padded_heads();
  static constexpr int kWidth = kConfig.width();
  static constexpr int kStages = kConfig.stages;
  static constexpr int kSlabs = kConfig.slabs();
  static constexpr int kThreads = kConfig.warpgroups * kWarpgroupThreads;
  /// The stages that are loaded ahead. TMA leaves the other warpgroups time to release theirs.
  static constexpr int kAhead = kStages - (kConfig.warpgroups > 1 && kStages > 3 ? 2 : 1);
  static constexpr int kPasses = kTileRows / kRowsAtOnce;

  using Multiply = Multiplier<Element>;
  using Products = tile::Accumulator<kWidth>;
  using Ring = tile::Ring<kStages>;

  static constexpr bool copies() { return kConfig.gathers || by_warps(); }
  static __forceinline__ float hidden() { return kConfig.is_exponential ? 0 : minus_infinity(); }

  static __forceinline__ u32 q_tile(int warpgroup) {
    return tile::shared_address(tile::shared_memory()) + warpgroup * kConfig.q_bytes();
  }
  static __forceinline__ u32 stage(int index) {
    return q_tile(kConfig.warpgroups) + index * kConfig.stage_bytes();
  }
  static __forceinline__ Ring ring() { return {stage(kStages)}; }
  [[nodiscard]] __forceinline__ float* shared_factors() const {
    return &tile::shared_object<float>(stage(kStages) + Ring::kBytes) + warpgroup_ * kWidth;
  }

  [[nodiscard]] __forceinline__ int first_head() const {
    return kConfig.passes > 1 ? p_.first_head : 0;
  }
  [[nodiscard]] __forceinline__ bool has_column(int column) const {
    return first_token_ + column / kHeads < run_.end &&
           first_head() + column % kHeads < kConfig.heads;
  }
  template <class T>
  [[nodiscard]] __forceinline__ const T* of_column(const Strided& tensor, int column) const {
    return tensor.at<T>(run_.sequence.batch, first_token_ + column / kHeads,
                        group_ * kConfig.heads + first_head() + column % kHeads);
  }

  [[nodiscard]] __forceinline__ float factor_of(int column) const {
    if (!has_column(column)) return kConfig.is_exponential ? minus_infinity() : 0;
    const float given = of_column<Pack<Factor, 1>>(p_.factors, column)->value(0);
    if constexpr (kConfig.is_exponential) {
      return given == minus_infinity() ? given : -kLog2E * given;
    }
    const float descale =
        p_.q_descale.data != nullptr ? *of_column<float>(p_.q_descale, column) : 1;
    return given * descale * o_.scale / 2;
  }

  __forceinline__ void start() {
    copy_rows<kWidth, panels_of(kConfig.row_bytes)>(
        q_tile(warpgroup_), kConfig.row_bytes, [&](int pass) {
          const int column = copied_row() + pass * kRowsAtOnce;
          return has_column(column) ? of_column<Element>(o_.q, column) : nullptr;
        });
    if constexpr (copies()) {
      look_up(0);
      for (int unit = 0; unit < kAhead; ++unit) gather(unit);
    } else {
      tile::copy_commit();
      if (tile::thread_index() == 0) {
        ring().initialise(kThreads / 32);
        tile::fence_mbarrier_init();
        for (int unit = 0; unit < kAhead; ++unit) request(unit);
      }
    }
    for (int i = tile::thread_index() % kWarpgroupThreads; i < kWidth; i += kWarpgroupThreads) {
      shared_factors()[i] = factor_of(i);
    }
  }

  /// A unit is a slab of a step's keys.
  __forceinline__ void request(i32 unit) const {
    if (unit >= steps_ * kSlabs) return;
    const typename Ring::Position at = {unit % kStages, static_cast<u32>(unit / kStages % 2)};
    ring().wait_empty(at);
    tile::mbarrier_arrive_expecting(ring().full(at), kConfig.stage_bytes());
#pragma unroll
    for (int panel = 0; panel < kConfig.slab(); ++panel) {
      const int column = (unit % kSlabs * kConfig.slab() + panel) * tile::kPanelColumns;
      const int box[5] = {column, group_,
                          run_.sequence.first_key + (first_step_ + unit / kSlabs) * kTileRows,
                          run_.sequence.batch, 0};
      tile::tma_load(stage(at.stage) + panel * kTileRows * tile::kPanelRowBytes, p_.k_map, box,
                     ring().full(at));
    }
  }

  [[nodiscard]] __forceinline__ i32 listed_key(i32 step, int row) const {
    const i32 slot = (first_step_ + step) * kTileRows + row;
    if constexpr (!kConfig.gathers) return slot;
    if (slot >= o_.columns) return -1;
    return *o_.indices.at<i32>(run_.sequence.batch, run_.begin, group_, slot);
  }

  /// A unit before the copies that need them, to hide the latency.
  __forceinline__ void look_up(i32 unit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      next_keys_[pass] = listed_key(unit / kSlabs, copied_row() + pass * kRowsAtOnce);
    }
  }

  __forceinline__ void gather(i32 unit) {
    if (unit < steps_ * kSlabs) {
      const u32 visible = run_.sequence.visible(kConfig.gathers ? run_.begin : run_.end - 1);
      const int skipped = unit % kSlabs * kConfig.slab() * tile::kPanelRowBytes;
      copy_rows<kTileRows, kConfig.slab()>(
          stage(unit % kStages), kConfig.row_bytes - skipped, [&](int pass) -> const void* {
            if (static_cast<u32>(next_keys_[pass]) >= visible) return nullptr;
            return o_.k.at<Element>(run_.sequence.batch, run_.sequence.first_key + next_keys_[pass],
                                    group_) +
                   skipped / sizeof(Element);
          });
      look_up(unit + 1);
    }
    tile::copy_commit();
  }

  /// The block's columns that no step reaches.
  __forceinline__ void fill_hidden() const {
    constexpr int kStepColumns = kTileRows / kConfig.pool;
    const i32 end = tile::lesser((first_step_ + p_.split_steps) * kStepColumns, o_.columns);
    for (i32 row = run_.begin; row < run_.end; ++row) {
      float* const scores = p_.scores.at<float>(run_.sequence.batch, row, group_);
#pragma unroll 4
      for (i32 column = (first_step_ + steps_) * kStepColumns + tile::thread_index(); column < end;
           column += kThreads) {
        scores[column] = hidden();
      }
    }
  }

  __forceinline__ void write_lengths() const {
    const i32 row = run_.begin + tile::thread_index();
    if (row >= run_.end) return;
    *p_.lengths.at<i32>(run_.sequence.batch, row, group_) =
        run_.sequence.competing(row, kConfig.pool, p_.reserved_last);
  }

  __forceinline__ void issue(Products& products, u32 keys, int slab) const {
    constexpr int kDepth = kConfig.slab() * tile::kPanelColumns;
    const tile::SharedTile<Element, kTileRows, kDepth> k = {keys};
    const auto q = tile::SharedTile<Element, kWidth, kDepth>{q_tile(warpgroup_)}[slab];
    if constexpr (by_warps()) {
      if (slab == 0) products = {};
      Multiply::add_transposed(products, k, q);
    } else if constexpr (sizeof(Element) == 1) {
      static_assert(kDepth == tile::kPanelColumns && kSlabs == 1);
      u64 left[4];
      u64 right[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        left[i] = k.descriptor_along_columns(i);
        right[i] = q.descriptor_along_columns(i);
      }
      tile::WgmmaFloat8<kWidth>::template four_from_shared<false, false>(products.values, left,
                                                                         right);
    } else {
      tile::issue_from_shared<kWidth, kDepth / 16, Element, false>(products.values, k, q, slab > 0);
    }
  }

  __forceinline__ void multiply_step(Products& products, i32 step, typename Ring::Position& at) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab, at.advance()) {
      const i32 ahead = step * kSlabs + slab + kAhead;
      if constexpr (copies()) {
        await_copies<kAhead - 1>();
        gather(ahead);
      } else {
        ring().wait_full(at);
      }
      Multiply::run([&] { issue(products, stage(at.stage), slab); }, products);
      if constexpr (!copies()) {
        if (tile::elect_one()) {
          tile::mbarrier_arrive(ring().empty(at));
          if (warp_ == 0) request(ahead);
        }
        tile::sync_warp();
      }
    }
  }

  /// This thread's part of a token's sum, for one of its two keys.
  [[nodiscard]] __forceinline__ float part_of(const Products& products,
                                              const float (&factors)[kWidth / 4], int token,
                                              int half) const {
    float sum = 0;
    if (token >= kTokens) return sum;
#pragma unroll
    for (int head = 0; head < kHeads / 4; ++head) {
      const int own = token * (kHeads / 4) + head;
      const float product = products.values[Products::index(half, own)];
      if constexpr (kConfig.is_exponential) {
        sum += tile::fast_exp2(tile::multiply_add(product, o_.scale * kLog2E, factors[own]));
      } else {
        // Twice the ReLU. An addition issues at twice the rate of a maximum, and keeps NaN.
        sum = tile::multiply_add(product + tile::absolute(product), factors[own], sum);
      }
    }
    return sum;
  }

  /// Lanes whose `bit` is set get the two lanes' total of `upper`, and the others that of `lower`.
  static __forceinline__ float trade(float lower, float upper, int bit) {
    const bool is_upper = (tile::thread_index() & bit) != 0;
    return (is_upper ? upper : lower) + tile::shuffle_xor(is_upper ? lower : upper, bit);
  }

  /// A quad's lanes end with one sum each of two keys by two tokens.
  __forceinline__ void stream_keys() {
    const Sequence& sequence = run_.sequence;
    const int row = held_row(tile::thread_index() % 2);
    const i32 token = first_token_ + tile::thread_index() / 2 % 2;
    const i32 end_token = tile::lesser(first_token_ + kTokens, run_.end);
    float* scores = p_.scores.at<float>(sequence.batch, token, group_);
    const float* descales = p_.k_descale.at<float>(sequence.batch, sequence.first_key, group_);
    // Otherwise every step works them out again.
    tile::pin(scores);
    if constexpr (kConfig.has_k_descale) tile::pin(descales);
    u32 visible[kPairs];
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) visible[pair] = sequence.visible(token + 2 * pair);

    await_copies<copies() ? kAhead - 1 : 0>();
    float factors[kWidth / 4];
#pragma unroll
    for (int own = 0; own < kWidth / 4; ++own) {
      factors[own] = shared_factors()[own / 2 * 8 + held_column() + own % 2];
    }

    typename Ring::Position at;
#pragma unroll 1
    for (i32 step = 0; step < steps_; ++step) {
      const i32 slot = (first_step_ + step) * kTileRows + row;
      const u32 key = kConfig.gathers ? listed_key(step, row) : slot;
      float descale = 1;
      if (kConfig.has_k_descale && key < static_cast<u32>(sequence.keys)) {
        descale = descales[key * p_.k_descale.strides[1]];
      }
      Products products;
      multiply_step(products, step, at);
      const i32 column = static_cast<u32>(slot) / kConfig.pool;
      const bool writes = slot % kConfig.pool == 0 && column < o_.columns;
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const auto sum_of = [&](int of) {
          return trade(part_of(products, factors, of, 0), part_of(products, factors, of, 1), 1);
        };
        float score = trade(sum_of(2 * pair), sum_of(2 * pair + 1), 2) * descale;
        if (key >= visible[pair]) score = hidden();
#pragma unroll
        for (int apart = 1; apart < kConfig.pool; apart *= 2) {
          score += tile::shuffle_xor(score, apart < 8 ? 4 * apart : 1);
        }
        if (column < p_.reserved_first) score = minus_infinity();
        if (writes && token + 2 * pair < end_token) {
          float& total = scores[2 * pair * p_.scores.strides[1] + column];
          total = first_head() > 0 ? total + score : score;
        }
      }
    }
  }

  const ScoreParameters& p_;
  const Operands& o_;
  const int warp_ = tile::warp_index();
  const int warpgroup_ = warp_ / 4;
  Run run_;
  i32 group_, first_token_, first_step_, steps_;
  i32 next_keys_[kPasses];
};

}  // namespace treadle::selection
