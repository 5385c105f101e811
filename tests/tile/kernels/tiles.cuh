// Attention without the softmax, through tile.cuh: O = (Q K^T) V, with 64 queries and 48 keys of
// 80 columns, so that the second panel is partly used. Maps 0 to 3 are Q, K, V and O.
//
// Output 0 gets the scores, and output 1 each row's maximum and sum. With `a_in_registers`, Q goes
// through registers, and only the first 32 keys count.
#include "tile/ptx/mbarrier.cuh"
#include "tile/ptx/tma.cuh"
#include "tile/tile.cuh"

using namespace treadle::tile;

constexpr int kKeys = 48;
constexpr int kColumns = 80;
using QueryTile = SharedTile<BFloat16, 64, kColumns>;
using KeyTile = SharedTile<BFloat16, kKeys, kColumns>;

template <class Tile>
__forceinline__ void fetch(Tile tile, const TensorMap& map, u32 barrier) {
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    tma_load(tile.panel(panel), map, {panel * kPanelColumns, 0, 0, 0, 0}, barrier);
  }
}

__forceinline__ void write_scores(const Parameters& p, const Accumulator<kKeys>& scores) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = 16 * warp_index() + fragment_row(half);
    float highest = -1e9F;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      if (scores.half(i) != half) continue;
      const float score = scores.values[i];
      static_cast<float*>(p.outputs[0])[row * kKeys + fragment_column() + scores.column(i)] = score;
      highest = maximum(highest, score);
      sum += score;
    }
    static_cast<float*>(p.outputs[1])[2 * row] = quad_maximum(highest);
    static_cast<float*>(p.outputs[1])[2 * row + 1] = quad_sum(sum);
  }
}

template <bool kFromRegisters, int kUsedKeys>
__forceinline__ void attend(const Parameters& p, QueryTile q, KeyTile k, KeyTile v) {
  Accumulator<kKeys> scores = {};
  RegisterTile<BFloat16, kColumns> rows;
  if constexpr (kFromRegisters) {
    load(rows, q, 16 * warp_index());
    pin(rows);
  }
  pin(scores);
  wgmma_fence();
  if constexpr (kFromRegisters) {
    multiply_transposed<kUsedKeys>(scores, rows, k);
  } else {
    multiply_transposed<kUsedKeys>(scores, q, k);
  }
  wgmma_commit();
  wgmma_commit();  // An empty group counts.
  wgmma_wait<1>();
  pin(scores);
  write_scores(p, scores);

  RegisterTile<BFloat16, kKeys> weights = {};
  Accumulator<kColumns> output = {};
  convert<kUsedKeys>(weights, scores);
  pin(weights);
  pin(output);
  wgmma_fence();
  multiply_accumulate<kUsedKeys>(output, weights, v);
  wgmma_commit();
  wgmma_wait<0>();
  pin(output);

  convert<kColumns>(rows, output);
  store(q, 16 * warp_index(), rows);
}

extern "C" __global__ void __launch_bounds__(128) test(const __grid_constant__ Parameters p) {
  const QueryTile q = {shared_address(shared_memory())};
  const KeyTile k = {q[1].address};
  const KeyTile v = k[1];
  const u32 barrier = k[2].address;
  if (thread_index() == 0) {
    mbarrier_init(barrier, 1);
    fence_mbarrier_init();
    mbarrier_arrive_expecting(barrier, q.kBytes + 2 * k.kBytes);
    fetch(q, p.maps[0], barrier);
    fetch(k, p.maps[1], barrier);
    fetch(v, p.maps[2], barrier);
  }
  sync_block();
  mbarrier_wait(barrier, 0);

  if (p.a_in_registers) {
    attend<true, 32>(p, q, k, v);
  } else {
    attend<false, kKeys>(p, q, k, v);
  }

  fence_async_shared();
  sync_block();
  if (thread_index() != 0) return;
  for (int panel = 0; panel < q.kPanels; ++panel) {
    tma_store(p.maps[3], {panel * kPanelColumns, 0, 0, 0, 0}, q.panel(panel));
  }
  tma_store_commit();
  tma_store_wait_read<0>();
}
