// Attention for a few queries a sequence, which memory bounds.
//
// Each block takes an equal share of the batch's keys (decode_pieces.cuh). Its teams stream a
// piece's keys side by side (decode_team.cuh), and then pool their rows. A tile that is whole is
// written out; a part of one goes to the workspace, for decode_merge.cuh. A block's pipeline drains
// between pieces, so a batch of many tiles gets several blocks on each SM.
#pragma once

#include "attention/decode_partial.cuh"
#include "attention/decode_pieces.cuh"
#include "attention/decode_prefetch.cuh"
#include "attention/decode_team.cuh"

namespace treadle::attention {

/// One row as each team left it, and the weights that bring them to one peak.
template <DecodeConfig kConfig>
class PooledRow {
  static constexpr int kTeams = tile::lesser(kMostTeams, kConfig.warps_per_sm / kConfig.team_warps);

 public:
  float peak = kLowestFloat;
  float sum = 0;

  __forceinline__ PooledRow(int teams, int row)
      : teams_(teams),
        row_(reinterpret_cast<const float*>(tile::shared_memory()) +
             row * kConfig.pooled_row_floats()) {
    constexpr PartialForm kForm = kConfig.partial_form();
    tile::Floats<2> terms[kTeams];
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
      terms[team] = {{kLowestFloat, 0}};
      if (has(team)) terms[team] = read<2>(team, kConfig.v_size);
      peak = tile::maximum(peak, terms[team].values[0]);
    }
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
      weights_[team] = partial_weight(kForm, terms[team].values[0], peak);
      sum = tile::multiply_add(terms[team].values[1], weights_[team], sum);
    }
  }

  [[nodiscard]] __forceinline__ tile::Floats<4> columns(int item) const {
    tile::Floats<4> own[kTeams] = {};
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
      if (has(team)) own[team] = read<4>(team, 4 * item);
    }
    tile::Floats<4> total = {};
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        total.values[i] = tile::multiply_add(own[team].values[i], weights_[team], total.values[i]);
    }
    return total;
  }

 private:
  [[nodiscard]] __forceinline__ bool has(int team) const { return team == 0 || team < teams_; }

  template <int kCount>
  [[nodiscard]] __forceinline__ tile::Floats<kCount> read(int team, int column) const {
    return *reinterpret_cast<const tile::Floats<kCount>*>(row_ + column +
                                                          team * (kConfig.team_bytes() / 4));
  }

  const int teams_;
  const float* const row_;
  float weights_[kTeams];
};

/// A thread stays with a row, whose weights and addresses cost far more than four of its columns.
template <DecodeConfig kConfig>
__forceinline__ void pool_teams(const DecodeParameters& parameters, const Destination to) {
  constexpr PartialForm kForm = kConfig.partial_form();
  const int threads = 32 * kConfig.team_warps * parameters.teams;
  const int shift = tile::clamp(spare_bits(threads, to.rows.count), 2, 5);
  const int first = tile::thread_index() & ((1 << shift) - 1);
#pragma unroll 1
  for (int row = tile::thread_index() >> shift; row < to.rows.count; row += threads >> shift) {
    const PooledRow<kConfig> pooled(parameters.teams, row);
    const auto for_each_item = [&](auto store) {
#pragma unroll 1
      for (int item = first; item < kConfig.v_size / 4; item += 1 << shift) {
        store(item, pooled.columns(item));
      }
    };
    if (to.parts.count == 1) {
      const ResultRow writer(kForm, parameters, to.rows, row);
      const float factor = writer.finish(pooled.peak, pooled.sum, first == 0);
      for_each_item([&](int item, const auto& sums) { writer.store(item, sums, factor); });
    } else {
      float* const own = partial_slot(parameters, to.parts.slot(to.parts.index)) +
                         row * partial_row_floats(kConfig.v_size);
      tile::store_global_if(first < 4, own + kConfig.v_size + 2 * first, tile::bits_of(pooled.peak),
                            tile::bits_of(pooled.sum));
      for_each_item([&](int item, const auto& sums) {
        reinterpret_cast<tile::Floats<4>*>(own)[item] = sums;
      });
    }
  }
}

template <DecodeConfig kConfig>
__forceinline__ void decode(const DecodeParameters& parameters) {
  prefetch_lengths<kConfig>(parameters.layout);
  // An empty cache has no maps.
  if (kConfig.loader != Loader::kRows && tile::thread_index() == 0 &&
      parameters.k_data != nullptr && parameters.v_data != nullptr) {
    tile::prefetch_tensor_map(parameters.k_map);
    tile::prefetch_tensor_map(parameters.v_map);
  }
  prefetch_pages<kConfig>(parameters);
  Team<kConfig> team(parameters.teams, tile::warp_index());
  auto& destination = *reinterpret_cast<Destination*>(tile::shared_memory() +
                                                      parameters.teams * kConfig.team_bytes());
  // In this order, so that the merge kernel may read the lengths before its own wait.
  tile::wait_for_previous_grid();
  tile::allow_next_grid();
  bool is_first = true;
  PieceSource<kConfig.search>(parameters).for_each([&](const Piece& piece, auto parts) {
    if (!is_first) {
      tile::fence_async_shared();
      tile::sync_block();
    }
    is_first = false;
    TeamWarp<kConfig> warp(parameters, piece, team);
    // The last team has the fewest keys.
    if (team.index == parameters.teams - 1 && team.member == 0 && tile::lane_index() == 0) {
      destination = {piece.rows, parts()};
    }
    warp.run();
    tile::sync_block();
    pool_teams<kConfig>(parameters, destination);
  });
}

}  // namespace treadle::attention
