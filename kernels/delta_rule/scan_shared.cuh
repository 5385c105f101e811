// What the roles of Hopper's scan agree on: its stages of shared memory.
#pragma once

#include "delta_rule/scan_work.cuh"
#include "tile/pipeline.cuh"

namespace treadle::delta_rule {

template <class Element, Config kConfig, Scan kScan>
struct ScanStage {
  using KeyTile = tile::SharedTile<Element, kChunk, kConfig.key_size>;
  using Panel = tile::SharedTile<Element, kChunk, 64>;
  static constexpr ScanLayout kAt = scan_layout(kConfig, kScan);
  using Ring = tile::Ring<kAt.stages()>;

  int index;

  static __forceinline__ Ring ring() { return {shared_at(kAt.ring())}; }

  [[nodiscard]] __forceinline__ u32 address(int offset) const {
    return shared_at(index * kAt.stage_bytes + offset);
  }
  [[nodiscard]] __forceinline__ KeyTile erasers() const { return {address(kAt.erasers)}; }
  [[nodiscard]] __forceinline__ KeyTile keys() const { return {address(kAt.keys)}; }
  [[nodiscard]] __forceinline__ KeyTile queries() const { return {address(kAt.queries)}; }
  [[nodiscard]] __forceinline__ Panel scores() const { return {address(kAt.scores)}; }
  /// O is written over it.
  [[nodiscard]] __forceinline__ Panel values(int consumer) const {
    return Panel{address(kAt.values)}[consumer];
  }
  [[nodiscard]] __forceinline__ const ScanFactors& factors() const {
    return *shared_pointer<ScanFactors>(index * kAt.stage_bytes + kAt.factors);
  }
};

}  // namespace treadle::delta_rule
