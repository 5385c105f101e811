// Widens chunks of FP8 in place. The value warps do it, a block ahead of their product: they are
// eight, and mostly idle. Neighbouring lanes take neighbouring rows, which lie in different banks.
#pragma once

#include "attention/cache_copy.cuh"
#include "attention_wide/forward_shared.cuh"

namespace treadle::attention {

template <WideConfig kConfig>
class Widener {
  using Shared = WideShared<kConfig>;
  using Element = typename Shared::Element;
  using Stored = typename ScalarType<kConfig.score.cache>::Type;
  static constexpr bool kScaled = kConfig.selection.scale_run > 0;

 public:
  /// `warp` counts from the first value warpgroup's first.
  __forceinline__ explicit Widener(int warp) : warp_(warp) {}

  __forceinline__ void start_tile() {
    slots_.template advance<kConfig.query_chunks()>();
    widen_keys();
    after_product();
  }

  /// These two go around each P V, the second only if a block follows. The order of the chunks is
  /// that of forward_loader.cuh.
  __forceinline__ void before_product(bool has_next_block) {
    if (has_next_block) widen_keys();
    if constexpr (!kConfig.latent) {
      widen_slot<true, 0>(Reader::kFirstValues);
      widen_slot<true, 1>(Reader::kSecondValues);
    }
  }

  __forceinline__ void after_product() {
    if constexpr (kConfig.widens_late()) {
      widen_slot<true, 1>(Reader::kScores);
    }
  }

 private:
  __forceinline__ void widen_keys() {
    widen_slot<kConfig.latent, 0>(Reader::kScores);
    if constexpr (!kConfig.widens_late()) widen_slot<kConfig.latent, 1>(Reader::kScores);
    widen_slot<kConfig.latent, 2>(Reader::kScores);
  }

  /// Does nothing if there is no such chunk.
  template <bool kValues, int kChunk>
  __forceinline__ void widen_slot(Reader reader) {
    constexpr int kEach =
        tile::kPanelColumns * (kValues ? kConfig.value_chunk_panels() : kConfig.slot_panels());
    constexpr int kLeft = (kValues ? kConfig.v_size : kConfig.qk_size) - kChunk * kEach;
    if constexpr (kLeft > 0) {
      slots_.wait(Reader::kWideners);
      widen<kConfig.selection.stored_columns(kChunk * kEach, tile::lesser(kLeft, kEach))>(
          Shared::slot(slots_.stage()).address);
      if constexpr (kConfig.has_tail() && kLeft <= kEach) {
        widen<kConfig.selection.stored_columns(kConfig.v_size, kConfig.qk_size)>(
            Shared::weights(tail_at_.stage).address);
        tail_at_.advance();
      }
      tile::fence_async_shared();
      tile::sync_warp();
      Shared::arrive(Shared::slot_full(reader, slots_.stage()));
      slots_.advance();
    }
  }

  /// A row is four parts. With scales each is a panel, since its scale lies where it writes.
  /// Otherwise they interleave, which shares out a narrow chunk too.
  template <int kColumns>
  __forceinline__ void widen(u32 chunk) const {
    if constexpr (kColumns > 0) {
      const u32 row = warp_ % 2 * 32 + tile::lane_index();
      const u32 first = chunk + row * tile::kPanelRowBytes + row % 8 * 16;
#pragma unroll
      for (int round = 0; round < 8 / Shared::kValueWarps; ++round) {
        const int part = warp_ / 2 + 2 * round;
        if constexpr (kScaled) {
          if (kColumns < 4 * tile::kPanelColumns && part * tile::kPanelColumns >= kColumns) return;
          const u32 panel = first + part * kWidePanelBytes;
          widen_each<4>([=](int i) { return panel ^ 32 * i; },
                        tile::shared_object<float>(panel ^ 16));
        } else {
          const auto place = [=](int panel) {
            return (first ^ 32 * part) + panel * kWidePanelBytes;
          };
          constexpr int kWhole = kColumns / tile::kPanelColumns;
          if constexpr (kWhole > 0) widen_each<kWhole>(place);
          if (16 * part < kColumns % tile::kPanelColumns)
            widen_each<1>([=](int /*i*/) { return place(kWhole); });
        }
      }
    }
  }

  /// Each load comes before the stores of the item before, which it could not pass.
  template <int kCount, class Place>
  static __forceinline__ void widen_each(Place place, float scale = 1) {
    Chunk next = tile::shared_object<Chunk>(place(0));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Chunk narrow = next;
      if (i + 1 < kCount) next = tile::shared_object<Chunk>(place(i + 1));
      widen_chunk<Stored, Element, kScaled>(narrow, place(i), scale);
    }
  }

  const int warp_;
  SlotCursor<kConfig> slots_;
  typename Shared::WeightPanel tail_at_;
};

}  // namespace treadle::attention
