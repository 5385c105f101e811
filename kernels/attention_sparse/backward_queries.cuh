// Multiplies a round's dS by the gathered rows into dQ. backward_gather.cuh has the roles.
#pragma once

#include "attention_sparse/backward_gather.cuh"

namespace treadle::attention::sparse_backward {

template <Config kConfig>
class QueriesKernel {
  using Element = typename ScalarType<kConfig.element>::Type;
  static constexpr wide_backward::Pieces kPieces = kConfig.pieces();
  static constexpr int kConsumers = tile::panel_count(kConfig.heads);
  using StepRows = GatheredRows<kStep, kConfig.qk_size>;

 public:
  __forceinline__ explicit QueriesKernel(const QueriesParameters& parameters) : p_(parameters) {}

  __forceinline__ void run() {
    run_roles<kConsumers>(
        [&] { for_each_tile([&](const Tile& tile) { produce(tile); }); },
        [&](int warp) {
          for_each_tile([&](const Tile& tile) {
            if constexpr (kPieces.count() > 1 && kPieces.width() != kPieces.last_width()) {
              if (!tile.is_last) return consume<kPieces.width()>(warp, tile);
            }
            consume<kPieces.last_width()>(warp, tile);
          });
        });
  }

 private:
  struct Tile {
    int token, length, first_column;
    bool is_last;
  };

  template <class Visit>
  __forceinline__ void for_each_tile(Visit visit) const {
    const int tiles = p_.selection.tokens * kPieces.count();
#pragma unroll 1
    for (int i = tile::block_index(); i < tiles; i += tile::block_count()) {
      const int token = i / kPieces.count();
      const int piece = i % kPieces.count();
      // The shuffle shows the compiler that branches on it do not diverge.
      visit(Tile{token, tile::shuffle(p_.selection.length(token), 0), piece * kPieces.width(),
                 piece + 1 == kPieces.count()});
    }
  }

  __forceinline__ void produce(const Tile& tile) {
    const int panels = tile::panel_count(tile.is_last ? kPieces.last_width() : kPieces.width());
    StepRows next(p_.selection, tile.token, 0, tile.length);
#pragma unroll 1
    for (int slot = 0; slot < tile.length; slot += kStep) {
      const StepRows rows = next;
      next = StepRows(p_.selection, tile.token, slot + kStep, tile.length);
      const Stages::Vacant stage = stages_.acquire();
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        rows.copy(p_.selection, stage.address + (2 + panel) * kSquareBytes,
                  tile.first_column + panel * kStep);
      }
      complete(stage, kConsumers * kSquareBytes, [&] {
#pragma unroll
        for (int consumer = 0; consumer < kConsumers; ++consumer) {
          tile::tma_load_once(stage.address + consumer * kSquareBytes, p_.score_gradients,
                              {64 * consumer, slot, tile.token, 0, 0}, stage.full);
        }
      });
    }
  }

  template <int kWidth>
  __forceinline__ void consume(int warp, const Tile& tile) {
    tile::Accumulator<kWidth> sums = {};
#pragma unroll 1
    for (int slot = 0; slot < tile.length; slot += kStep) {
      wide_backward::add_stage<Element, true>(sums, take_gathered(stages_), warp / 4);
      stages_.release();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = 16 * warp + tile::fragment_row(half);
      tile::u16* const row = p_.gradient.at(p_.selection.first_token + tile.token, head);
      tile::store_scaled_row(reinterpret_cast<Element*>(row + tile.first_column), sums, half,
                             {1, 1}, head < p_.heads);
    }
  }

  const QueriesParameters& p_;
  Stages stages_;
};

}  // namespace treadle::attention::sparse_backward
