// Brings a job's queries, keys and values to shared memory. Every thread takes part.
#pragma once

#include "attention/cache_copy.cuh"
#include "attention_sm80/forward_job.cuh"

namespace treadle::attention {

template <WarpForwardConfig kConfig>
__forceinline__ void send_queries(const WarpForwardParameters& parameters) {
  using Shared = WarpForwardShared<kConfig>;
  const Job& job = Shared::job();
  const tile::Divisor& group = parameters.shares.group;
  const auto send = [&]<int kSize>(const auto to, const void* data, const RowLayout& layout,
                                   i64 start, i32 tokens) {
    const auto* const first = static_cast<const typename Shared::Element*>(data) + start +
                              job.first_head * layout.head_stride;
    const int first_row = job.first_row;
    const auto row_at = [&](int row) {
      return first + layout.offset(group.remainder(first_row + row), group.divide(first_row + row));
    };
    const int real_rows = tokens * group.value - first_row;
    using Share = CopyShare<kConfig.threads()>;
    if constexpr (kConfig.splits_keys || Share::kPassRows % 16 != 0) {
      copy_tile<kConfig.threads(), kSize>(to, real_rows, row_at);
    } else {
      // The group divides 16, so all of a thread's rows are of one head.
      const Share own;
      const i64 step = group.divide(Share::kPassRows) * layout.row_stride * sizeof(*first);
      const char* from = reinterpret_cast<const char*>(row_at(own.row)) + 16 * own.chunk - step;
      own.template copy<kSize>(to, real_rows, [&](int /*ahead*/) { return from += step; });
    }
  };
  const Sequence& sequence = job.sequence;
  send.template operator()<kConfig.qk_size>(Shared::q(), parameters.q_data, parameters.layout.q,
                                            sequence.q_start, sequence.q_length);
  if constexpr (kConfig.latent) {
    const i64 start = parameters.qv.start(sequence.batch);
    send.template operator()<kConfig.v_size>(Shared::qv(), parameters.qv_data, parameters.qv, start,
                                             parameters.qv.fit(start, sequence.q_length));
  }
}

/// For K or V. A negative key stands for no block.
///
/// In pages and in FP8, each warp takes a run of a block's rows, and each lane finds one of them.
template <WarpForwardConfig kConfig, bool kValues>
class BlockLoader {
  using Shared = WarpForwardShared<kConfig>;
  using Stored = typename ScalarType<kConfig.score.cache>::Type;
  static constexpr int kSize = kValues ? kConfig.v_size : kConfig.qk_size;
  static constexpr int kChunks = kSize * sizeof(Stored) / 16;
  static constexpr bool kFloat8 = is_float8(kConfig.score.cache);
  static constexpr int kRun = tile::greater(kConfig.key_block / kConfig.warps(), 4);

 public:
  /// Starts the read of the page table, which `send` then waits for.
  __forceinline__ BlockLoader(const WarpForwardParameters& parameters, int key)
      : parameters_(parameters), key_(key) {
    if (kConfig.paged && key >= 0 && rows().paged())
      entry_ = rows().entry(Shared::job().sequence.batch, own_row());
  }

  __forceinline__ void send(int stage) const {
    if (key_ < 0) return;
    const Job& job = Shared::job();
    const auto* const start = static_cast<const Stored*>(kValues ? job.v : job.k);
    if constexpr (!kConfig.paged && !kFloat8) {
      copy_tile<kConfig.threads(), kSize>(tile_of(stage), start, rows().row_stride, key_,
                                          job.keys.end);
    } else if (has_run()) {
      const i64 offset = kConfig.paged && rows().paged() ? rows().paged_offset(entry_, own_row())
                                                         : own_row() * rows().row_stride;
      copy_rows<kRun, kChunks, kFloat8 ? kChunks : tile::round_up(kChunks, 2)>(
          start + offset, job.keys.end - key_ - run_start(),
          [&](int row, int chunk) { return place(stage, row, chunk); });
    }
  }

  /// Goes between the wait for a stage's copies and the barrier that publishes them.
  static __forceinline__ void widen(int stage) {
    if constexpr (kFloat8) {
      tile::sync_warp();
#pragma unroll 2
      for (u32 item = tile::lane_index(); has_run() && item < kRun * kChunks; item += 32) {
        const u32 address = place(stage, item % kRun, item / kRun);
        widen_chunk<Stored, typename Shared::Element>(tile::shared_object<Chunk>(address), address);
      }
    }
  }

 private:
  [[nodiscard]] __forceinline__ const CacheRows& rows() const {
    return kValues ? parameters_.v : parameters_.k;
  }
  static __forceinline__ auto tile_of(int stage) {
    if constexpr (kValues) {
      return Shared::v(stage);
    } else {
      return Shared::k(stage);
    }
  }

  static __forceinline__ int run_start() {
    return static_cast<int>(static_cast<u32>(tile::thread_index()) / 32 * kRun);
  }
  static __forceinline__ bool has_run() {
    return kRun * kConfig.warps() == kConfig.key_block || run_start() < kConfig.key_block;
  }
  /// FP8 lands in the even chunks.
  static __forceinline__ u32 place(int stage, u32 row, u32 chunk) {
    return tile_of(stage).chunk(run_start() + row, chunk * (kFloat8 ? 16 : 8));
  }

  /// Keys past the end stand for the last one, so that the table is read only where it is in use.
  [[nodiscard]] __forceinline__ int own_row() const {
    const Job& job = Shared::job();
    const int key = key_ + run_start() + tile::lane_index() % kRun;
    return (kConfig.paged ? job.sequence.kv_first : 0) + tile::lesser(key, job.keys.end - 1);
  }

  const WarpForwardParameters& parameters_;
  const int key_;
  i64 entry_ = 0;
};

}  // namespace treadle::attention
